#include "models/layers/qk_norm.h"

#include "models/layers/norm.h"

namespace eagerpipe {
namespace {

const char* RoleOfQkNorm(const AttentionSpec& spec) { return spec.norms_each_head ? "head_norm" : "qk_norm"; }

}  // namespace

QkNorm::QkNorm(const AttentionSpec& spec, const ModelContext& context, int layer)
    : spec_(spec),
      weight_(context.parameters.Get(layer, RoleOfQkNorm(spec))),
      shape_(AttentionShapeOf(spec, context.shape, context.tp.count)),
      dtype_(context.dtype),
      tp_(context.tp) {}

void QkNorm::DeclareParameters(const AttentionSpec& spec, ParameterList& list) {
  if (!spec.query_norm.exists()) return;
  const int64_t queries = int64_t{spec.head_dim} * (spec.norms_each_head ? 1 : spec.heads),
                keys = int64_t{spec.head_dim} * (spec.norms_each_head ? 1 : spec.kv_heads);
  ParameterSpec& weight = list.AddVector(
      RoleOfQkNorm(spec), NeutralWeight(spec.query_norm.kind),
      {list.WeightOf(spec.query_norm.module, queries), list.WeightOf(spec.key_norm.module, keys)});
  if (spec.norms_each_head) return;
  weight.shard_dim = ShardDim::kRows;
  weight.sections = {queries, keys};
}

void QkNorm::AllocateScratch(Arena& arena) {
  if (exists()) normed_ = arena.Allocate(dtype_, shape_.tokens(), shape_.qkv_width());
  if (spans_heads()) dots_ = arena.Allocate(DType::kF32, tp_.count * shape_.tokens(), 2);
}

void QkNorm::AllocateSaved(Arena& arena, int slots) {
  if (spans_heads()) squares_ = arena.Allocate(DType::kF32, int64_t{slots} * tp_.count * shape_.tokens(), 2);
}

HeadNormTensors QkNorm::OfEachHead(Tensor qkv) const {
  return {qkv, weight_.weight, shape_, static_cast<float>(spec_.query_norm.epsilon),
          WeightOffset(spec_.query_norm.kind)};
}

QkNormTensors QkNorm::OfAllHeads(const Pass& pass, Tensor qkv) const {
  return {qkv, weight_.weight, pass.Saved(squares_, dots_.rows), shape_,
          static_cast<float>(spec_.query_norm.epsilon)};
}

void QkNorm::GatherDots(const Pass& pass, Tensor dots, Tensor qkv, Tensor other, Tensor weight) const {
  pass.ops.QkDots(dots.Part(tp_), qkv, other, weight, shape_);
  if (pass.group != nullptr) pass.group->AllGather(dots, dots.Part(tp_));
}

Tensor QkNorm::Forward(const Pass& pass, Tensor qkv) const {
  if (spans_heads()) GatherDots(pass, OfAllHeads(pass, qkv).squares, qkv, qkv, {});
  return Repeat(pass, qkv);
}

Tensor QkNorm::Repeat(const Pass& pass, Tensor qkv) const {
  spans_heads() ? pass.ops.QkNorm(normed_, OfAllHeads(pass, qkv))
                : pass.ops.HeadNorm(normed_, OfEachHead(qkv));
  return normed_;
}

void QkNorm::Backward(const Pass& pass, Tensor qkv, Tensor dnormed) const {
  if (!spans_heads())
    return pass.ops.HeadNormBackward(OfEachHead(qkv), dnormed, weight_.grad, pass.accumulate);
  GatherDots(pass, dots_, qkv, dnormed, weight_.weight);
  pass.ops.QkNormBackward(OfAllHeads(pass, qkv), dnormed, dots_, weight_.grad, pass.accumulate);
}

}  // namespace eagerpipe
