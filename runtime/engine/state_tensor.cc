#include "runtime/engine/state_tensor.h"

#include "absl/strings/str_cat.h"

namespace eagerpipe {

std::string ScalesSuffix(const Grid& grid) {
  return absl::StrCat(".scales.", grid.dp_size, "x", grid.tp_size);
}

std::vector<StateTensor> StateOf(const Parameters& parameters, const OptimizerState& optimizer,
                                 const Grid& grid, int rank) {
  using Kind = StateTensor::Kind;
  std::vector<StateTensor> state;
  const auto add_scales = [&](const Parameter& parameter) {
    if (parameter.scales.empty()) return;
    const Members stage = grid.StageGroupOf(rank);  // a row for each
    const int64_t cols = parameter.scales.cols;
    state.push_back({parameter.spec->name + ScalesSuffix(grid),
                     Kind::kScales,
                     {0, stage.count, 0, cols},
                     {stage.IndexOf(rank), 1, 0, cols},
                     false,
                     parameter.scales,
                     false});
  };
  for (const Parameter& parameter : parameters.held()) {
    const ParameterSpec& spec = *parameter.spec;
    const auto add = [&](const std::string& suffix, Kind kind, Tensor own) {
      for (const LocalRegion& local : parameter.own_regions)
        state.push_back({spec.name + suffix, kind, WholeOf(spec), local.region, spec.is_vector, local.In(own),
                         parameters.IsDuplicate(parameter), spec.has_token_rows});
    };
    if (spec.trains) add("", Kind::kMaster, parameter.own.master);
    if (parameter.is_updated) {
      for (const auto& [name, tensor] : optimizer.NamedOf(parameter))
        add("." + name, Kind::kOptimizer, tensor);
    }
    add_scales(parameter);
  }
  add_scales(parameters.alias());
  return state;
}

}  // namespace eagerpipe
