#include "runtime/profile/live_memory.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <utility>

#include "runtime/planner/stage_memory.h"

namespace eagerpipe {
namespace {

// From a micro-batch's or a slice's first use of a slot to its last.
using SlotLifetimes = std::map<std::pair<Slot, int>, Span>;

SlotLifetimes FindSlotLifetimes(const RankStep& step, const Plan& plan, int rank) {
  SlotLifetimes lifetimes;
  const auto use = [&](const Slot& slot, const Job& job, Span span) {
    if (!slot.exists()) return;
    const bool is_shared = slot.pool == Pool::kKeys || slot.pool == Pool::kKeyGrads;
    Span& held = lifetimes.try_emplace({slot, is_shared ? job.micro_batch : job.unit()}, span).first->second;
    held = {std::min(held.start, span.start), std::max(held.end, span.end)};
  };
  const RankPlan& mine = plan.ranks[rank];
  for (size_t position = 0; position < mine.jobs.size(); ++position) {
    const Job& job = mine.jobs[position].job;
    const JobSlots& slots = mine.jobs[position].slots;
    const Span span = step.tasks[position];
    use(slots.saved, job, span);
    use(job.IsForward() ? slots.output : slots.output_grad, job, span);
    if (job.kind != JobKind::kWeightGrad) {
      use(slots.input, job, span);
      use(slots.keys, job, span);
    }
    if (job.ComputesInputGrad()) {
      use(slots.input_grad, job, span);
      use(slots.key_grads, job, span);
    }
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

// Only a rank's total of saved activations is known, so it is divided among its pools by their estimates.
LiveMemory::LiveMemory(const ProfiledRun& run) : run_(run) {
  const StageMemory memory(run.spec, run.layout.table, WeightGroupOf(run.layout.schedules));
  const Staging& staging = run.layout.staging;
  std::vector<double> rank_totals(run.spec.pp_size);
  for (int stage = 0; stage < staging.stages(); ++stage) {
    const auto bytes = [&](const KeptSlots& slots) {
      return memory.Bytes(staging.cuts[stage], staging.cuts[stage + 1], staging.recompute[stage], {slots});
    };
    for (const auto& [pool, one] : {std::pair(Pool::kSaved, KeptSlots{.saved = 1}),
                                    {run.plan().KeysPool(), {.keys = 1}},
                                    {Pool::kKeyGrads, {.key_grads = 1}}}) {
      const auto estimate = static_cast<double>(bytes(one) - bytes({}));
      saved_slot_bytes_[{stage, pool}] += estimate;
      rank_totals[staging.stage_rank[stage]] += estimate * run.plan().PoolSize(stage, pool);
    }
  }
  for (auto& [pool, bytes] : saved_slot_bytes_) {
    const int rank = staging.stage_rank[pool.first];
    bytes *= static_cast<double>(run.layout.memory[rank][run.plan_index].activations) /
             std::max(1.0, rank_totals[rank]);
  }
}

std::vector<LiveBytes> LiveMemory::Over(const RankStep& step, int rank) const {
  std::map<double, LiveBytes> changes = {{step.whole.start, {}}};
  for (const auto& [use, span] : FindSlotLifetimes(step, run_.plan(), run_.PipelineRank(rank))) {
    const Slot& slot = use.first;
    const auto saved = saved_slot_bytes_.find({slot.stage, slot.pool});
    const bool is_saved = saved != saved_slot_bytes_.end();
    const int64_t bytes = is_saved ? std::llround(saved->second) : run_.spec.message_bytes();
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
