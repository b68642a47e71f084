#pragma once

#include "models/layers/layer.h"
#include "models/layers/parameter_list.h"

namespace eagerpipe {

// The RMSNorms of an attention layer's queries and keys: of each head, or of all heads together. The second
// kind all-gathers each token's sums, since tensor-parallel ranks hold different heads.
class QkNorm {
 public:
  // `spec` outlives this.
  QkNorm(const AttentionSpec& spec, const ModelContext& context, int layer);

  static void DeclareParameters(const AttentionSpec& spec, ParameterList& list);

  bool exists() const { return spec_.query_norm.exists(); }

  void AllocateScratch(Arena& arena);
  void AllocateSaved(Arena& arena, int slots);

  // Both give `qkv` normalised, in scratch memory. `Repeat` is for the backward pass, and needs no other
  // rank.
  Tensor Forward(const Pass& pass, Tensor qkv) const;
  Tensor Repeat(const Pass& pass, Tensor qkv) const;

  // Overwrites `qkv` with its gradient.
  void Backward(const Pass& pass, Tensor qkv, Tensor dnormed) const;

 private:
  bool spans_heads() const { return exists() && !spec_.norms_each_head; }
  HeadNormTensors OfEachHead(Tensor qkv) const;
  QkNormTensors OfAllHeads(const Pass& pass, Tensor qkv) const;
  void GatherDots(const Pass& pass, Tensor dots, Tensor qkv, Tensor other, Tensor weight) const;

  const AttentionSpec& spec_;
  const Parameter& weight_;
  AttentionShape shape_;
  DType dtype_;
  Share tp_;
  Tensor squares_;        // saved
  Tensor normed_, dots_;  // scratch
};

}  // namespace eagerpipe
