#include "models/layer.h"

namespace eagerpipe {
namespace {

// It saves nothing: every pass is given the tokens.
class EmbeddingLayer final : public Layer {
 public:
  explicit EmbeddingLayer(const ModelContext& context)
      : context_(context),
        table_(context.parameters.Get(0, Role::kIn)),
        positions_(context.parameters.Get(0, Role::kPositions)) {}

  void Forward(const Pass& pass, Tensor /*x*/, Tensor y) override {
    if (y.empty()) return;
    pass.ops.Embed(y, table_.weight, pass.data.tokens, /*accumulate=*/false);
    if (!positions_.weight.empty())
      pass.ops.Embed(y, positions_.weight, pass.data.positions, /*accumulate=*/true);
  }

  void BackwardInput(const Pass& /*pass*/, Tensor /*x*/, Tensor /*dy*/, Tensor /*dx*/) override {}

  void BackwardWeight(const Pass& pass, Tensor dy) override {
    AddGradient(pass, table_, pass.data.tokens, dy);
    if (!positions_.weight.empty()) AddGradient(pass, positions_, pass.data.positions, dy);
    if (const std::optional<int>& padding = context_.config.padding_token) {
      pass.stream.Zero(table_.grad.Rows(*padding, 1));
    }
  }

 private:
  // The ids of the pass's later micro-batches follow its first's.
  static void AddGradient(const Pass& pass, const Parameter& table, Tensor ids, Tensor dy) {
    if (!pass.accumulate) pass.stream.Zero(table.grad);
    pass.ops.EmbedBackward(table.grad, dy, ids.Rows(0, dy.rows));
  }

  ModelContext context_;
  const Parameter &table_, &positions_;
};

}  // namespace

std::unique_ptr<Layer> CreateEmbedding(const ModelContext& context) {
  return std::make_unique<EmbeddingLayer>(context);
}

}  // namespace eagerpipe
