#pragma once

#include <array>
#include <map>
#include <memory>
#include <vector>

#include "models/layers/stage.h"
#include "runtime/data/batch.h"
#include "runtime/engine/batch_window.h"
#include "runtime/engine/execution_plan.h"
#include "runtime/engine/executor.h"
#include "runtime/engine/watcher.h"
#include "scheduler/plan.h"

namespace eagerpipe {

// What a pipeline computes with and on.
struct StepContext {
  Ops* ops = nullptr;
  Stream* stream = nullptr;
  TensorGroup* group = nullptr;
  const Batch* batch = nullptr;
  Tensor loss_sum;
  bool poison_free_slots = false;  // fill message slots with NaN whenever the plan says that they are free
};

// One rank's stages and message buffers under one plan: what the executor's jobs and transfers mean.
class Pipeline final : public StepWork {
 public:
  // `plan` and what `context` refers to outlive this.
  Pipeline(const ModelContext& context, const Staging& staging, const Plan& plan, int rank);

  void AllocateScratch(Arena& arena);
  void AllocateSaved(Arena& arena);
  void AllocateMessages(Arena& arena);

  void Bind(const StepContext& step) { step_ = step; }

  // Null for none.
  void SetWatcher(Watcher* watcher) { watcher_ = watcher; }

  // Runs every kernel of a step, without communication. Gradients and the loss are left as garbage.
  void WarmUp();

  // After that, turns jobs into graphs, so that small kernels do not wait for the host to launch them.
  // Jobs that hold collectives, or that gradient reductions follow layer by layer, stay as they are.
  void Capture();

  int Pieces(int position) const override;
  void Enqueue(int position, int piece) override;
  Tensor Buffer(const Transfer& transfer) const override;
  std::vector<SharedTensor> Gradients(const Transfer& reduce) const override;

  // An upper bound on the tensor-parallel group's collectives in a step.
  int64_t MostCollectives() const;

 private:
  struct StageState {
    Stage stage;
    int begin_layer, end_layer;
    bool has_embedding, has_head;
    int first_input_grad = kNone, first_weight_grad = kNone;  // the jobs that overwrite the gradients
    std::array<std::vector<Tensor>, kPools> messages;
  };

  // All that a job's kernels depend on. Its micro-batch comes through the window.
  struct JobShape {
    int stage;
    JobKind kind;
    JobSlots slots;
    int count;  // of micro-batches
    bool accumulate_input_grad, accumulate_weight_grad;
    int slice;

    auto operator<=>(const JobShape&) const = default;
  };

  Tensor At(const Slot& slot) const;
  JobShape ShapeAt(int position) const;
  void FillWindow(const JobShape& shape, int micro_batch) const;
  MicroBatch Data() const;
  Pass PassOf(const JobShape& shape, const MicroBatch& data, bool accumulate) const;
  std::vector<Tensor> ResidualsAfter(const JobShape& shape) const;
  void EnqueuePiece(const JobShape& shape, int piece);
  void EnqueueAllPieces(const JobShape& shape);
  void Poison(std::initializer_list<Slot> slots) const;

  ModelContext context_;
  const Plan& plan_;
  int rank_;
  const std::vector<PlannedJob>& jobs_;
  bool has_learned_positions_, has_experts_;
  std::map<int, StageState> stages_;
  StepContext step_;
  Watcher* watcher_ = nullptr;
  BatchWindow window_;
  std::map<JobShape, std::unique_ptr<Graph>> graphs_;
};

}  // namespace eagerpipe
