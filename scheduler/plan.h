#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "scheduler/schedule.h"

namespace eagerpipe {

// The kinds of buffer that a stage keeps, each as a pool of equal slots.
enum class Pool : uint8_t {
  kSaved,       // what F keeps for the backward pass
  kInput,       // the activation that F reads; kept until I
  kOutput,      // the activation that F writes; kept until it is sent
  kOutputGrad,  // the gradient that I reads; kept until W
  kInputGrad,   // the gradient that I writes; kept until it is sent
  kKeys,        // what a micro-batch's slices share, from its first F to its last I
  kKeyGrads,    // the gradients of that, from its first I to its last
};
inline constexpr int kPools = 7;
inline constexpr std::array kMessagePools = {Pool::kInput, Pool::kOutput, Pool::kOutputGrad,
                                             Pool::kInputGrad};

inline constexpr int kNone = -1;

struct Slot {
  int stage = kNone;
  Pool pool = Pool::kSaved;
  int index = kNone;

  bool exists() const { return stage != kNone; }
  auto operator<=>(const Slot&) const = default;
};

// The buffers of one micro-batch, or slice, on one stage. The first stage has no input and the last no
// output. Where the next stage is on the same rank, `output` is that stage's `input`; likewise for gradients.
struct JobSlots {
  Slot saved, input, output, output_grad, input_grad;
  Slot keys, key_grads;  // only with slices

  auto operator<=>(const JobSlots&) const = default;
};

struct PlannedJob {
  Job job;
  JobSlots slots;
  std::vector<int> inputs;        // transfers that bring what it reads
  int merged = 1;                 // a W job runs this many W jobs, from itself on; the others then have 0
  std::vector<int> drained;       // transfers that must have left a slot that it overwrites
  std::vector<int> grad_reduces;  // if it is its stage's last W: each layer's gradient reduction
  int after_transfers = 0;  // if jobs communicate: how many of its rank's transfers are issued before it

  // Calls `visit(id)` for each transfer that must finish before this job starts. Besides those, a job waits
  // only for the job before it. `reuses_slots` is false to model unlimited buffers.
  template <typename Visit>
  void ForEachAwaitedTransfer(Visit visit, bool reuses_slots = true) const {
    for (const int id : inputs) visit(id);
    if (!reuses_slots) return;
    for (const int id : drained) visit(id);
  }
};

enum class Payload : uint8_t {
  kActivation,
  kGradient,
  kTiedWeight,    // the embedding, from the first stage's rank to the head
  kTiedGradient,  // the head's gradient of that weight, on its way back
  kGradReduce,    // the data-parallel reduce-scatter of one layer's gradients; `from` equals `to`
};

// A send and its receive, or a collective. Jobs are positions in their rank's list; kNone is the start of the
// step.
struct Transfer {
  Payload payload = Payload::kActivation;
  int from = 0, to = 0;       // ranks
  int send_after = kNone;     // the job on `from` that produces the data
  int receive_after = kNone;  // the job on `to` after which the destination may be written
  int consumer = kNone;       // the job on `to` that reads it; kNone for the optimizer
  Slot source, destination;   // of activations and their gradients
  int piece = kNone;          // of a gradient reduction: its layer, counted from the stage's last
  int follows = kNone;        // the gradient reduction that produces the data, if `send_after` does not

  bool is_grad_reduce() const { return payload == Payload::kGradReduce; }
};

struct RankPlan {
  std::vector<PlannedJob> jobs;
  std::vector<int> transfers;  // sends, receives and gradient reductions, in issue order
};

// When a receive may start.
enum class ReceiveTime : uint8_t {
  kEarly,     // as soon as its slot is free
  kBuffered,  // the link carries one message ahead, and delivers it after the job before its consumer
  kLate,      // nothing moves before that job has ended: the baseline, with overlap off
};

// One step of a schedule, lowered. The executor, the simulator and the memory report all read this. Its ranks
// are one pipeline's; in a grid, every data- and tensor-parallel rank runs the same plan.
struct Plan {
  int micro_batches = 0, slices = 1;
  ReceiveTime receive_time = ReceiveTime::kEarly;
  bool forward_only = false;
  bool jobs_communicate = false;  // jobs hold tensor-parallel collectives, so are ordered with transfers
  int weight_group = 1;
  std::vector<int> stage_rank;
  std::vector<RankPlan> ranks;
  std::vector<Transfer> transfers;
  std::vector<std::array<int, kPools>> pool_sizes;  // by stage

  int stages() const { return static_cast<int>(stage_rank.size()); }
  int units() const { return micro_batches * slices; }
  bool overlap() const { return receive_time != ReceiveTime::kLate; }
  // A micro-batch that is not sliced shares nothing, and what it keeps for itself goes with its saved slot.
  Pool KeysPool() const { return slices > 1 ? Pool::kKeys : Pool::kSaved; }
  int PoolSize(int stage, Pool pool) const { return pool_sizes[stage][static_cast<int>(pool)]; }
};

// What one end of a transfer waits for on its own rank: a job, another transfer, or, if both are kNone, the
// start of the step.
struct Prerequisite {
  int job = kNone, transfer = kNone;
  bool only_its_layer = false;  // an overlapped gradient reduction waits for one layer of `job`, not its end
};

// For the end of `transfer` on `rank`. The executor, the simulator and the critical path all follow this
// rule.
Prerequisite PrerequisiteOf(const Plan& plan, const Transfer& transfer, int rank);

// The most micro-batches, or slices, between their F and their W on a rank, summed over its stages.
int PeakLiveMicroBatches(const Plan& plan, int rank);

// For example "the activation of 0F2 from rank 0 to rank 1". `ranks` gives the pipeline's ranks their
// numbers in a larger grid.
std::string Describe(const Plan& plan, const Transfer& transfer, std::span<const int> ranks = {});

// Every job and transfer in order, so that ranks can compare their plans.
std::string Serialize(const Plan& plan);

}  // namespace eagerpipe
