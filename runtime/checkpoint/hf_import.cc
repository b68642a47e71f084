#include "runtime/checkpoint/hf_import.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <set>

#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "kernels/device/status.h"
#include "models/json_file.h"

namespace eagerpipe {
namespace {

absl::StatusOr<std::set<std::string>> WeightFileNames(const std::filesystem::path& folder) {
  const std::filesystem::path index_path = folder / "model.safetensors.index.json";
  std::error_code ignored;
  if (std::filesystem::exists(folder / "model.safetensors", ignored))
    return std::set<std::string>{"model.safetensors"};
  if (!std::filesystem::exists(index_path, ignored)) {
    return Invalid(
        "%s has no model.safetensors or model.safetensors.index.json. For random weights, pass --model %s",
        folder.string(), (folder / "config.json").string());
  }
  EP_ASSIGN_OR_RETURN(const nlohmann::json index, ReadJsonObject(index_path));
  if (!index.contains("weight_map")) return Invalid("%s has no weight_map", index_path.string());
  std::set<std::string> names;
  for (const nlohmann::json& file : index["weight_map"]) {
    if (!file.is_string() || absl::StrContains(file.get<std::string>(), '/')) {
      return Invalid("%s lists %s, which is not a file name in its folder", index_path.string(), file.dump());
    }
    names.insert(file.get<std::string>());
  }
  return names;
}

}  // namespace

absl::StatusOr<HfWeights> HfWeights::Open(const std::filesystem::path& folder,
                                          const std::vector<ParameterSpec>& table) {
  HfWeights weights;
  EP_ASSIGN_OR_RETURN(const std::set<std::string> names, WeightFileNames(folder));
  for (const std::string& name : names) EP_RETURN_IF_ERROR(weights.AddFile(folder / name));
  EP_RETURN_IF_ERROR(WithContext(folder.string(), weights.CheckAgainst(table)));
  return weights;
}

absl::Status HfWeights::AddFile(const std::filesystem::path& path) {
  EP_ASSIGN_OR_RETURN(files_.emplace_back(), MappedFile::Open(path));
  auto tensors = ParseSafetensors(files_.back().bytes());
  EP_RETURN_IF_ERROR(WithContext(path.string(), tensors.status()));
  tensors_.merge(*tensors);
  if (tensors->empty()) return absl::OkStatus();
  return Invalid("%s: tensor %s is also in another file", path.string(), tensors->begin()->first);
}

absl::Status HfWeights::CheckAgainst(const std::vector<ParameterSpec>& table) const {
  std::set<std::string> used;
  for (const ParameterSpec& spec : table) {
    for (const HfPart& part : spec.parts) {
      const auto found = tensors_.find(part.name);
      if (found == tensors_.end() && spec.is_tied_copy) continue;
      if (found == tensors_.end()) return Invalid("config.json needs tensor %s, which is missing", part.name);
      const StoredTensor& tensor = found->second;
      const auto shape = HfShape(spec, part);
      if (tensor.shape != shape) {
        return Invalid("tensor %s has shape [%s], but config.json needs [%s]", part.name,
                       absl::StrJoin(tensor.shape, ", "), absl::StrJoin(shape, ", "));
      }
      if (!tensor.IsFloat())
        return Invalid("tensor %s is %s; only F32, F16 and BF16 are supported", part.name, tensor.dtype);
      if (spec.is_tied_copy && !std::ranges::equal(tensor.data, tensors_.at(table[0].parts[0].name).data)) {
        return Invalid("tensor %s differs from the embedding, but tie_word_embeddings is true", part.name);
      }
      used.insert(part.name);
    }
  }
  for (const auto& [name, tensor] : tensors_) {
    const bool is_derived = absl::EndsWith(name, "rotary_emb.inv_freq");  // old files store this buffer
    if (!used.contains(name) && !is_derived)
      return Invalid("tensor %s has no place in the model of config.json", name);
  }
  return absl::OkStatus();
}

void HfWeights::Load(const Parameter& parameter, HostCopier& copier) const {
  const int64_t cols = parameter.spec->is_vector ? 1 : parameter.spec->cols;
  const Tensor master{parameter.master.data, DType::kF32, parameter.master.size() / cols, cols};
  int64_t row = 0;
  for (const HfPart& part : parameter.spec->parts) {
    const StoredTensor& tensor = tensors_.at(part.name);
    copier.Upload(master.Rows(row, part.rows), [&](int64_t first, std::span<float> values) {
      if (!part.transposed) return tensor.Read(first, values);
      for (int64_t i = first; i < first + std::ssize(values); ++i)
        tensor.Read(i % cols * part.rows + i / cols, values.subspan(i - first, 1));
    });
    row += part.rows;
  }
}

std::function<absl::Status(const Parameters&, HostCopier&)> HfLoader(
    const std::filesystem::path& folder, const std::vector<ParameterSpec>& table) {
  return [folder, &table](const Parameters& parameters, HostCopier& copier) {
    EP_ASSIGN_OR_RETURN(const HfWeights weights, HfWeights::Open(folder, table));
    for (const Parameter& parameter : parameters.owned()) weights.Load(parameter, copier);
    return absl::OkStatus();
  };
}

}  // namespace eagerpipe
