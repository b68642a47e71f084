#include "models/residual_layer.h"

namespace eagerpipe {

ResidualLayer::ResidualLayer(const ModelContext& context, int layer)
    : context_(context),
      norm_(context.parameters.Get(layer, Role::kNorm)),
      in_(context.parameters.Get(layer, Role::kIn)),
      out_(context.parameters.Get(layer, Role::kOut)) {}

void ResidualLayer::AllocateScratch(Arena& arena) {
  dnormed_ = arena.Allocate(context_.dtype, context_.shape.tokens(), in_.inputs());
  dcore_ = arena.Allocate(context_.dtype, context_.shape.tokens(), out_.inputs());
}

void ResidualLayer::AllocateSaved(Arena& arena, int slots) {
  const int64_t rows = slots * context_.shape.tokens();
  inv_rms_ = arena.Allocate(DType::kF32, rows, 1);
  normed_ = arena.Allocate(context_.dtype, rows, in_.inputs());
  wide_ = arena.Allocate(context_.dtype, rows, in_.outputs());
  core_ = arena.Allocate(context_.dtype, rows, out_.inputs());
}

void ResidualLayer::Forward(const Pass& pass, Tensor x, Tensor y) {
  const Tensor normed = pass.Saved(normed_), wide = pass.Saved(wide_), core = pass.Saved(core_);
  pass.ops.RmsNorm(normed, {x, norm_.weight, pass.Saved(inv_rms_)},
                   static_cast<float>(context_.config.norm_epsilon));
  in_.Forward(pass.ops, wide, normed);
  CoreForward(pass, wide, core);
  if (!y.empty()) out_.Forward(pass.ops, y, core, /*residual=*/x);
}

void ResidualLayer::BackwardInput(const Pass& pass, Tensor x, Tensor dy, Tensor dx) {
  const Tensor wide = pass.Saved(wide_);
  out_.BackwardInput(pass.ops, dcore_, dy);
  CoreBackward(pass, wide, pass.Saved(core_), dcore_);
  in_.BackwardInput(pass.ops, dnormed_, wide);
  pass.ops.RmsNormBackward(
      {x, norm_.weight, pass.Saved(inv_rms_)},
      {.dy = dnormed_, .residual = dy, .dx = dx, .dweight = norm_.grad, .accumulate = pass.accumulate});
}

void ResidualLayer::BackwardWeight(const Pass& pass, Tensor dy) {
  in_.BackwardWeight(pass.ops, pass.Saved(normed_), pass.Saved(wide_), pass.accumulate);
  out_.BackwardWeight(pass.ops, pass.Saved(core_), dy, pass.accumulate);
}

}  // namespace eagerpipe
