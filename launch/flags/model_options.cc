#include "launch/flags/model_options.h"

#include "absl/strings/str_join.h"
#include "models/families/registry.h"
#include "runtime/base/status.h"

namespace eagerpipe {

absl::StatusOr<ModelSource> ResolveModel(const Settings& settings) {
  if (settings.model) return FindModel(*settings.model);
  return Invalid("--model is needed: a Hugging Face folder, a config.json, or one of %s",
                 absl::StrJoin(PresetNames(), ", "));
}

}  // namespace eagerpipe
