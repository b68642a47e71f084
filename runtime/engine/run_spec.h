#pragma once

#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "kernels/ops.h"
#include "models/layers/config.h"
#include "models/layers/layer.h"
#include "runtime/engine/grid.h"
#include "scheduler/plan.h"

namespace eagerpipe {

// The order of a step's jobs, and whether transfers run beside them.
struct ScheduleChoice {
  std::string name = "eager1f1b";
  bool overlap = true;
  std::optional<Schedule> given;  // if present, `name` is only a label
  bool is_default = false;        // the user named none, so the planner may change `name`
  std::string reason;             // for the planner's choice

  bool is_auto() const { return name == "auto" && !given; }
};

// What keeps the load of a layer's experts even.
struct Balancing {
  double aux_loss_coeff = 0;    // of each layer's auxiliary loss, which is averaged over the micro-batches
  double bias_update_rate = 0;  // how far a step moves a router's bias
};

// All that decides a run's plans and memory.
struct RunSpec {
  ModelConfig model;
  int seq = 0, micro_batch_size = 1, micro_batches = 1;
  int slices = 1;                // of each sample
  bool slices_are_open = false;  // the user named no number, so the planner may change it
  int pp_size = 1, dp_size = 1, tp_size = 1;
  DeviceKind device = DeviceKind::kCpu;
  DType dtype = DType::kF32;
  bool fp8 = false;                                // matmuls read FP8 copies of BF16 tensors
  bool link_buffers_messages = false;              // see ReceiveTime::kBuffered
  bool recompute = false, keep_attention = false;  // see `Allows`
  bool deterministic = false;
  bool separate_documents = false;  // attention stays inside the documents that the batch marks
  bool evaluates = false;           // adds a forward-only plan after those of the schedules
  bool trains = true;           // if not, that is its only plan, and it has no gradients or optimizer state
  bool measures_costs = false;  // times its layers and links before it plans
  Balancing balancing;
  int64_t least_workspace_bytes = 0;  // what the chosen attention paths ask for, on any rank
  std::vector<double> layer_split;    // blocks per stage; empty for the fastest that fits
  std::optional<int> stages_per_rank;
  ScheduleChoice schedule;
  std::vector<ScheduleChoice> more_schedules;  // that a benchmark takes in turn, on the same weights

  // A run has a plan for each, in this order.
  std::vector<ScheduleChoice> Schedules() const;
  int schedule_count() const { return 1 + static_cast<int>(more_schedules.size()); }

  ReceiveTime ReceiveTimeOf(const ScheduleChoice& choice) const {
    if (!choice.overlap) return ReceiveTime::kLate;
    return link_buffers_messages ? ReceiveTime::kBuffered : ReceiveTime::kEarly;
  }

  // `auto` takes any of those allowed for each stage, and other schedules `recompute_mode` for all.
  bool Allows(Recompute mode) const {
    return mode == Recompute::kNothing ? !recompute : mode != Recompute::kAll || !keep_attention;
  }
  Recompute recompute_mode() const {
    return !recompute ? Recompute::kNothing : keep_attention ? Recompute::kAllButAttention : Recompute::kAll;
  }
  void SetRecompute(Recompute mode) {
    recompute = mode != Recompute::kNothing;
    keep_attention = mode == Recompute::kAllButAttention;
  }

  // Each distinct one of the model's, as one tensor-parallel rank meets it.
  std::vector<AttentionProblem> AttentionProblems() const;
  std::vector<ExpertsProblem> ExpertsProblems() const;

  Grid grid() const { return {dp_size, pp_size, tp_size}; }
  MicroBatchShape micro_batch() const { return {micro_batch_size, seq / slices, slices}; }
  int64_t tokens() const { return micro_batch().tokens(); }          // of a job
  int64_t units() const { return int64_t{micro_batches} * slices; }  // see `Job::unit`
  int64_t samples_per_pipeline() const { return int64_t{micro_batch_size} * micro_batches; }
  int64_t samples_per_step() const { return samples_per_pipeline() * dp_size; }
  // Which of a step's samples is the first that `rank` trains on.
  int64_t FirstSampleOf(int rank) const { return samples_per_pipeline() * grid().PlaceOf(rank).dp.index; }
  double aux_loss_scale() const { return balancing.aux_loss_coeff / micro_batches / dp_size; }
  int64_t tokens_per_step() const { return samples_per_step() * seq; }
  int64_t message_bytes() const { return tokens() / tp_size * model.hidden * SizeOf(dtype); }
};

// Refuses a batch past the limits, or that the model or the tensor-parallel ranks cannot take, naming the
// flags.
absl::Status CheckBatchSize(const RunSpec& spec);

// Those that the sequence, the tensor-parallel ranks and the precision allow, in order.
std::vector<int> PossibleSlices(const RunSpec& spec);

}  // namespace eagerpipe
