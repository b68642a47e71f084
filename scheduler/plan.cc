#include "scheduler/plan.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"

namespace eagerpipe {

Prerequisite PrerequisiteOf(const Plan& plan, const Transfer& transfer, int rank) {
  if (transfer.is_grad_reduce()) {
    if (plan.overlap()) return {.job = transfer.send_after, .only_its_layer = true};
    return {.job = static_cast<int>(plan.ranks[rank].jobs.size()) - 1};
  }
  if (rank != transfer.from) return {.job = transfer.receive_after};
  if (transfer.follows != kNone) return {.transfer = transfer.follows};
  return {.job = transfer.send_after};
}

int PeakLiveMicroBatches(const Plan& plan, int rank) {
  int live = 0, peak = 0;
  for (const PlannedJob& planned : plan.ranks[rank].jobs) {
    if (planned.job.IsForward()) peak = std::max(peak, ++live);
    if (planned.job.ComputesWeightGrad()) --live;
  }
  return peak;
}

std::string Describe(const Plan& plan, const Transfer& transfer, std::span<const int> ranks) {
  const auto number = [&](int rank) { return ranks.empty() ? rank : ranks[rank]; };
  const auto producer = [&] { return ToString(plan.ranks[transfer.from].jobs[transfer.send_after].job); };
  std::string what;
  switch (transfer.payload) {
    case Payload::kActivation:
      what = "the activation of " + producer();
      break;
    case Payload::kGradient:
      what = "the gradient of " + producer();
      break;
    case Payload::kTiedWeight:
      what = "the tied embedding";
      break;
    case Payload::kTiedGradient:
      what = "the tied embedding's gradient";
      break;
    case Payload::kGradReduce:
      return absl::StrFormat("gradient reduction %d of %s in the data-parallel group of rank %d",
                             transfer.piece, producer(), number(transfer.from));
  }
  return absl::StrFormat("%s from rank %d to rank %d", what, number(transfer.from), number(transfer.to));
}

std::string Serialize(const Plan& plan) {
  std::string text;
  for (const RankPlan& rank : plan.ranks) {
    for (const PlannedJob& planned : rank.jobs) absl::StrAppend(&text, ToString(planned.job), " ");
    absl::StrAppend(&text, absl::StrJoin(rank.transfers, ","), "\n");
  }
  return text;
}

}  // namespace eagerpipe
