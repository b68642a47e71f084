#pragma once

#include <cmath>
#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "runtime/data/batch.h"
#include "runtime/engine/communicators.h"
#include "runtime/engine/execution_plan.h"
#include "runtime/engine/executor.h"
#include "runtime/engine/expert_load.h"
#include "runtime/engine/fp8_range.h"
#include "runtime/engine/host_copy.h"
#include "runtime/engine/optimizer.h"
#include "runtime/engine/rank_state.h"
#include "runtime/engine/state_tensor.h"

namespace eagerpipe {

using WeightLoader = std::function<absl::Status(const Parameters&, HostCopier&)>;

struct TrainerOptions {
  uint64_t seed = 0;
  // These fill this rank's master weights, which start as zeros: the model's own, and its LoRA adapters'.
  // Without them, they are random.
  WeightLoader load_weights, load_adapters;
  AdamOptions adam;
  KernelChoices kernels;           // without them, a GPU chooses during the warm-up
  bool poison_free_slots = false;  // makes a missing wait show up as NaN, for tests
};

// The same on every rank.
struct StepResult {
  double loss = 0;       // before the update
  double grad_norm = 0;  // before clipping
  // One of the two was not finite, or no FP8 scales fitted, so weights and optimizer state are unchanged.
  bool skipped = false;
  int redone = 0;       // passes that were thrown away, because a tensor left the range of its FP8 scale
  double aux_loss = 0;  // what balancing adds to `loss` in the objective
  std::vector<LayerLoad> expert_loads;
};

struct Evaluation {
  double loss_sum = 0;
  int64_t targets = 0;
};

// One rank's share of a training run. All ranks make the same calls in the same order.
class Trainer {
 public:
  // Connects what `communicators` lacks, allocates, loads weights and runs every kernel once; nothing is
  // allocated later. All ranks return the same error. All but `options` outlive the result.
  static absl::StatusOr<std::unique_ptr<Trainer>> Create(const RunSpec& spec, const ExecutionPlan& execution,
                                                         const TrainerOptions& options,
                                                         Communicators& communicators, Peers& peers,
                                                         Device& device);
  ~Trainer();

  // This pipeline's data for the next step. It may be refilled as soon as `Step` returns.
  Batch& batch() { return *batch_; }

  // Runs plan `plan_index`, meets the other ranks, and enqueues the update without waiting for it.
  StepResult Step(int64_t step, double learning_rate, int plan_index = 0);

  // `watcher` is shown the steps that follow, which are of plan 0, and no other pass. Null for none.
  void Watch(Watcher* watcher) { watcher_ = watcher; }
  bool skipped_last_step() const { return skipped_; }

  // Waits for that update. A step is timed from the end of the one before, or from `RestartClock`.
  const Activity& FinishStep();
  void RestartClock() { clock_->Restart(); }
  const StepClock& clock() const { return *clock_; }

  // The loss of `batch()` through the forward-only plan, between steps. Needs `RunSpec::evaluates`.
  Evaluation Evaluate(const std::string& when);

  // With `updates()`, all that an exact resume needs. It may be read or written between steps. Scales exist
  // only in FP8, and a run that gets none works them out.
  std::vector<StateTensor> State() const {
    return StateOf(parameters(), optimizer_state(), grid_, peers_.rank());
  }
  int64_t updates() const { return optimizer_->updates(); }

  // Call it after writing to the state. It needs no other rank.
  void StateWasLoaded(int64_t updates, bool has_scales);

  // After that, working weights are whole only once all ranks have called this, as a step does first.
  void GatherLoadedWeights(const std::string& when);

  Stream& stream() { return *stream_; }
  Ops& ops() { return *ops_; }
  const Pipeline& pipeline() const { return state_->pipeline(0); }
  const Parameters& parameters() const { return state_->parameters(); }
  const OptimizerState& optimizer_state() const { return state_->optimizer_state(); }
  HostCopier& host_copier() { return *host_copier_; }

 private:
  // Of one pass, over all ranks.
  struct Statistics {
    double grad_norm = 0, loss_sum = 0;
    bool fits_fp8 = true;
    std::vector<LayerLoad> expert_loads;

    bool IsFinite() const { return std::isfinite(loss_sum) && std::isfinite(grad_norm); }
  };

  Trainer(const RunSpec& spec, const ExecutionPlan& execution, Communicators& communicators, Peers& peers,
          Device& device);

  absl::Status Allocate(const TrainerOptions& options);
  absl::Status LoadWeights(const TrainerOptions& options);
  void JoinGroups(bool poison_free_slots);
  void WarmUp();
  void WarmUpGradReduces();
  int64_t PrepareToRun();
  void BeginPass();
  bool PrepareToRedo(const Statistics& pass, int redone);
  void ShowPassesTo(Watcher* watcher);
  void UpdateFp8(bool keep);
  Statistics SumStatistics();
  void Await(StepClock::Moment moment, const char* what);
  void CreateExecutors();

  const RunSpec& spec_;
  const ExecutionPlan& execution_;
  Communicators& communicators_;
  Peers& peers_;
  Device& device_;
  Grid grid_;
  GridPlace place_;

  Memory arena_, host_statistics_;
  std::optional<Batch> batch_;
  std::unique_ptr<Stream> stream_;
  std::optional<HostCopier> host_copier_;
  std::unique_ptr<RankState> state_;
  std::unique_ptr<Ops> ops_;
  std::optional<StepClock> clock_;
  RankGroups groups_;
  std::optional<Optimizer> optimizer_;
  Fp8Range fp8_range_;
  ExpertLoadLayout expert_loads_;
  RouterBiases router_biases_;
  std::vector<std::unique_ptr<Executor>> executors_;  // by plan

  Activity activity_;
  int last_plan_ = 0;
  Watcher* watcher_ = nullptr;
  bool has_scales_ = false, masters_changed_ = false, skipped_ = false;
  std::string when_;  // for the watchdog
};

}  // namespace eagerpipe
