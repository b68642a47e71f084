#include "runtime/report/trace_events.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <nlohmann/json.hpp>

#include "absl/strings/str_format.h"
#include "absl/time/clock.h"
#include "runtime/base/json_file.h"
#include "runtime/base/stopwatch.h"
#include "runtime/profile/breakdown.h"
#include "runtime/profile/live_memory.h"

namespace eagerpipe {
namespace {

// A link's track follows these, by its peer and direction.
enum Track : uint8_t { kStepTrack = 1, kComputeTrack, kHostTrack, kGradReduceTrack, kFirstLinkTrack };

// Whole nanoseconds, so that rounding cannot make slices overlap.
struct TraceSpan {
  int64_t start, end;
};

// The events of one rank.
class RankTracer {
 public:
  RankTracer(const ProfiledRun& run, int rank, double origin, std::map<int, int64_t>& track_ends)
      : run_(run), rank_(rank), mine_(run.PlanOf(rank)), origin_(origin), track_ends_(track_ends) {
    if (track_ends_.empty()) Name("process", 0, ProcessName(), rank_);
  }

  void AddStep(const RankStep& step, int64_t first_flow, bool with_collectives) {
    const ScheduleChoice& choice = run_.schedule();
    nlohmann::ordered_json args = {
        {"step", step.step}, {"schedule", choice.name}, {"overlap", choice.overlap}};
    AddTiming(BreakDown(step, run_.plan(), run_.PipelineRank(rank_)), args);
    const std::string label = run_.spec.more_schedules.empty() ? "" : ": " + LabelOf(choice);
    Slice(kStepTrack, "step", absl::StrCat("step ", step.step, label), step.whole, JsonLine(args));
    if (step.data.start >= origin_) Slice(kHostTrack, "data", "read batch", step.data, StepArgument(step));
    std::vector<int64_t> task_starts;
    for (int task = 0; task <= step.update(); ++task)
      task_starts.push_back(AddTask(step, task, with_collectives));
    for (size_t i = 0; i < mine_.transfers.size(); ++i)
      AddTransfer(step, i, first_flow + mine_.transfers[i], task_starts);
  }

  void AddMemory(const std::vector<LiveBytes>& levels) {
    const MemoryUse& use = run_.MemoryOf(rank_);
    Counter(levels[0].time, absl::StrFormat(R"("weights":%d,"optimizer":%d,"scratch":%d)", use.weights,
                                            use.optimizer, use.scratch));
    for (const LiveBytes& level : levels)
      Counter(level.time,
              absl::StrFormat(R"("activations":%d,"messages":%d)", level.activations, level.messages));
  }

  const std::string& text() const { return text_; }

 private:
  std::string ProcessName() const {
    const GridPlace place = run_.spec.grid().PlaceOf(rank_);
    const std::string name = absl::StrCat(run_.RankOnHost(rank_), ", ", run_.placements[rank_].device.name);
    if (run_.spec.grid().size() == run_.spec.pp_size) return name;
    return absl::StrFormat("%s; data %d, pipeline %d, tensor %d", name, place.dp.index, place.pp_rank,
                           place.tp.index);
  }

  static std::string StepArgument(const RankStep& step) {
    return absl::StrFormat(R"({"step":%d})", step.step);
  }
  static double Microseconds(int64_t nanoseconds) { return static_cast<double>(nanoseconds) / 1e3; }
  int64_t Nanoseconds(double time) const { return std::llround((time - origin_) * 1e6); }

  static std::string TrackName(int track) {
    if (track < kFirstLinkTrack)
      return std::array{"steps", "compute", "host", "gradient reductions"}[track - 1];
    const int link = track - kFirstLinkTrack;
    return absl::StrCat(link % 2 == 0 ? "receive from rank " : "send to rank ", link / 2);
  }

  // Returns its start.
  int64_t AddTask(const RankStep& step, int task, bool with_collectives) {
    TraceSpan span{};
    if (task < step.norm()) {
      const Job& job = mine_.jobs[task].job;
      span = Slice(
          kComputeTrack, "compute", ToString(job), step.tasks[task],
          absl::StrFormat(R"({"step":%d,"stage":%d,"micro_batch":%d%s})", step.step, job.stage,
                          job.micro_batch, job.slices > 1 ? absl::StrCat(R"(,"slice":)", job.slice) : ""));
    } else {
      span = Slice(kComputeTrack, "optimizer", task == step.norm() ? "norm" : "update", step.tasks[task],
                   StepArgument(step));
    }
    if (!with_collectives) return span.start;
    int64_t reached = span.start + 1;  // an arrow at the start then belongs to the job
    const auto nest = [&](const char* category, const std::string& name, Span inner,
                          const std::string& args) {
      const TraceSpan inside{std::max(reached, Nanoseconds(inner.start)),
                             std::min(span.end, Nanoseconds(inner.end))};
      if (inside.end <= inside.start) return;
      Emit(kComputeTrack, category, name, inside, args);
      reached = inside.end;
    };
    for (const AlignedCollective& collective : step.CollectivesIn(task)) {
      nest("idle", absl::StrCat("wait for rank ", collective.last_rank),
           {collective.span.start, collective.wire_start}, StepArgument(step));
      nest("communication", NameOf(collective.kind), {collective.wire_start, collective.span.end},
           absl::StrFormat(R"({"step":%d,"among":"%s","bytes":%d})", step.step,
                           collective.group == GroupKind::kTensorParallel ? "tensor-parallel group"
                                                                          : "data-parallel group",
                           collective.bytes));
    }
    return span.start;
  }

