#include "models/layers/projections.h"

namespace eagerpipe {

LayerWork ProjectionsWork(const ProjectionRoles& roles, const WorkInputs& inputs, double mixer_inputs,
                          double mixer_outputs, LayerWork mixer) {
  const auto tokens = static_cast<double>(inputs.shape.tokens());
  const double hidden = inputs.config.hidden;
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
    work.forward += {.matmul_flops = thin, .moved_elements = tokens * (from + to)};
    work.input_grad += {.matmul_flops = 2 * thin, .moved_elements = tokens * (4 * from + 2 * to)};
  };
  add_projection(roles.in, hidden, mixer_inputs, ReachesPreNorm(tuning));
  work.recompute = work.forward;
  add_projection(roles.out, mixer_outputs, hidden, /*passes_gradient=*/true);
  return work;
}

Projections::Projections(const ResidualSpec& spec, const ProjectionRoles& roles, const ModelContext& context,
                         int layer)
    : context_(context),
      in_(context, layer, roles.in, context.shape.tokens()),
      out_(context, layer, roles.out, context.shape.tokens(), spec.scale) {}

Branch::Reads Projections::reads() const {
  return {in_.has_adapter(), in_.WeightGradReadsPlain(), out_.WeightGradReadsPlain()};
}

void Projections::AllocateScratch(Arena& arena) {
  dmixed_ = arena.Allocate(context_.dtype, context_.shape.tokens(), out_.inputs());
  in_.AllocateScratch(arena);
  out_.AllocateScratch(arena);
}

void Projections::AllocateSaved(Arena& arena, int slots) {
  const int64_t rows = slots * context_.shape.tokens();
  Arena shapes_only;
  projected_ = arena.Allocate(context_.dtype, rows, in_.outputs());
  mixed_ = (SavesMixed() ? arena : shapes_only).Allocate(context_.dtype, rows, out_.inputs());
  in_.AllocateSaved(arena, slots);
  out_.AllocateSaved(arena, slots);
}

void Projections::Forward(const Pass& pass, Tensor out, Tensor in, Tensor residual) {
  const Operand input = in_.Input(in, pass.slot), mixed = out_.Input(Mixed(pass), pass.slot);
  const Tensor projected = pass.Saved(projected_);
  pass.ops.Quantize(input);
  in_.Forward(pass, projected, input);
  pass.Show(HookPoint::kInProjectionOutput, projected);
  // A mixer may write straight into the FP8 copies, but an adapter reads the plain tensor.
  MixerForward(pass, projected, out_.has_adapter() ? mixed.plain : mixed);
  if (out_.has_adapter()) pass.ops.Quantize(mixed);
  pass.Show(HookPoint::kOutProjectionInput, mixed.plain);
  out_.Forward(pass, out, mixed, residual, /*adds_bias=*/context_.tp.index == 0);
}

void Projections::BackwardInput(const Pass& pass, Tensor din, Tensor in, Tensor dout) {
  const Tensor projected = pass.Saved(projected_);
  const Operand output_grad = out_.OutputGrad(dout, pass.slot);
  pass.ops.Quantize(output_grad);
  if (out_.has_adapter() && !SavesMixed()) MixerForward(pass, projected, Mixed(pass));
  out_.BackwardInput(pass, dmixed_, output_grad, Mixed(pass));
  pass.ShowGradient(HookPoint::kOutProjectionInput, dmixed_);

  const Operand dprojected = in_.OutputGrad(ProjectedGradient(pass, projected), pass.slot);
  MixerBackward(pass, in_.has_adapter() ? dprojected.plain : dprojected, projected, Mixed(pass), dmixed_);
  if (in_.has_adapter()) pass.ops.Quantize(dprojected);
  pass.ShowGradient(HookPoint::kInProjectionOutput, dprojected.plain);
  in_.BackwardInput(pass, din, dprojected, in);
}

void Projections::BackwardWeight(const Pass& pass, Tensor in, Tensor dout) {
  in_.BackwardWeight(pass.ops, in_.Input(in, pass.slot),
                     in_.OutputGrad(ProjectedGradient(pass, pass.Saved(projected_)), pass.slot),
                     pass.accumulate);
  out_.BackwardWeight(pass.ops, out_.Input(pass.Saved(mixed_), pass.slot), out_.OutputGrad(dout, pass.slot),
                      pass.accumulate);
}

}  // namespace eagerpipe
