#include "launch/flags/megatron/shape_options.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "kernels/device/tensor.h"
#include "launch/flags/flag_table.h"
#include "models/families/megatron_models.h"
#include "runtime/base/json_file.h"
#include "runtime/base/status.h"
#include "runtime/checkpoint/hf_files.h"
#include "runtime/data/vocabulary.h"

namespace eagerpipe {
namespace {

std::optional<FlagValue> ValueInShape(const Flag& flag, const MegatronShape& shape) {
  Settings settings;
  static_cast<MegatronShape&>(settings) = shape;
  return flag.Get(settings);
}

// What `model` has in place of each member of `asked` that it does not have, as flags.
std::vector<std::string> ShapeDifferences(const ModelConfig& model, const MegatronShape& asked) {
  const MegatronShape actual = ShapeOf(model, asked);
  std::vector<std::string> differences;
  for (const Flag& flag : ShapeFlags()) {
    const std::optional<FlagValue> wanted = ValueInShape(flag, asked), found = ValueInShape(flag, actual);
    if (!wanted || wanted == found) continue;
    differences.push_back(
        !flag.IsSwitch() ? absl::StrFormat("--%s %s (not %s)", flag.name, ToString(*found), ToString(*wanted))
                         : absl::StrCat(std::get<bool>(*found) ? "--" : "no --", flag.name));
  }
  return differences;
}

absl::StatusOr<int64_t> TokensOfTokenizer(const Settings& settings) {
  if (settings.vocab_file) {
    EP_ASSIGN_OR_RETURN(const nlohmann::json tokens, ReadJsonObject(*settings.vocab_file));
    return std::ssize(tokens);
  }
  const absl::StatusOr<ModelSource> model = FindModel(*settings.tokenizer_model);
  const std::filesystem::path folder =
      model.ok() && model->folder ? model->folder->string() : *settings.tokenizer_model;
  EP_ASSIGN_OR_RETURN(const Vocabulary vocabulary, Vocabulary::Read(folder / kHfTokenizerFile));
  return vocabulary.size();
}

}  // namespace

bool HasShapeFlags(const Settings& settings) {
  return std::ranges::any_of(ShapeFlags(), [&](const Flag& flag) { return flag.Get(settings).has_value(); });
}

absl::Status CompleteShape(Settings& settings) {
  if (!settings.max_position_embeddings) settings.max_position_embeddings = settings.seq_length;
  if (settings.vocab_file || settings.tokenizer_model) {
    const absl::StatusOr<int64_t> tokens = TokensOfTokenizer(settings);
    if (!tokens.ok()) {
      return Invalid("--%s: %s; without it, give --vocab-size",
                     settings.vocab_file ? "vocab-file" : "tokenizer-model", tokens.status().message());
    }
    settings.vocab_size = static_cast<int>(*tokens);
    settings.given.insert("vocab-size");
  }
  if (settings.vocab_size && !settings.padded_vocab_size) {
    const int multiple =
        settings.make_vocab_size_divisible_by.value_or(128) * settings.tensor_parallel_size.value_or(1);
    settings.padded_vocab_size = static_cast<int>(CeilDiv(*settings.vocab_size, multiple) * multiple);
  }
  std::vector<std::string> missing;
  for (const auto& [name, size] : {std::pair("--num-layers", settings.num_layers),
                                   {"--hidden-size", settings.hidden_size},
                                   {"--num-attention-heads", settings.num_attention_heads},
                                   {"--max-position-embeddings", settings.max_position_embeddings},
                                   {"--vocab-size", settings.padded_vocab_size}}) {
    if (!size) missing.emplace_back(name);
  }
  if (missing.empty()) return absl::OkStatus();
  return Invalid("without --model, the model's shape also needs %s", absl::StrJoin(missing, ", "));
}

absl::StatusOr<ModelSource> BuildModel(const MegatronShape& shape) {
  EP_ASSIGN_OR_RETURN(const MegatronShape asked, WithMegatronDefaults(shape));
  EP_ASSIGN_OR_RETURN(const std::vector<ModelConfig> models, ModelsNear(asked));
  const ModelConfig& nearest = *std::ranges::min_element(
      models, {}, [&](const ModelConfig& model) { return ShapeDifferences(model, asked).size(); });
  const std::vector<std::string> differences = ShapeDifferences(nearest, asked);
  if (differences.empty()) return ModelSource{.config = nearest};
  return Invalid("no family of models has this shape; the nearest is %s, with %s", nearest.family,
                 absl::StrJoin(differences, ", "));
}

absl::StatusOr<ModelSource> WithShapeFlags(ModelSource model, const Settings& settings) {
  if (!HasShapeFlags(settings)) return model;
  const std::vector<std::string> differences = ShapeDifferences(model.config, settings);
  if (!differences.empty())
    return Invalid("--model %s disagrees with the flags: it has %s", *settings.model,
                   absl::StrJoin(differences, ", "));
  if (settings.init_method_std && !model.folder) {
    EP_ASSIGN_OR_RETURN(model.config,
                        WithKeys(model.config, {{"initializer_range", *settings.init_method_std}}));
  }
  return model;
}

}  // namespace eagerpipe
