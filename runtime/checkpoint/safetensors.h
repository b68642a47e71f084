#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "runtime/base/mapped_file.h"

namespace eagerpipe {

// The size of an element of F32, F16 or BF16, and zero for any other dtype.
int FloatBytes(const std::string& dtype);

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

// Checks every length against `file`, which the tensors point into. A header has at most 100 MB.
absl::StatusOr<std::map<std::string, StoredTensor>> ParseSafetensors(Bytes file);

// Tensors, with the files that they point into.
struct MappedTensors {
  std::vector<MappedFile> files;
  std::map<std::string, StoredTensor> tensors;

  // Refuses a tensor that it has already.
  absl::Status AddFile(const std::filesystem::path& path);
};

// A float tensor to be written.
struct TensorHeading {
  std::string name, dtype;
  std::vector<int64_t> shape;

  int64_t elements() const;
  int64_t bytes() const { return elements() * FloatBytes(dtype); }
};

// All of a file that comes before its data, which is these tensors end to end.
std::string SafetensorsHeader(const std::vector<TensorHeading>& tensors);

// Rounds to nearest even, so it undoes `StoredTensor::Read` exactly.
std::string EncodeFloats(std::span<const float> values, const std::string& dtype);

}  // namespace eagerpipe
