#pragma once

#include <functional>
#include <memory>
#include <span>
#include <string>

#include "comm/collectives.h"
#include "models/layer.h"
#include "runtime/monitor/watcher.h"
#include "runtime/profile/step_clock.h"

namespace eagerpipe {

// A rank's tensor group or its replicas: collectives that are part of the compute stream's work. Over NCCL a
// call only enqueues. Through the host it returns when the data has arrived.
class RankGroup final : public TensorGroup {
 public:
  // What the rank is doing meanwhile.
  struct Occasion {
    std::string when;            // for the watchdog
    int job = kNone;             // its position
    std::function<void()> poll;  // keeps the rank's transfers moving, which other members may be waiting for
  };

  // `name` is for messages. What the others refer to outlives this.
  RankGroup(GroupKind kind, std::string name, Collectives& collectives, Peers& peers, Stream& compute,
            StepClock& clock);

  void SetOccasion(Occasion occasion) { occasion_ = std::move(occasion); }
  void SetWatcher(Watcher* watcher) { watcher_ = watcher; }
  void Run(CollectiveKind kind, std::span<const SharedTensor> tensors);

  void AllGather(Tensor whole, Tensor part) override;
  void ReduceScatter(Tensor part, Tensor whole) override;

  // For use on another stream, in turn with this.
  Collectives& collectives() { return collectives_; }

 private:
  GroupKind kind_;
  Peers& peers_;
  std::string name_;
  Stream& compute_;
  StepClock& clock_;
  Collectives& collectives_;
  Occasion occasion_ = {"while starting"};
  Watcher* watcher_ = nullptr;
};

// Null where the grid is one rank wide.
struct RankGroups {
  std::unique_ptr<RankGroup> tensor, replicas;

  void SetOccasion(const RankGroup::Occasion& occasion) const;
  void SetWatcher(Watcher* watcher) const;
  void CheckHealth() const;
  bool BlockDevice() const;
};

}  // namespace eagerpipe
