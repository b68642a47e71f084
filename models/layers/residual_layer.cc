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

LayerWork ResidualWork(const ResidualSpec& spec, const ProjectionRoles& roles, const WorkInputs& inputs,
                       double mixer_inputs, double mixer_outputs, LayerWork mixer) {
  const auto tokens = static_cast<double>(inputs.shape.tokens());
  const double hidden = inputs.config.hidden,
               norms = spec.post_norm.exists() ? 2 : 1;  // or a copy for a pre-norm
  const LayerTuning& tuning = inputs.tuning;
  LayerWork work = std::move(mixer);
  const auto add_projection = [&](const std::string& role, double from, double to, bool passes_gradient) {
    const double flops = 2 * tokens * from * to;
    work.forward.matmul_flops += flops;
    if (passes_gradient) work.input_grad.matmul_flops += flops;
    if (!tuning.frozen.contains(role)) work.weight_grad.matmul_flops += flops;
    if (!tuning.adapted.contains(role)) return;
    // An adapter's thin matmuls take the time of reading and writing the activations.
    const double thin = 2 * tokens * static_cast<double>(tuning.adapted.at(role).size()) *
                        inputs.config.tuning.lora_rank * (from + to);
    work.forward.matmul_flops += thin;
    work.input_grad.matmul_flops += 2 * thin;
    work.forward.moved_elements += tokens * (from + to);
    work.input_grad.moved_elements += tokens * (4 * from + 2 * to);
  };
  work.forward.moved_elements += norms * tokens * 2 * hidden;
  work.input_grad.moved_elements += norms * tokens * 4 * hidden;
  add_projection(roles.in, hidden, mixer_inputs, tuning.needs_input_grad || !tuning.frozen.contains("norm"));
  work.recompute = work.forward;
  work.recompute.collectives = 1;
  add_projection(roles.out, mixer_outputs, hidden, /*passes_gradient=*/true);
  work.forward.collectives = work.input_grad.collectives = 2;
  if (spec.post_norm.exists()) work.recompute = work.forward;
  return work;
}

ResidualLayer::ResidualLayer(const ResidualSpec& spec, const ProjectionRoles& roles,
                             const ModelContext& context, int layer)
    : context_(context),
      scale_(static_cast<float>(spec.scale)),
      needs_input_grad_(context.config.TuningOf(layer).needs_input_grad),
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
  const Operand normed = in_.Input(Normed(pass), pass.slot), mixed = out_.Input(Mixed(pass), pass.slot);
  const Tensor projected = pass.Saved(projected_);
  pre_norm_.ForwardAndGather(pass, normed.plain, x, pass.Saved(pre_statistics_, x.rows));
  pass.ops.Quantize(normed);
  in_.Forward(pass, projected, normed);
  pass.Show(HookPoint::kInProjectionOutput, projected);
  // A mixer may write straight into the FP8 copies, but an adapter reads the plain tensor.
  MixerForward(pass, projected, out_.has_adapter() ? mixed.plain : mixed);
  if (out_.has_adapter()) pass.ops.Quantize(mixed);
  pass.Show(HookPoint::kOutProjectionInput, mixed.plain);
  if (!post_norm_.exists()) return Project(pass, y, mixed, /*residual=*/x);
  const Tensor unnormed = pass.Saved(unnormed_, x.rows);
  Project(pass, unnormed, mixed, {});
  pass.Show(HookPoint::kOutProjectionOutput, unnormed);
  // A recompute wants only the statistics.
  post_norm_.Forward(pass, y.empty() ? dnormed_.Rows(0, x.rows) : y, unnormed,
                     pass.Saved(post_statistics_, x.rows),
                     /*residual=*/x);
}

void ResidualLayer::Project(const Pass& pass, Tensor out, const Operand& mixed, Tensor residual) const {
  if (out.empty() || !context_.is_tensor_parallel()) return out_.Forward(pass, out, mixed, residual);
  out_.Forward(pass, dnormed_, mixed, {}, /*adds_bias=*/context_.tp.index == 0);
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

// From `dy` to `dmixed_`.
void ResidualLayer::BackwardThroughOut(const Pass& pass, Tensor dy, bool sums_bias) {
  const Tensor own_grad = OwnOutGrad(pass, dy);
  if (post_norm_.exists()) {
    post_norm_.Backward(pass, own_grad, own_grad, pass.Saved(post_statistics_, dy.rows), dy);
    pass.ShowGradient(HookPoint::kOutProjectionOutput, own_grad);
  }
  if (sums_bias && !out_.bias_grad().empty())
    pass.ops.SumRows(out_.bias_grad(), own_grad, pass.accumulate, scale_);
  const Operand dout = out_.OutputGrad(WholeOutGrad(pass, dy), pass.slot);
  if (context_.is_tensor_parallel()) pass.group->AllGather(dout.plain, own_grad);
  pass.ops.Quantize(dout);
  if (out_.has_adapter() && !SavesMixed()) MixerForward(pass, pass.Saved(projected_), Mixed(pass));
  out_.BackwardInput(pass, dmixed_, dout, Mixed(pass));
  pass.ShowGradient(HookPoint::kOutProjectionInput, dmixed_);
}

void ResidualLayer::BackwardInput(const Pass& pass, Tensor x, Tensor dy, Tensor dx) {
  const bool reaches_norm = needs_input_grad_ || pre_norm_.trains();
  // Where the bias's gradient is the plain sum of dy's rows, the pre-norm adds them up as it reads them.
  const bool norm_sums_bias = reaches_norm && !post_norm_.exists() && scale_ == 1;
  BackwardThroughOut(pass, dy, /*sums_bias=*/!norm_sums_bias);

  const Tensor projected = pass.Saved(projected_), statistics = pass.Saved(pre_statistics_, x.rows);
  const Operand dprojected = in_.OutputGrad(ProjectedGradient(pass, projected), pass.slot);
  MixerBackward(pass, in_.has_adapter() ? dprojected.plain : dprojected, projected, Mixed(pass), dmixed_);
  if (in_.has_adapter()) pass.ops.Quantize(dprojected);
  pass.ShowGradient(HookPoint::kInProjectionOutput, dprojected.plain);
  if (in_.has_adapter() && !SavesNormed()) pre_norm_.Forward(pass, Normed(pass), x, statistics);
  in_.BackwardInput(pass, reaches_norm ? dnormed_ : Tensor(), dprojected, Normed(pass));
  if (!reaches_norm) return;
  pre_norm_.ReduceAndBackward(pass, dx, x, statistics, dnormed_, /*residual=*/dy,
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
