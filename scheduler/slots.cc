#include "scheduler/slots.h"

#include <algorithm>
#include <functional>
#include <queue>
#include <utility>

namespace eagerpipe {
namespace {

// A job of the pool's rank, or a transfer.
struct Accessor {
  int job = kNone, transfer = kNone;
};

// The time for which one tensor holds a slot, from its writer's start to its last reader's end.
struct LiveRange {
  Accessor writer, last_reader;
  std::vector<Slot*> references;  // the fields that get its slot
  Span span;
};

template <typename T>
using MinHeap = std::priority_queue<T, std::vector<T>, std::greater<>>;

// `ranges` are sorted by start.
int MostAtOnce(const std::vector<LiveRange>& ranges) {
  MinHeap<double> ends;
  for (const LiveRange& range : ranges) {
    if (!ends.empty() && ends.top() <= range.span.start) ends.pop();
    ends.push(range.span.end);
  }
  return static_cast<int>(ends.size());
}

class SlotAssigner {
 public:
  SlotAssigner(Plan& plan, const std::vector<std::vector<JobPositions>>& positions, const Timeline& timeline)
      : plan_(plan),
        positions_(positions),
        timeline_(timeline),
        slots_(plan.stages(), std::vector<JobSlots>(plan.units())),
        ranges_(plan.stages()) {}

  void AddSaved(int stage, int unit) {
    const JobPositions& at = positions_[stage][unit];
    AddLiveRange(stage, Pool::kSaved,
                 {{.job = at.forward}, {.job = at.weight_grad}, {&slots_[stage][unit].saved}});
  }

  // Without a backward pass, the last slice's F is the last reader of the keys.
  void AddKeys(int stage, int micro_batch) {
    const int begin = micro_batch * plan_.slices, end = begin + plan_.slices;
    const JobPositions &first = positions_[stage][begin], &last = positions_[stage][end - 1];
    const auto add = [&](Pool pool, Slot JobSlots::* slot, int writer) {
      LiveRange range{{.job = writer}, {.job = std::max(first.input_grad, last.forward)}};
      for (int unit = begin; unit < end; ++unit) range.references.push_back(&(slots_[stage][unit].*slot));
      AddLiveRange(stage, pool, std::move(range));
    };
    add(Pool::kKeys, &JobSlots::keys, first.forward);
    if (!plan_.forward_only) add(Pool::kKeyGrads, &JobSlots::key_grads, last.input_grad);
  }

  void AddHandover(const Handover& handover) {
    const int stage = handover.stage, unit = handover.unit;
    const JobPositions &early = positions_[stage][unit], &late = positions_[stage + 1][unit];
    JobSlots &early_slots = slots_[stage][unit], &late_slots = slots_[stage + 1][unit];
    AddMessage(handover.activation, {stage, Pool::kOutput, early.forward, &early_slots.output},
               {stage + 1, Pool::kInput, late.input_grad, &late_slots.input});
    if (plan_.forward_only) return;
    AddMessage(handover.gradient, {stage + 1, Pool::kInputGrad, late.input_grad, &late_slots.input_grad},
               {stage, Pool::kOutputGrad, early.weight_grad, &early_slots.output_grad});
  }

  void Finish() {
    plan_.pool_sizes.resize(plan_.stages());
    for (int stage = 0; stage < plan_.stages(); ++stage) {
      for (int pool = 0; pool < kPools; ++pool) {
        plan_.pool_sizes[stage][pool] = FillPool(stage, static_cast<Pool>(pool), ranges_[stage][pool]);
      }
    }
    for (RankPlan& rank : plan_.ranks) {
      for (PlannedJob& planned : rank.jobs) planned.slots = slots_[planned.job.stage][planned.job.unit()];
    }
  }

 private:
  // One end of a message: the job that writes it, or the last job that reads it.
  struct MessageEnd {
    int stage;
    Pool pool;
    int job;
    Slot* slot;
  };

