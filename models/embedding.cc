#include "models/layer.h"

namespace eagerpipe {
namespace {

// It saves nothing: the tokens stay on the host for the whole step.
class EmbeddingLayer final : public Layer {
 public:
  explicit EmbeddingLayer(const ModelContext& context)
      : context_(context), table_(context.parameters.Get(0, Role::kIn)) {}

  void AllocateScratch(Arena& arena) override {
    tokens_ = arena.Allocate(DType::kI32, context_.shape.tokens(), 1);
  }

  void Forward(const Pass& pass, Tensor /*x*/, Tensor y) override {
    if (y.empty()) return;
    pass.stream.Copy(tokens_, pass.data.tokens);
    pass.ops.Embed(y, table_.weight, tokens_);
  }

  void BackwardInput(const Pass& /*pass*/, Tensor /*x*/, Tensor /*dy*/, Tensor /*dx*/) override {}

  void BackwardWeight(const Pass& pass, Tensor dy) override {
    if (!pass.accumulate) pass.stream.Zero(table_.grad);
    pass.stream.Copy(tokens_, pass.data.tokens);
    pass.ops.EmbedBackward(table_.grad, dy, tokens_);
    if (const std::optional<int>& padding = context_.config.padding_token) {
      pass.stream.Zero(table_.grad.Rows(*padding, 1));
    }
  }

 private:
  ModelContext context_;
  const Parameter& table_;
  Tensor tokens_;
};

}  // namespace

std::unique_ptr<Layer> CreateEmbedding(const ModelContext& context) {
  return std::make_unique<EmbeddingLayer>(context);
}

}  // namespace eagerpipe
