#include "absl/strings/str_format.h"
#include "models/layers/projections.h"
#include "models/layers/qk_norm.h"
#include "models/layers/rope.h"

namespace eagerpipe {
namespace {

ProjectionRoles AttentionRoles() { return {"qkv", "out"}; }

class AttentionBranch final : public Projections {
 public:
  AttentionBranch(const AttentionSpec& spec, const ModelContext& context, int layer)
      : Projections(spec.residual, AttentionRoles(), context, layer),
        shape_(AttentionShapeOf(spec, context.shape, context.tp.count)),
        qk_norm_(spec, context, layer),
        rotates_(spec.rope.has_value()),
        spec_index_(context.config.spec_of_layer[layer]),
        runs_backward_(context.config.TuningOf(layer).runs_backward()),
        keeps_output_(runs_backward_ && context.recompute == Recompute::kAllButAttention) {}

  void AllocateScratch(Arena& arena) override {
    Projections::AllocateScratch(arena);
    dqkv_ = arena.Allocate(context().dtype, shape_.tokens(), shape_.qkv_width());
    qk_norm_.AllocateScratch(arena);
  }

  void AllocateSaved(Arena& arena, int slots) override {
    Projections::AllocateSaved(arena, slots);
    if (!keeps_output_) AllocateLogSumExp(arena, slots);
    qk_norm_.AllocateSaved(arena, slots);
  }

  void AllocateKept(Arena& arena, const KeptSlots& slots) override {
    if (keeps_output_) {
      AllocateLogSumExp(arena, slots.saved);
      kept_output_ = arena.Allocate(context().dtype, slots.saved * shape_.tokens(), shape_.query_width());
    }
    if (shape_.slices == 1) return;
    const int64_t rows = 2 * shape_.cache_rows();
    keys_ = arena.Allocate(context().dtype, slots.keys * rows, shape_.kv_width());
    key_grads_ = arena.Allocate(DType::kF32, runs_backward_ ? slots.key_grads * rows : 0, shape_.kv_width());
  }

 private:
  // One row a slot, padded so that each starts aligned, as cuDNN needs.
  void AllocateLogSumExp(Arena& arena, int slots) {
    log_sum_exp_ = arena.Allocate(DType::kF32, slots, RoundUp(shape_.tokens() * shape_.heads, 64));
  }

  bool BackwardReadsMixed() const override { return true; }

  // The backward pass of a QK norm needs its input, so with one `qkv` is saved as it is, and otherwise
  // rotated.
  void MixerForward(const Pass& pass, Tensor qkv, const Operand& out) override {
    const Tensor heads = Rotated(pass, qk_norm_.exists() ? qk_norm_.Forward(pass, qkv) : qkv);
    const Tensor kept = kept_output_.Rows(pass.kept.saved * shape_.tokens(), shape_.tokens());
    if (keeps_output_ && pass.is_recompute) {
      pass.stream.Copy(out.plain, kept);
    } else {
      Attend(pass, Tensors(pass, heads, out.plain));
      if (keeps_output_) pass.stream.Copy(kept, out.plain);
    }
    pass.ops.Quantize(out);
  }

  void Attend(const Pass& pass, const AttentionTensors& tensors) const {
    const bool is_slice = shape_.slices > 1;
    // cuDNN multiplies the rows just past a slice by zero, so they must not hold an earlier step's NaN.
    if (is_slice && pass.slice == 0 && !pass.is_recompute) pass.stream.Zero(CacheSlot(keys_, pass.kept.keys));
    pass.ops.Attention(tensors, shape_);
    if (pass.hook == nullptr) return;
    const Tensor queries = tensors.qkv.Rows(0, shape_.seq);
    pass.hook->SeeAttention({queries, is_slice ? tensors.cache.keys : queries,
                             is_slice ? 0 : shape_.query_width(), tensors.positions, shape_,
                             tensors.cache.first});
  }

  // With no kernel to carry it back, the gradient stays in scratch memory if nothing needs it later.
  Tensor ProjectedGradient(const Pass& pass, Tensor qkv) const override {
    return !rotates_ && !qk_norm_.exists() && pass.whole_backward ? dqkv_ : qkv;
  }

  void MixerBackward(const Pass& pass, const Operand& dqkv, Tensor qkv, Tensor out, Tensor dout) override {
    const Tensor heads = qk_norm_.exists() ? Rotated(pass, qk_norm_.Repeat(pass, qkv)) : qkv;
    if (shape_.slices > 1 && pass.slice == shape_.slices - 1)
      pass.stream.Zero(CacheSlot(key_grads_, pass.kept.key_grads));
    pass.ops.AttentionBackward(dqkv_, dout, Tensors(pass, heads, out), shape_);
    if (rotates_) pass.ops.Rope(heads, dqkv_, RopeRows(pass), shape_, /*inverse=*/true);
    const Tensor dheads = rotates_ ? heads : dqkv_;
    if (qk_norm_.exists()) {
      qk_norm_.Backward(pass, qkv, dheads);
    } else if (dheads.data != dqkv.plain.data) {
      pass.stream.Copy(dqkv.plain, dheads);
    }
    if (!in_bias_grad().empty()) pass.ops.SumRows(in_bias_grad(), dqkv.plain, pass.accumulate);
    pass.ops.Quantize(dqkv);
  }

  // In place. Rotations matter only by their differences, so they need not restart with each document.
  Tensor Rotated(const Pass& pass, Tensor heads) const {
    if (rotates_) pass.ops.Rope(heads, heads, RopeRows(pass), shape_, /*inverse=*/false);
    return heads;
  }

  Tensor RopeRows(const Pass& pass) const {
    return context().rope_tables[spec_index_].Part({pass.slice, shape_.slices});
  }

