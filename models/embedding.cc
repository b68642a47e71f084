#include "models/layer.h"

namespace eagerpipe {
namespace {

// It saves nothing: the tokens stay on the host for the whole step.
class EmbeddingLayer final : public Layer {
 public:
  explicit EmbeddingLayer(const ModelContext& context)
      : context_(context),
        table_(context.parameters.Get(0, Role::kIn)),
        positions_(context.parameters.Get(0, Role::kPositions)) {}

  void AllocateScratch(Arena& arena) override {
    ids_ = arena.Allocate(DType::kI32, context_.shape.tokens(), 1);
  }

  void Forward(const Pass& pass, Tensor /*x*/, Tensor y) override {
    if (y.empty()) return;
    pass.ops.Embed(y, table_.weight, Upload(pass, pass.data.tokens), /*accumulate=*/false);
    if (!positions_.weight.empty())
      pass.ops.Embed(y, positions_.weight, Upload(pass, pass.data.positions), /*accumulate=*/true);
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
  Tensor Upload(const Pass& pass, Tensor ids) const {
    pass.stream.Copy(ids_, ids);
    return ids_;
  }

  // The ids of the pass's later micro-batches follow its first's in host memory.
  void AddGradient(const Pass& pass, const Parameter& table, Tensor ids, Tensor dy) const {
    if (!pass.accumulate) pass.stream.Zero(table.grad);
    for (int64_t first = 0; first < dy.rows; first += ids.rows) {
      pass.ops.EmbedBackward(table.grad, dy.Rows(first, ids.rows), Upload(pass, ids.Rows(first, ids.rows)));
    }
  }

  ModelContext context_;
  const Parameter &table_, &positions_;
  Tensor ids_;
};

}  // namespace

std::unique_ptr<Layer> CreateEmbedding(const ModelContext& context) {
  return std::make_unique<EmbeddingLayer>(context);
}

}  // namespace eagerpipe
