#include "runtime/pipeline.h"

#include <limits>
#include <set>
#include <span>

namespace eagerpipe {

Pipeline::Pipeline(const ModelContext& context, const Staging& staging, const Plan& plan, int rank)
    : context_(context), plan_(plan), rank_(rank), jobs_(plan.ranks[rank].jobs) {
  for (int stage = 0; stage < plan.stages(); ++stage) {
    if (plan.stage_rank[stage] != rank) continue;
    stages_.emplace(stage, StageState{Stage(context, staging.cuts[stage], staging.cuts[stage + 1],
                                            staging.recompute[stage])});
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

int Pipeline::Pieces(int position) const {
  return jobs_[position].merged == 0 ? 1 : stages_.at(jobs_[position].job.stage).stage.pieces();
}

void Pipeline::Enqueue(int position, int piece) {
  const Job& job = jobs_[position].job;
  const JobSlots& slots = jobs_[position].slots;
  if (piece == 0)
    Poison({job.IsForward() ? slots.output : Slot(), job.ComputesInputGrad() ? slots.input_grad : Slot()});
  if (jobs_[position].merged > 0)
    EnqueuePiece(job, slots, jobs_[position].merged, piece, position > first_input_grad_[job.stage],
                 position > first_weight_grad_[job.stage]);
  if (piece == Pieces(position) - 1) {
    Poison({job.ComputesInputGrad() ? slots.input : Slot(),
            job.ComputesWeightGrad() ? slots.output_grad : Slot()});
  }
}

void Pipeline::EnqueuePiece(const Job& job, const JobSlots& slots, int count, int piece,
                            bool accumulate_input, bool accumulate_weight) {
  Stage& stage = stages_.at(job.stage).stage;
  MicroBatch data = step_.batch->MicroBatchAt(job.micro_batch, step_.loss_sum);
  data.loss_only = plan_.forward_only;
  const auto pass = [&](bool accumulate) {
    return Pass{*step_.ops, *step_.stream, data, slots.saved.index, accumulate, count};
  };
  StageEdges edges = Edges(slots);
  edges.output_grad.rows *= count;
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
  std::set<std::pair<int, int>> done;  // stages, and how many W jobs share a product
  for (int position = 0; position < std::ssize(jobs_); ++position) {
    const PlannedJob& planned = jobs_[position];
    if (!planned.job.ComputesWeightGrad() || planned.merged == 0 ||
        !done.emplace(planned.job.stage, planned.merged).second)
      continue;
    const auto run = [&](JobKind kind, const JobSlots& slots, int count, bool accumulate) {
      for (int piece = 0; piece < Pieces(position); ++piece)
        EnqueuePiece({planned.job.stage, kind, 0}, slots, count, piece, accumulate, accumulate);
    };
    for (const bool accumulate : {false, true}) {
      for (const PlannedJob& member : std::span(jobs_).subspan(position, planned.merged)) {
        // Products run faster on zeros than on real data, which would mislead their tuning.
        for (const Slot& slot : {member.slots.input, member.slots.output_grad}) {
          if (slot.exists()) step_.ops->FillNormal(At(slot), position, 0, 1);
        }
        run(JobKind::kForward, member.slots, 1, accumulate);
        run(JobKind::kInputGrad, member.slots, 1, accumulate);
      }
      run(JobKind::kWeightGrad, planned.slots, planned.merged, accumulate);
    }
  }
}

}  // namespace eagerpipe
