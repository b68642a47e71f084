#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "runtime/engine/trainer.h"
#include "runtime/planner/layout.h"
#include "tests/support/models.h"

namespace eagerpipe {

// Runs `body` on a thread for each of `ranks` ranks in this process.
void OnRanks(int ranks, const std::function<void(Peers&)>& body);

// By Hugging Face name. A record has only the tensors that train.
using NamedTensors = std::map<std::string, std::vector<float>>;

struct TrainingRecord {
  std::vector<double> losses, norms, aux_losses;
  std::vector<std::vector<std::vector<int64_t>>> expert_loads;  // by step, then layer with experts
  std::vector<bool> skipped;
  NamedTensors initial_weights, first_gradients, final_weights;
  std::vector<std::vector<Activity>> activities;  // by rank, then step
};

// A whole training run with the real trainer, its ranks being threads.
struct Training {
  // A model of three blocks, with awkward sizes.
  explicit Training(DeviceKind device = DeviceKind::kCpu);

  TrainingRecord Run() const;

  RunSpec spec;
  TrainerOptions options;
  Transport transport = StagedTransport();
  int steps = 2;
  double learning_rate = 1e-2;
  std::function<void(int step, int64_t first_sample, Batch&)>
      fill;                                                      // default: random tokens; steps count from 0
  std::function<std::unique_ptr<Device>(int rank)> open_device;  // default: a plain one
  std::function<void(int step, Trainer&)> before_step;
};

// Losses, norms, gradients and weights, bit for bit. The result names the first that differs, or is empty.
std::string FirstDifference(const TrainingRecord& actual, const TrainingRecord& expected);

// Registers a `RandomSchedule` with `stages_per_rank` times as many stages as ranks, and returns its name.
std::string RegisterRandomSchedule(int stages_per_rank, uint64_t seed);

}  // namespace eagerpipe
