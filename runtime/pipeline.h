#pragma once

#include <array>
#include <map>
#include <vector>

#include "models/stage.h"
#include "runtime/data/batch.h"
#include "runtime/executor.h"
#include "runtime/machine_costs.h"
#include "scheduler/plan.h"

namespace eagerpipe {

// What a pipeline computes with and on.
struct StepContext {
  Ops* ops = nullptr;
  Stream* stream = nullptr;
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

  // Runs every kernel of a step, without communication. Gradients and the loss are left as garbage.
  void WarmUp();

  int Pieces(int position) const override;
  void Enqueue(int position, int piece) override;
  Tensor Buffer(const Transfer& transfer) const override;

 private:
  struct StageState {
    Stage stage;
    std::array<std::vector<Tensor>, kPools> messages;
  };

  Tensor At(const Slot& slot) const;
  StageEdges Edges(const JobSlots& slots) const;
  void EnqueuePiece(const Job& job, const JobSlots& slots, int count, int piece, bool accumulate_input,
                    bool accumulate_weight);
  void Poison(std::initializer_list<Slot> slots) const;

  ModelContext context_;
  const Plan& plan_;
  int rank_;
  const std::vector<PlannedJob>& jobs_;
  std::map<int, StageState> stages_;
  std::map<int, int> first_input_grad_,
      first_weight_grad_;  // by stage: the jobs that overwrite the gradients
  StepContext step_;
};

}  // namespace eagerpipe
