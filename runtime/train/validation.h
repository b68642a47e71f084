#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <nlohmann/json.hpp>
#include <string>

#include "absl/status/statusor.h"
#include "runtime/train/run.h"

namespace eagerpipe {

// Mean cross-entropies over unmasked targets, the same on every rank.
struct Validation {
  double loss = 0;
  int64_t targets = 0;
  std::map<std::string, double> loss_by_source;  // of a blend, by the names that were typed

  // Sets PREFIXval_loss and, for a blend, PREFIXval_loss_by_source.
  void AddTo(nlohmann::ordered_json& json, const std::string& prefix = "") const;
};

// Gets the number of samples that are done, after each batch.
using ValidationProgress = std::function<void(int64_t)>;

// Collective. Evaluates each of the first `samples` of `data` once, or all of them if it has fewer. It
// overwrites the trainer's batch, and needs `RunSpec::evaluates`. `when` is for the watchdog.
absl::StatusOr<Validation> Validate(Run& run, const Dataset& data, int64_t samples, const std::string& when,
                                    const ValidationProgress& on_batch = nullptr);

}  // namespace eagerpipe