  // A viewer draws an arrow between the slices at its two times. Starts keep those in order under any skew.
  void AddTransfer(const RankStep& step, size_t index, int64_t flow,
                   const std::vector<int64_t>& task_starts) {
    const Transfer& transfer = run_.plan().transfers[mine_.transfers[index]];
    const AlignedTransfer& aligned = step.transfers[index];
    const bool sends = transfer.from == run_.PipelineRank(rank_);
    const int track = transfer.is_grad_reduce()
                          ? kGradReduceTrack
                          : kFirstLinkTrack + 2 * run_.PeerOf(rank_, transfer) + (sends ? 1 : 0);
    const TraceSpan span =
        Slice(track, "communication", ShortName(run_.plan(), transfer), aligned.wire,
              absl::StrFormat(R"({"step":%d,"stream_busy_ms":%.4f})", step.step, LengthOf(aligned.stream)));
    if (transfer.is_grad_reduce()) return;
    if (!sends) {
      Flow(R"("f","bp":"e")", flow, kComputeTrack,
           task_starts[transfer.consumer == kNone ? step.norm() : transfer.consumer]);
    } else if (transfer.send_after == kNone) {
      Flow(R"("s")", flow, track, span.start);
    } else {
      Flow(R"("s")", flow, kComputeTrack, task_starts[transfer.send_after]);
    }
  }

  // After the track's last slice, and never empty.
  TraceSpan Slice(int track, const char* category, const std::string& name, Span span,
                  const std::string& args) {
    if (!track_ends_.contains(track)) Name("thread", track, TrackName(track), track);
    int64_t& track_end = track_ends_[track];
    const int64_t start = std::max(track_end, Nanoseconds(span.start));
    track_end = std::max(start + 1, Nanoseconds(span.end));
    Emit(track, category, name, {start, track_end}, args);
    return {start, track_end};
  }

  void Emit(int track, const char* category, const std::string& name, TraceSpan span,
            const std::string& args) {
    Event(absl::StrFormat(R"("ph":"X","tid":%d,"cat":"%s","name":%s,"ts":%.3f,"dur":%.3f,"args":%s)", track,
                          category, JsonLine(name), Microseconds(span.start),
                          Microseconds(span.end - span.start), args));
  }

  void Flow(const char* phase, int64_t id, int track, int64_t time) {
    Event(absl::StrFormat(R"("ph":%s,"tid":%d,"cat":"message","name":"message","id":%d,"ts":%.3f)", phase,
                          track, id, Microseconds(time)));
  }

  void Counter(double time, const std::string& values) {
    Event(absl::StrFormat(R"("ph":"C","name":"live bytes","ts":%.3f,"args":{%s})",
                          Microseconds(Nanoseconds(time)), values));
  }

  void Name(const char* what, int track, const std::string& name, int order) {
    Event(absl::StrFormat(R"("ph":"M","tid":%d,"name":"%s_name","args":{"name":%s})", track, what,
                          JsonLine(name)));
    Event(absl::StrFormat(R"("ph":"M","tid":%d,"name":"%s_sort_index","args":{"sort_index":%d})", track, what,
                          order));
  }

  // To viewers, process 0 is the kernel's.
  void Event(const std::string& fields) {
    absl::StrAppendFormat(&text_, R"(%s{"pid":%d,%s})", kEventSeparator, rank_ + 1, fields);
  }

  const ProfiledRun& run_;
  int rank_;
  const RankPlan& mine_;
  double origin_;
  std::map<int, int64_t>& track_ends_;
  std::string text_;
};

}  // namespace

int64_t SpansPerStep(const RunSpec& spec, const Plan& plan) {
  constexpr int64_t kCollectivesOfALayer = 5;
  int64_t spans = plan.jobs_communicate ? kCollectivesOfALayer * spec.model.layers() * plan.units() : 0;
  for (const RankPlan& rank : plan.ranks) spans += std::ssize(rank.jobs) + std::ssize(rank.transfers) + 4;
  return spans * spec.dp_size * spec.tp_size;
}

Tracer::Tracer(std::ostream& out, double origin, int ranks)
    : writer_(out,
              {absl::ToUnixMicros(absl::Now() - absl::Milliseconds(HostMilliseconds() - origin)), ranks}),
      origin_(origin),
      track_ends_(ranks) {}

void Tracer::Add(const ProfiledRun& run, const std::vector<GridStep>& steps) {
  const Grid grid = run.spec.grid();
  const int64_t pipelines = grid.size() / grid.pp_size, transfers = std::ssize(run.plan().transfers);
  const bool with_collectives = SpansPerStep(run.spec, run.plan()) <= kMostTracedSpans;
  const LiveMemory memory(run);
  for (int rank = 0; rank < grid.size(); ++rank) {
    RankTracer tracer(run, rank, origin_, track_ends_[rank]);
    for (int64_t i = 0; i < std::ssize(steps); ++i) {
      const int64_t pipeline = grid.PipelineOf(rank).first;
      tracer.AddStep(steps[i][rank], next_flow_ + (i * pipelines + pipeline) * transfers, with_collectives);
      tracer.AddMemory(memory.Over(steps[i][rank], rank));
    }
    writer_.Append(tracer.text());
  }
  next_flow_ += std::ssize(steps) * pipelines * transfers;
}

}  // namespace eagerpipe
