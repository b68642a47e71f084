#include "launch/flags/model_options.h"

#include <algorithm>

#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "launch/flags/megatron/shape_options.h"
#include "models/families/registry.h"
#include "models/layers/rope.h"
#include "models/layers/tuning.h"
#include "runtime/base/files.h"
#include "runtime/base/status.h"
#include "runtime/checkpoint/hf_files.h"
#include "runtime/checkpoint/peft_adapter.h"

namespace eagerpipe {
namespace {

absl::StatusOr<ModelSource> UntunedModel(const Settings& settings, const ModelSource* saved) {
  if (!settings.model && saved != nullptr) return *saved;
  if (!settings.model) {
    return Invalid("--model is needed: a Hugging Face folder, a config.json, or one of %s",
                   absl::StrJoin(PresetNames(), ", "));
  }
  if (settings.model == kModelFromFlags) return BuildModel(settings);
  if (const std::filesystem::path path = *settings.model;
      PathExists(path / kAdapterConfigFile) && !PathExists(path / kHfConfigFile))
    return Invalid(
        "--model %s holds only an adapter; give it as --lora-adapter, and its base model as --model",
        *settings.model);
  EP_ASSIGN_OR_RETURN(ModelSource model, FindModel(*settings.model));
  return WithShapeFlags(std::move(model), settings);
}

absl::StatusOr<ModelConfig> WithContextFlags(const Settings& settings, const ModelConfig& model) {
  if (settings.rope_type != "yarn") {
    if (!settings.rotary_scaling_factor && !settings.original_max_position_embeddings) return model;
    return Invalid("--%s needs --rope-type yarn", settings.rotary_scaling_factor
                                                      ? "rotary-scaling-factor"
                                                      : "original-max-position-embeddings");
  }
  if (!settings.rotary_scaling_factor) return Invalid("--rope-type yarn needs --rotary-scaling-factor");
  absl::StatusOr<ModelConfig> scaled =
      WithYarn(model, *settings.rotary_scaling_factor, settings.original_max_position_embeddings);
  EP_RETURN_IF_ERROR(WithContext("--rope-type yarn", scaled.status()));
  return scaled;
}

absl::StatusOr<std::vector<std::string>> NamesIn(const char* flag, const std::optional<std::string>& list) {
  std::vector<std::string> names =
      absl::StrSplit(list.value_or(""), absl::ByAnyChar(",; \t"), absl::SkipEmpty());
  if (list && names.empty()) return Invalid("--%s needs names, between commas", flag);
  return names;
}

// What the flags leave out is taken from `tuning`, which is an adapter's or empty.
absl::StatusOr<Tuning> TuningOfFlags(const Settings& settings, Tuning tuning) {
  const bool has_adapter = tuning.lora_rank > 0;
  tuning.lora_rank = settings.lora_rank.value_or(tuning.lora_rank);
  if (tuning.lora_rank == 0 && (settings.lora_alpha || settings.lora_targets))
    return Invalid("--%s needs --lora-rank", settings.lora_alpha ? "lora-alpha" : "lora-targets");
  tuning.lora_alpha = settings.lora_alpha.value_or(has_adapter ? tuning.lora_alpha : tuning.lora_rank);
  if (settings.lora_targets) {
    EP_ASSIGN_OR_RETURN(tuning.lora_targets, NamesIn("lora-targets", settings.lora_targets));
  }
  EP_ASSIGN_OR_RETURN(tuning.frozen, NamesIn("freeze", settings.freeze));
  return tuning;
}

absl::StatusOr<ModelConfig> WithAdapter(const Settings& settings, const ModelConfig& base) {
  const absl::StatusOr<PeftAdapter> adapter = PeftAdapter::Open(*settings.lora_adapter, base);
  EP_RETURN_IF_ERROR(WithContext("--lora-adapter", adapter.status()));
  const ModelConfig& adapted = adapter->model;
  EP_ASSIGN_OR_RETURN(const Tuning tuning, TuningOfFlags(settings, adapted.tuning));
  EP_ASSIGN_OR_RETURN(const ModelConfig asked, Tuned(base, tuning));
  if (DescribeTuning(asked) == DescribeTuning(adapted)) return adapted;
  return Invalid(
      "--lora-adapter holds %s, but the flags ask for %s; leave out --freeze and the other --lora flags",
      DescribeTuning(adapted), DescribeTuning(asked));
}

absl::StatusOr<ModelConfig> TunedModel(const Settings& settings, const ModelConfig& base,
                                       const ModelSource* saved) {
  if (settings.lora_adapter) return WithAdapter(settings, base);
  EP_ASSIGN_OR_RETURN(const Tuning tuning, TuningOfFlags(settings, {}));
  return Tuned(base, tuning.is_partial() || saved == nullptr ? tuning : saved->config.tuning);
}

std::vector<RopeSpec> RopesOf(const ModelConfig& model) {
  std::vector<RopeSpec> ropes;
  for (int layer = 0; layer < model.layers(); ++layer) {
    if (const RopeSpec* rope = RopeOf(model.SpecOf(layer))) ropes.push_back(*rope);
  }
  return ropes;
}

}  // namespace

absl::StatusOr<ModelSource> ResolveModel(const Settings& settings, const ModelSource* saved) {
  EP_ASSIGN_OR_RETURN(ModelSource model, UntunedModel(settings, saved));
  EP_ASSIGN_OR_RETURN(model.config, WithContextFlags(settings, model.config));
  EP_ASSIGN_OR_RETURN(model.config, TunedModel(settings, model.config, saved));
  return model;
}

absl::Status CheckExportFlags(const Settings& settings, const ModelConfig& model,
                              const std::optional<BaseModel>& base) {
  if (!settings.export_adapter) return absl::OkStatus();
  if (model.tuning.lora_rank == 0)
    return Invalid("--export-adapter needs a model that trains by LoRA; use --export");
  if (const auto source = FindModel(base ? base->folder : "");
      source.ok() && RopesOf(source->config) != RopesOf(model))
    return Invalid(
        "--export-adapter would lose --rope-type yarn, since a PEFT folder has no config.json; use --export");
  return settings.export_dir && CanonicalPath(*settings.export_dir) == CanonicalPath(*settings.export_adapter)
             ? Invalid("--export and --export-adapter need different folders")
             : absl::OkStatus();
}

}  // namespace eagerpipe
