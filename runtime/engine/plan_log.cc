#include "runtime/engine/plan_log.h"

#include <glog/logging.h>

#include <array>
#include <cstdlib>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "runtime/engine/activity.h"

namespace eagerpipe {
namespace {

const char* PoolName(Pool pool) {
  switch (pool) {
    case Pool::kSaved:
      return "saved";
    case Pool::kInput:
      return "input";
    case Pool::kOutput:
      return "output";
    case Pool::kOutputGrad:
      return "output gradient";
    case Pool::kInputGrad:
      return "input gradient";
    case Pool::kKeys:
      return "keys";
    case Pool::kKeyGrads:
      return "keys' gradient";
  }
  std::abort();
}

const char* WhenReceivesStart(ReceiveTime time) {
  switch (time) {
    case ReceiveTime::kEarly:
      return "as soon as their slot is free";
    case ReceiveTime::kBuffered:
      return "from the link's buffer";
    case ReceiveTime::kLate:
      return "after the job before their consumer";
  }
  std::abort();
}

std::string SlotName(const Slot& slot) {
  return absl::StrFormat("stage %d's %s slot %d", slot.stage, PoolName(slot.pool), slot.index);
}

std::string TransferList(const Plan& plan, const std::vector<int>& ids) {
  return absl::StrJoin(ids, ", ",
                       [&](std::string* out, int id) { *out += ShortName(plan, plan.transfers[id]); });
}

std::string JobOrder(const RankPlan& mine) {
  return absl::StrJoin(mine.jobs, " ",
                       [](std::string* out, const PlannedJob& planned) { *out += ToString(planned.job); });
}

std::string PoolSizes(const Plan& plan, int stage) {
  std::vector<std::string> sizes;
  for (int pool = 0; pool < (plan.slices > 1 ? kPools : static_cast<int>(Pool::kKeys)); ++pool)
    sizes.push_back(absl::StrCat(plan.pool_sizes[stage][pool], " ", PoolName(static_cast<Pool>(pool))));
  return absl::StrJoin(sizes, ", ");
}

std::string JobDecisions(const Plan& plan, const PlannedJob& planned) {
  std::string text = absl::StrCat(ToString(planned.job), " uses ", SlotName(planned.slots.saved));
  if (!planned.inputs.empty()) absl::StrAppend(&text, "; reads ", TransferList(plan, planned.inputs));
  if (!planned.drained.empty()) absl::StrAppend(&text, "; overwrites ", TransferList(plan, planned.drained));
  if (planned.merged != 1) absl::StrAppend(&text, "; runs the matmuls of ", planned.merged, " jobs");
  if (!planned.grad_reduces.empty())
    absl::StrAppend(&text, "; starts ", TransferList(plan, planned.grad_reduces));
  return text;
}

std::string TransferDecisions(const Plan& plan, const Transfer& transfer, int rank) {
  const Prerequisite before = PrerequisiteOf(plan, transfer, rank);
  std::string awaited = "the step's start";
  if (before.job != kNone) awaited = ToString(plan.ranks[rank].jobs[before.job].job);
  if (before.transfer != kNone) awaited = ShortName(plan, plan.transfers[before.transfer]);
  const Slot& slot = transfer.from == rank ? transfer.source : transfer.destination;
  return absl::StrCat(" follows ", awaited, slot.exists() ? ", in " + SlotName(slot) : "");
}

}  // namespace

void LogPlan(const Plan& plan, int rank, std::span<const int> world_ranks) {
  if (!VLOG_IS_ON(1)) return;
  const RankPlan& mine = plan.ranks[rank];
  const std::string who =
      absl::StrCat("rank ", world_ranks[rank], plan.forward_only ? ", evaluation's plan: " : ", plan: ");
  VLOG(1) << who << "jobs " << JobOrder(mine);
  VLOG_IF(1, !mine.transfers.empty()) << who << "transfers " << TransferList(plan, mine.transfers)
                                      << "; receives start " << WhenReceivesStart(plan.receive_time);
  for (int stage = 0; stage < plan.stages(); ++stage)
    VLOG_IF(1, plan.stage_rank[stage] == rank)
        << who << "stage " << stage << " has slots " << PoolSizes(plan, stage);
  for (const PlannedJob& planned : mine.jobs) VLOG(2) << who << JobDecisions(plan, planned);
  for (const int id : mine.transfers) {
    VLOG(2) << who << Describe(plan, plan.transfers[id], world_ranks)
            << TransferDecisions(plan, plan.transfers[id], rank);
  }
}

}  // namespace eagerpipe
