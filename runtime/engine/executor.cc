#include "runtime/engine/executor.h"

#include <glog/logging.h>

#include <algorithm>
#include <map>
#include <utility>

#include "absl/strings/str_cat.h"
#include "runtime/base/stopwatch.h"
#include "runtime/engine/plan_log.h"

namespace eagerpipe {

std::set<Route> RoutesOf(const Plan& plan, const Members& pipeline) {
  std::set<Route> routes;
  for (const Transfer& transfer : plan.transfers) {
    if (!transfer.is_grad_reduce())
      routes.insert({pipeline.RankAt(transfer.from), pipeline.RankAt(transfer.to)});
  }
  return routes;
}

Executor::Executor(const Plan& plan, StepWork& work, const Connections& connections, Device& device,
                   Stream& compute)
    : plan_(plan),
      rank_(connections.pipeline.IndexOf(connections.peers.rank())),
      mine_(plan.ranks[rank_]),
      work_(work),
      peers_(connections.peers),
      compute_(compute),
      links_(connections.links),
      groups_(connections.groups),
      global_order_(links_.needs_global_order() || groups_.BlockDevice()),
      step_started_(device.CreateEvent()),
      jobs_(mine_.jobs.size()),
      transfers_(plan.transfers.size()),
      sends_(mine_.jobs.size()) {
  for (int rank = 0; rank < connections.pipeline.count; ++rank)
    world_ranks_.push_back(connections.pipeline.RankAt(rank));
  if (groups_.dp) reduce_stream_ = device.CreateStream(StreamPriority::kHigh);
  for (size_t position = 0; position < jobs_.size(); ++position) {
    jobs_[position] = {.started = device.CreateEvent(),
                       .finished = device.CreateEvent(),
                       .name = ToString(mine_.jobs[position].job)};
  }
  std::map<Route, Queue> queues;
  for (const int id : mine_.transfers) {
    const Transfer& transfer = plan.transfers[id];
    transfers_[id] = {.started = device.CreateEvent(),
                      .finished = device.CreateEvent(),
                      .ready = transfer.is_grad_reduce() ? device.CreateEvent() : nullptr,
                      .name = (transfer.is_grad_reduce() ? ""
                               : transfer.from == rank_  ? "send "
                                                         : "receive ") +
                              ShortName(plan, transfer)};
    queues[global_order_ ? Route() : RouteOf(id)].transfers.push_back(id);
    if (transfer.from == rank_ && transfer.send_after != kNone && !transfer.is_grad_reduce())
      sends_[transfer.send_after] = true;
  }
  for (auto& [route, queue] : queues) queues_.push_back(std::move(queue));
  LogPlan(plan, rank_, world_ranks_);
  VLOG(1) << "rank " << peers_.rank() << " issues its transfers "
          << (global_order_ ? "in the plan's one order, since they occupy the device"
                            : "in order on each link");
}

void Executor::Run(const std::string& when) {
  when_ = when;
  next_job_ = oldest_job_ = pieces_ahead_ = 0;
  for (Timed& job : jobs_) job.enqueued = false;
  for (const int id : mine_.transfers) transfers_[id].is_ready = transfers_[id].enqueued = false;
  for (Queue& queue : queues_) queue.next = 0;
  read_.jobs.clear();
  read_.transfers.clear();
  compute_.BeginRange(when);
  compute_.Record(*step_started_);

  while (next_job_ < std::ssize(jobs_) || NextTransfer() != kNone) {
    bool waited = false;
    peers_.Await(absl::StrCat(when, ", ", DescribeWait()), [&] {
      const bool transfers_moved = AdvanceTransfers();
      if (AdvanceJob() || transfers_moved) return true;
      VLOG_IF(3, !std::exchange(waited, true))
          << "rank " << peers_.rank() << " " << when << ", " << DescribeWait();
      ReadNextSpans();
      return false;
    });
  }
  groups_.SetWaitContext({when + ", after its last job"});
  JoinTransfers(when);
  compute_.EndRange();
}

bool Executor::AdvanceTransfers() {
  links_.Flush();
  groups_.CheckHealth();
  bool moved = false;
  for (Queue& queue : queues_) {
    while (queue.next < queue.transfers.size() && !IsJobsTurn() &&
           TryEnqueueTransfer(queue.transfers[queue.next])) {
      ++queue.next;
      moved = true;
    }
  }
  return moved;
}

// Whether the next job's collectives come next in the global order. Never, if jobs have no place in it.
bool Executor::IsJobsTurn() const {
  return global_order_ && plan_.jobs_communicate && next_job_ < std::ssize(jobs_) &&
         mine_.jobs[next_job_].after_transfers == (queues_.empty() ? 0 : static_cast<int>(queues_[0].next));
}

// The event that transfer `id` waits for. Null until it has been recorded in this step.
const Event* Executor::EventBefore(int id) const {
  const auto end_of = [](const Timed& timed) { return timed.enqueued ? timed.finished.get() : nullptr; };
  const Prerequisite before = PrerequisiteOf(plan_, plan_.transfers[id], rank_);
  if (before.only_its_layer) return transfers_[id].is_ready ? transfers_[id].ready.get() : nullptr;
  if (before.transfer != kNone) return end_of(transfers_[before.transfer]);
  return before.job == kNone ? step_started_.get() : end_of(jobs_[before.job]);
}

bool Executor::TryEnqueueTransfer(int id) {
  const Event* after = EventBefore(id);
  if (after == nullptr || (!plan_.overlap() && !after->Done())) return false;
  const Transfer& transfer = plan_.transfers[id];
  Timed& timed = transfers_[id];
  timed.enqueued = transfer.is_grad_reduce()
                       ? TryEnqueueGradReduce(id, *after)
                       : links_.On(RouteOf(id))
                             .TryEnqueue({work_.Buffer(transfer), after, timed.started.get(),
                                          timed.finished.get(), timed.name.c_str()});
  VLOG_IF(2, timed.enqueued) << "rank " << peers_.rank() << " " << when_ << " enqueued "
                             << DescribeTransfer(id);
  return timed.enqueued;
}

// Data-parallel ranks run in step, so the reduce-scatter's kernel spins only briefly, even without a
// handshake.
bool Executor::TryEnqueueGradReduce(int id, const Event& after) {
  const bool opens = std::exchange(open_reduce_, id) != id;
  if (opens) {
    reduce_stream_->BeginRange(transfers_[id].name);
    reduce_stream_->Wait(after);
    reduce_stream_->Record(*transfers_[id].started);
  }
  const std::vector<SharedTensor> gradients = work_.Gradients(plan_.transfers[id]);  // none if all is frozen
  const bool is_whole = gradients.empty() || groups_.dp->collectives().TryEnqueue(
                                                 *reduce_stream_, CollectiveKind::kReduceScatter, gradients);
  if (opens) reduce_stream_->EndRange();
  if (!is_whole) return false;
  reduce_stream_->Record(*transfers_[id].finished);
  open_reduce_ = kNone;
  return true;
}

bool Executor::AdvanceJob() {
  if (next_job_ == std::ssize(jobs_)) return false;
  const PlannedJob& planned = mine_.jobs[next_job_];
  Timed& timed = jobs_[next_job_];
  if (next_piece_ == 0) {
    if (!MayStartJob()) return false;
    planned.ForEachAwaitedTransfer([&](int id) { compute_.Wait(*transfers_[id].finished); });
    compute_.Record(*timed.started);
    compute_.BeginRange(timed.name);
    if (plan_.jobs_communicate)
      groups_.SetWaitContext({absl::StrCat(when_, ", at job ", ToString(planned.job)), next_job_,
                              [this] { AdvanceTransfers(); }});
  }
  work_.Enqueue(next_job_, next_piece_);
  if (!planned.grad_reduces.empty()) {
    Timed& reduce = transfers_[planned.grad_reduces[next_piece_]];
    compute_.Record(*reduce.ready);
    reduce.is_ready = true;
  }
  if (++next_piece_ == work_.Pieces(next_job_)) {
    compute_.EndRange();
    compute_.Record(*timed.finished);
    timed.enqueued = true;
    VLOG(2) << "rank " << peers_.rank() << " " << when_ << " enqueued " << timed.name;
    ++next_job_;
    pieces_ahead_ += std::exchange(next_piece_, 0);
  }
  return true;
}

bool Executor::MayStartJob() {
  if (MissingTransfer(mine_.jobs[next_job_]) != kNone) return false;
  if (global_order_ && plan_.jobs_communicate && !IsJobsTurn()) return false;
  // Without overlap the host waits for the stream before a send. It polls, so that earlier transfers go on
  // meanwhile.
  if (!plan_.overlap() && next_job_ > 0 && sends_[next_job_ - 1]) return compute_.Idle();
  // Running ahead keeps the device busy and lets receives start early. Too far would fill the driver's queue,
  // where a launch blocks.
  constexpr int kMostPiecesAhead = 40;
  while (oldest_job_ < next_job_ && jobs_[oldest_job_].finished->Done())
    pieces_ahead_ -= work_.Pieces(oldest_job_++);
  return next_job_ - oldest_job_ < 2 || pieces_ahead_ + work_.Pieces(next_job_) <= kMostPiecesAhead;
}

int Executor::MissingTransfer(const PlannedJob& planned) const {
  int missing = kNone;
  planned.ForEachAwaitedTransfer([&](int id) {
    if (missing == kNone && !transfers_[id].enqueued) missing = id;
  });
  return missing;
}

int Executor::NextTransfer() const {
  for (const Queue& queue : queues_) {
    if (queue.next < queue.transfers.size()) return queue.transfers[queue.next];
  }
  return kNone;
}

Route Executor::RouteOf(int id) const {
  return {world_ranks_[plan_.transfers[id].from], world_ranks_[plan_.transfers[id].to]};
}

std::string Executor::DescribeTransfer(int id) const {
  return Describe(plan_, plan_.transfers[id], world_ranks_);
}

std::string Executor::DescribeWait() const {
  if (next_job_ == std::ssize(jobs_))
    return "after its last job, waiting for " + DescribeTransfer(NextTransfer());
  const PlannedJob& planned = mine_.jobs[next_job_];
  int missing = MissingTransfer(planned);
  if (missing == kNone && global_order_ && plan_.jobs_communicate && !IsJobsTurn()) missing = NextTransfer();
  const std::string text = absl::StrCat("at job ", ToString(planned.job), ", waiting for ");
  if (missing == kNone) return text + "its own device";
  const int first = global_order_ ? NextTransfer() : missing;
  return text + DescribeTransfer(missing) + (first == missing ? "" : ", behind " + DescribeTransfer(first));
}

// Also makes reusing slots safe across steps: the next step's transfers follow its start on the compute
// stream.
void Executor::JoinTransfers(const std::string& when) {
  std::map<Route, int> last;
  for (const int id : mine_.transfers) last[RouteOf(id)] = id;
  for (const auto& [route, id] : last) {
    const Event& finished = *transfers_[id].finished;
    Link* link = plan_.transfers[id].is_grad_reduce() ? nullptr : &links_.On(route);
    peers_.Await(absl::StrCat(when, ", after its last job, waiting for ", DescribeTransfer(id)), [&] {
      links_.Flush();
      groups_.CheckHealth();
      return (link == nullptr || link->Flush()) && (plan_.overlap() || finished.Done());
    });
    compute_.Wait(finished);
  }
}

// Reads the next job's and the next transfer's times, if they have finished. The host does this while it has
// nothing to launch, so that little is left for the end of the step, when the device would wait for it.
bool Executor::ReadNextSpans() {
  const auto read = [&](const Timed& timed, std::vector<Span>& spans) {
    if (!timed.enqueued || !timed.finished->Done()) return false;
    spans.push_back({timed.started->MillisecondsSince(*step_started_),
                     timed.finished->MillisecondsSince(*step_started_)});
    return true;
  };
  const size_t job = read_.jobs.size(), transfer = read_.transfers.size();
  const bool read_job = job < jobs_.size() && read(jobs_[job], read_.jobs);
  return (transfer < mine_.transfers.size() &&
          read(transfers_[mine_.transfers[transfer]], read_.transfers)) ||
         read_job;
}

Activity Executor::Measure(const Event& origin) {
  const double reading_from = HostMilliseconds();
  while (ReadNextSpans()) {
  }
  CHECK(read_.jobs.size() == jobs_.size() && read_.transfers.size() == mine_.transfers.size());
  Activity activity = read_;
  activity.late_reading_from = reading_from;
  activity.begin = step_started_->MillisecondsSince(origin);
  for (std::vector<Span>* spans : {&activity.jobs, &activity.transfers}) {
    for (Span& span : *spans) span = {activity.begin + span.start, activity.begin + span.end};
  }
  return activity;
}

}  // namespace eagerpipe
