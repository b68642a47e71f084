#pragma once

#include <optional>

#include "absl/status/statusor.h"
#include "launch/flags/settings.h"
#include "models/families/hf_config.h"
#include "runtime/checkpoint/manifest.h"
#include "runtime/data/dataset.h"
#include "runtime/engine/run_spec.h"

// From flags to a run's data.
namespace eagerpipe {

// Those for training and for validation.
absl::StatusOr<std::vector<TokenFile>> OpenTokenFiles(Command command, const Settings& settings);

// For `eval`, every sample of --data-path in order, or of the part that --split holds out for validation.
absl::StatusOr<Dataset> OpenDataset(Command command, const Settings& settings, const ModelSource& model,
                                    const RunSpec& spec);

// From --valid-data-path or the second share of --split, never shuffled. Nothing if there is neither.
absl::StatusOr<std::optional<Dataset>> OpenValidation(const Settings& settings, const ModelSource& model,
                                                      const RunSpec& spec);

// --epochs counts samples, of which the steps up to `start` may have taken another number each.
absl::StatusOr<int64_t> ResolveLastStep(const Settings& settings, const RunSpec& spec, const Dataset& dataset,
                                        const Progress& start);

}  // namespace eagerpipe
