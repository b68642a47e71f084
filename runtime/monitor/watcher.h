#pragma once

#include <optional>
#include <span>

#include "comm/collectives.h"
#include "models/layer.h"
#include "scheduler/schedule.h"

namespace eagerpipe {

// Is told of a step as the host enqueues it, in this order. What it puts on the compute stream sees tensors
// as they are at that point. It writes none of them, and never waits.
class Watcher : public Tap {
 public:
  // Whether `See` wants anything of this job, which then cannot replay as a graph.
  virtual bool LooksInside(const Job& job) const = 0;

  // Around each layer's part of the job at `position` in the rank's list. A graph runs all parts in the
  // first.
  virtual void BeforePiece(int position, int piece) = 0;
  virtual void AfterPiece() = 0;

  // With `Stage::Residuals`; none for a W.
  virtual void AfterJob(std::span<const Tensor> residuals) = 0;

  // Transfers and the sums over replicas have ended too.
  virtual void AfterAllJobs() = 0;

  // The gradients are complete, and not clipped. Before the first update, Adam's moments are zeros.
  virtual void BeforeUpdate(bool is_first) = 0;

  // In place of the update, in FP8: all of the above was thrown away, and comes again.
  virtual void StartOver() = 0;

  // With `Optimizer::LastUpdate`, unless the update was skipped.
  virtual void AfterUpdate(const std::optional<SummaryFormula>& update) = 0;

  // Before and after each collective on the compute stream, inside jobs or not.
  virtual void AtCollective(CollectiveKind kind, std::span<const SharedTensor> tensors, bool has_run) = 0;
};

}  // namespace eagerpipe
