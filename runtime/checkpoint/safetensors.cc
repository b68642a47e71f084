#include "runtime/checkpoint/safetensors.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <nlohmann/json.hpp>
#include <numeric>

#include "kernels/device/dtype.h"
#include "runtime/base/json_file.h"
#include "runtime/base/status.h"

namespace eagerpipe {
namespace {

float WidenHalf(uint16_t bits) {
  // Moved into FP32's fields, the value is 2^112 too small, subnormals included.
  const uint32_t sign = uint32_t{bits & 0x8000U} << 16, rest = uint32_t{bits & 0x7FFFU} << 13;
  if ((bits & 0x7C00U) == 0x7C00U) return std::bit_cast<float>(sign | 0x7F800000U | rest);
  return std::bit_cast<float>(sign | rest) * 0x1p112F;
}

uint16_t NarrowToHalf(float value) {
  const uint32_t sign = std::bit_cast<uint32_t>(value) >> 16 & 0x8000U;
  const float size = std::abs(value);
  if (std::isnan(value)) return sign | 0x7E00U;
  if (size >= 65520) return sign | 0x7C00U;
  if (size < 0x1p-14F) return sign | std::lrint(size * 0x1p24F);
  const auto bits = std::bit_cast<uint32_t>(size * 0x1p-112F);
  return sign | (bits + 0xFFFU + (bits >> 13 & 1U)) >> 13;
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

int FloatBytes(const std::string& dtype) {
  if (dtype == "F32") return 4;
  return dtype == "F16" || dtype == "BF16" ? 2 : 0;
}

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

absl::Status MappedTensors::AddFile(const std::filesystem::path& path) {
  EP_ASSIGN_OR_RETURN(files.emplace_back(), MappedFile::Open(path));
  auto added = ParseSafetensors(files.back().bytes());
  EP_RETURN_IF_ERROR(WithContext(path.string(), added.status()));
  tensors.merge(*added);
  if (added->empty()) return absl::OkStatus();
  return Invalid("%s: tensor %s is also in another file", path.string(), added->begin()->first);
}

int64_t TensorHeading::elements() const {
  return std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies());
}

std::string SafetensorsHeader(const std::vector<TensorHeading>& tensors) {
  nlohmann::json header = {{"__metadata__", {{"format", "pt"}}}};  // transformers 4 needs it
  int64_t offset = 0;
  for (const TensorHeading& tensor : tensors) {
    header[tensor.name] = {{"dtype", tensor.dtype},
                           {"shape", tensor.shape},
                           {"data_offsets", {offset, offset + tensor.bytes()}}};
    offset += tensor.bytes();
  }
  std::string text = header.dump();
  const uint64_t length = (text.size() + 7) / 8 * 8;
  text.resize(length, ' ');
  return std::string(reinterpret_cast<const char*>(&length), sizeof(length)) + text;
}

std::string EncodeFloats(std::span<const float> values, const std::string& dtype) {
  if (dtype == "F32") return {reinterpret_cast<const char*>(values.data()), values.size_bytes()};
  const bool is_bf16 = dtype == "BF16";
  std::string bytes(2 * values.size(), '\0');
  for (size_t i = 0; i < values.size(); ++i) {
    const uint16_t bits = is_bf16 ? BFloat16(values[i]).bits : NarrowToHalf(values[i]);
    std::memcpy(&bytes[2 * i], &bits, 2);
  }
  return bytes;
}

}  // namespace eagerpipe
