#include "models/residual_layer.h"

namespace eagerpipe {

ResidualLayer::ResidualLayer(const ModelContext& context, int layer)
    : context_(context),
      norm_(context, layer),
      in_(context.parameters.Get(layer, Role::kIn), context.parameters.Get(layer, Role::kInBias),
          context.shape.tokens()),
      out_(context.parameters.Get(layer, Role::kOut), context.parameters.Get(layer, Role::kOutBias),
           context.shape.tokens()) {}

void ResidualLayer::AllocateScratch(Arena& arena) {
  dnormed_ = arena.Allocate(context_.dtype, context_.shape.tokens(), in_.inputs());
  dcore_ = arena.Allocate(context_.dtype, context_.shape.tokens(), out_.inputs());
  if (context_.is_sliced() && !SavesGatheredGrad())
    gathered_dy_ = arena.Allocate(dnormed_.dtype, dnormed_.rows, dnormed_.cols);
  in_.AllocateScratch(arena);
  out_.AllocateScratch(arena);
}

void ResidualLayer::AllocateSaved(Arena& arena, int slots) {
  const int64_t rows = slots * context_.shape.tokens();
  Arena shapes_only;
  statistics_ = arena.Allocate(DType::kF32, slots * context_.own_tokens(), 2);
  if (SavesGatheredGrad()) gathered_dy_ = arena.Allocate(context_.dtype, rows, out_.outputs());
  normed_ = (SavesNormed() ? arena : shapes_only).Allocate(context_.dtype, rows, in_.inputs());
  wide_ = arena.Allocate(context_.dtype, rows, in_.outputs());
  core_ = (SavesCore() ? arena : shapes_only).Allocate(context_.dtype, rows, out_.inputs());
  in_.AllocateSaved(arena, slots);
  out_.AllocateSaved(arena, slots);
}

void ResidualLayer::Forward(const Pass& pass, Tensor x, Tensor y) {
  const Operand normed = in_.Input(SavesNormed() ? pass.Saved(normed_) : dnormed_, pass.slot);
  const Operand core = out_.Input(SavesCore() ? pass.Saved(core_) : dcore_, pass.slot);
  const Tensor wide = pass.Saved(wide_);
  norm_.Forward(pass, normed.plain, x, pass.Saved(statistics_, x.rows));
  pass.ops.Quantize(normed);
  in_.Forward(pass.ops, wide, normed);
  pass.Show(Spot::kWide, wide);
  CoreForward(pass, wide, core);
  pass.Show(Spot::kCore, core.plain);
  if (y.empty()) return;
  if (!context_.is_sliced()) return out_.Forward(pass.ops, y, core, /*residual=*/x);
  out_.ForwardTerm(pass.ops, dnormed_, core, /*is_first=*/context_.tensor.index == 0);
  pass.group->ReduceScatter(y, dnormed_);
  pass.ops.Add(y, x);
}

Tensor ResidualLayer::WholeGrad(const Pass& pass, Tensor dy) const {
  if (!context_.is_sliced()) return dy;
  return SavesGatheredGrad() ? pass.Saved(gathered_dy_)
                             : gathered_dy_.Rows(0, pass.count * gathered_dy_.rows);
}

void ResidualLayer::BackwardInput(const Pass& pass, Tensor x, Tensor dy, Tensor dx) {
  const Operand dout = out_.OutputGrad(WholeGrad(pass, dy), pass.slot),
                dwide = in_.OutputGrad(WideGradient(pass, pass.Saved(wide_)), pass.slot);
  if (context_.is_sliced()) pass.group->AllGather(dout.plain, dy);
  pass.ops.Quantize(dout);
  out_.BackwardInput(pass.ops, dcore_, dout);
  pass.ShowGradient(Spot::kCore, dcore_);
  CoreBackward(pass, dwide, pass.Saved(wide_), pass.Saved(core_), dcore_);
  pass.ShowGradient(Spot::kWide, dwide.plain);
  in_.BackwardInput(pass.ops, dnormed_, dwide);
  norm_.Backward(pass, dx, x, pass.Saved(statistics_, x.rows), dnormed_, /*residual=*/dy, out_.bias_grad());
}

void ResidualLayer::BackwardWeight(const Pass& pass, Tensor dy) {
  in_.BackwardWeight(pass.ops, in_.Input(pass.Saved(normed_), pass.slot),
                     in_.OutputGrad(WideGradient(pass, pass.Saved(wide_)), pass.slot), pass.accumulate);
  out_.BackwardWeight(pass.ops, out_.Input(pass.Saved(core_), pass.slot),
                      out_.OutputGrad(WholeGrad(pass, dy), pass.slot), pass.accumulate);
}

}  // namespace eagerpipe
