#pragma once

#include <optional>
#include <string>
#include <vector>

#include "models/layers/config.h"

namespace eagerpipe {

// Every family, by the function in its file that gives it.
#define EP_FOR_EACH_FAMILY(APPLY) \
  APPLY(LlamaFamily)              \
  APPLY(MistralFamily)            \
  APPLY(MixtralFamily)            \
  APPLY(Qwen2Family)              \
  APPLY(Qwen2MoeFamily)           \
  APPLY(Qwen3Family)              \
  APPLY(Qwen3MoeFamily)           \
  APPLY(Gemma3Family)             \
  APPLY(MultimodalGemma3Family)   \
  APPLY(Phi3Family)               \
  APPLY(Olmo2Family)              \
  APPLY(Olmo3Family)              \
  APPLY(OlmoeFamily)              \
  APPLY(SmolLm3Family)            \
  APPLY(GraniteFamily)            \
  APPLY(GraniteMoeFamily)         \
  APPLY(Glm4MoeFamily)            \
  APPLY(Gpt2Family)

struct Family;
#define EP_DECLARE_FAMILY(Function) Family Function();
EP_FOR_EACH_FAMILY(EP_DECLARE_FAMILY)
#undef EP_DECLARE_FAMILY

// Null if there is none.
const Family* FindFamily(const std::string& model_type);
std::vector<std::string> ModelTypes();

// `name` ignores case.
std::optional<ModelConfig> FindPreset(const std::string& name);
std::vector<std::string> PresetNames();

}  // namespace eagerpipe
