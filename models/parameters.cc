#include "models/parameters.h"

#include <glog/logging.h>
#include <xxhash.h>

#include <algorithm>
#include <utility>

namespace eagerpipe {
namespace {

Tensor AllocateLike(Arena& arena, DType dtype, const Parameter& parameter) {
  return arena.Allocate(dtype, parameter.spec->stored_rows, parameter.spec->cols);
}

}  // namespace

Parameters::Parameters(const std::vector<ParameterSpec>& table, const std::function<bool(int)>& holds_layer) {
  for (int index = 0; index < std::ssize(table); ++index) {
    const ParameterSpec& spec = table[index];
    if (!holds_layer(spec.layer) && !(spec.is_tied_copy && holds_layer(0))) continue;
    (spec.is_tied_copy ? tied_copy_ : owned_.emplace_back()) = {{}, &spec, index};
  }
}

void Parameters::AllocateWeights(Arena& arena, DType dtype) {
  for (Parameter& parameter : owned_) {
    parameter.weight = AllocateLike(arena, dtype, parameter);
    parameter.grad = AllocateLike(arena, DType::kF32, parameter);
  }
  if (tied_copy_.spec == nullptr) return;
  tied_copy_.weight = owns_tied_weight() ? owned_[0].weight : AllocateLike(arena, dtype, tied_copy_);
  tied_copy_.grad = AllocateLike(arena, DType::kF32, tied_copy_);
}

void Parameters::AllocateOptimizerState(Arena& arena) {
  for (Parameter& parameter : owned_) {
    const bool is_fp32 = parameter.weight.dtype == DType::kF32;
    parameter.master = is_fp32 ? parameter.weight : AllocateLike(arena, DType::kF32, parameter);
    parameter.momentum = AllocateLike(arena, DType::kF32, parameter);
    parameter.variance = AllocateLike(arena, DType::kF32, parameter);
  }
}

void Parameters::Randomize(Ops& ops, uint64_t seed) {
  for (const Parameter& parameter : owned_) {
    const ParameterSpec& spec = *parameter.spec;
    ops.FillNormal(parameter.master.Rows(0, spec.rows), XXH64(spec.name.data(), spec.name.size(), seed),
                   spec.init_mean, spec.init_stddev);
  }
}

void Parameters::PublishMasters(Ops& ops) {
  for (const Parameter& parameter : owned_) {
    if (parameter.weight.data != parameter.master.data) ops.Convert(parameter.weight, parameter.master);
  }
}

const Parameter& Parameters::Get(int layer, Role role) const {
  const auto is_it = [&](const Parameter& parameter) {
    return parameter.spec != nullptr && parameter.spec->layer == layer && parameter.spec->role == role;
  };
  if (is_it(tied_copy_)) return tied_copy_;
  const auto found = std::ranges::find_if(owned_, is_it);
  CHECK(found != owned_.end()) << "layer " << layer << " is not on this rank";
  return *found;
}

}  // namespace eagerpipe
