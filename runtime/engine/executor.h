#pragma once

#include <memory>
#include <string>
#include <vector>

#include "comm/links.h"
#include "comm/peers.h"
#include "kernels/device/device.h"
#include "runtime/engine/rank_group.h"
#include "scheduler/plan.h"
#include "scheduler/simulator.h"

namespace eagerpipe {

// The work behind a rank's jobs, and the buffers behind its transfers. A position is an index into the rank's
// jobs.
class StepWork {
 public:
  virtual ~StepWork() = default;

  // A job goes onto the compute stream in this many pieces, one for each layer, so that the host can start
  // transfers between them.
  virtual int Pieces(int position) const = 0;
  virtual void Enqueue(int position, int piece) = 0;

  // This rank's end of a transfer.
  virtual Tensor Buffer(const Transfer& transfer) const = 0;

  // The tensors of one gradient reduction.
  virtual std::vector<SharedTensor> Gradients(const Transfer& reduce) const = 0;
};

// The routes that `plan` sends along, in the pipeline of these ranks.
std::set<Route> RoutesOf(const Plan& plan, const Members& pipeline);

// What a rank communicates through.
struct Connections {
  Peers& peers;
  Members pipeline;
  Links& links;
  const RankGroups& groups;
};

// Runs one rank's part of a plan. One host thread advances a cursor over the jobs and cursors over the
// transfers, and neither kind blocks the other. Streams are ordered by events alone: the host only picks the
// moment of a launch, and never waits on an event before it has been recorded in this step.
class Executor {
 public:
  // What the arguments refer to outlives this.
  Executor(const Plan& plan, StepWork& work, const Connections& connections, Device& device, Stream& compute);

  // Returns when the whole step is enqueued. Later work on the compute stream follows all of it, transfers
  // included. `when` is for the watchdog.
  void Run(const std::string& when);

  // The last step's jobs and transfers, in plan order and measured from `origin`. The step has finished.
  Activity Measure(const Event& origin);

 private:
  struct Timed {
    std::unique_ptr<Event> started, finished;
    std::unique_ptr<Event> ready;             // of a gradient reduction: the end of its layer's W
    bool is_ready = false, enqueued = false;  // in this step
    std::string name;
  };

  // Transfers that are issued in order.
  struct Queue {
    std::vector<int> transfers;
    size_t next = 0;
  };

  bool AdvanceTransfers();
  bool TryEnqueueTransfer(int id);
  const Event* EventBefore(int id) const;
  bool TryEnqueueGradReduce(int id, const Event& after);
  bool AdvanceJob();
  bool IsJobsTurn() const;
  bool MayStartJob();
  int MissingTransfer(const PlannedJob& planned) const;
  int NextTransfer() const;
  Route RouteOf(int id) const;
  std::string DescribeTransfer(int id) const;
  std::string DescribeWait() const;
  void JoinTransfers(const std::string& when);
  bool ReadNextSpans();

  const Plan& plan_;
  int rank_;  // in the pipeline
  const RankPlan& mine_;
  StepWork& work_;
  Peers& peers_;
  Stream& compute_;
  Links& links_;
  const RankGroups& groups_;
  std::vector<int> world_ranks_;  // of the pipeline's
  bool global_order_;             // communication can occupy the device, so all of it keeps the plan's order
  std::string when_;
  std::unique_ptr<Stream> reduce_stream_;
  int open_reduce_ = kNone;  // the reduction that is only partly enqueued on that stream

  std::unique_ptr<Event> step_started_;
  std::vector<Timed> jobs_;       // by position
  std::vector<Timed> transfers_;  // by id; only this rank's have events
  std::vector<bool> sends_;       // by position: whether a transfer carries the job's result
  std::vector<Queue> queues_;
  Activity read_;  // the spans that have been read in this step, from `step_started_`
  int next_job_ = 0, next_piece_ = 0;
  int oldest_job_ = 0,
      pieces_ahead_ = 0;  // the first job not known to have finished, and the pieces from it on
};

}  // namespace eagerpipe
