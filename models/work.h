#pragma once

#include "kernels/ops.h"
#include "models/config.h"

namespace eagerpipe {

// What one pass of one micro-batch asks of a device.
struct Work {
  double matmul_flops = 0;
  double attention_flops = 0;  // causal: half of the full square
  double moved_elements = 0;   // activations that the other kernels read and write
  int collectives = 0;         // of the residual stream, if tensor ranks share the layer
};

struct LayerWork {
  Work forward, input_grad, weight_grad;
};

LayerWork WorkOfLayer(const ModelConfig& config, const AttentionShape& shape, int layer);

// What training needs for each token, recomputation aside: the numerator of MFU.
double TrainingFlopsPerToken(const ModelConfig& config, int seq);

}  // namespace eagerpipe
