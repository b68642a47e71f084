#include "runtime/executor.h"

#include <glog/logging.h>

#include <algorithm>
#include <map>
#include <utility>

#include "absl/strings/str_cat.h"

namespace eagerpipe {

std::set<Route> RoutesOf(const Plan& plan) {
  std::set<Route> routes;
  for (const Transfer& transfer : plan.transfers) routes.insert({transfer.from, transfer.to});
  return routes;
}

Executor::Executor(const Plan& plan, StepWork& work, Peers& peers, Device& device, Stream& compute,
                   Links& links)
    : plan_(plan),
      mine_(plan.ranks[peers.rank()]),
      work_(work),
      peers_(peers),
      compute_(compute),
      links_(links),
      step_started_(device.CreateEvent()),
      jobs_(mine_.jobs.size()),
      transfers_(plan.transfers.size()),
      sends_(mine_.jobs.size()) {
  for (Timed& job : jobs_) job = {device.CreateEvent(), device.CreateEvent()};
  std::map<Route, Queue> queues;
  for (const int id : mine_.transfers) {
    const Transfer& transfer = plan.transfers[id];
    transfers_[id] = {device.CreateEvent(), device.CreateEvent()};
    queues[links.needs_global_order() ? Route() : Route{transfer.from, transfer.to}].transfers.push_back(id);
    if (transfer.from == peers.rank() && transfer.send_after != kNone) sends_[transfer.send_after] = true;
  }
  for (auto& [route, queue] : queues) queues_.push_back(std::move(queue));
}

void Executor::Run(const std::string& when) {
  next_job_ = oldest_job_ = pieces_ahead_ = 0;
  for (Timed& job : jobs_) job.enqueued = false;
  for (const int id : mine_.transfers) transfers_[id].enqueued = false;
  for (Queue& queue : queues_) queue.next = 0;
  compute_.Record(*step_started_);

  while (next_job_ < std::ssize(jobs_) || NextTransfer() != kNone) {
    peers_.Await(absl::StrCat(when, ", ", DescribeWait()), [this] {
      const bool transfers_moved = AdvanceTransfers();
      return AdvanceJob() || transfers_moved;
    });
  }
  JoinTransfers(when);
}

bool Executor::AdvanceTransfers() {
  links_.Flush();
  bool moved = false;
  for (Queue& queue : queues_) {
    while (queue.next < queue.transfers.size() && TryEnqueueTransfer(queue.transfers[queue.next])) {
      ++queue.next;
      moved = true;
    }
  }
  return moved;
}

bool Executor::TryEnqueueTransfer(int id) {
  const Transfer& transfer = plan_.transfers[id];
  const int job = transfer.from == peers_.rank() ? transfer.send_after : transfer.receive_after;
  if (job != kNone && !jobs_[job].enqueued) return false;
  const Event& after = job == kNone ? *step_started_ : *jobs_[job].finished;
  if (!plan_.overlap() && !after.Done()) return false;

  Timed& timed = transfers_[id];
  timed.enqueued =
      links_.On({transfer.from, transfer.to})
          .TryEnqueue({work_.Buffer(transfer), &after, timed.started.get(), timed.finished.get()});
  VLOG_IF(2, timed.enqueued) << "enqueued " << Describe(plan_, transfer);
  return timed.enqueued;
}

bool Executor::AdvanceJob() {
  if (next_job_ == std::ssize(jobs_)) return false;
  const PlannedJob& planned = mine_.jobs[next_job_];
  Timed& timed = jobs_[next_job_];
  if (next_piece_ == 0) {
    if (!MayStartJob()) return false;
    for (const int id : planned.inputs) compute_.Wait(*transfers_[id].finished);
    for (const int id : planned.drained) compute_.Wait(*transfers_[id].finished);
    compute_.Record(*timed.started);
  }
  work_.Enqueue(next_job_, next_piece_++);
  if (next_piece_ == work_.Pieces(next_job_)) {
    compute_.Record(*timed.finished);
    timed.enqueued = true;
    VLOG(2) << "enqueued " << ToString(planned.job);
    ++next_job_;
    pieces_ahead_ += std::exchange(next_piece_, 0);
  }
  return true;
}

bool Executor::MayStartJob() {
  if (MissingTransfer(mine_.jobs[next_job_]) != kNone) return false;
  // The baseline's stream sync before a send, polled so that earlier transfers go on meanwhile.
  if (!plan_.overlap() && next_job_ > 0 && sends_[next_job_ - 1]) return compute_.Idle();
  // Running ahead keeps the device busy and lets receives start early. Too far would fill the driver's queue,
  // where a launch blocks.
  constexpr int kMostPiecesAhead = 40;
  while (oldest_job_ < next_job_ && jobs_[oldest_job_].finished->Done())
    pieces_ahead_ -= work_.Pieces(oldest_job_++);
  return next_job_ - oldest_job_ < 2 || pieces_ahead_ + work_.Pieces(next_job_) <= kMostPiecesAhead;
}

int Executor::MissingTransfer(const PlannedJob& planned) const {
  for (const std::vector<int>* ids : {&planned.inputs, &planned.drained}) {
    for (const int id : *ids) {
      if (!transfers_[id].enqueued) return id;
    }
  }
  return kNone;
}

int Executor::NextTransfer() const {
  for (const Queue& queue : queues_) {
    if (queue.next < queue.transfers.size()) return queue.transfers[queue.next];
  }
  return kNone;
}

std::string Executor::DescribeWait() const {
  if (next_job_ == std::ssize(jobs_)) {
    return "after its last job, waiting for " + Describe(plan_, plan_.transfers[NextTransfer()]);
  }
  const PlannedJob& planned = mine_.jobs[next_job_];
  const int missing = MissingTransfer(planned);
  const std::string text = absl::StrCat("at job ", ToString(planned.job), ", waiting for ");
  if (missing == kNone) return text + "its own device";
  const int first = links_.needs_global_order() ? NextTransfer() : missing;
  return text + Describe(plan_, plan_.transfers[missing]) +
         (first == missing ? "" : ", behind " + Describe(plan_, plan_.transfers[first]));
}

// Also makes reusing slots safe across steps: the next step's transfers follow its start on the compute
// stream.
void Executor::JoinTransfers(const std::string& when) {
  std::map<Route, int> last;
  for (const int id : mine_.transfers) last[{plan_.transfers[id].from, plan_.transfers[id].to}] = id;
  for (const auto& [route, id] : last) {
    const Event& finished = *transfers_[id].finished;
    Link& link = links_.On(route);
    peers_.Await(
        absl::StrCat(when, ", after its last job, waiting for ", Describe(plan_, plan_.transfers[id])), [&] {
          links_.Flush();
          return link.Flush() && (plan_.overlap() || finished.Done());
        });
    compute_.Wait(finished);
  }
}

Activity Executor::Measure(const Event& origin) const {
  const auto span_of = [&](const Timed& timed) {
    return Span{timed.started->MillisecondsSince(origin), timed.finished->MillisecondsSince(origin)};
  };
  Activity activity;
  for (const Timed& job : jobs_) activity.compute.push_back(span_of(job));
  for (const int id : mine_.transfers) activity.transfers.push_back(span_of(transfers_[id]));
  return activity;
}

}  // namespace eagerpipe
