#include "scheduler/plan.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"

namespace eagerpipe {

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
    case Payload::kGradientSum:
      return absl::StrFormat("gradient sum %d of %s between rank %d and its replicas", transfer.piece,
                             producer(), number(transfer.from));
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
