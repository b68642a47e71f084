#include "models/layers/residual_layer.h"

#include "absl/strings/str_format.h"

namespace eagerpipe {

LayerTraits ResidualTraits(const ResidualSpec& spec, const std::string& kind, const ProjectionRoles& roles) {
  LayerTraits traits{.kind = kind, .is_in_block = true};
  const bool has_post_norm = spec.post_norm.exists();
  traits.hooked_modules = {{"norm", HookPoint::kInput, HookPoint::kNormOutput},
                           {roles.in, spec.pre_norm.exists() ? HookPoint::kNormOutput : HookPoint::kInput,
                            HookPoint::kInProjectionOutput},
                           {roles.out, HookPoint::kOutProjectionInput,
                            has_post_norm ? std::optional(HookPoint::kOutProjectionOutput) : std::nullopt},
                           {"post_norm", HookPoint::kOutProjectionOutput, std::nullopt}};
  if (has_post_norm) traits.recomputed_share = 1;
  return traits;
}

Fields ResidualFields(const ResidualSpec& spec, const std::string& kind) {
  const auto& [pre_norm, post_norm, in, out, scale] = spec;
  Fields fields = {{kind + "_bias", absl::StrFormat("%d,%d", in.has_bias, out.has_bias)},
                   {"residual_scale", absl::StrFormat("%.9g", scale)}};
  AddNormFields("norm", pre_norm, fields);
  AddNormFields("post_norm", post_norm, fields);
  return fields;
}

LayerWork ResidualWork(const ResidualSpec& spec, double tokens, double hidden, double mixer_inputs,
                       double mixer_outputs, LayerWork mixer) {
  const double norms = spec.post_norm.exists() ? 2 : 1;  // an absent pre-norm is a copy
  LayerWork work = std::move(mixer);
  for (Work* pass : {&work.forward, &work.input_grad, &work.weight_grad})
    pass->matmul_flops = 2 * tokens * hidden * (mixer_inputs + mixer_outputs);
  work.forward.moved_elements += norms * tokens * 2 * hidden;
  work.input_grad.moved_elements += norms * tokens * 4 * hidden;
  work.forward.collectives = work.input_grad.collectives = 2;
  work.recompute = work.forward;
  if (!spec.post_norm.exists()) {
    work.recompute.matmul_flops = 2 * tokens * hidden * mixer_inputs;
    work.recompute.collectives = 1;
  }
  return work;
}

ResidualLayer::ResidualLayer(const ResidualSpec& spec, const ProjectionRoles& roles,
                             const ModelContext& context, int layer)
    : context_(context),
      scale_(static_cast<float>(spec.scale)),
      pre_norm_(spec.pre_norm, context, layer, "norm"),
      post_norm_(spec.post_norm, context, layer, "post_norm"),
      in_(context, layer, roles.in, context.shape.tokens()),
      out_(context, layer, roles.out, context.shape.tokens(), spec.scale) {}

void ResidualLayer::AllocateScratch(Arena& arena) {
  dnormed_ = arena.Allocate(context_.dtype, context_.shape.tokens(), in_.inputs());
  dmixed_ = arena.Allocate(context_.dtype, context_.shape.tokens(), out_.inputs());
  if (context_.is_tensor_parallel() && !SavesGatheredGrad())
    gathered_grad_ = arena.Allocate(dnormed_.dtype, dnormed_.rows, dnormed_.cols);
  in_.AllocateScratch(arena);
  out_.AllocateScratch(arena);
}

void ResidualLayer::AllocateSaved(Arena& arena, int slots) {
  const int64_t rows = slots * context_.shape.tokens(), own_rows = slots * context_.own_tokens();
  Arena shapes_only;
  if (pre_norm_.exists()) pre_statistics_ = arena.Allocate(DType::kF32, own_rows, 2);
  if (SavesGatheredGrad()) gathered_grad_ = arena.Allocate(context_.dtype, rows, out_.outputs());
  normed_ = (SavesNormed() ? arena : shapes_only).Allocate(context_.dtype, rows, in_.inputs());
  projected_ = arena.Allocate(context_.dtype, rows, in_.outputs());
  mixed_ = (SavesMixed() ? arena : shapes_only).Allocate(context_.dtype, rows, out_.inputs());
  if (post_norm_.exists()) {
    post_statistics_ = arena.Allocate(DType::kF32, own_rows, 2);
    unnormed_ = arena.Allocate(context_.dtype, own_rows, out_.outputs());
  }
  in_.AllocateSaved(arena, slots);
  out_.AllocateSaved(arena, slots);
}

void ResidualLayer::Forward(const Pass& pass, Tensor x, Tensor y) {
  const Operand normed = in_.Input(SavesNormed() ? pass.Saved(normed_) : dnormed_, pass.slot);
  const Operand mixed = out_.Input(SavesMixed() ? pass.Saved(mixed_) : dmixed_, pass.slot);
  const Tensor projected = pass.Saved(projected_);
  pre_norm_.ForwardAndGather(pass, normed.plain, x, pass.Saved(pre_statistics_, x.rows));
  pass.ops.Quantize(normed);
  in_.Forward(pass.ops, projected, normed);
  pass.Show(HookPoint::kInProjectionOutput, projected);
  MixerForward(pass, projected, mixed);
  pass.Show(HookPoint::kOutProjectionInput, mixed.plain);
  if (post_norm_.exists()) {
    const Tensor unnormed = pass.Saved(unnormed_, x.rows);
    Project(pass, unnormed, mixed, {});
    pass.Show(HookPoint::kOutProjectionOutput, unnormed);
    // A recompute wants only the statistics.
    post_norm_.Forward(pass, y.empty() ? dnormed_.Rows(0, x.rows) : y, unnormed,
                       pass.Saved(post_statistics_, x.rows), /*residual=*/x);
  } else if (!y.empty()) {
    Project(pass, y, mixed, /*residual=*/x);
  }
}

void ResidualLayer::Project(const Pass& pass, Tensor out, const Operand& mixed, Tensor residual) const {
  if (!context_.is_tensor_parallel()) return out_.Forward(pass.ops, out, mixed, residual);
  out_.ForwardTerm(pass.ops, dnormed_, mixed, /*is_first=*/context_.tp.index == 0);
  pass.group->ReduceScatter(out, dnormed_);
  if (!residual.empty()) pass.ops.Add(out, residual);
}

Tensor ResidualLayer::OwnOutGrad(const Pass& pass, Tensor dy) const {
  return post_norm_.exists() ? pass.Saved(unnormed_, context_.own_tokens()) : dy;
}

Tensor ResidualLayer::WholeOutGrad(const Pass& pass, Tensor dy) const {
  if (!context_.is_tensor_parallel()) return OwnOutGrad(pass, dy);
  return SavesGatheredGrad() ? pass.Saved(gathered_grad_)
                             : gathered_grad_.Rows(0, pass.count * gathered_grad_.rows);
}

void ResidualLayer::BackwardInput(const Pass& pass, Tensor x, Tensor dy, Tensor dx) {
  const Tensor own_grad = OwnOutGrad(pass, dy);
  if (post_norm_.exists()) {
    post_norm_.Backward(pass, own_grad, own_grad, pass.Saved(post_statistics_, x.rows), dy);
    pass.ShowGradient(HookPoint::kOutProjectionOutput, own_grad);
  }
  // Where the bias's gradient is the plain sum of dy's rows, the pre-norm adds them up as it reads them.
  const bool norm_sums_bias = !post_norm_.exists() && scale_ == 1;
  if (!norm_sums_bias && !out_.bias_grad().empty())
    pass.ops.SumRows(out_.bias_grad(), own_grad, pass.accumulate, scale_);

  const Operand dout = out_.OutputGrad(WholeOutGrad(pass, dy), pass.slot),
                dprojected = in_.OutputGrad(ProjectedGradient(pass, pass.Saved(projected_)), pass.slot);
  if (context_.is_tensor_parallel()) pass.group->AllGather(dout.plain, own_grad);
  pass.ops.Quantize(dout);
  out_.BackwardInput(pass.ops, dmixed_, dout);
  pass.ShowGradient(HookPoint::kOutProjectionInput, dmixed_);
  MixerBackward(pass, dprojected, pass.Saved(projected_), pass.Saved(mixed_), dmixed_);
  pass.ShowGradient(HookPoint::kInProjectionOutput, dprojected.plain);
  in_.BackwardInput(pass.ops, dnormed_, dprojected);
  pre_norm_.ReduceAndBackward(pass, dx, x, pass.Saved(pre_statistics_, x.rows), dnormed_, /*residual=*/dy,
                              norm_sums_bias ? out_.bias_grad() : Tensor());
}

void ResidualLayer::BackwardWeight(const Pass& pass, Tensor dy) {
  in_.BackwardWeight(pass.ops, in_.Input(pass.Saved(normed_), pass.slot),
                     in_.OutputGrad(ProjectedGradient(pass, pass.Saved(projected_)), pass.slot),
                     pass.accumulate);
  out_.BackwardWeight(pass.ops, out_.Input(pass.Saved(mixed_), pass.slot),
                      out_.OutputGrad(WholeOutGrad(pass, dy), pass.slot), pass.accumulate);
}

}  // namespace eagerpipe
