#include "models/layers/stage.h"

#include "models/layers/declaration.h"

namespace eagerpipe {

Stage::Stage(const ModelContext& context, int begin, int end, bool recompute)
    : context_(context), recompute_(recompute) {
  context_.defers_weight_grads &= !recompute;
  for (int layer = begin; layer < end; ++layer) layers_.push_back(CreateLayer(context_, layer));
}

void Stage::AllocateScratch(Arena& arena) {
  const Arena start = arena;
  for (const auto& layer : layers_) {
    Arena shared = start;
    layer->AllocateScratch(shared);
    if (recompute_) layer->AllocateSaved(shared, 1);
    arena.Cover(shared);
  }
}

void Stage::AllocateSaved(Arena& arena, int slots) {
  for (const auto& layer : layers_) {
    if (!recompute_) layer->AllocateSaved(arena, slots);
    if (layer == layers_.back()) break;
    residuals_.push_back(
        arena.Allocate(context_.dtype, slots * context_.own_tokens(), context_.config.hidden));
  }
}

Tensor Stage::Residual(const Pass& pass, int index, Tensor first, Tensor last) const {
  if (index == 0) return first;
  return index == std::ssize(layers_) ? last : pass.Saved(residuals_[index - 1], context_.own_tokens());
}

std::vector<Tensor> Stage::Residuals(const Pass& pass, Tensor first, Tensor last) const {
  std::vector<Tensor> stream;
  for (int index = 0; index < pieces(); ++index) stream.push_back(Residual(pass, index, first, last));
  stream.push_back(last);
  return stream;
}

Pass Stage::LayerPass(Pass pass) const {
  if (recompute_) pass.slot = 0;
  pass.whole_backward |= recompute_;
  return pass;
}

void Stage::Forward(const Pass& pass, const StageEdges& edges, int piece) {
  if (layers_.empty()) return pass.stream.Copy(edges.output, edges.input);
  layers_[piece]->Forward(LayerPass(pass), Residual(pass, piece, edges.input, edges.output),
                          Residual(pass, piece + 1, edges.input, edges.output));
}

void Stage::BackwardInput(const Pass& pass, const StageEdges& edges, int piece) {
  if (layers_.empty()) return pass.stream.Copy(edges.input_grad, edges.output_grad);
  const int index = pieces() - 1 - piece;
  Layer& layer = *layers_[index];
  const Tensor x = Residual(pass, index, edges.input, edges.output);
  const Tensor dy = Residual(pass, index + 1, edges.input_grad, edges.output_grad);
  if (recompute_) {
    Pass again = LayerPass(pass);
    again.hook = nullptr;  // it has seen these
    layer.Forward(again, x, {});
  }
  layer.BackwardInput(LayerPass(pass), x, dy, Residual(pass, index, edges.input_grad, edges.output_grad));
  if (recompute_) layer.BackwardWeight(LayerPass(pass), dy);
}

void Stage::BackwardWeight(const Pass& pass, const StageEdges& edges, int piece) {
  if (layers_.empty() || recompute_) return;
  const int index = pieces() - 1 - piece;
  layers_[index]->BackwardWeight(pass, Residual(pass, index + 1, edges.input_grad, edges.output_grad));
}

}  // namespace eagerpipe
