#include "launch/flags/model_options.h"

#include "absl/strings/str_join.h"
#include "launch/flags/megatron/shape_options.h"
#include "models/families/registry.h"
#include "runtime/base/status.h"

namespace eagerpipe {

absl::StatusOr<ModelSource> ResolveModel(const Settings& settings) {
  if (!settings.model) {
    return Invalid("--model is needed: a Hugging Face folder, a config.json, or one of %s",
                   absl::StrJoin(PresetNames(), ", "));
  }
  if (settings.model == kModelFromFlags) return BuildModel(settings);
  EP_ASSIGN_OR_RETURN(ModelSource model, FindModel(*settings.model));
  return WithShapeFlags(std::move(model), settings);
}

}  // namespace eagerpipe
