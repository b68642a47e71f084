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

// One tensor's stay in a pool, from its writer's start to its last reader's end.
struct Stay {
  Accessor writer, last_reader;
  std::vector<Slot*> references;  // everything that is told the slot
  Span span;
};

template <typename T>
using MinHeap = std::priority_queue<T, std::vector<T>, std::greater<>>;

// `stays` are sorted by start.
int MostAtOnce(const std::vector<Stay>& stays) {
  MinHeap<double> ends;
  for (const Stay& stay : stays) {
    if (!ends.empty() && ends.top() <= stay.span.start) ends.pop();
    ends.push(stay.span.end);
  }
  return static_cast<int>(ends.size());
}

class SlotAssigner {
 public:
  SlotAssigner(Plan& plan, const std::vector<std::vector<JobPositions>>& positions, const Timeline& timeline)
      : plan_(plan),
        positions_(positions),
        timeline_(timeline),
        slots_(plan.stages(), std::vector<JobSlots>(plan.micro_batches)),
        stays_(plan.stages()) {}

  void AddSaved(int stage, int micro_batch) {
    const JobPositions& at = positions_[stage][micro_batch];
    AddStay(stage, Pool::kSaved,
            {{.job = at.forward}, {.job = at.weight_grad}, {&slots_[stage][micro_batch].saved}});
  }

  void AddHandover(const Handover& handover) {
    const int stage = handover.stage, micro_batch = handover.micro_batch;
    const JobPositions &early = positions_[stage][micro_batch], &late = positions_[stage + 1][micro_batch];
    JobSlots &early_slots = slots_[stage][micro_batch], &late_slots = slots_[stage + 1][micro_batch];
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
        plan_.pool_sizes[stage][pool] = FillPool(stage, static_cast<Pool>(pool), stays_[stage][pool]);
      }
    }
    for (RankPlan& rank : plan_.ranks) {
      for (PlannedJob& planned : rank.jobs)
        planned.slots = slots_[planned.job.stage][planned.job.micro_batch];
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
      AddStay(to.stage, to.pool, {{.job = from.job}, {.job = to.job}, {from.slot, to.slot}});
      return;
    }
    Transfer& transfer = plan_.transfers[id];
    AddStay(from.stage, from.pool, {{.job = from.job}, {.transfer = id}, {from.slot, &transfer.source}});
    AddStay(to.stage, to.pool, {{.transfer = id}, {.job = to.job}, {to.slot, &transfer.destination}});
  }

  void AddStay(int stage, Pool pool, Stay stay) {
    const auto span_of = [&](const Accessor& accessor) {
      return accessor.job != kNone ? timeline_.jobs[plan_.stage_rank[stage]][accessor.job]
                                   : timeline_.transfers[accessor.transfer];
    };
    stay.span = {span_of(stay.writer).start, span_of(stay.last_reader).end};
    stays_[stage][static_cast<int>(pool)].push_back(std::move(stay));
  }

  // Each stay takes the slot that has been free longest, which leaves the most slack for late transfers.
  int FillPool(int stage, Pool pool, std::vector<Stay>& stays) {
    if (stays.empty()) return 0;
    std::ranges::stable_sort(stays, {}, [](const Stay& stay) { return stay.span.start; });
    const bool ends_a_link = stays[0].writer.transfer != kNone || stays[0].last_reader.transfer != kNone;
    // W jobs that share a product need adjacent slots, so their pools hold whole groups.
    const int group = pool == Pool::kSaved || pool == Pool::kOutputGrad ? plan_.weight_group : 1;
    const int needed = MostAtOnce(stays) + (ends_a_link ? 1 : 0);
    const int size = std::min((needed + group - 1) / group * group, static_cast<int>(stays.size()));

    MinHeap<std::pair<double, int>> free_since;
    for (int index = 0; index < size; ++index) free_since.emplace(-1, index);
    std::vector<const Stay*> occupant(size);
    for (const Stay& stay : stays) {
      const int index = free_since.top().second;
      free_since.pop();
      free_since.emplace(stay.span.end, index);
      for (Slot* reference : stay.references) *reference = {stage, pool, index};
      if (occupant[index] != nullptr) Order(stage, occupant[index]->last_reader, stay.writer);
      occupant[index] = &stay;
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
  std::vector<std::vector<JobSlots>> slots_;  // by stage, then micro-batch
  std::vector<std::array<std::vector<Stay>, kPools>> stays_;
};

}  // namespace

void AssignSlots(Plan& plan, const std::vector<std::vector<JobPositions>>& positions,
                 const std::vector<Handover>& handovers, const Timeline& timeline) {
  SlotAssigner assigner(plan, positions, timeline);
  for (int stage = 0; stage < plan.stages(); ++stage) {
    for (int micro_batch = 0; micro_batch < plan.micro_batches; ++micro_batch)
      assigner.AddSaved(stage, micro_batch);
  }
  for (const Handover& handover : handovers) assigner.AddHandover(handover);
  assigner.Finish();
}

}  // namespace eagerpipe
