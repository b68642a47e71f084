#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <filesystem>
#include <memory>
#include <span>

#include "absl/status/statusor.h"

namespace eagerpipe {

using Bytes = std::span<const std::byte>;

// A whole file, mapped read-only. Copies share the mapping.
class MappedFile {
 public:
  static absl::StatusOr<MappedFile> Open(const std::filesystem::path& path);

  Bytes bytes() const { return {data_.get(), size_}; }

  // False once the file has been cut short or written over, as far as its last 4 KiB tell. It needs a
  // `ShrinkGuard`.
  bool EndsAsItDid() const { return HashEnd() == end_hash_; }

 private:
  uint64_t HashEnd() const;

  std::shared_ptr<std::byte> data_;
  size_t size_ = 0;
  uint64_t end_hash_ = 0;
};

// The little-endian value at `offset`, which need not be aligned. The caller has checked the size.
template <typename Value>
Value ReadAt(Bytes bytes, uint64_t offset) {
  Value value;
  std::memcpy(&value, bytes.data() + offset, sizeof(Value));
  return value;
}

}  // namespace eagerpipe
