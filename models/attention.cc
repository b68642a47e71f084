#include "models/residual_layer.h"

namespace eagerpipe {
namespace {

class AttentionLayer final : public ResidualLayer {
 public:
  using ResidualLayer::ResidualLayer;

  void AllocateScratch(Arena& arena) override {
    ResidualLayer::AllocateScratch(arena);
    dqkv_ = arena.Allocate(context().dtype, shape().tokens(), shape().qkv_width());
  }

  void AllocateSaved(Arena& arena, int slots) override {
    ResidualLayer::AllocateSaved(arena, slots);
    // One row a slot, padded so that each starts aligned, as cuDNN needs.
    log_sum_exp_ = arena.Allocate(DType::kF32, slots, RoundUp(shape().tokens() * shape().heads, 64));
  }

 private:
  const AttentionShape& shape() const { return context().shape; }

  void CoreForward(const Pass& pass, Tensor qkv, Tensor out) override {
    pass.ops.Rope(qkv, qkv, context().rope_table, shape(), /*inverse=*/false);
    pass.ops.Attention({qkv, out, log_sum_exp_.Rows(pass.slot, 1)}, shape());
  }

  void CoreBackward(const Pass& pass, Tensor qkv, Tensor out, Tensor dout) override {
    pass.ops.AttentionBackward(dqkv_, dout, {qkv, out, log_sum_exp_.Rows(pass.slot, 1)}, shape());
    pass.ops.Rope(qkv, dqkv_, context().rope_table, shape(), /*inverse=*/true);
  }

  Tensor log_sum_exp_;  // saved
  Tensor dqkv_;         // scratch
};

}  // namespace

AttentionShape ShapeOf(const ModelConfig& config, int micro_batch_size, int seq) {
  return {micro_batch_size, seq, config.heads, config.kv_heads, config.head_dim};
}

std::unique_ptr<Layer> CreateAttention(const ModelContext& context, int layer) {
  return std::make_unique<AttentionLayer>(context, layer);
}

}  // namespace eagerpipe
