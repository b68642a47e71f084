#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "absl/status/statusor.h"
#include "runtime/base/mapped_file.h"
#include "runtime/data/range.h"

namespace eagerpipe {

// What the .idx of a Megatron data set says of its .bin. It is a view: the bytes must outlive it.
class MegatronIndex {
 public:
  // Checks the header against both files' sizes, in constant time. Entries are checked as they are read.
  static absl::StatusOr<MegatronIndex> Parse(Bytes index, int64_t bin_bytes);

  int token_bytes() const { return token_bytes_; }
  int64_t documents() const { return std::max<int64_t>(std::ssize(boundaries_) / 8 - 1, 0); }

  // The tokens of one of the documents.
  absl::StatusOr<Range> Document(int64_t document) const;

  // The places where a document starts after the first of `tokens`, which lie in the .bin.
  absl::StatusOr<std::vector<int64_t>> DocumentStartsInside(Range tokens) const;

 private:
  static constexpr uint64_t kHeaderBytes = 34;

  // In tokens. `document` may be `documents()`, which gives the end.
  absl::StatusOr<int64_t> DocumentStart(int64_t document) const;

  int token_bytes_ = 0;
  int64_t bin_bytes_ = 0;
  Bytes starts_, boundaries_;
};

}  // namespace eagerpipe
