#include "models/parameters.h"

#include <xxhash.h>

#include <algorithm>
#include <utility>

namespace eagerpipe {
namespace {

Tensor AllocateLike(Arena& arena, DType dtype, const Parameter& parameter) {
  return arena.Allocate(dtype, parameter.spec->stored_rows, parameter.spec->cols);
}

}  // namespace

Parameters::Parameters(const std::vector<ParameterSpec>& table, const std::function<bool(int)>& holds_layer)
    : holds_head_(holds_layer(table.back().layer)) {
  for (int index = 0; index < std::ssize(table); ++index) {
    const ParameterSpec& spec = table[index];
    if (!holds_layer(spec.layer) && !(spec.is_tied_copy && holds_layer(0))) continue;
    (spec.is_tied_copy ? tied_copy_ : owned_.emplace_back()) = {{}, &spec, index};
  }
}

void Parameters::AllocateWeights(Arena& arena, DType dtype, bool fp8) {
  std::vector<Parameter*> quantized;
  const auto allocate = [&](Parameter& parameter, bool is_used_here) {
    if (parameter.weight.empty()) parameter.weight = AllocateLike(arena, dtype, parameter);
    parameter.grad = AllocateLike(arena, DType::kF32, parameter);
    parameter.operand = parameter.weight;
    const ParameterSpec& spec = *parameter.spec;
    if (fp8 && is_used_here && spec.layer > 0 && (spec.role == Role::kIn || spec.role == Role::kOut))
      quantized.push_back(&parameter);
  };
  for (Parameter& parameter : owned_) allocate(parameter, true);
  if (owns_tied_weight()) tied_copy_.weight = owned_[0].weight;
  if (tied_copy_.spec != nullptr) allocate(tied_copy_, holds_head_);

  fp8_scales_ = arena.Allocate(DType::kF32, std::ssize(quantized), sizeof(LinearScales) / sizeof(float));
  for (int64_t row = 0; row < fp8_scales_.rows; ++row) {
    Parameter& parameter = *quantized[row];
    parameter.scales = fp8_scales_.Rows(row, 1);
    parameter.operand.format = Fp8Format::kE4M3;
    parameter.operand.by_rows = AllocateLike(arena, DType::kU8, parameter).As<uint8_t>();
    parameter.operand.by_columns = AllocateLike(arena, DType::kU8, parameter).As<uint8_t>();
    parameter.operand.column_stride = parameter.weight.rows;
    parameter.operand.scale = parameter.scales.As<Fp8Scale>();  // the weight's comes first
  }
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

void Parameters::UpdateFp8(Ops& ops, bool keep) {
  if (fp8_scales_.empty()) return;
  ops.UpdateScales(fp8_scales_, keep);
  if (keep) QuantizeWeights(ops);
}

void Parameters::QuantizeWeights(Ops& ops) {
  for (const Parameter& parameter : owned_) ops.Quantize(parameter.operand);
}

const Parameter& Parameters::Get(int layer, Role role) const {
  const auto is_it = [&](const Parameter& parameter) {
    return parameter.spec != nullptr && parameter.spec->layer == layer && parameter.spec->role == role;
  };
  if (is_it(tied_copy_)) return tied_copy_;
  const auto found = std::ranges::find_if(owned_, is_it);
  static const Parameter absent;
  return found != owned_.end() ? *found : absent;
}

}  // namespace eagerpipe
