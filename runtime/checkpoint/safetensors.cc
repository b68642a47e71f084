#include "runtime/checkpoint/safetensors.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <nlohmann/json.hpp>

#include "kernels/device/dtype.h"
#include "kernels/device/status.h"
#include "models/json_file.h"

namespace eagerpipe {
namespace {

int FloatBytes(const std::string& dtype) {
  if (dtype == "F32") return 4;
  return dtype == "F16" || dtype == "BF16" ? 2 : 0;
}

float WidenHalf(uint16_t bits) {
  // Moved into FP32's fields, the value is 2^112 too small, subnormals included.
  const uint32_t sign = uint32_t{bits & 0x8000U} << 16, rest = uint32_t{bits & 0x7FFFU} << 13;
  if ((bits & 0x7C00U) == 0x7C00U) return std::bit_cast<float>(sign | 0x7F800000U | rest);
  return std::bit_cast<float>(sign | rest) * 0x1p112F;
}

bool IsListOfSizes(const nlohmann::json& entry, const char* key) {
  const auto is_size = [](const nlohmann::json& size) {
    return size.is_number_unsigned() && size.get<int64_t>() >= 0;
  };
  return entry.contains(key) && entry[key].is_array() &&
         std::all_of(entry[key].begin(), entry[key].end(), is_size);
}

absl::StatusOr<StoredTensor> ParseEntry(const nlohmann::json& entry, Bytes data) {
  if (!IsListOfSizes(entry, "shape") || !IsListOfSizes(entry, "data_offsets") ||
      entry["data_offsets"].size() != 2 || !entry.contains("dtype") || !entry["dtype"].is_string()) {
    return Invalid("it needs a dtype, a shape and two data_offsets");
  }
  const auto begin = entry["data_offsets"][0].get<uint64_t>(), end = entry["data_offsets"][1].get<uint64_t>();
  if (begin > end || end > data.size()) {
    return Invalid("bytes %d to %d are outside the file's %d bytes of data; is the file cut short?", begin,
                   end, data.size());
  }
  StoredTensor tensor{entry["dtype"].get<std::string>(), entry["shape"].get<std::vector<int64_t>>(),
                      data.subspan(begin, end - begin)};
  int64_t bytes = FloatBytes(tensor.dtype);
  bool overflow = false;
  for (const int64_t extent : tensor.shape) overflow |= __builtin_mul_overflow(bytes, extent, &bytes);
  if (tensor.IsFloat() && (overflow || bytes != std::ssize(tensor.data))) {
    return Invalid("its shape does not match its %d bytes", tensor.data.size());
  }
  return tensor;
}

}  // namespace

bool StoredTensor::IsFloat() const { return FloatBytes(dtype) != 0; }

void StoredTensor::Read(int64_t first, std::span<float> out) const {
  const Bytes from = data.subspan(first * FloatBytes(dtype));
  if (dtype == "F32") {
    std::memcpy(out.data(), from.data(), out.size_bytes());
  } else if (dtype == "BF16") {
    for (size_t i = 0; i < out.size(); ++i) out[i] = static_cast<float>(ReadAt<BFloat16>(from, 2 * i));
  } else {
    for (size_t i = 0; i < out.size(); ++i) out[i] = WidenHalf(ReadAt<uint16_t>(from, 2 * i));
  }
}

absl::StatusOr<std::map<std::string, StoredTensor>> ParseSafetensors(Bytes file) {
  const uint64_t header_bytes = file.size() < 8 ? 0 : ReadAt<uint64_t>(file, 0);
  if (header_bytes == 0 || header_bytes > kMaxTextFileBytes || header_bytes > file.size() - 8) {
    return Invalid(
        "not a safetensors file: no header fits in its %d bytes (is it a Git LFS pointer, or cut short?)",
        file.size());
  }
  EP_ASSIGN_OR_RETURN(const nlohmann::json header,
                      ParseJsonObject({reinterpret_cast<const char*>(file.data()) + 8, header_bytes}));
  const Bytes data = file.subspan(8 + header_bytes);
  std::map<std::string, StoredTensor> tensors;
  std::vector<std::pair<const std::byte*, size_t>> extents;
  for (const auto& [name, entry] : header.items()) {
    if (name == "__metadata__") continue;
    absl::StatusOr<StoredTensor> tensor = ParseEntry(entry, data);
    EP_RETURN_IF_ERROR(WithContext("tensor " + name, tensor.status()));
    extents.emplace_back(tensor->data.data(), tensor->data.size());
    tensors.emplace(name, *std::move(tensor));
  }
  extents.emplace_back(data.data() + data.size(), 0);
  std::ranges::sort(extents);
  const std::byte* covered = data.data();
  for (const auto& [start, size] : extents) {
    if (start != covered)
      return Invalid("its tensors overlap or leave a gap at data byte %d", covered - data.data());
    covered += size;
  }
  return tensors;
}

}  // namespace eagerpipe
