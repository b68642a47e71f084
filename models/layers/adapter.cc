#include "models/layers/adapter.h"

namespace eagerpipe {

Adapter::Adapter(const ModelContext& context, int layer, const std::string& role, int64_t tokens,
                 double scale)
    : a_(context.parameters.Get(layer, role + ".lora_a")),
      b_(context.parameters.Get(layer, role + ".lora_b")),
      tokens_(tokens),
      outputs_(context.parameters.Get(layer, role).weight.rows) {
  if (!exists()) return;
  scale_ = static_cast<float>(scale * context.config.tuning.lora_scale());
  const ParameterSpec& weight = *context.parameters.Get(layer, role).spec;
  const int64_t shards = weight.shard_dim == ShardDim::kRows ? context.tp.count : 1;
  layout_.block_cols = context.config.tuning.lora_rank;
  for (const int part : context.config.TuningOf(layer).adapted.at(role)) {
    for (int earlier = 0; earlier < part; ++earlier)
      layout_.first_row[layout_.blocks] += weight.parts[earlier].rows / shards;
    layout_.rows[layout_.blocks++] = weight.parts[part].rows / shards;
  }
}

void Adapter::AllocateScratch(Arena& arena) {
  if (!exists()) return;
  dlow_ = arena.Allocate(a_.weight.dtype, tokens_, a_.weight.rows);
  if (!is_block_diagonal()) return;
  full_b_ = arena.Allocate(b_.weight.dtype, outputs_, a_.weight.rows);
  full_b_grad_ = arena.Allocate(DType::kF32, outputs_, a_.weight.rows);
}

void Adapter::AllocateSaved(Arena& arena, int slots) {
  if (exists()) low_ = arena.Allocate(a_.weight.dtype, slots * tokens_, a_.weight.rows);
}

// With the zeros spelt out, one matmul serves all parts, and reads or writes the activations once.
Tensor Adapter::FullB(Ops& ops) const {
  if (!is_block_diagonal()) return b_.weight;
  ops.SpreadBlocks(full_b_, b_.weight, layout_);
  return full_b_;
}

void Adapter::ProjectDown(const Pass& pass, Tensor x) const {
  pass.ops.Matmul(pass.Saved(low_), x, a_.weight, {.transpose_b = true});
}

void Adapter::ProjectUp(const Pass& pass, Tensor y, Tensor residual) const {
  pass.ops.Matmul(y, pass.Saved(low_), FullB(pass.ops),
                  {.transpose_b = true, .addend = residual, .scale = scale_});
}

void Adapter::Backward(const Pass& pass, Tensor dx, Tensor x, Tensor dy) const {
  const auto so_far = [&](Tensor grad) { return pass.accumulate ? grad : Tensor(); };
  if (is_block_diagonal()) {
    pass.ops.Matmul(full_b_grad_, dy, pass.Saved(low_), {.transpose_a = true, .scale = scale_});
    pass.ops.GatherBlocks(b_.grad, full_b_grad_, layout_, pass.accumulate);
  } else {
    pass.ops.Matmul(b_.grad, dy, pass.Saved(low_),
                    {.transpose_a = true, .addend = so_far(b_.grad), .scale = scale_});
  }
  pass.ops.Matmul(dlow_, dy, FullB(pass.ops), {.scale = scale_});
  pass.ops.Matmul(a_.grad, dlow_, x, {.transpose_a = true, .addend = so_far(a_.grad)});
  if (!dx.empty()) pass.ops.Matmul(dx, dlow_, a_.weight, {});
}

}  // namespace eagerpipe
