#include "models/layers/stage.h"

#include "models/layers/declaration.h"

namespace eagerpipe {

Stage::Stage(const ModelContext& context, int begin, int end, Recompute recompute)
    : context_(context), begin_(begin) {
  context_.recompute = recompute;
  context_.defers_weight_grads &= !context_.recomputes();
  if (context_.recomputes()) context_.weight_group = 1;
  for (int layer = begin; layer < end; ++layer) layers_.push_back(CreateLayer(context_, layer));
}

void Stage::AllocateScratch(Arena& arena) {
  const Arena start = arena;
  for (int index = 0; index < std::ssize(layers_); ++index) {
    Arena shared = start;
    layers_[index]->AllocateScratch(shared);
    if (!KeepsActivations(index)) layers_[index]->AllocateSaved(shared, 1);
    arena.Cover(shared);
  }
}

void Stage::AllocateSaved(Arena& arena, const KeptSlots& slots) {
  for (int index = 0; index < std::ssize(layers_); ++index) {
    if (KeepsActivations(index)) layers_[index]->AllocateSaved(arena, slots.saved);
    layers_[index]->AllocateKept(arena, slots);
    if (index + 1 == std::ssize(layers_)) break;
    residuals_.push_back(arena.Allocate(context_.dtype,
                                        (RunsBackward(index + 1) ? slots.saved : 1) * context_.own_tokens(),
                                        context_.config.hidden));
  }
}

Tensor Stage::Residual(const Pass& pass, int index, Tensor first, Tensor last) const {
  if (index == 0) return first;
  if (index == std::ssize(layers_)) return last;
  return RunsBackward(index) ? pass.Saved(residuals_[index - 1], context_.own_tokens())
                             : residuals_[index - 1];
}

std::vector<Tensor> Stage::Residuals(const Pass& pass, Tensor first, Tensor last) const {
  std::vector<Tensor> stream;
  for (int index = 0; index < pieces(); ++index) stream.push_back(Residual(pass, index, first, last));
  stream.push_back(last);
  return stream;
}

Pass Stage::LayerPass(Pass pass, int index) const {
  if (!KeepsActivations(index)) pass.slot = 0;
  pass.whole_backward |= context_.recomputes();
  return pass;
}

void Stage::Forward(const Pass& pass, const StageEdges& edges, int piece) {
  if (layers_.empty()) return pass.stream.Copy(edges.output, edges.input);
  layers_[piece]->Forward(LayerPass(pass, piece), Residual(pass, piece, edges.input, edges.output),
                          Residual(pass, piece + 1, edges.input, edges.output));
}

void Stage::BackwardInput(const Pass& pass, const StageEdges& edges, int piece) {
  if (layers_.empty()) return pass.stream.Copy(edges.input_grad, edges.output_grad);
  const int index = pieces() - 1 - piece;
  if (!RunsBackward(index)) return;
  Layer& layer = *layers_[index];
  const Tensor x = Residual(pass, index, edges.input, edges.output);
  const Tensor dy = Residual(pass, index + 1, edges.input_grad, edges.output_grad);
  if (context_.recomputes()) {
    Pass again = LayerPass(pass, index);
    again.hook = nullptr;  // it has seen these
    again.is_recompute = true;
    layer.Forward(again, x, {});
  }
  layer.BackwardInput(LayerPass(pass, index), x, dy,
                      Residual(pass, index, edges.input_grad, edges.output_grad));
  if (context_.recomputes()) layer.BackwardWeight(LayerPass(pass, index), dy);
}

void Stage::BackwardWeight(const Pass& pass, const StageEdges& edges, int piece) {
  const int index = pieces() - 1 - piece;
  if (layers_.empty() || !KeepsActivations(index)) return;
  layers_[index]->BackwardWeight(pass, Residual(pass, index + 1, edges.input_grad, edges.output_grad));
}

}  // namespace eagerpipe
