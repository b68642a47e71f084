#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "runtime/data/mapped_file.h"

namespace eagerpipe {

// A tensor inside a safetensors file.
struct StoredTensor {
  std::string dtype;  // as the file spells it
  std::vector<int64_t> shape;
  Bytes data;

  // F32, F16 or BF16.
  bool IsFloat() const;

  // Elements [first, first + out.size()) of a float tensor.
  void Read(int64_t first, std::span<float> out) const;
};

// Checks every length against `file`, which the tensors point into.
absl::StatusOr<std::map<std::string, StoredTensor>> ParseSafetensors(Bytes file);

}  // namespace eagerpipe
