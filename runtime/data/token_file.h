#pragma once

#include <cstdint>
#include <span>
#include <string>

#include "absl/status/statusor.h"
#include "runtime/data/mapped_file.h"

namespace eagerpipe {

enum class DataFormat : uint8_t { kAuto, kText, kMegatron };

// A flat run of token ids in a mapped file. Opening takes constant time.
class TokenFile {
 public:
  // For Megatron, `path` is the prefix, the .bin or the .idx.
  static absl::StatusOr<TokenFile> Open(const std::string& path, DataFormat format);

  const std::string& path() const { return path_; }
  DataFormat format() const { return format_; }
  int64_t size() const { return std::ssize(tokens_) / token_bytes_; }

  // Tokens [first, first + out.size()). An id outside the vocabulary is reported with its position.
  absl::Status Read(int64_t first, std::span<int32_t> out, int vocabulary) const;

 private:
  std::string path_;
  DataFormat format_ = DataFormat::kText;
  MappedFile file_;
  Bytes tokens_;
  int token_bytes_ = 1;
};

}  // namespace eagerpipe
