#include "runtime/profile/live_memory.h"

#include <algorithm>
#include <map>
#include <utility>

#include "runtime/planner/stage_memory.h"

namespace eagerpipe {
namespace {

// From a micro-batch's first use of a slot to its last.
using SlotLifetimes = std::map<std::pair<Slot, int>, Span>;

SlotLifetimes FindSlotLifetimes(const RankStep& step, const Plan& plan, int rank) {
  SlotLifetimes lifetimes;
  const auto use = [&](const Slot& slot, const Job& job, Span span) {
    if (!slot.exists()) return;
    Span& held = lifetimes.try_emplace({slot, job.micro_batch}, span).first->second;
    held = {std::min(held.start, span.start), std::max(held.end, span.end)};
  };
  const RankPlan& mine = plan.ranks[rank];
  for (size_t position = 0; position < mine.jobs.size(); ++position) {
    const Job& job = mine.jobs[position].job;
    const JobSlots& slots = mine.jobs[position].slots;
    const Span span = step.tasks[position];
    use(slots.saved, job, span);
    use(job.IsForward() ? slots.output : slots.output_grad, job, span);
    if (job.kind != JobKind::kWeightGrad) use(slots.input, job, span);
    if (job.ComputesInputGrad()) use(slots.input_grad, job, span);
  }
  for (size_t i = 0; i < mine.transfers.size(); ++i) {
    const Transfer& transfer = plan.transfers[mine.transfers[i]];
    if (!transfer.source.exists()) continue;
    use(transfer.from == rank ? transfer.source : transfer.destination,
        plan.ranks[transfer.from].jobs[transfer.send_after].job, step.transfers[i].stream);
  }
  return lifetimes;
}

}  // namespace

// Only a rank's total of saved activations is known, so it is divided among its stages by their estimates.
LiveMemory::LiveMemory(const ProfiledRun& run) : run_(run) {
  const StageMemory memory(run.spec, run.layout.table);
  const Staging& staging = run.layout.staging;
  std::vector<double> estimates, rank_totals(run.spec.pp_size);
  for (int stage = 0; stage < staging.stages(); ++stage) {
    const auto bytes = [&](int slots) {
      return memory.Bytes(staging.cuts[stage], staging.cuts[stage + 1], staging.recompute[stage], {slots, 0});
    };
    estimates.push_back(static_cast<double>(bytes(1) - bytes(0)));
    rank_totals[staging.stage_rank[stage]] += estimates.back() * run.plan().PoolSize(stage, Pool::kSaved);
  }
  for (int stage = 0; stage < staging.stages(); ++stage) {
    const int rank = staging.stage_rank[stage];
    const auto activations = static_cast<double>(run.layout.memory[rank][run.plan_index].activations);
    saved_slot_bytes_.push_back(
        static_cast<int64_t>(activations * estimates[stage] / std::max(1.0, rank_totals[rank])));
  }
}

std::vector<LiveBytes> LiveMemory::Over(const RankStep& step, int rank) const {
  std::map<double, LiveBytes> changes = {{step.whole.start, {}}};
  for (const auto& [use, span] : FindSlotLifetimes(step, run_.plan(), run_.PipelineRank(rank))) {
    const Slot& slot = use.first;
    const bool is_saved = slot.pool == Pool::kSaved;
    const int64_t bytes = is_saved ? saved_slot_bytes_[slot.stage] : run_.spec.message_bytes();
    const auto kind = is_saved ? &LiveBytes::activations : &LiveBytes::messages;
    changes[span.start].*kind += bytes;
    changes[span.end].*kind -= bytes;
  }
  std::vector<LiveBytes> levels;
  for (LiveBytes level; const auto& [time, change] : changes) {
    level = {time, level.activations + change.activations, level.messages + change.messages};
    levels.push_back(level);
  }
  return levels;
}

}  // namespace eagerpipe
