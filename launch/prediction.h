#pragma once

#include <optional>

#include "absl/status/statusor.h"
#include "launch/settings.h"
#include "runtime/layout.h"

namespace eagerpipe {

// A plan and its simulation. With --costs alone there is no model, and so no `spec` or `layout`.
struct Prediction {
  Schedule schedule;
  Plan plan;
  Timeline timeline;
  std::optional<RunSpec> spec;
  std::optional<Layout> layout;
  absl::Status fits;
  std::string assumptions;  // of a data sheet's costs

  // These need a model.
  double TokensPerSecond() const {
    return static_cast<double>(spec->tokens_per_step()) * 1e3 / timeline.step;
  }
  int64_t FullestArenaBytes() const;
};

// What `eagerpipe plan` is asked. Saying why a layout does not fit takes longer than finding that it does
// not.
absl::StatusOr<Prediction> Predict(const Settings& settings, bool explain_misfit);

}  // namespace eagerpipe
