#include "runtime/state_tensor.h"

#include "absl/strings/str_cat.h"

namespace eagerpipe {

std::string ScalesSuffix(const Grid& grid) {
  return absl::StrCat(".scales.", grid.replicas, "x", grid.tensor);
}

std::vector<StateTensor> StateOf(const Parameters& parameters, const Grid& grid, int rank) {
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
  for (const Parameter& parameter : parameters.owned()) {
    const ParameterSpec& spec = *parameter.spec;
    const auto add = [&](const char* suffix, Kind kind, Tensor own) {
      for (const Piece& piece : parameter.pieces)
        state.push_back({spec.name + suffix, kind, WholeOf(spec), piece.block, spec.is_vector, piece.In(own),
                         parameters.IsDuplicate(parameter), spec.has_token_rows});
    };
    add("", Kind::kMaster, parameter.own.master);
    add(".momentum", Kind::kMomentum, parameter.own.momentum);
    add(".variance", Kind::kVariance, parameter.own.variance);
    add_scales(parameter);
  }
  add_scales(parameters.tied_copy());
  return state;
}

}  // namespace eagerpipe
