#pragma once

#include <map>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "launch/flags/settings.h"
#include "runtime/train/pipeline_setup.h"

// The short runs that `check` compares.
namespace eagerpipe {

// What a short run left on one rank.
struct Outcome {
  std::vector<double> curve;  // each step's loss and gradient norm
  std::map<std::string, std::vector<float>> weights;
  std::vector<std::string> warnings;
  std::string attention;  // as the start-up table gives it; empty on the CPU
};

// Collective. It is set up as `train` is, and trains on random tokens. Steps take the schedules in turn. Each
// group also carries one large collective.
absl::StatusOr<Outcome> TrainBriefly(const Settings& settings, RunSpec spec, int steps, Cluster& cluster,
                                     Peers& peers);

// The same on this rank's device alone.
absl::StatusOr<Outcome> TrainAlone(const Settings& settings, const RunSpec& spec, int steps, Cluster& cluster,
                                   int rank);

// Grids, and devices of different kinds, round differently, so their curves can only be within 2%.
absl::Status CompareOutcomes(const Outcome& together, const Outcome& alone, bool exactly);

}  // namespace eagerpipe
