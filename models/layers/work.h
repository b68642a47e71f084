#pragma once

#include <string>

#include "models/layers/layer.h"

namespace eagerpipe {

// What one pass of one micro-batch, or of its mean slice, asks of all the tensor-parallel ranks together.
struct Work {
  double matmul_flops = 0;
  double attention_flops = 0;    // of the keys that queries see, so half of the square without a window
  double moved_elements = 0;     // activations that the other kernels read and write
  int collectives = 0;           // of the residual stream, if the layer is tensor-parallel
  int small_collectives = 0;     // of a few values for each token
  double grouped_flops = 0;      // of the experts that tokens chose; never in FP8
  double expert_weights = 0;     // that those matmuls read, or in W the FP32 gradients that they add to
  double permuted_elements = 0;  // that each tensor-parallel rank moves to and from the experts' rows

  Work& operator+=(const Work& other);
};

struct LayerWork {
  Work forward, input_grad, weight_grad;
  Work recompute;            // the part of `forward` that the backward pass needs again
  AttentionShape attention;  // all zeros in a layer without it
  std::string sizes;         // that its time depends on, as in "heads 32/8 x 128"
};

// What a layer works its own out from, as if it ran both passes.
struct WorkInputs {
  const ModelConfig& config;
  const LayerTuning& tuning;
  MicroBatchShape shape;
};

LayerWork WorkOfLayer(const ModelConfig& config, const MicroBatchShape& shape, int layer);

// What training needs for each token, recomputation aside: the numerator of MFU.
double TrainingFlopsPerToken(const ModelConfig& config, int seq);

// The length of the causal attention without a window that does as much work for each query.
double EquivalentSequence(const AttentionShape& shape);

// By a least-squares line: how much attention's work rises from a sample's start to its end, over its mean.
double AttentionGrowth(const AttentionShape& shape);

// With one tensor-parallel rank's heads. A window that hides no key is none.
AttentionShape AttentionShapeOf(const AttentionSpec& spec, const MicroBatchShape& shape, int tp_size = 1);

// With one tensor-parallel rank's columns.
ExpertsProblem ExpertsProblemOf(const MoeSpec& spec, const WorkInputs& inputs, DType dtype, int tp_size);

}  // namespace eagerpipe
