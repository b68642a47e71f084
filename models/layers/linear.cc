#include "models/layers/linear.h"

#include <utility>

namespace eagerpipe {

Linear::Linear(const ModelContext& context, int layer, const std::string& role, int64_t tokens, double scale)
    : weight_(context.parameters.Get(layer, role)),
      bias_(context.parameters.Get(layer, role + ".bias")),
      adapter_(context, layer, role, tokens, scale),
      tokens_(tokens),
      scale_(static_cast<float>(scale)) {}

void Linear::AllocateScratch(Arena& arena) {
  if (scale_ != 1 && !bias_.weight.empty()) scaled_bias_ = arena.Allocate(bias_.weight.dtype, 1, outputs());
  adapter_.AllocateScratch(arena);
  if (!is_fp8()) return;
  input_.by_rows = arena.Allocate(DType::kU8, tokens_, inputs());
  output_grad_.by_rows = arena.Allocate(DType::kU8, tokens_, outputs());
  if (!weight_trains()) AllocateTransposedCopies(arena, 1);
}

void Linear::AllocateSaved(Arena& arena, int slots) {
  adapter_.AllocateSaved(arena, slots);
  if (is_fp8() && weight_trains()) AllocateTransposedCopies(arena, slots);
}

void Linear::AllocateTransposedCopies(Arena& arena, int slots) {
  input_.by_columns = arena.Allocate(DType::kU8, inputs(), slots * tokens_);
  output_grad_.by_columns = arena.Allocate(DType::kU8, outputs(), slots * tokens_);
}

Operand Linear::WithCopies(Tensor plain, const Copies& copies, int slot, Fp8Format format,
                           Fp8Scale LinearScales::* scale) const {
  Operand operand = plain;
  if (!is_fp8()) return operand;
  operand.format = format;
  operand.by_rows = copies.by_rows.As<uint8_t>();
  operand.by_columns = copies.by_columns.As<uint8_t>() + (weight_trains() ? slot * tokens_ : 0);
  operand.column_stride = copies.by_columns.cols;
  operand.scale = &(weight_.scales.As<LinearScales>()->*scale);
  return operand;
}

Operand Linear::Input(Tensor x, int slot) const {
  return WithCopies(x, input_, slot, Fp8Format::kE4M3, &LinearScales::input);
}

Operand Linear::OutputGrad(Tensor dy, int slot) const {
  return WithCopies(dy, output_grad_, slot, Fp8Format::kE5M2, &LinearScales::output_grad);
}

// A matmul does not scale the bias that it adds.
Tensor Linear::ScaledBias(Ops& ops) const {
  if (scaled_bias_.empty()) return bias_.weight;
  ops.Scale(scaled_bias_, bias_.weight, scale_);
  return scaled_bias_;
}

// An adapter's term goes first: the large matmul is bound by arithmetic, and so adds it at no cost.
void Linear::Forward(const Pass& pass, Tensor y, const Operand& x, Tensor residual, bool adds_bias) const {
  if (has_adapter()) adapter_.ProjectDown(pass, x.plain);
  if (y.empty()) return;
  if (has_adapter()) adapter_.ProjectUp(pass, y, std::exchange(residual, y));
  pass.ops.Matmul(y, x, weight_.operand,
                  {.transpose_b = true,
                   .addend = residual,
                   .bias = adds_bias ? ScaledBias(pass.ops) : Tensor(),
                   .scale = scale_});
}

void Linear::BackwardInput(const Pass& pass, Tensor dx, const Operand& dy, Tensor x) const {
  if (has_adapter()) adapter_.Backward(pass, dx, x, dy.plain);
  if (!dx.empty())
    pass.ops.Matmul(dx, dy, weight_.operand, {.addend = has_adapter() ? dx : Tensor(), .scale = scale_});
}

void Linear::BackwardWeight(Ops& ops, const Operand& x, const Operand& dy, bool accumulate) const {
  if (!weight_trains()) return;
  ops.Matmul(weight_.grad, dy, x,
             {.transpose_a = true, .addend = accumulate ? weight_.grad : Tensor(), .scale = scale_});
}

}  // namespace eagerpipe
