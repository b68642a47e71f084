// Sources: runtime/checkpoint/safetensors.cc runtime/base/json_file.cc runtime/base/mapped_file.cc
// Seeds: tests/fuzz/seeds/*.safetensors

#include <cstdlib>
#include <functional>
#include <numeric>

#include "runtime/checkpoint/safetensors.h"

// Whatever is accepted can be read in full, as its shape says.
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  const auto tensors = eagerpipe::ParseSafetensors(std::as_bytes(std::span(data, size)));
  if (!tensors.ok()) return 0;
  for (const auto& [name, tensor] : *tensors) {
    if (!tensor.IsFloat()) continue;
    const size_t count =
        std::accumulate(tensor.shape.begin(), tensor.shape.end(), size_t{1}, std::multiplies());
    if (count > size) std::abort();
    std::vector<float> values(count);
    tensor.Read(0, values);
  }
  return 0;
}
