#pragma once

#include <mpi.h>

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

// eagerpipe as a library. One thread of a process, one that may call MPI, makes all calls.
#pragma GCC visibility push(default)
namespace eagerpipe::api {

// A mistake in flags, files, a schedule or the order of calls. A collective call throws it on all ranks. A
// broken link, a failed GPU and --timeout-s end the process, since the ranks can no longer agree.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// Where a rank's step went, as in summary.json. The first three add up to the step.
struct Breakdown {
  double compute_ms = 0, exposed_comm_ms = 0, idle_ms = 0;
  double hidden_comm_ms = 0;
};

// A line of metrics.jsonl. The times are this rank's; the rest is the same on all.
struct StepRecord {
  int64_t step = 0;      // from 1
  double loss = 0;       // before the update
  double grad_norm = 0;  // before clipping
  double lr = 0;
  int64_t consumed_tokens = 0;
  std::optional<double> val_loss;  // on steps that evaluate
  bool skipped = false;            // the loss or the norm was not finite, so nothing was updated
  double step_ms = 0, tokens_per_s = 0;

  // It is worked out during the next step, and then added to `Trainer::records`. A run's last step has it at
  // once.
  std::optional<Breakdown> breakdown;

  std::optional<double> initial_val_loss;  // before the update, on the first step of a run or a phase
  // For a blend, beside `val_loss` and `initial_val_loss`. The keys are the paths as the flags give them.
  std::map<std::string, double> val_loss_by_source, initial_val_loss_by_source;
};

enum class Ending : uint8_t {
  kDone,         // at the last step, at --exit-interval, or because the caller stopped stepping
  kInterrupted,  // saved, unfinished: a signal or --exit-duration-in-mins
};

// One run of `eagerpipe train`. The constructor, `Step` and `Finish` are collective.
class Trainer {
 public:
  // `flags` are those of `train`, a word each, as in {"--model", "tiny", "--mock-data"}. The trainer works on
  // a communicator of its own, so `communicator` may be used or freed meanwhile.
  Trainer(MPI_Comm communicator, const std::vector<std::string>& flags);
  Trainer(Trainer&& other) noexcept;
  Trainer& operator=(Trainer&& other) noexcept;

  // Without `Finish`, the steps since the last complete checkpoint are not saved.
  ~Trainer();

  // Whether a step follows. An error also ends the steps, and `Finish` throws it.
  bool running() const;
  StepRecord Step();

  // After any step. Saves, exports if the run is complete, writes the last records, and frees the device.
  Ending Finish();

  // These two outlive `Finish`.
  const std::vector<StepRecord>& records() const;
  const std::filesystem::path& output_dir() const;  // on the host of the communicator's rank 0

 private:
  class [[gnu::visibility("hidden")]] State;
  std::unique_ptr<State> state_;
};

// The backward pass is either whole, or its input gradient followed by its weight gradient.
enum class Pass : char { kForward = 'F', kBackward = 'B', kInputGrad = 'I', kWeightGrad = 'W' };

struct Job {
  int stage = 0;
  Pass pass = Pass::kForward;
  int micro_batch = 0;
};

// For each rank of a pipeline, its jobs in order. A stage lives on the rank that runs its jobs.
using Schedule = std::vector<std::vector<Job>>;

struct ScheduleSize {
  int ranks = 1, micro_batches = 1;
  int stages_per_rank = 2;  // --stages-per-rank; a schedule with a fixed number ignores it
};

// Makes `name` a value of --schedule, and a candidate of `auto`. Every rank registers it, and `build` gives
// them all the same answer. It may throw for a size that it does not take. Its result is checked like any
// schedule's: one that leaves out a job, or would hang, is refused before step 1.
void RegisterSchedule(const std::string& name, std::function<Schedule(const ScheduleSize&)> build);

// Writes the trace.json of several finished runs as one timeline. One process calls it.
void MergeTraces(const std::vector<std::filesystem::path>& output_dirs, const std::filesystem::path& file);

// What `eagerpipe --version` prints.
std::string Version();

}  // namespace eagerpipe::api
#pragma GCC visibility pop
