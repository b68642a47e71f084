#include <algorithm>
#include <array>
#include <charconv>
#include <type_traits>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "launch/flags/flag_table.h"
#include "runtime/base/status.h"

namespace eagerpipe {
namespace {

absl::Status ParseInto(const Flag& /*flag*/, const std::string& text, bool& value) {
  return absl::SimpleAtob(text, &value) ? absl::OkStatus() : Invalid("expected true or false");
}

absl::Status ParseInto(const Flag& flag, const std::string& text, double& value) {
  if (absl::SimpleAtod(text, &value) && value >= flag.lowest && value <= flag.highest)
    return absl::OkStatus();
  return Invalid("expected a number from %.10g to %.10g", flag.lowest, flag.highest);
}

template <std::signed_integral Integer>
absl::Status ParseInto(const Flag& flag, const std::string& text, Integer& value) {
  if (absl::SimpleAtoi(text, &value) && static_cast<double>(value) >= flag.lowest &&
      static_cast<double>(value) <= flag.highest) {
    return absl::OkStatus();
  }
  return Invalid("expected a whole number from %.0f to %.0f", flag.lowest, flag.highest);
}

absl::Status ParseInto(const Flag& flag, const std::string& text, std::string& value) {
  value = flag.choices.empty() ? text : absl::AsciiStrToLower(text);
  if (text.empty()) return Invalid("expected a value");
  if (flag.choices.empty() || std::ranges::count(flag.choices, value) > 0) return absl::OkStatus();
  return Invalid("expected one of %s", absl::StrJoin(flag.choices, ", "));
}

template <typename Value>
absl::Status ParseInto(const Flag& flag, const std::string& text, std::optional<Value>& value) {
  return ParseInto(flag, text, value.emplace());
}

template <typename Value>
std::optional<FlagValue> ValueOf(const Value& value) {
  return FlagValue(value);
}

template <typename Value>
std::optional<FlagValue> ValueOf(const std::optional<Value>& value) {
  return value ? ValueOf(*value) : std::nullopt;
}

}  // namespace

bool Flag::IsSwitch() const {
  return std::holds_alternative<bool Settings::*>(member) ||
         std::holds_alternative<std::optional<bool> Settings::*>(member);
}

bool Flag::IsList() const { return std::string_view(name).ends_with("data-path"); }

absl::Status Flag::Set(Settings& settings, const std::string& text) const {
  settings.given.insert(name);
  return WithContext(
      absl::StrFormat("--%s '%s'", name, text),
      std::visit([&](auto pointer) { return ParseInto(*this, text, settings.*pointer); }, member));
}

std::optional<FlagValue> Flag::Get(const Settings& settings) const {
  return std::visit([&](auto pointer) { return ValueOf(settings.*pointer); }, member);
}

std::string ToString(const FlagValue& value) {
  if (const auto* text = std::get_if<std::string>(&value)) return *text;
  if (const auto* on = std::get_if<bool>(&value)) return *on ? "true" : "false";
  if (const auto* whole = std::get_if<int64_t>(&value)) return absl::StrCat(*whole);
  std::array<char, 32> digits{};
  return {digits.data(),
          std::to_chars(digits.data(), digits.data() + digits.size(), std::get<double>(value)).ptr};
}

}  // namespace eagerpipe
