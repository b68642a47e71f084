#pragma once

#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "kernels/ops.h"
#include "models/config.h"
#include "models/layer.h"
#include "runtime/grid.h"
#include "scheduler/plan.h"

namespace eagerpipe {

// One way to run a step. Training has one; a benchmark switches between several on the same weights.
struct Variant {
  std::string schedule = "eager1f1b";
  bool overlap = true;
  std::optional<Schedule> given;  // if present, `schedule` is only its name

  bool is_auto() const { return schedule == "auto" && !given; }
};

// All that decides a run's plans and memory.
struct RunSpec {
  ModelConfig model;
  int seq = 0, micro_batch_size = 1, micro_batches = 1;
  int ranks = 1;  // of one pipeline
  int replicas = 1, tensor_ranks = 1;
  DeviceKind device = DeviceKind::kCpu;
  DType dtype = DType::kF32;
  bool fp8 = false;                    // matrix products read FP8 copies of BF16 tensors
  bool link_buffers_messages = false;  // see ReceiveTime::kBuffered
  bool recompute = false;
  bool deterministic = false;
  bool separate_documents = false;    // attention stays inside the documents that the batch marks
  bool evaluates = false;             // adds a forward-only plan after the variants' plans
  bool measures_costs = false;        // times its layers and links before it plans
  int64_t least_workspace_bytes = 0;  // what the chosen attention path asks for, on any rank
  std::vector<double> layer_split;    // blocks per stage; empty for the fastest that fits
  std::optional<int> stages_per_rank;
  std::vector<Variant> variants = {Variant()};

  ReceiveTime ReceiveTimeOf(const Variant& variant) const {
    if (!variant.overlap) return ReceiveTime::kLate;
    return link_buffers_messages ? ReceiveTime::kBuffered : ReceiveTime::kEarly;
  }

  Grid grid() const { return {replicas, ranks, tensor_ranks}; }
  AttentionShape shape() const { return ShapeOf(model, micro_batch_size, seq, tensor_ranks); }
  AttentionProblem attention() const { return {shape(), dtype, separate_documents, deterministic}; }
  int64_t samples_per_replica() const { return int64_t{micro_batch_size} * micro_batches; }
  int64_t samples_per_step() const { return samples_per_replica() * replicas; }
  // Which of a step's samples is the first that `rank` trains on.
  int64_t FirstSampleOf(int rank) const { return samples_per_replica() * grid().PlaceOf(rank).replica.index; }
  int64_t tokens_per_step() const { return samples_per_step() * seq; }
  int64_t message_bytes() const { return shape().tokens() / tensor_ranks * model.hidden * SizeOf(dtype); }
};

// Refuses a batch past the limits, or that the model or the tensor ranks cannot take, naming the flags.
absl::Status CheckBatchSize(const RunSpec& spec);

}  // namespace eagerpipe
