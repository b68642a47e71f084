#pragma once

#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "runtime/engine/cluster.h"
#include "runtime/planner/layout.h"
#include "runtime/profile/rank_step.h"

namespace eagerpipe {

inline std::string LabelOf(const ScheduleChoice& schedule) {
  return schedule.name + (schedule.overlap ? ", overlap on" : ", overlap off");
}

// What a step's times belong to: one plan of a run. The references outlive this.
struct ProfiledRun {
  const RunSpec& spec;
  const Layout& layout;
  const std::vector<Placement>& placements;
  std::vector<MemoryBudget> budgets;  // by pipeline rank, as the layout had to fit them
  int plan_index = 0;
  double link_delay_ms = 0;  // that the user has added to each message

  const ScheduleChoice& schedule() const {
    return plan_index == 0 ? spec.schedule : spec.more_schedules[plan_index - 1];
  }
  const Plan& plan() const { return layout.plans[plan_index]; }
  int PipelineRank(int rank) const { return spec.grid().PlaceOf(rank).pp_rank; }
  const RankPlan& PlanOf(int rank) const { return plan().ranks[PipelineRank(rank)]; }
  const MemoryUse& MemoryOf(int rank) const { return layout.memory[PipelineRank(rank)][plan_index]; }

  // The rank at `pipeline_rank` in the pipeline of `rank`.
  int Neighbour(int rank, int pipeline_rank) const {
    return spec.grid().PipelineOf(rank).RankAt(pipeline_rank);
  }

  // The other end of one of `rank`'s transfers.
  int PeerOf(int rank, const Transfer& transfer) const {
    return Neighbour(rank, transfer.from == PipelineRank(rank) ? transfer.to : transfer.from);
  }

  std::string RankOnHost(int rank) const {
    return absl::StrCat("rank ", rank, " on ", placements[rank].host);
  }
};

}  // namespace eagerpipe
