#pragma once

#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "runtime/cluster.h"
#include "runtime/profile/rank_step.h"

namespace eagerpipe {

inline std::string LabelOf(const Variant& variant) {
  return variant.schedule + (variant.overlap ? ", overlap on" : ", overlap off");
}

// What a step's times belong to: one variant of a run. The references outlive this.
struct ProfiledRun {
  const RunSpec& spec;
  const Layout& layout;
  const std::vector<Placement>& placements;
  std::vector<MemoryRoom> rooms;  // by pipeline rank, as the layout had to fit them
  int variant = 0;

  const Plan& plan() const { return layout.plans[variant]; }
  int PipelineRank(int rank) const { return spec.grid().PlaceOf(rank).pipeline; }
  const RankPlan& PlanOf(int rank) const { return plan().ranks[PipelineRank(rank)]; }
  const MemoryUse& MemoryOf(int rank) const { return layout.memory[PipelineRank(rank)][variant]; }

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
