#pragma once

#include <functional>
#include <memory>
#include <span>
#include <string>

#include "comm/collectives.h"
#include "models/layers/layer.h"
#include "runtime/engine/step_clock.h"
#include "runtime/engine/watcher.h"

namespace eagerpipe {

// A rank's tensor- or data-parallel group, for collectives that run on the compute stream. Over NCCL a call
// only enqueues. Through the host it returns when the data has arrived.
class RankGroup final : public TensorGroup {
 public:
  // What the rank is doing while it waits for a collective.
  struct WaitContext {
    std::string when;            // for the watchdog
    int job = kNone;             // the position of the job that holds the collective
    std::function<void()> poll;  // keeps the rank's transfers moving, which other members may be waiting for
  };

  // `name` is for messages. What the others refer to outlives this.
  RankGroup(GroupKind kind, std::string name, Collectives& collectives, Peers& peers, Stream& compute,
            StepClock& clock);

  void SetWaitContext(WaitContext context) { wait_context_ = std::move(context); }
  void SetWatcher(Watcher* watcher) { watcher_ = watcher; }
  void Run(CollectiveKind kind, std::span<const SharedTensor> tensors);

  void AllGather(Tensor whole, Tensor part) override;
  void ReduceScatter(Tensor part, Tensor whole) override;

  // For collectives on another stream, which must not run at the same time as this group's own.
  Collectives& collectives() { return collectives_; }

 private:
  GroupKind kind_;
  Peers& peers_;
  std::string name_;
  Stream& compute_;
  StepClock& clock_;
  Collectives& collectives_;
  WaitContext wait_context_ = {"while starting"};
  Watcher* watcher_ = nullptr;
};

// Each is null if its parallel size is 1.
struct RankGroups {
  std::unique_ptr<RankGroup> tp, dp;

  void SetWaitContext(const RankGroup::WaitContext& context) const;
  void SetWatcher(Watcher* watcher) const;
  void CheckHealth() const;
  bool BlockDevice() const;
};

}  // namespace eagerpipe
