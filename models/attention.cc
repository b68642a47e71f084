#include "models/residual_layer.h"

namespace eagerpipe {
namespace {

class AttentionLayer final : public ResidualLayer {
 public:
  AttentionLayer(const ModelContext& context, int layer)
      : ResidualLayer(context, layer), head_norm_(context.parameters.Get(layer, Role::kHeadNorm)) {}

  void AllocateScratch(Arena& arena) override {
    ResidualLayer::AllocateScratch(arena);
    dqkv_ = arena.Allocate(context().dtype, shape().tokens(), shape().qkv_width());
    if (config().has_head_norm()) normed_qkv_ = arena.Allocate(dqkv_.dtype, dqkv_.rows, dqkv_.cols);
  }

  void AllocateSaved(Arena& arena, int slots) override {
    ResidualLayer::AllocateSaved(arena, slots);
    // One row a slot, padded so that each starts aligned, as cuDNN needs.
    log_sum_exp_ = arena.Allocate(DType::kF32, slots, RoundUp(shape().tokens() * shape().heads, 64));
  }

 private:
  const AttentionShape& shape() const { return context().shape; }

  const ModelConfig& config() const { return context().config; }

  bool BackwardReadsCore() const override { return true; }

  void CoreForward(const Pass& pass, Tensor qkv, const Operand& out) override {
    const Tensor prepared = PrepareHeads(pass, qkv);
    pass.ops.Attention(Tensors(pass, prepared, out.plain), shape());
    pass.ops.Quantize(out);
  }

  // With no rotation to carry it back, the gradient stays in scratch if nothing needs it later.
  Tensor WideGradient(const Pass& pass, Tensor qkv) const override {
    return config().is_gpt2() && pass.whole_backward ? dqkv_ : qkv;
  }

  void CoreBackward(const Pass& pass, const Operand& wide, Tensor qkv, Tensor out, Tensor dout) override {
    // A head norm's backward pass needs its input, so that is what was saved.
    const Tensor prepared = config().has_head_norm() ? PrepareHeads(pass, qkv) : qkv;
    pass.ops.AttentionBackward(dqkv_, dout, Tensors(pass, prepared, out), shape());
    if (config().is_gpt2()) {
      if (!pass.whole_backward) pass.stream.Copy(qkv, dqkv_);
    } else {
      pass.ops.Rope(prepared, dqkv_, context().rope_table, shape(), /*inverse=*/true);
    }
    if (config().has_head_norm())
      pass.ops.HeadNormBackward(HeadNorm(qkv), prepared, head_norm_.grad, pass.accumulate);
    if (config().has_qkv_bias()) pass.ops.SumRows(in_bias_grad(), wide.plain, pass.accumulate);
    pass.ops.Quantize(wide);
  }

  // What attention reads: `qkv` rotated in place, or normalised and rotated into scratch. Rotations matter
  // only by their differences, so they need not restart with each document.
  Tensor PrepareHeads(const Pass& pass, Tensor qkv) const {
    if (config().has_head_norm()) {
      pass.ops.HeadNorm(normed_qkv_, HeadNorm(qkv));
      qkv = normed_qkv_;
    }
    if (!config().is_gpt2()) pass.ops.Rope(qkv, qkv, context().rope_table, shape(), /*inverse=*/false);
    return qkv;
  }

  HeadNormTensors HeadNorm(Tensor qkv) const {
    return {qkv, head_norm_.weight, shape(), static_cast<float>(config().norm_epsilon)};
  }

  AttentionTensors Tensors(const Pass& pass, Tensor qkv, Tensor out) const {
    return {qkv, out, log_sum_exp_.Rows(pass.slot, 1),
            context().separate_documents ? pass.data.positions : Tensor()};
  }

  const Parameter& head_norm_;
  Tensor log_sum_exp_;        // saved
  Tensor dqkv_, normed_qkv_;  // scratch
};

}  // namespace

AttentionShape ShapeOf(const ModelConfig& config, int micro_batch_size, int seq, int tensor_ranks) {
  return {micro_batch_size, seq, config.heads / tensor_ranks, config.kv_heads / tensor_ranks,
          config.head_dim};
}

std::unique_ptr<Layer> CreateAttention(const ModelContext& context, int layer) {
  return std::make_unique<AttentionLayer>(context, layer);
}

}  // namespace eagerpipe
