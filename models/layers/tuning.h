#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "models/layers/config.h"

namespace eagerpipe {

inline constexpr int kMaxLoraRank = 1024;
inline constexpr double kMaxLoraAlpha = 1e6;

inline bool CanBeAdapted(const ParameterSpec& spec) { return spec.is_matmul_weight && !spec.has_token_rows; }

// The model under `tuning`, in place of any that it had. Names are `NamePattern`s, and may leave out their
// first words, as in PEFT. Under LoRA, a frozen name gets no adapter. Refuses a name that fits nothing or a
// part of a fused parameter, and a model in which nothing trains.
absl::StatusOr<ModelConfig> Tuned(const ModelConfig& model, const Tuning& tuning);

// The model with all of its own parameters training.
ModelConfig Untuned(const ModelConfig& model);

// The same for two models of one design in which the same parameters train alike, however they were named.
std::string DescribeTuning(const ModelConfig& model);

}  // namespace eagerpipe
