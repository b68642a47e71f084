#include "runtime/engine/rank_group.h"

#include "absl/strings/str_cat.h"

namespace eagerpipe {

RankGroup::RankGroup(GroupKind kind, std::string name, Collectives& collectives, Peers& peers,
                     Stream& compute, StepClock& clock)
    : kind_(kind),
      peers_(peers),
      name_(std::move(name)),
      compute_(compute),
      clock_(clock),
      collectives_(collectives) {}

void RankGroup::Run(CollectiveKind kind, std::span<const SharedTensor> tensors) {
  if (tensors.empty()) return;
  int64_t bytes = 0;
  for (const SharedTensor& tensor : tensors) bytes += tensor.whole.bytes();
  if (watcher_ != nullptr) watcher_->AtCollective(kind, tensors, /*has_run=*/false);
  clock_.BeginCollective({kind_, kind, bytes, wait_context_.job});
  peers_.Await(absl::StrCat(wait_context_.when, ", waiting for the ", NameOf(kind), " of ", name_), [&] {
    if (collectives_.TryEnqueue(compute_, kind, tensors)) return true;
    if (wait_context_.poll) wait_context_.poll();
    return false;
  });
  clock_.EndCollective();
  if (watcher_ != nullptr) watcher_->AtCollective(kind, tensors, /*has_run=*/true);
}

void RankGroup::AllGather(Tensor whole, Tensor part) {
  const SharedTensor tensor{whole, part};
  Run(CollectiveKind::kAllGather, {&tensor, 1});
}

void RankGroup::ReduceScatter(Tensor part, Tensor whole) {
  const SharedTensor tensor{whole, part};
  Run(CollectiveKind::kReduceScatter, {&tensor, 1});
}

void RankGroups::SetWaitContext(const RankGroup::WaitContext& context) const {
  for (RankGroup* group : {tp.get(), dp.get()}) {
    if (group != nullptr) group->SetWaitContext(context);
  }
}

void RankGroups::SetWatcher(Watcher* watcher) const {
  if (tp) tp->SetWatcher(watcher);
  if (dp) dp->SetWatcher(watcher);
}

void RankGroups::CheckHealth() const {
  for (RankGroup* group : {tp.get(), dp.get()}) {
    if (group != nullptr) group->collectives().CheckHealth();
  }
}

bool RankGroups::BlockDevice() const {
  return (tp && tp->collectives().BlocksDevice()) || (dp && dp->collectives().BlocksDevice());
}

}  // namespace eagerpipe
