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

  void AllocateScratch(Arena& arena) override {
    if (context_.is_sliced())
      whole_ = arena.Allocate(context_.dtype, context_.shape.tokens(), context_.config.hidden);
  }

  void Forward(const Pass& pass, Tensor /*x*/, Tensor y) override {
    if (y.empty()) return;
    pass.ops.Embed(context_.is_sliced() ? whole_ : y, table_.weight.Rows(0, held().rows),
                   {pass.data.tokens, held().first_row}, /*accumulate=*/false);
    if (context_.is_sliced()) pass.group->ReduceScatter(y, whole_);
    if (!positions_.weight.empty())
      pass.ops.Embed(y, positions_.weight, pass.data.positions.Part(context_.tensor), /*accumulate=*/true);
  }

  void BackwardInput(const Pass& /*pass*/, Tensor /*x*/, Tensor /*dy*/, Tensor /*dx*/) override {}

  void BackwardWeight(const Pass& pass, Tensor dy) override {
    for (const Parameter* table : {&table_, &positions_}) {
      if (!pass.accumulate && !table->grad.empty()) pass.stream.Zero(table->grad);
    }
    // The ids of the pass's later micro-batches follow its first's. Slices gather them one at a time.
    const int turns = context_.is_sliced() ? pass.count : 1;
    const int64_t tokens = pass.count / turns * context_.shape.tokens();
    for (int turn = 0; turn < turns; ++turn) {
      AddGradients(pass, dy.Part({turn, turns}), pass.data.tokens.Rows(turn * tokens, tokens),
                   pass.data.positions.Rows(turn * tokens, tokens));
    }
    const int64_t padding = context_.config.padding_token.value_or(-1) - held().first_row;
    if (padding >= 0 && padding < held().rows) pass.stream.Zero(table_.grad.Rows(padding, 1));
  }

 private:
  // This rank's part of the vocabulary.
  const Block& held() const { return table_.slice.blocks[0]; }

  void AddGradients(const Pass& pass, Tensor dy, Tensor tokens, Tensor positions) const {
    if (context_.is_sliced()) pass.group->AllGather(whole_, dy);
    pass.ops.EmbedBackward(table_.grad.Rows(0, held().rows), context_.is_sliced() ? whole_ : dy,
                           {tokens, held().first_row});
    if (!positions_.grad.empty())
      pass.ops.EmbedBackward(positions_.grad, dy, positions.Part(context_.tensor));
  }

  ModelContext context_;
  const Parameter &table_, &positions_;
  Tensor whole_;  // scratch: a row for every token of the micro-batch
};

}  // namespace

std::unique_ptr<Layer> CreateEmbedding(const ModelContext& context) {
  return std::make_unique<EmbeddingLayer>(context);
}

}  // namespace eagerpipe
