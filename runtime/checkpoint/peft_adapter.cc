#include "runtime/checkpoint/peft_adapter.h"

#include <algorithm>
#include <map>
#include <nlohmann/json.hpp>
#include <set>

#include "absl/strings/strip.h"
#include "models/layers/tuning.h"
#include "models/params/names.h"
#include "runtime/base/files.h"
#include "runtime/base/json_file.h"
#include "runtime/base/status.h"
#include "runtime/checkpoint/hf_files.h"
#include "runtime/checkpoint/hf_names.h"

namespace eagerpipe {
namespace {

constexpr const char* kTensorPrefix = "base_model.model.";

std::string LoadedName(const HfNaming& naming, const std::string& name) {
  return SpellingsOf(naming, name)[naming.loaded_spelling];
}

// The modules whose weight `is_adapted`. With `shortens`, those that end in one word go by that word, if all
// of them are.
std::vector<std::string> TargetNames(const ModelConfig& model, bool shortens,
                                     const std::function<bool(const HfPart&)>& is_adapted) {
  std::map<std::string, std::vector<std::string>> adapted;  // by last word
  std::set<std::string> incomplete;
  for (const ParameterSpec& spec : ParameterTable(model)) {
    for (const HfPart& part : spec.parts) {
      const std::string module = ParentOf(part.name), word = module.substr(module.rfind('.') + 1);
      // A routed expert shares its word, and has no adapter.
      const bool has_adapter = CanBeAdapted(spec) && is_adapted(part);
      if (has_adapter) adapted[word].push_back(module);
      if (!has_adapter || !shortens) incomplete.insert(word);
    }
  }
  std::vector<std::string> names;
  for (auto& [word, modules] : adapted) {
    if (!incomplete.contains(word)) modules = {word};
    names.insert(names.end(), modules.begin(), modules.end());
  }
  return names;
}

// PEFT writes every key that it knows, and one that is off is null, false or empty.
bool ChangesTheArithmetic(const std::string& key, const nlohmann::json& value) {
  static const std::set<std::string> harmless = {"auto_mapping",
                                                 "base_model_name_or_path",
                                                 "ensure_weight_tying",
                                                 "exclude_modules",
                                                 "fan_in_fan_out",
                                                 "inference_mode",
                                                 "layers_pattern",
                                                 "layers_to_transform",
                                                 "lora_alpha",
                                                 "lora_dropout",
                                                 "megatron_core",
                                                 "peft_version",
                                                 "qalora_group_size",
                                                 "r",
                                                 "revision",
                                                 "runtime_config",
                                                 "target_modules",
                                                 "task_type",
                                                 "use_rslora"};
  if (key == "peft_type") return value != "LORA";
  if (key == "bias") return value != "none";
  // PiSSA, OLoRA, LoftQ and their like also change the base model's weights.
  if (key == "init_lora_weights")
    return value.is_string() && value != "gaussian" && value != "orthogonal" && value != "eva";
  return !harmless.contains(key) && key != "eva_config" && !value.empty() && value != false;
}

absl::StatusOr<Tuning> ReadTuning(const nlohmann::json& config) {
  for (const auto& [key, value] : config.items()) {
    if (ChangesTheArithmetic(key, value))
      return Invalid("%s is %s; only plain LoRA is supported. If that key changes nothing, remove it", key,
                     value.dump());
  }
  const nlohmann::json rank = config.value("r", nlohmann::json(8)),
                       alpha = config.value("lora_alpha", nlohmann::json(8)),
                       stabilized = config.value("use_rslora", nlohmann::json(false));
  if (!rank.is_number_integer() || rank < 1 || rank > kMaxLoraRank)
    return Invalid("r is %s, not a whole number from 1 to %d", rank.dump(), kMaxLoraRank);
  if (!alpha.is_number() || alpha <= 0 || alpha > kMaxLoraAlpha)
    return Invalid("lora_alpha is %s, not a positive number of at most %g", alpha.dump(), kMaxLoraAlpha);
  if (!stabilized.is_boolean()) return Invalid("use_rslora is %s, not true or false", stabilized.dump());
  return Tuning{rank.get<int>(), alpha.get<double>(), stabilized.get<bool>()};
}

}  // namespace

absl::StatusOr<PeftAdapter> PeftAdapter::Open(const std::filesystem::path& folder, const ModelConfig& base) {
  for (const char* name : {kAdapterConfigFile, kAdapterWeightsFile}) {
    if (!PathExists(folder / name))
      return Invalid("%s is not a PEFT folder: it has no %s", folder.string(), name);
  }
  EP_ASSIGN_OR_RETURN(const nlohmann::json config, ReadJsonObject(folder / kAdapterConfigFile));
  absl::StatusOr<Tuning> tuning = ReadTuning(config);
  EP_RETURN_IF_ERROR(WithContext((folder / kAdapterConfigFile).string(), tuning.status()));

  MappedTensors stored;
  EP_RETURN_IF_ERROR(stored.AddFile(folder / kAdapterWeightsFile));
  for (const auto& [name, tensor] : std::exchange(stored.tensors, {}))
    stored.tensors.emplace(absl::StripPrefix(name, kTensorPrefix), tensor);
  tuning->lora_targets = TargetNames(base, /*shortens=*/true, [&](const HfPart& part) {
    return FindHfTensor(base.naming, stored.tensors, AdapterName(part, 'A')) != stored.tensors.end();
  });
  if (tuning->lora_targets.empty())
    return Invalid("%s adapts no matrix of this model's blocks", folder.string());
  EP_ASSIGN_OR_RETURN(ModelConfig model, Tuned(base, *tuning));
  absl::StatusOr<HfWeights> weights = HfWeights::OfAdapters(std::move(stored), model);
  EP_RETURN_IF_ERROR(WithContext(folder.string() + " does not fit this model", weights.status()));
  const nlohmann::json dropout = config.value("lora_dropout", nlohmann::json(0));
  model.has_dropout |= dropout.is_number() && dropout > 0;
  return PeftAdapter{std::move(model), *std::move(weights)};
}

WeightLoader PeftLoader(const std::filesystem::path& folder, const ModelConfig& base) {
  return [folder, base](const Parameters& parameters, HostCopier& copier) {
    EP_ASSIGN_OR_RETURN(const PeftAdapter adapter, PeftAdapter::Open(folder, base));
    if (DescribeTuning(adapter.model) != DescribeTuning(base))
      return Invalid("%s changed while the run started", folder.string());
    adapter.weights.Load(parameters, copier);
    return absl::OkStatus();
  };
}

std::string PeftTensorName(const HfNaming& naming, const HfPart& part) {
  return kTensorPrefix + LoadedName(naming, part.name);
}

std::string PeftConfigText(const ModelConfig& model, const std::string& base_name) {
  std::set<std::string> parts;
  bool is_transposed = false;
  for (const ParameterSpec& spec : ParameterTable(model)) {
    for (const HfPart& part : spec.parts) parts.insert(part.name);
    is_transposed |= spec.parts[0].transposed;
  }
  // A last word would also name the modules of a vision tower.
  std::vector<std::string> targets =
      TargetNames(model, model.naming.passed_prefixes.empty(),
                  [&](const HfPart& part) { return parts.contains(AdapterName(part, 'A')); });
  for (std::string& target : targets) {
    if (target.find('.') != std::string::npos) target = LoadedName(model.naming, target);
  }
  const Tuning& tuning = model.tuning;
  const auto whole_alpha = static_cast<int64_t>(tuning.lora_alpha);  // which some readers insist on
  using Json = nlohmann::ordered_json;
  return JsonText(
      {{"peft_type", "LORA"},
       {"task_type", "CAUSAL_LM"},
       {"base_model_name_or_path", base_name},
       {"r", tuning.lora_rank},
       {"lora_alpha",
        static_cast<double>(whole_alpha) == tuning.lora_alpha ? Json(whole_alpha) : Json(tuning.lora_alpha)},
       {"use_rslora", tuning.rank_stabilized},
       {"target_modules", targets},
       {"fan_in_fan_out", is_transposed},
       {"lora_dropout", 0.0},
       {"bias", "none"},
       {"inference_mode", true}},
      2);
}

}  // namespace eagerpipe
