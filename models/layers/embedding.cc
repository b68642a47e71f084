#include "absl/strings/str_format.h"
#include "models/layers/declaration.h"
#include "models/layers/parameter_list.h"

namespace eagerpipe {
namespace {

// It saves nothing: every pass is given the tokens.
class EmbeddingLayer final : public Layer {
 public:
  EmbeddingLayer(const EmbeddingSpec& spec, const ModelContext& context, int layer)
      : context_(context),
        scale_(static_cast<float>(spec.scale)),
        table_(context.parameters.Get(layer, "tokens")),
        positions_(context.parameters.Get(layer, "positions")) {}

  void AllocateScratch(Arena& arena) override {
    if (context_.is_tensor_parallel())
      whole_ = arena.Allocate(context_.dtype, context_.shape.tokens(), context_.config.hidden);
  }

  void Forward(const Pass& pass, Tensor /*x*/, Tensor y) override {
    if (y.empty()) return;
    pass.ops.Embed(context_.is_tensor_parallel() ? whole_ : y, table_.weight.Rows(0, held().rows),
                   {pass.data.tokens, held().first_row}, /*accumulate=*/false, scale_);
    if (context_.is_tensor_parallel()) pass.group->ReduceScatter(y, whole_);
    if (!positions_.weight.empty())
      pass.ops.Embed(y, positions_.weight, pass.data.positions.Part(context_.tp), /*accumulate=*/true);
  }

  void BackwardInput(const Pass& /*pass*/, Tensor /*x*/, Tensor /*dy*/, Tensor /*dx*/) override {}

  void BackwardWeight(const Pass& pass, Tensor dy) override {
    for (const Parameter* table : {&table_, &positions_}) {
      if (!pass.accumulate && !table->grad.empty()) pass.stream.Zero(table->grad);
    }
    // The ids of the pass's later micro-batches follow its first's. `whole_` holds one micro-batch.
    const int turns = context_.is_tensor_parallel() ? pass.count : 1;
    const int64_t tokens = pass.count / turns * context_.shape.tokens();
    for (int turn = 0; turn < turns; ++turn) {
      AddGradients(pass, dy.Part({turn, turns}), pass.data.tokens.Rows(turn * tokens, tokens),
                   pass.data.positions.Rows(turn * tokens, tokens));
    }
    const int64_t padding = context_.config.padding_token.value_or(-1) - held().first_row;
    if (padding >= 0 && padding < held().rows && !table_.grad.empty())
      pass.stream.Zero(table_.grad.Rows(padding, 1));
  }

 private:
  // This rank's part of the vocabulary.
  const Region& held() const { return table_.shard.regions[0]; }

  void AddGradients(const Pass& pass, Tensor dy, Tensor tokens, Tensor positions) const {
    if (!table_.grad.empty()) {
      if (context_.is_tensor_parallel()) pass.group->AllGather(whole_, dy);
      pass.ops.EmbedBackward(table_.grad.Rows(0, held().rows), context_.is_tensor_parallel() ? whole_ : dy,
                             {tokens, held().first_row}, scale_);
    }
    if (!positions_.grad.empty()) pass.ops.EmbedBackward(positions_.grad, dy, positions.Part(context_.tp));
  }

  ModelContext context_;
  float scale_;
  const Parameter &table_, &positions_;
  Tensor whole_;  // scratch: a row for every token of the micro-batch
};

}  // namespace

LayerTraits DeclareTraits(const EmbeddingSpec& spec, const ModelConfig& /*config*/) {
  return {.kind = "embedding", .has_learned_positions = !spec.positions_module.empty()};
}

Fields DeclareFields(const EmbeddingSpec& spec, const ModelConfig& config) {
  const auto& [module, scale, positions_module] = spec;
  return {{"embedding_scale", absl::StrFormat("%.9g", scale)},
          {"learned_positions", absl::StrCat(positions_module.empty() ? 0 : config.max_positions)}};
}

// Checkpoints know these two by their bare names.
void DeclareParameters(const EmbeddingSpec& spec, const ModelConfig& config, ParameterList& list) {
  ParameterSpec& tokens = list.AddVocabularyMatrix("tokens", spec.module);
  tokens.name = "embedding";
  tokens.has_deferrable_grad = true;
  if (spec.positions_module.empty()) return;
  ParameterSpec& positions = list.AddMatrix("positions", config.hidden,
                                            {list.WeightOf(spec.positions_module, config.max_positions)});
  positions.name = "positions";
  positions.has_deferrable_grad = true;
}

LayerWork DeclareWork(const EmbeddingSpec& /*spec*/, const WorkInputs& inputs) {
  const auto& [config, tuning, shape] = inputs;
  const auto elements = static_cast<double>(shape.tokens() * config.hidden);
  return {.forward = {.moved_elements = 2 * elements, .collectives = 1},
          .weight_grad = {.moved_elements = 5 * elements, .collectives = 1},
          .sizes = absl::StrCat("hidden ", config.hidden)};
}

std::unique_ptr<Layer> BuildLayer(const EmbeddingSpec& spec, const ModelContext& context, int layer) {
  return std::make_unique<EmbeddingLayer>(spec, context, layer);
}

}  // namespace eagerpipe
