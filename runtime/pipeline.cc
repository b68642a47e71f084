#include "runtime/pipeline.h"

#include <limits>

namespace eagerpipe {

Pipeline::Pipeline(const ModelContext& context, const Cuts& cuts, const Plan& plan, int rank, bool recompute)
    : context_(context), plan_(plan), rank_(rank), jobs_(plan.ranks[rank].jobs) {
  for (int stage = 0; stage < plan.stages(); ++stage) {
    if (plan.stage_rank[stage] != rank) continue;
    stages_.emplace(stage, StageState{Stage(context, cuts[stage], cuts[stage + 1], recompute)});
  }
  for (int position = 0; position < std::ssize(jobs_); ++position) {
    const Job& job = jobs_[position].job;
    if (job.ComputesInputGrad()) first_input_grad_.emplace(job.stage, position);
    if (job.ComputesWeightGrad()) first_weight_grad_.emplace(job.stage, position);
  }
}

void Pipeline::AllocateScratch(Arena& arena) {
  const Arena start = arena;
  for (auto& [index, state] : stages_) {
    Arena shared = start;
    state.stage.AllocateScratch(shared);
    arena.Cover(shared);
  }
}

void Pipeline::AllocateSaved(Arena& arena) {
  for (auto& [index, state] : stages_) state.stage.AllocateSaved(arena, plan_.PoolSize(index, Pool::kSaved));
}

void Pipeline::AllocateMessages(Arena& arena) {
  const int64_t tokens = context_.shape.tokens();
  for (auto& [index, state] : stages_) {
    for (const Pool pool : {Pool::kInput, Pool::kOutput, Pool::kOutputGrad, Pool::kInputGrad}) {
      const int slots = plan_.PoolSize(index, pool);
      const Tensor all = arena.Allocate(context_.dtype, slots * tokens, context_.config.hidden);
      for (int slot = 0; slot < slots; ++slot) {
        state.messages[static_cast<int>(pool)].push_back(all.Rows(slot * tokens, tokens));
      }
    }
  }
}

Tensor Pipeline::At(const Slot& slot) const {
  return slot.exists() ? stages_.at(slot.stage).messages[static_cast<int>(slot.pool)][slot.index] : Tensor();
}

StageEdges Pipeline::Edges(const JobSlots& slots) const {
  return {At(slots.input), At(slots.output), At(slots.output_grad), At(slots.input_grad)};
}

Tensor Pipeline::Buffer(const Transfer& transfer) const {
  if (transfer.payload == Payload::kTiedWeight) return context_.parameters.tied_copy().weight;
  if (transfer.payload == Payload::kTiedGradient) return context_.parameters.tied_copy().grad;
  return At(transfer.from == rank_ ? transfer.source : transfer.destination);
}

int Pipeline::Pieces(int position) const { return stages_.at(jobs_[position].job.stage).stage.pieces(); }

void Pipeline::Enqueue(int position, int piece) {
  const Job& job = jobs_[position].job;
  const JobSlots& slots = jobs_[position].slots;
  if (piece == 0)
    Poison({job.IsForward() ? slots.output : Slot(), job.ComputesInputGrad() ? slots.input_grad : Slot()});
  EnqueuePiece(job, slots, piece, position > first_input_grad_[job.stage],
               position > first_weight_grad_[job.stage]);
  if (piece == Pieces(position) - 1) {
    Poison({job.ComputesInputGrad() ? slots.input : Slot(),
            job.ComputesWeightGrad() ? slots.output_grad : Slot()});
  }
}

void Pipeline::EnqueuePiece(const Job& job, const JobSlots& slots, int piece, bool accumulate_input,
                            bool accumulate_weight) {
  Stage& stage = stages_.at(job.stage).stage;
  MicroBatch data = step_.batch->MicroBatchAt(job.micro_batch, step_.loss_sum);
  data.loss_only = plan_.forward_only;
  const auto pass = [&](bool accumulate) {
    return Pass{*step_.ops, *step_.stream, data, slots.saved.index, accumulate};
  };
  const StageEdges edges = Edges(slots);
  if (job.IsForward()) stage.Forward(pass(false), edges, piece);
  if (job.ComputesInputGrad()) stage.BackwardInput(pass(accumulate_input), edges, piece);
  if (job.ComputesWeightGrad()) stage.BackwardWeight(pass(accumulate_weight), edges, piece);
}

void Pipeline::Poison(std::initializer_list<Slot> slots) const {
  if (!step_.poison_free_slots) return;
  for (const Slot& slot : slots) {
    if (slot.exists()) step_.ops->FillNormal(At(slot), 0, std::numeric_limits<float>::quiet_NaN(), 0);
  }
}

void Pipeline::WarmUp() {
  for (const auto& [stage, position] : first_input_grad_) {
    const JobSlots& slots = jobs_[position].slots;
    // Products run faster on zeros than on real data, which would mislead their tuning.
    for (const Slot& slot : {slots.input, slots.output_grad}) {
      if (slot.exists()) step_.ops->FillNormal(At(slot), stage, 0, 1);
    }
    for (const bool accumulate : {false, true}) {
      for (const JobKind kind : {JobKind::kForward, JobKind::kBackward}) {
        for (int piece = 0; piece < Pieces(position); ++piece) {
          EnqueuePiece({stage, kind, 0}, slots, piece, accumulate, accumulate);
        }
      }
    }
  }
}

}  // namespace eagerpipe