  void AddMessage(int id, const MessageEnd& from, const MessageEnd& to) {
    if (id == kNone) {  // on one rank, the producer writes straight into the consumer's slot
      AddLiveRange(to.stage, to.pool, {{.job = from.job}, {.job = to.job}, {from.slot, to.slot}});
      return;
    }
    Transfer& transfer = plan_.transfers[id];
    AddLiveRange(from.stage, from.pool, {{.job = from.job}, {.transfer = id}, {from.slot, &transfer.source}});
    AddLiveRange(to.stage, to.pool, {{.transfer = id}, {.job = to.job}, {to.slot, &transfer.destination}});
  }

  void AddLiveRange(int stage, Pool pool, LiveRange range) {
    const auto span_of = [&](const Accessor& accessor) {
      return accessor.job != kNone ? timeline_.jobs[plan_.stage_rank[stage]][accessor.job]
                                   : timeline_.transfers[accessor.transfer];
    };
    range.span = {span_of(range.writer).start, span_of(range.last_reader).end};
    ranges_[stage][static_cast<int>(pool)].push_back(std::move(range));
  }

  // Each range takes the slot that has been free longest, which leaves the most slack for late transfers.
  int FillPool(int stage, Pool pool, std::vector<LiveRange>& ranges) {
    if (ranges.empty()) return 0;
    std::ranges::stable_sort(ranges, {}, [](const LiveRange& range) { return range.span.start; });
    const bool ends_a_link = ranges[0].writer.transfer != kNone || ranges[0].last_reader.transfer != kNone;
    // W jobs that merge their matmuls need adjacent slots, so their pools hold whole groups.
    const int group = pool == Pool::kSaved || pool == Pool::kOutputGrad ? plan_.weight_group : 1;
    const int needed = MostAtOnce(ranges) + (ends_a_link ? 1 : 0);
    const int size = std::min((needed + group - 1) / group * group, static_cast<int>(ranges.size()));

    MinHeap<std::pair<double, int>> free_since;
    for (int index = 0; index < size; ++index) free_since.emplace(-1, index);
    std::vector<const LiveRange*> occupant(size);
    for (const LiveRange& range : ranges) {
      const int index = free_since.top().second;
      free_since.pop();
      free_since.emplace(range.span.end, index);
      for (Slot* reference : range.references) *reference = {stage, pool, index};
      if (occupant[index] != nullptr) Order(stage, occupant[index]->last_reader, range.writer);
      occupant[index] = &range;
    }
    return size;
  }

  // Two jobs share the compute stream and need no wait.
  void Order(int stage, const Accessor& reader, const Accessor& next_writer) {
    if (reader.transfer != kNone) {
      plan_.ranks[plan_.stage_rank[stage]].jobs[next_writer.job].drained.push_back(reader.transfer);
    } else if (next_writer.transfer != kNone) {
      int& after = plan_.transfers[next_writer.transfer].receive_after;
      after = std::max(after, reader.job);
    }
  }

  Plan& plan_;
  const std::vector<std::vector<JobPositions>>& positions_;
  const Timeline& timeline_;
  std::vector<std::vector<JobSlots>> slots_;  // by stage, then unit
  std::vector<std::array<std::vector<LiveRange>, kPools>> ranges_;
};

}  // namespace

void AssignSlots(Plan& plan, const std::vector<std::vector<JobPositions>>& positions,
                 const std::vector<Handover>& handovers, const Timeline& timeline) {
  SlotAssigner assigner(plan, positions, timeline);
  for (int stage = 0; stage < plan.stages(); ++stage) {
    for (int unit = 0; unit < plan.units(); ++unit) assigner.AddSaved(stage, unit);
    for (int micro_batch = 0; micro_batch < plan.micro_batches && plan.slices > 1; ++micro_batch)
      assigner.AddKeys(stage, micro_batch);
  }
  for (const Handover& handover : handovers) assigner.AddHandover(handover);
  assigner.Finish();
}

}  // namespace eagerpipe
