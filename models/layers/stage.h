#pragma once

#include <memory>
#include <vector>

#include "models/layers/layer.h"

namespace eagerpipe {

// The tensors at a stage's two cuts, for one micro-batch.
struct StageEdges {
  Tensor input, output, output_grad, input_grad;
};

// A run of layers, and the residual stream between them. A pass is enqueued in `pieces()` calls, numbered
// from 0, so that the caller can look after its transfers in between.
class Stage {
 public:
  // Layers [begin, end), which may be none. With `recompute`, a layer keeps little but its input, and the
  // backward pass runs the layer again and finishes its weight gradient at once. Layers before
  // the first that trains keep nothing, and have no backward pass.
  Stage(const ModelContext& context, int begin, int end, Recompute recompute);

  // `arena` moves past what the hungriest layer needs.
  void AllocateScratch(Arena& arena);
  void AllocateSaved(Arena& arena, const KeptSlots& slots);

  int pieces() const { return layers_.empty() ? 1 : static_cast<int>(layers_.size()); }

  void Forward(const Pass& pass, const StageEdges& edges, int piece);
  void BackwardInput(const Pass& pass, const StageEdges& edges, int piece);
  void BackwardWeight(const Pass& pass, const StageEdges& edges, int piece);

  // The residual stream at the stage's cuts and between its layers, in order. After `Forward` it lasts until
  // the backward pass, and after `BackwardInput` it holds the gradients.
  std::vector<Tensor> Residuals(const Pass& pass, Tensor first, Tensor last) const;

 private:
  // The residual stream before layer `index`; `first` and `last` stand at the stage's cuts.
  Tensor Residual(const Pass& pass, int index, Tensor first, Tensor last) const;

  bool RunsBackward(int index) const { return context_.config.TuningOf(begin_ + index).runs_backward(); }
  // If not, layer `index` has one slot of activations, in scratch memory.
  bool KeepsActivations(int index) const { return !context_.recomputes() && RunsBackward(index); }
  Pass LayerPass(Pass pass, int index) const;

  ModelContext context_;
  int begin_;
  std::vector<std::unique_ptr<Layer>> layers_;
  std::vector<Tensor> residuals_;  // after each layer but the last; their gradients overwrite them
};

}  // namespace eagerpipe