  // The keys' rows, then the values'.
  Tensor CacheSlot(Tensor all_slots, int slot) const {
    return all_slots.empty() ? Tensor()
                             : all_slots.Rows(slot * 2 * shape_.cache_rows(), 2 * shape_.cache_rows());
  }

  AttentionTensors Tensors(const Pass& pass, Tensor qkv, Tensor out) const {
    const Tensor keys = CacheSlot(keys_, pass.kept.keys), grads = CacheSlot(key_grads_, pass.kept.key_grads);
    return {qkv,
            out,
            log_sum_exp_.Rows(keeps_output_ ? pass.kept.saved : pass.slot, 1),
            context().separate_documents ? pass.data.positions : Tensor(),
            {keys.Part({0, 2}), keys.Part({1, 2}), grads.Part({0, 2}), grads.Part({1, 2}),
             pass.slice * shape_.seq}};
  }

  AttentionShape shape_;
  QkNorm qk_norm_;
  bool rotates_;
  int spec_index_;
  bool runs_backward_, keeps_output_;
  Tensor log_sum_exp_;                     // saved, or kept with the output
  Tensor kept_output_, keys_, key_grads_;  // kept
  Tensor dqkv_;                            // scratch
};

}  // namespace

AttentionShape AttentionShapeOf(const AttentionSpec& spec, const MicroBatchShape& shape, int tp_size) {
  return {shape.batch,
          shape.seq,
          spec.heads / tp_size,
          spec.kv_heads / tp_size,
          spec.head_dim,
          spec.window < shape.seq * shape.slices ? spec.window : 0,
          static_cast<float>(spec.score_scale),
          shape.slices};
}

double EquivalentSequence(const AttentionShape& shape) {
  const double window = shape.window;
  return window == 0 ? shape.sample_length() : 2 * window - window * window / shape.sample_length();
}

// A query's keys rise in line with its place, up to the window.
double AttentionGrowth(const AttentionShape& shape) {
  if (shape.slices == 1) return 0;
  const double seen = shape.window == 0 ? 1 : static_cast<double>(shape.window) / shape.sample_length();
  return seen * (6 - 4 * seen) / (2 - seen);
}

LayerTraits DeclareTraits(const AttentionSpec& spec, const ModelConfig& /*config*/) {
  LayerTraits traits = ResidualTraits(spec.residual, "attention", AttentionRoles());
  traits.sharded_extents = {{"key and value heads", spec.kv_heads}};
  traits.matmul_widths = {{"the queries' width", int64_t{spec.heads} * spec.head_dim},
                          {"the keys' and values' width", int64_t{2} * spec.kv_heads * spec.head_dim}};
  return traits;
}

Fields DeclareFields(const AttentionSpec& spec, const ModelConfig& /*config*/) {
  const auto& [residual, heads, kv_heads, head_dim, query_norm, key_norm, norms_each_head, rope, window,
               score_scale] = spec;
  Fields fields = ResidualFields(residual, "attention");
  fields.insert(fields.end(), {{"heads", absl::StrCat(heads)},
                               {"kv_heads", absl::StrCat(kv_heads)},
                               {"head_dim", absl::StrCat(head_dim)},
                               {"norms_each_head", norms_each_head ? "1" : "0"},
                               {"sliding_window", window == 0 ? "none" : absl::StrCat(window)},
                               {"score_scale", absl::StrFormat("%.9g", score_scale)}});
  AddNormFields("qk_norm", query_norm, fields);
  AddRopeFields(rope, fields);
  return fields;
}

void DeclareParameters(const AttentionSpec& spec, const ModelConfig& config, ParameterList& list) {
  const AttentionShape shape = AttentionShapeOf(spec, {});
  const ProjectionRoles roles = AttentionRoles();
  list.AddNorm("norm", spec.residual.pre_norm);
  list.AddLinear(roles.in, spec.residual.in, config.hidden,
                 {shape.query_width(), shape.kv_width(), shape.kv_width()}, ShardDim::kRows);
  QkNorm::DeclareParameters(spec, list);
  list.AddLinear(roles.out, spec.residual.out, shape.query_width(), {config.hidden}, ShardDim::kColumns);
  list.AddNorm("post_norm", spec.residual.post_norm);
}

LayerWork DeclareWork(const AttentionSpec& spec, const WorkInputs& inputs) {
  const MicroBatchShape& shape = inputs.shape;
  const AttentionShape attention = AttentionShapeOf(spec, shape);
  const auto tokens = static_cast<double>(shape.tokens()), qkv = static_cast<double>(attention.qkv_width()),
             queries = static_cast<double>(attention.query_width());
  const double scores = 2 * tokens * EquivalentSequence(attention) * queries;
  const int gathers = spec.query_norm.exists() && !spec.norms_each_head ? 1 : 0;
  std::string sizes = absl::StrFormat("heads %d/%d x %d", spec.heads, spec.kv_heads, spec.head_dim);
  if (attention.window != 0) absl::StrAppend(&sizes, " in a window of ", attention.window);
  const LayerWork mixer = {.forward = {.attention_flops = scores,
                                       .moved_elements = tokens * 2 * qkv,
                                       .small_collectives = gathers},
                           .input_grad = {.attention_flops = 2 * scores,
                                          .moved_elements = tokens * 2 * qkv,
                                          .small_collectives = gathers},
                           .attention = attention,
                           .sizes = sizes};
  return ResidualWork(spec.residual, inputs, ProjectionsWork(AttentionRoles(), inputs, qkv, queries, mixer));
}

std::unique_ptr<Layer> BuildLayer(const AttentionSpec& spec, const ModelContext& context, int layer) {
  return std::make_unique<ResidualLayer>(spec.residual, context, layer,
                                         std::make_unique<AttentionBranch>(spec, context, layer));
}

}  // namespace eagerpipe
