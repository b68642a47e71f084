#include "models/work.h"

#include "models/layer.h"

namespace eagerpipe {

LayerWork WorkOfLayer(const ModelConfig& config, const AttentionShape& shape, int layer) {
  const auto tokens = static_cast<double>(shape.tokens());
  const auto qkv = static_cast<double>(shape.qkv_width()), queries = static_cast<double>(shape.query_width());
  const double hidden = config.hidden, ffn = config.ffn, vocabulary = config.vocabulary;
  switch (KindOfLayer(config, layer)) {
    case LayerKind::kEmbedding:
      return {.forward = {.moved_elements = tokens * 2 * hidden, .collectives = 1},
              .weight_grad = {.moved_elements = tokens * 5 * hidden, .collectives = 1}};
    case LayerKind::kAttention: {
      const double products = 2 * tokens * hidden * (qkv + queries),
                   scores = 2 * tokens * shape.seq * queries;
      return {{products, scores, tokens * (2 * hidden + 2 * qkv), 2},
              {products, 2 * scores, tokens * (4 * hidden + 2 * qkv), 2},
              {products}};
    }
    case LayerKind::kMlp: {
      const auto wide = static_cast<double>(config.mlp_width());
      const double products = 2 * tokens * hidden * (wide + ffn);
      return {{products, 0, tokens * (2 * hidden + wide + ffn), 2},
              {products, 0, tokens * (4 * hidden + 2 * wide + ffn), 2},
              {products}};
    }
    case LayerKind::kHead:
      break;
  }
  return {.input_grad = {6 * tokens * hidden * vocabulary, 0, tokens * (5 * hidden + 3 * vocabulary), 2}};
}

double TrainingFlopsPerToken(const ModelConfig& config, int seq) {
  double flops = 0;
  for (int layer = 0; layer < config.layers(); ++layer) {
    const LayerWork work = WorkOfLayer(config, ShapeOf(config, 1, seq), layer);
    for (const Work& pass : {work.forward, work.input_grad, work.weight_grad}) {
      flops += pass.matmul_flops + pass.attention_flops;
    }
  }
  return flops / seq;
}

}  // namespace eagerpipe
