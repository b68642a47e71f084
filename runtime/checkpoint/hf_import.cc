#include "runtime/checkpoint/hf_import.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <set>

#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "kernels/device/status.h"
#include "models/json_file.h"
#include "runtime/checkpoint/blocks.h"
#include "runtime/checkpoint/hf_files.h"
#include "runtime/checkpoint/new_rows.h"
#include "runtime/shell_quote.h"

namespace eagerpipe {
namespace {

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

// Older files store RoPE's frequencies and GPT-2's causal mask, which follow from the config.
bool IsDerivedBuffer(const std::string& name) {
  return name.ends_with("rotary_emb.inv_freq") || name.ends_with(".attn.bias") ||
         name.ends_with(".attn.masked_bias");
}

// `wanted` lies inside `held`, the block that `stored` is.
void UploadBlock(Tensor to, const Block& wanted, const StoredTensor& stored, const Block& held,
                 HostCopier& copier) {
  copier.Upload(to, [&](int64_t first, std::span<float> values) {
    for (int64_t done = 0, count = 0; done < std::ssize(values); done += count) {
      const int64_t row = (first + done) / wanted.cols, col = (first + done) % wanted.cols;
      count = std::min(wanted.cols - col, std::ssize(values) - done);
      stored.Read(held.IndexOf(wanted.first_row + row, wanted.first_col + col), values.subspan(done, count));
    }
  });
}

void UploadTransposed(Tensor to, const Block& wanted, const StoredTensor& stored, const Block& held,
                      HostCopier& copier) {
  std::vector<float> all(held.size()), values(wanted.size());
  stored.Read(0, all);
  CopyOverlap(values, wanted, Transposed(all, held.cols), held);
  copier.Upload(to, values);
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

absl::StatusOr<HfWeights> HfWeights::Open(const std::filesystem::path& folder,
                                          const std::vector<ParameterSpec>& table) {
  HfWeights weights;
  EP_ASSIGN_OR_RETURN(const std::set<std::string> names, WeightFileNames(folder));
  for (const std::string& name : names) EP_RETURN_IF_ERROR(weights.AddFile(folder / name));
  weights.FindTiedEmbedding(table);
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

// safetensors keeps one name of a shared tensor, which may be the head's.
void HfWeights::FindTiedEmbedding(const std::vector<ParameterSpec>& table) {
  const std::string &embedding = table[0].parts[0].name, &neighbour = table[1].parts[0].name;
  if (!table.back().is_tied_copy || FindHfTensor(tensors_, embedding) != tensors_.end()) return;
  auto head = tensors_.extract(table.back().parts[0].name);
  const auto found = FindHfTensor(tensors_, neighbour);
  if (head.empty() || found == tensors_.end()) return;
  head.key() = embedding.substr(neighbour.size() - found->first.size());  // with a prefix if that has one
  tensors_.insert(std::move(head));
}

absl::Status HfWeights::CheckAgainst(const std::vector<ParameterSpec>& table) const {
  std::set<std::string> used;
  for (const ParameterSpec& spec : table) {
    for (const HfPart& part : spec.parts) {
      const auto found = FindHfTensor(tensors_, part.name);
      if (found == tensors_.end() && spec.is_tied_copy) continue;
      if (found == tensors_.end()) return Invalid("config.json needs tensor %s, which is missing", part.name);
      const StoredTensor& tensor = found->second;
      const std::vector<int64_t> shape = HfShape(spec, part);
      if (tensor.shape != shape) {
        return Invalid("tensor %s has shape [%s], but config.json needs [%s]", part.name,
                       absl::StrJoin(tensor.shape, ", "), absl::StrJoin(shape, ", "));
      }
      if (!tensor.IsFloat())
        return Invalid("tensor %s is %s; only F32, F16 and BF16 are supported", part.name, tensor.dtype);
      if (spec.is_tied_copy && !std::ranges::equal(tensor.data, TensorOf(table[0].parts[0]).data)) {
        return Invalid("tensor %s differs from the embedding, but tie_word_embeddings is true", part.name);
      }
      used.insert(found->first);
    }
  }
  for (const auto& [name, tensor] : tensors_) {
    if (!used.contains(name) && !IsDerivedBuffer(name))
      return Invalid("tensor %s has no place in the model of config.json", name);
  }
  return absl::OkStatus();
}

const StoredTensor& HfWeights::TensorOf(const HfPart& part) const {
  return FindHfTensor(tensors_, part.name)->second;
}

void HfWeights::Load(const Parameter& parameter, HostCopier& copier) const {
  const ParameterSpec& spec = *parameter.spec;
  std::vector<Block> parts = BlocksOfParts(spec);
  const StoredTensor& first = TensorOf(spec.parts[0]);
  if (spec.has_token_rows) parts[0].rows = first.shape[0];
  const auto mean_row = [&] {
    return MeanRow(parts[0].rows, spec.cols,
                   [&](int64_t row, std::span<float> values) { first.Read(row * spec.cols, values); });
  };
  for (const Piece& piece : parameter.pieces) {
    if (spec.has_token_rows)
      FillNewRows(piece.In(parameter.own.master), piece.block, parts[0].rows, mean_row, copier);
    for (size_t i = 0; i < parts.size(); ++i) {
      const Block both = Overlap(piece.block, parts[i]);
      if (both.size() == 0) continue;
      const Tensor to =
          piece.In(parameter.own.master).Rows(both.first_row - piece.block.first_row, both.rows);
      (spec.parts[i].transposed ? UploadTransposed : UploadBlock)(to, both, TensorOf(spec.parts[i]), parts[i],
                                                                  copier);
    }
  }
}

std::map<std::string, std::string> HfWeights::Dtypes() const {
  std::map<std::string, std::string> dtypes;
  for (const auto& [name, tensor] : tensors_) {
    if (!IsDerivedBuffer(name)) dtypes[name] = tensor.dtype;
  }
  return dtypes;
}

std::function<absl::Status(const Parameters&, HostCopier&)> HfLoader(const std::filesystem::path& folder,
                                                                     const ModelConfig& config) {
  return [folder, config](const Parameters& parameters, HostCopier& copier) {
    EP_ASSIGN_OR_RETURN(const HfWeights weights, HfWeights::Open(folder, ParameterTable(config)));
    for (const Parameter& parameter : parameters.owned()) weights.Load(parameter, copier);
    return absl::OkStatus();
  };
}

}  // namespace eagerpipe
