#pragma once

#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"

#define EP_RETURN_IF_ERROR(...)                                                    \
  do {                                                                             \
    if (absl::Status ep_status = (__VA_ARGS__); !ep_status.ok()) return ep_status; \
  } while (false)

#define EP_CONCAT_TOKENS(a, b) a##b
#define EP_CONCAT(a, b) EP_CONCAT_TOKENS(a, b)

// `target` is a declaration or a variable; the rest is a StatusOr.
#define EP_ASSIGN_OR_RETURN(target, ...)                                                      \
  auto EP_CONCAT(ep_result_, __LINE__) = (__VA_ARGS__);                                       \
  if (!EP_CONCAT(ep_result_, __LINE__).ok()) return EP_CONCAT(ep_result_, __LINE__).status(); \
  target = *std::move(EP_CONCAT(ep_result_, __LINE__))

namespace eagerpipe {

// A user's mistake. The message gives the value, the cause and the way out.
template <typename... Args>
absl::Status Invalid(const absl::FormatSpec<Args...>& format, const Args&... args) {
  return absl::InvalidArgumentError(absl::StrFormat(format, args...));
}

// Puts `context` in front of an error's message.
inline absl::Status WithContext(absl::string_view context, const absl::Status& status) {
  return status.ok() ? status : absl::Status(status.code(), absl::StrCat(context, ": ", status.message()));
}

// For a failure that the other ranks cannot be told of, such as a broken link: prints the message and ends
// the process at once, which makes the launcher end the others. Destructors could hang, so none run.
[[noreturn]] void Die(absl::string_view message);

inline void DieIfError(const absl::Status& status) {
  if (!status.ok()) Die(status.message());
}

// For vendor calls whose failure a run cannot survive. `ToStatus` is overloaded for each vendor's codes.
#define EP_OR_DIE(...) DieIfError(ToStatus((__VA_ARGS__), #__VA_ARGS__))

}  // namespace eagerpipe
