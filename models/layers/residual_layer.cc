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

LayerWork ResidualWork(const ResidualSpec& spec, const WorkInputs& inputs, LayerWork branch) {
  const double stream = static_cast<double>(inputs.shape.tokens()) * inputs.config.hidden,
               norms = spec.post_norm.exists() ? 2 : 1;  // or a copy for a pre-norm
  LayerWork work = std::move(branch);
  work.forward += {.moved_elements = norms * 2 * stream, .collectives = 2};
  work.recompute += {.moved_elements = norms * 2 * stream, .collectives = 1};
  work.input_grad += {.moved_elements = norms * 4 * stream, .collectives = 2};
  if (spec.post_norm.exists()) work.recompute = work.forward;
  return work;
}

bool ReachesPreNorm(const LayerTuning& tuning) {
  return tuning.needs_input_grad || !tuning.frozen.contains("norm");
}

ResidualLayer::ResidualLayer(const ResidualSpec& spec, const ModelContext& context, int layer,
                             std::unique_ptr<Branch> branch)
    : context_(context),
      scale_(static_cast<float>(spec.scale)),
      needs_input_grad_(context.config.TuningOf(layer).needs_input_grad),
      pre_norm_(spec.pre_norm, context, layer, "norm"),
      post_norm_(spec.post_norm, context, layer, "post_norm"),
      branch_(std::move(branch)),
      reads_(branch_->reads()) {}

void ResidualLayer::AllocateScratch(Arena& arena) {
  dnormed_ = arena.Allocate(context_.dtype, context_.shape.tokens(), context_.config.hidden);
  if (context_.is_tensor_parallel() && !SavesGatheredGrad())
    gathered_grad_ = arena.Allocate(dnormed_.dtype, dnormed_.rows, dnormed_.cols);
  branch_->AllocateScratch(arena);
}

void ResidualLayer::AllocateSaved(Arena& arena, int slots) {
  const int64_t rows = slots * context_.shape.tokens(), own_rows = slots * context_.own_tokens(),
                hidden = context_.config.hidden;
  Arena shapes_only;
  if (pre_norm_.exists()) pre_statistics_ = arena.Allocate(DType::kF32, own_rows, 2);
  if (SavesGatheredGrad()) gathered_grad_ = arena.Allocate(context_.dtype, rows, hidden);
  normed_ = (SavesNormed() ? arena : shapes_only).Allocate(context_.dtype, rows, hidden);
  if (post_norm_.exists()) {
    post_statistics_ = arena.Allocate(DType::kF32, own_rows, 2);
    unnormed_ = arena.Allocate(context_.dtype, own_rows, hidden);
  }
  branch_->AllocateSaved(arena, slots);
}

void ResidualLayer::Forward(const Pass& pass, Tensor x, Tensor y) {
  pre_norm_.ForwardAndGather(pass, Normed(pass), x, pass.Saved(pre_statistics_, x.rows));
  if (!post_norm_.exists()) return RunBranch(pass, y, /*residual=*/x);
  const Tensor unnormed = pass.Saved(unnormed_, x.rows);
  RunBranch(pass, unnormed, {});
  pass.Show(HookPoint::kOutProjectionOutput, unnormed);
  // A recompute wants only the statistics.
  post_norm_.Forward(pass, y.empty() ? dnormed_.Rows(0, x.rows) : y, unnormed,
                     pass.Saved(post_statistics_, x.rows),
                     /*residual=*/x);
}

void ResidualLayer::RunBranch(const Pass& pass, Tensor out, Tensor residual) const {
  if (out.empty() || !context_.is_tensor_parallel())
    return branch_->Forward(pass, out, Normed(pass), residual);
  branch_->Forward(pass, dnormed_, Normed(pass), {});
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
  const bool reaches_norm = needs_input_grad_ || pre_norm_.trains();
  // Where the bias's gradient is the plain sum of dy's rows, the pre-norm adds them up as it reads them.
  const bool norm_sums_bias = reaches_norm && !post_norm_.exists() && scale_ == 1;
  const Tensor own_grad = OwnOutGrad(pass, dy), bias_grad = branch_->out_bias_grad(),
               statistics = pass.Saved(pre_statistics_, x.rows);
  if (post_norm_.exists()) {
    post_norm_.Backward(pass, own_grad, own_grad, pass.Saved(post_statistics_, dy.rows), dy);
    pass.ShowGradient(HookPoint::kOutProjectionOutput, own_grad);
  }
  if (!norm_sums_bias && !bias_grad.empty()) pass.ops.SumRows(bias_grad, own_grad, pass.accumulate, scale_);
  if (context_.is_tensor_parallel()) pass.group->AllGather(WholeOutGrad(pass, dy), own_grad);
  if (reads_.input_in_i && !SavesNormed()) pre_norm_.Forward(pass, Normed(pass), x, statistics);
  branch_->BackwardInput(pass, reaches_norm ? dnormed_ : Tensor(), Normed(pass), WholeOutGrad(pass, dy));
  if (!reaches_norm) return;
  pre_norm_.ReduceAndBackward(pass, dx, x, statistics, dnormed_, /*residual=*/dy,
                              norm_sums_bias ? bias_grad : Tensor());
}

void ResidualLayer::BackwardWeight(const Pass& pass, Tensor dy) {
  branch_->BackwardWeight(pass, pass.Saved(normed_), WholeOutGrad(pass, dy));
}

}  // namespace eagerpipe
