#include "scheduler/lowering.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <vector>

#include "scheduler/slots.h"

namespace eagerpipe {
namespace {

// Where each unit's jobs stand in their rank's list, by stage.
std::vector<std::vector<JobPositions>> FindPositions(const Schedule& schedule) {
  std::vector positions(schedule.stages(), std::vector<JobPositions>(schedule.units()));
  for (const std::vector<Job>& jobs : schedule.jobs) {
    for (int position = 0; position < std::ssize(jobs); ++position) {
      const Job& job = jobs[position];
      JobPositions& found = positions[job.stage][job.unit()];
      if (job.IsForward())
        found = {position, position, position};  // without a backward pass, F is the last reader
      if (job.ComputesInputGrad()) found.input_grad = position;
      if (job.ComputesWeightGrad()) found.weight_grad = position;
    }
  }
  return positions;
}

int AddTransfer(Plan& plan, Transfer transfer) {
  const int id = static_cast<int>(plan.transfers.size());
  std::vector<PlannedJob>& jobs = plan.ranks[transfer.to].jobs;
  if (transfer.consumer != kNone) jobs[transfer.consumer].inputs.push_back(id);
  // A tied gradient has no consumer, and is too large for a link to buffer.
  if (transfer.consumer == kNone ? !plan.overlap() : plan.receive_time != ReceiveTime::kEarly) {
    transfer.receive_after =
        (transfer.consumer == kNone ? static_cast<int>(jobs.size()) : transfer.consumer) - 1;
  }
  plan.transfers.push_back(transfer);
  return id;
}

// Lists what crosses each cut between stages, and adds a transfer where the cut is between ranks.
absl::StatusOr<std::vector<Handover>> AddHandovers(Plan& plan,
                                                   const std::vector<std::vector<JobPositions>>& positions) {
  std::vector<Handover> handovers;
  for (int stage = 0; stage + 1 < plan.stages(); ++stage) {
    const int early_rank = plan.stage_rank[stage], late_rank = plan.stage_rank[stage + 1];
    for (int unit = 0; unit < plan.units(); ++unit) {
      const JobPositions &early = positions[stage][unit], &late = positions[stage + 1][unit];
      Handover& handover = handovers.emplace_back(Handover{.stage = stage, .unit = unit});
      if (early_rank != late_rank) {
        handover.activation = AddTransfer(plan, {.payload = Payload::kActivation,
                                                 .from = early_rank,
                                                 .to = late_rank,
                                                 .send_after = early.forward,
                                                 .consumer = late.forward});
        if (plan.forward_only) continue;
        handover.gradient = AddTransfer(plan, {.payload = Payload::kGradient,
                                               .from = late_rank,
                                               .to = early_rank,
                                               .send_after = late.input_grad,
                                               .consumer = early.input_grad});
      } else if (late.forward < early.forward || (early.input_grad < late.input_grad && !plan.forward_only)) {
        const std::vector<PlannedJob>& jobs = plan.ranks[early_rank].jobs;
        const bool forward = late.forward < early.forward;
        return absl::FailedPreconditionError(
            "the schedule would hang: job " + ToString(jobs[forward ? late.forward : early.input_grad].job) +
            " comes before " + ToString(jobs[forward ? early.forward : late.input_grad].job) +
            ", which makes its input");
      }
    }
  }
  return handovers;
}

// The first stage's rank owns a tied weight. The head's rank gets a copy while the pipeline fills, and
// returns its gradient while the pipeline drains.
void AddTiedTransfers(Plan& plan, const std::vector<JobPositions>& last_stage) {
  const int owner = plan.stage_rank.front(), head = plan.stage_rank.back();
  if (owner == head) return;
  const int first_job = std::ranges::min(last_stage, {}, &JobPositions::forward).forward;
  const int last_input_grad = std::ranges::max(last_stage, {}, &JobPositions::input_grad).input_grad;
  AddTransfer(plan, {.payload = Payload::kTiedWeight, .from = owner, .to = head, .consumer = first_job});
  if (plan.forward_only) return;
  AddTransfer(plan,
              {.payload = Payload::kTiedGradient, .from = head, .to = owner, .send_after = last_input_grad});
}

// One matmul over several micro-batches reads and writes the FP32 gradient once. Their slots must be
// adjacent.
void MergeWeightGrads(std::vector<PlannedJob>& jobs, int most) {
  for (size_t first = 0, next = 1; next < jobs.size(); ++next) {
    PlannedJob &leader = jobs[first], &planned = jobs[next];
    const auto follows = [&](const Slot JobSlots::* slot) {
      return !(planned.slots.*slot).exists() ||
             (planned.slots.*slot).index == (leader.slots.*slot).index + leader.merged;
    };
    if (leader.job.kind == JobKind::kWeightGrad && planned.job.micro_batch % most != 0 &&
        planned.job == Job{leader.job.stage, JobKind::kWeightGrad, leader.job.micro_batch + leader.merged} &&
        follows(&JobSlots::saved) && follows(&JobSlots::output_grad)) {
      ++leader.merged;
      planned.merged = 0;
    } else {
      first = next;
    }
  }
}

// A layer's gradients are reduce-scattered as soon as its part of the stage's last W has run. The head
// reduces a tied gradient before it sends it, so that only this data-parallel rank's shard travels.
void AddGradReduces(Plan& plan, const Costs& costs) {
  if (plan.forward_only || costs.grad_reduces.empty()) return;
  const auto tied =
      std::ranges::find(plan.transfers, Payload::kTiedGradient, &Transfer::payload) - plan.transfers.begin();
  const bool sends_tied = tied < std::ssize(plan.transfers);
  for (int rank = 0; rank < std::ssize(plan.ranks); ++rank) {
    std::vector<PlannedJob>& jobs = plan.ranks[rank].jobs;
    std::map<int, int> last;  // by stage
    for (int position = 0; position < std::ssize(jobs); ++position) {
      if (jobs[position].job.ComputesWeightGrad() && jobs[position].merged > 0)
        last[jobs[position].job.stage] = position;
    }
    for (int position = 0; position < std::ssize(jobs); ++position) {
      const int stage = jobs[position].job.stage;
      if (last[stage] != position) continue;
      for (int piece = 0; piece < std::ssize(costs.grad_reduces[stage]); ++piece) {
        jobs[position].grad_reduces.push_back(static_cast<int>(plan.transfers.size()));
        plan.transfers.push_back({.payload = Payload::kGradReduce,
                                  .from = rank,
                                  .to = rank,
                                  .send_after = position,
                                  .piece = piece});
      }
      if (!sends_tied || stage != plan.stages() - 1) continue;
      plan.transfers[tied].send_after = position;
      plan.transfers[tied].follows = jobs[position].grad_reduces.front();
    }
  }
}

// Times must be positive, so that simulated order is causal order. A transfer that turns out slower than
// planned costs far more than one that turns out faster, so its time is at least a tenth of a mean job.
Costs Pessimistic(Costs costs) {
  double total = 0;
  for (const StageCost& stage : costs.stages) total += stage.total();
  const double mean_job = total > 0 ? total / (3.0 * static_cast<double>(costs.stages.size())) : 1;
  for (StageCost& stage : costs.stages) {
    for (double* time : {&stage.forward, &stage.input_grad, &stage.weight_grad}) {
      *time = std::max(*time, mean_job / 1000);
    }
    stage.merge_saving = std::min(stage.merge_saving, 0.9 * stage.weight_grad);
    stage.LimitGrowth();
  }
  for (std::vector<double>& grad_reduces : costs.grad_reduces) {
    for (double& time : grad_reduces) time = std::max(time, mean_job / 1000);
  }
  costs.latency = std::max(costs.latency, mean_job / 10);
  return costs;
}

// Every rank issues its transfers in one global order: by the time at which they can start. A job goes
// ahead of the transfers that start with it, so that the device has work while their ends shake hands.
void OrderTransfers(Plan& plan, const Timeline& timeline) {
  std::vector<int> order(plan.transfers.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, {}, [&](int id) { return timeline.transfers[id].start; });
  for (const int id : order) {
    plan.ranks[plan.transfers[id].from].transfers.push_back(id);
    if (!plan.transfers[id].is_grad_reduce()) plan.ranks[plan.transfers[id].to].transfers.push_back(id);
  }
  for (size_t rank = 0; rank < plan.ranks.size() && plan.jobs_communicate; ++rank) {
    auto& [jobs, transfers] = plan.ranks[rank];
    for (size_t position = 0; position < jobs.size(); ++position) {
      const auto first_later = std::ranges::lower_bound(transfers, timeline.jobs[rank][position].start, {},
                                                        [&](int id) { return timeline.transfers[id].start; });
      jobs[position].after_transfers = static_cast<int>(first_later - transfers.begin());
    }
  }
}

}  // namespace

absl::StatusOr<Plan> Lower(const Schedule& schedule, const Costs& costs, const LoweringOptions& options) {
  if (absl::Status coverage = CheckCoverage(schedule); !coverage.ok()) return coverage;
  Plan plan{.micro_batches = schedule.micro_batches,
            .slices = schedule.slices,
            .receive_time = options.receive_time,
            .forward_only = schedule.forward_only,
            .jobs_communicate = options.jobs_communicate,
            .weight_group = options.merge_weight_grads && schedule.slices == 1 ? schedule.weight_group : 1,
            .stage_rank = schedule.stage_rank};
  for (const std::vector<Job>& jobs : schedule.jobs) {
    RankPlan& rank = plan.ranks.emplace_back();
    for (const Job& job : jobs) rank.jobs.push_back({.job = job});
  }
  const auto positions = FindPositions(schedule);
  const absl::StatusOr<std::vector<Handover>> handovers = AddHandovers(plan, positions);
  if (!handovers.ok()) return handovers.status();
  if (options.tied_embeddings) AddTiedTransfers(plan, positions.back());

  // Slots come from equal costs, so that a plan's memory depends on its schedule alone, unless that is made
  // to fit the real ones.
  const Costs equal_costs = {.stages = std::vector<StageCost>(plan.stages()), .latency = 1.0 / 1024};
  absl::StatusOr<Timeline> timeline =
      Simulate(plan, schedule.tuned ? Pessimistic(costs) : equal_costs, Rules::kDataFlow);
  if (!timeline.ok()) return timeline.status();
  AssignSlots(plan, positions, *handovers, *timeline);
  for (RankPlan& rank : plan.ranks) MergeWeightGrads(rank.jobs, plan.weight_group);
  AddGradReduces(plan, costs);

  timeline = Simulate(plan, Pessimistic(costs), Rules::kSlots);
  if (!timeline.ok()) return timeline.status();
  OrderTransfers(plan, *timeline);
  if (absl::Status proof = CheckFinishes(plan); !proof.ok()) return proof;
  return plan;
}

}  // namespace eagerpipe
