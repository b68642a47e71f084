#include "runtime/checkpoint/hf_import.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <set>

#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "models/layers/tuning.h"
#include "runtime/base/json_file.h"
#include "runtime/base/shell_quote.h"
#include "runtime/base/status.h"
#include "runtime/checkpoint/hf_files.h"
#include "runtime/checkpoint/hf_names.h"
#include "runtime/checkpoint/new_rows.h"
#include "runtime/checkpoint/regions.h"

namespace eagerpipe {

absl::StatusOr<std::set<std::string>> WeightFileNames(const std::filesystem::path& folder) {
  const std::filesystem::path index_path = folder / kHfIndexFile;
  std::error_code ignored;
  if (std::filesystem::exists(folder / kHfWeightsFile, ignored)) return std::set<std::string>{kHfWeightsFile};
  if (!std::filesystem::exists(index_path, ignored)) {
    return Invalid(
        "%s has no model.safetensors or model.safetensors.index.json. For random weights, pass --model %s",
        folder.string(), ShellQuoted(folder / kHfConfigFile));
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

namespace {

// `wanted` lies inside `held`, the region that `stored` is.
void UploadRegion(Tensor to, const Region& wanted, const StoredTensor& stored, const Region& held,
                  HostCopier& copier) {
  copier.Upload(to, [&](int64_t first, std::span<float> values) {
    for (int64_t done = 0, count = 0; done < std::ssize(values); done += count) {
      const int64_t row = (first + done) / wanted.cols, col = (first + done) % wanted.cols;
      count = std::min(wanted.cols - col, std::ssize(values) - done);
      stored.Read(held.IndexOf(wanted.first_row + row, wanted.first_col + col), values.subspan(done, count));
    }
  });
}

}  // namespace

std::vector<float> Transposed(std::span<const float> matrix, int64_t rows) {
  constexpr int64_t kBand = 16;  // rows read together, which fill a cache line of the result
  const int64_t cols = std::ssize(matrix) / rows;
  std::vector<float> result(matrix.size());
  for (int64_t band = 0; band < rows; band += kBand) {
    for (int64_t col = 0; col < cols; ++col) {
      for (int64_t row = band; row < std::min(band + kBand, rows); ++row)
        result[col * rows + row] = matrix[row * cols + col];
    }
  }
  return result;
}

absl::StatusOr<HfWeights> HfWeights::Open(const std::filesystem::path& folder, const ModelConfig& model) {
  HfWeights weights;
  weights.naming_ = model.naming;
  EP_ASSIGN_OR_RETURN(const std::set<std::string> names, WeightFileNames(folder));
  for (const std::string& name : names) EP_RETURN_IF_ERROR(weights.stored_.AddFile(folder / name));
  const std::vector<ParameterSpec> table = ParameterTable(Untuned(model));
  weights.FindTiedEmbedding(table);
  EP_RETURN_IF_ERROR(WithContext(folder.string(), weights.CheckAgainst(table)));
  return weights;
}

absl::StatusOr<HfWeights> HfWeights::OfAdapters(MappedTensors stored, const ModelConfig& model) {
  HfWeights weights;
  weights.naming_.other_prefixes = model.naming.other_prefixes;
  weights.stored_ = std::move(stored);
  weights.holds_adapters_ = true;
  EP_RETURN_IF_ERROR(weights.CheckAgainst(ParameterTable(model)));
  return weights;
}

// safetensors keeps one name of a shared tensor, which may be the head's. It then gets the embedding's, spelt
// as the folder spells the next parameter's.
void HfWeights::FindTiedEmbedding(const std::vector<ParameterSpec>& table) {
  auto& tensors = stored_.tensors;
  for (const ParameterSpec& alias : table) {
    if (!alias.alias_of) continue;
    const std::string& embedding = table[*alias.alias_of].parts[0].name;
    const auto head = FindHfTensor(naming_, tensors, alias.parts[0].name);
    if (head == tensors.end() || FindHfTensor(naming_, tensors, embedding) != tensors.end()) continue;
    const std::vector<std::string> next = SpellingsOf(naming_, table[*alias.alias_of + 1].parts[0].name);
    const auto used =
        std::ranges::find_if(next, [&](const std::string& name) { return tensors.contains(name); });
    if (used == next.end()) continue;
    auto renamed = tensors.extract(head);
    renamed.key() = SpellingsOf(naming_, embedding)[used - next.begin()];
    tensors.insert(std::move(renamed));
  }
}

absl::Status HfWeights::CheckAgainst(const std::vector<ParameterSpec>& table) const {
  const char* config = holds_adapters_ ? "the model" : kHfConfigFile;
  std::set<std::string> used;
  for (const ParameterSpec& spec : table) {
    if (spec.adapts.has_value() != holds_adapters_) continue;
    for (const HfPart& part : spec.parts) {
      const auto found = FindHfTensor(naming_, stored_.tensors, part.name);
      if (found == stored_.tensors.end() && spec.alias_of) continue;
      if (found == stored_.tensors.end())
        return Invalid("%s needs tensor %s, which is missing", config, part.name);
      const StoredTensor& tensor = found->second;
      const std::vector<int64_t> shape = HfShape(spec, part);
      if (tensor.shape != shape) {
        return Invalid("tensor %s has shape [%s], but %s needs [%s]", part.name,
                       absl::StrJoin(tensor.shape, ", "), config, absl::StrJoin(shape, ", "));
      }
      if (!tensor.IsFloat())
        return Invalid("tensor %s is %s; only F32, F16 and BF16 are supported", part.name, tensor.dtype);
      if (spec.alias_of && !std::ranges::equal(tensor.data, TensorOf(table[*spec.alias_of].parts[0]).data)) {
        return Invalid("tensor %s differs from the embedding, but tie_word_embeddings is true", part.name);
      }
      used.insert(found->first);
    }
  }
  for (const auto& [name, tensor] : stored_.tensors) {
    if (used.contains(name) || IsDerivedBuffer(naming_, name)) continue;
    if (holds_adapters_) return Invalid("tensor %s is no adapter of a matrix in this model's blocks", name);
    if (!IsPassedThrough(naming_, name))
      return Invalid("tensor %s has no place in the model of config.json", name);
    if (!tensor.IsFloat())
      return Invalid("tensor %s is %s; only F32, F16 and BF16 are supported", name, tensor.dtype);
  }
  return absl::OkStatus();
}

const StoredTensor* HfWeights::Find(const std::string& name) const {
  const auto found = FindHfTensor(naming_, stored_.tensors, name);
  return found != stored_.tensors.end() ? &found->second : nullptr;
}

std::vector<float> HfWeights::Read(const HfPart& part) const {
  const StoredTensor& stored = TensorOf(part);
  std::vector<float> values(stored.data.size() / FloatBytes(stored.dtype));
  stored.Read(0, values);
  return part.transposed ? Transposed(values, stored.shape[0]) : std::move(values);
}

void HfWeights::Load(const Parameters& parameters, HostCopier& copier) const {
  for (const Parameter& parameter : parameters.held()) {
    if (parameter.spec->adapts.has_value() == holds_adapters_) Load(parameter, copier);
  }
}

void HfWeights::Load(const Parameter& parameter, HostCopier& copier) const {
  const ParameterSpec& spec = *parameter.source;
  std::vector<Region> parts = RegionsOfParts(spec);
  const StoredTensor& first = TensorOf(spec.parts[0]);
  if (spec.has_token_rows) parts[0].rows = first.shape[0];
  const auto mean_row = [&] {
    return MeanRow(parts[0].rows, spec.cols,
                   [&](int64_t row, std::span<float> values) { first.Read(row * spec.cols, values); });
  };
  for (const LocalRegion& local : parameter.own_regions) {
    if (spec.has_token_rows)
      FillNewRows(local.In(parameter.own.master), local.region, parts[0].rows, mean_row, copier);
    for (size_t i = 0; i < parts.size(); ++i) {
      const Region both = Overlap(local.region, parts[i]);
      if (both.size() == 0) continue;
      const Tensor to =
          local.In(parameter.own.master).Rows(both.first_row - local.region.first_row, both.rows);
      if (spec.parts[i].transposed) {
        std::vector<float> values(both.size());
        CopyOverlap(values, both, Read(spec.parts[i]), parts[i]);
        copier.Upload(to, values);
      } else {
        UploadRegion(to, both, TensorOf(spec.parts[i]), parts[i], copier);
      }
    }
  }
}

std::map<std::string, std::string> HfWeights::Dtypes() const {
  std::map<std::string, std::string> dtypes;
  for (const auto& [name, tensor] : stored_.tensors) {
    if (!IsDerivedBuffer(naming_, name) && !IsPassedThrough(naming_, name)) dtypes[name] = tensor.dtype;
  }
  return dtypes;
}

MappedTensors HfWeights::PassedThrough() const {
  MappedTensors passed = stored_;
  std::erase_if(passed.tensors, [&](const auto& tensor) { return !IsPassedThrough(naming_, tensor.first); });
  return passed.tensors.empty() ? MappedTensors() : passed;
}

WeightLoader HfLoader(const std::filesystem::path& folder, const ModelConfig& config) {
  return [folder, config](const Parameters& parameters, HostCopier& copier) {
    EP_ASSIGN_OR_RETURN(const HfWeights weights, HfWeights::Open(folder, config));
    weights.Load(parameters, copier);
    return absl::OkStatus();
  };
}

}  // namespace eagerpipe
