#pragma once

#include <optional>
#include <span>

#include "comm/collectives.h"
#include "models/layers/layer.h"
#include "scheduler/schedule.h"

namespace eagerpipe {

// Hooks that the trainer calls as it enqueues a step, in this order. Work that a hook puts on the compute
// stream sees tensors as they are at that point. A hook writes no tensor, and never waits.
class Watcher : public Hook {
 public:
  // Whether it needs anything from inside this job. If so, the job cannot be replayed as a CUDA graph.
  virtual bool LooksInside(const Job& job) const = 0;

  // Around each layer's part of the job at `position` in the rank's list. A graph runs all parts in the
  // first.
  virtual void BeforePiece(int position, int piece) = 0;
  virtual void AfterPiece() = 0;

  // With `Stage::Residuals`; none for a W.
  virtual void AfterJob(std::span<const Tensor> residuals) = 0;

  // Transfers and the data-parallel gradient reductions have ended too.
  virtual void AfterAllJobs() = 0;

  // The gradients are complete, and not clipped. Before the first update, Adam's moments are zeros.
  virtual void BeforeUpdate(bool is_first) = 0;

  // In FP8, in place of the update: the step's passes were discarded, and all calls above are repeated.
  virtual void StartOver() = 0;

  // With `Optimizer::LastUpdate`, unless the update was skipped.
  virtual void AfterUpdate(const std::optional<SummaryFormula>& update) = 0;

  // Before and after each collective on the compute stream, inside jobs or not.
  virtual void AtCollective(CollectiveKind kind, std::span<const SharedTensor> tensors, bool has_run) = 0;
};

}  // namespace eagerpipe
