#include "runtime/engine/pipeline.h"

#include <algorithm>
#include <limits>
#include <set>
#include <span>

#include "models/layers/declaration.h"

namespace eagerpipe {

Pipeline::Pipeline(const ModelContext& context, const Staging& staging, const Plan& plan, int rank)
    : context_(context),
      plan_(plan),
      rank_(rank),
      jobs_(plan.ranks[rank].jobs),
      has_learned_positions_(TraitsOf(context.config, context.config.SpecOf(0)).has_learned_positions),
      has_experts_(HasExperts(context.config)) {
  context_.defers_weight_grads = std::ranges::any_of(
      jobs_, [](const PlannedJob& planned) { return planned.job.kind == JobKind::kWeightGrad; });
  context_.weight_group = plan.weight_group;
  for (int stage = 0; stage < plan.stages(); ++stage) {
    if (plan.stage_rank[stage] != rank) continue;
    stages_.emplace(stage, StageState{Stage(context_, staging.cuts[stage], staging.cuts[stage + 1],
                                            plan.forward_only ? Recompute::kAll : staging.recompute[stage]),
                                      staging.cuts[stage], staging.cuts[stage + 1], stage == 0,
                                      stage == plan.stages() - 1});
  }
  for (int position = static_cast<int>(jobs_.size()) - 1; position >= 0; --position) {
    const Job& job = jobs_[position].job;
    if (job.ComputesInputGrad()) stages_.at(job.stage).first_input_grad = position;
    if (job.ComputesWeightGrad()) stages_.at(job.stage).first_weight_grad = position;
  }
}

void Pipeline::AllocateScratch(Arena& arena) {
  window_.Allocate(arena, context_.shape, plan_.weight_group);
  const Arena start = arena;
  for (auto& [index, state] : stages_) {
    Arena shared = start;
    state.stage.AllocateScratch(shared);
    arena.Cover(shared);
  }
}

void Pipeline::AllocateSaved(Arena& arena) {
  for (auto& [index, state] : stages_) {
    state.stage.AllocateSaved(arena,
                              {plan_.PoolSize(index, Pool::kSaved), plan_.PoolSize(index, plan_.KeysPool()),
                               plan_.PoolSize(index, Pool::kKeyGrads)});
  }
}

void Pipeline::AllocateMessages(Arena& arena) {
  const int64_t tokens = context_.own_tokens();
  for (auto& [index, state] : stages_) {
    for (const Pool pool : kMessagePools) {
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

Tensor Pipeline::Buffer(const Transfer& transfer) const {
  switch (transfer.payload) {
    case Payload::kActivation:
    case Payload::kGradient:
      return At(transfer.from == rank_ ? transfer.source : transfer.destination);
    case Payload::kTiedWeight:
      return context_.parameters.alias().weight;
    case Payload::kTiedGradient:
      return context_.parameters.alias().own.grad;
    case Payload::kGradReduce:  // see `Gradients`
      break;
  }
  return {};
}

std::vector<SharedTensor> Pipeline::Gradients(const Transfer& reduce) const {
  const int layer = stages_.at(jobs_[reduce.send_after].job.stage).end_layer - 1 - reduce.piece;
  std::vector<SharedTensor> gradients;
  const auto add = [&](const Parameter& parameter) {
    if (parameter.is_updated && parameter.spec->layer == layer)
      gradients.push_back({parameter.padded_grad, parameter.own.grad});
  };
  std::ranges::for_each(context_.parameters.owned(), add);
  add(context_.parameters.alias());
  return gradients;
}

int64_t Pipeline::MostCollectives() const {
  if (!context_.is_tensor_parallel()) return 0;
  int64_t most = 0;
  for (const auto& [index, state] : stages_) {
    for (int layer = state.begin_layer; layer < state.end_layer; ++layer) {
      const LayerWork work = WorkOfLayer(context_.config, context_.shape, layer);
      for (const Work& pass : {work.forward, work.recompute, work.input_grad, work.weight_grad})
        most += int64_t{plan_.units()} * (pass.collectives + pass.small_collectives);
    }
  }
  return most;
}

int Pipeline::Pieces(int position) const {
  return jobs_[position].merged == 0 ? 1 : stages_.at(jobs_[position].job.stage).stage.pieces();
}

Pipeline::JobShape Pipeline::ShapeAt(int position) const {
  const PlannedJob& planned = jobs_[position];
  const Job& job = planned.job;
  const StageState& state = stages_.at(job.stage);
  return {job.stage,
          job.kind,
          planned.slots,
          planned.merged,
          job.ComputesInputGrad() && position > state.first_input_grad,
          job.ComputesWeightGrad() && position > state.first_weight_grad,
          job.slice};
}

void Pipeline::Enqueue(int position, int piece) {
  const Job& job = jobs_[position].job;
  const JobShape shape = ShapeAt(position);
  const JobSlots& slots = shape.slots;
  if (piece == 0) {
    Poison({job.IsForward() ? slots.output : Slot(), job.ComputesInputGrad() ? slots.input_grad : Slot()});
    FillWindow(shape, job.micro_batch);
  }
  const bool is_watched = watcher_ != nullptr && shape.count > 0;
  if (is_watched) watcher_->BeforePiece(position, piece);
  if (const auto graph = graphs_.find(shape); graph == graphs_.end() ||
                                              !jobs_[position].grad_reduces.empty() ||
                                              (is_watched && watcher_->LooksInside(job))) {
    EnqueuePiece(shape, piece);
  } else if (piece == 0) {
    graph->second->Launch();
  }
  if (is_watched) watcher_->AfterPiece();
  if (piece == Pieces(position) - 1) {
    if (is_watched) watcher_->AfterJob(ResidualsAfter(shape));
    Poison({job.ComputesInputGrad() ? slots.input : Slot(),
            job.ComputesWeightGrad() ? slots.output_grad : Slot()});
  }
}

void Pipeline::FillWindow(const JobShape& shape, int micro_batch) const {
  if (shape.count == 0) return;
  const StageState& state = stages_.at(shape.stage);
  const bool computes_loss = plan_.forward_only || Job{.kind = shape.kind}.ComputesInputGrad();
  window_.Fill(*step_.stream, *step_.batch, micro_batch, shape.count, shape.slice,
               {.tokens = state.has_embedding,
                .targets = (state.has_head && computes_loss) || has_experts_,  // which mark the padding
                .positions = context_.separate_documents || (state.has_embedding && has_learned_positions_)});
}

MicroBatch Pipeline::Data() const {
  MicroBatch data = window_.data();
  data.loss_sum = step_.loss_sum;
  data.loss_only = plan_.forward_only;
  return data;
}

Pass Pipeline::PassOf(const JobShape& shape, const MicroBatch& data, bool accumulate) const {
  const JobSlots& slots = shape.slots;
  return {.ops = *step_.ops,
          .stream = *step_.stream,
          .group = step_.group,
          .data = data,
          .slot = slots.saved.index,
          .accumulate = accumulate,
          .count = shape.count,
          .whole_backward = shape.kind == JobKind::kBackward,
          .hook = watcher_,
          .slice = shape.slice,
          .kept = {slots.saved.index, (slots.keys.exists() ? slots.keys : slots.saved).index,
                   slots.key_grads.index}};
}

std::vector<Tensor> Pipeline::ResidualsAfter(const JobShape& shape) const {
  if (shape.kind == JobKind::kWeightGrad) return {};
  const JobSlots& slots = shape.slots;
  const bool forward = shape.kind == JobKind::kForward;
  return stages_.at(shape.stage)
      .stage.Residuals(PassOf(shape, Data(), false), At(forward ? slots.input : slots.input_grad),
                       At(forward ? slots.output : slots.output_grad));
}

void Pipeline::EnqueuePiece(const JobShape& shape, int piece) {
  if (shape.count == 0) return;
  const MicroBatch data = Data();
  const JobSlots& slots = shape.slots;
  const auto pass = [&](bool accumulate) { return PassOf(shape, data, accumulate); };
  StageEdges edges{At(slots.input), At(slots.output), At(slots.output_grad), At(slots.input_grad)};
  edges.output_grad.rows *= shape.count;
  Stage& stage = stages_.at(shape.stage).stage;
  const Job job{.kind = shape.kind};
  if (job.IsForward()) stage.Forward(pass(false), edges, piece);
  if (job.ComputesInputGrad()) stage.BackwardInput(pass(shape.accumulate_input_grad), edges, piece);
  if (job.ComputesWeightGrad()) stage.BackwardWeight(pass(shape.accumulate_weight_grad), edges, piece);
}

void Pipeline::EnqueueAllPieces(const JobShape& shape) {
  for (int piece = 0; piece < stages_.at(shape.stage).stage.pieces(); ++piece) EnqueuePiece(shape, piece);
}

void Pipeline::Poison(std::initializer_list<Slot> slots) const {
  if (!step_.poison_free_slots) return;
  for (const Slot& slot : slots) {
    if (slot.exists()) step_.ops->FillNormal(At(slot), 0, std::numeric_limits<float>::quiet_NaN(), 0);
  }
}

void Pipeline::WarmUp() {
  std::set<std::pair<int, int>> done;  // stages, and how many W jobs share a matmul
  for (int position = 0; position < std::ssize(jobs_); ++position) {
    const PlannedJob& planned = jobs_[position];
    if (!(plan_.forward_only || planned.job.ComputesWeightGrad()) || planned.merged == 0 ||
        !done.emplace(planned.job.stage, planned.merged).second)
      continue;
    const auto run = [&](JobKind kind, const JobSlots& slots, int count, bool accumulate) {
      // The last slice runs every kernel that the others do.
      const JobShape shape{planned.job.stage, kind, slots, count, accumulate, accumulate, plan_.slices - 1};
      FillWindow(shape, 0);
      EnqueueAllPieces(shape);
    };
    for (const bool accumulate : {false, true}) {
      for (const PlannedJob& member : std::span(jobs_).subspan(position, planned.merged)) {
        // Matmuls run faster on zeros than on real data, which would mislead their tuning.
        for (const Slot& slot : {member.slots.input, member.slots.output_grad}) {
          if (slot.exists()) step_.ops->FillNormal(At(slot), position, 0, 1);
        }
        run(JobKind::kForward, member.slots, 1, accumulate);
        if (!plan_.forward_only) run(JobKind::kInputGrad, member.slots, 1, accumulate);
      }
      if (!plan_.forward_only) run(JobKind::kWeightGrad, planned.slots, planned.merged, accumulate);
    }
  }
}

void Pipeline::Capture() {
  constexpr int kMostPieces = 4096;  // bounds the start-up time, and the driver's memory
  if (!step_.ops->CanCapture() || context_.is_tensor_parallel()) return;
  for (int position = 0, pieces = 0; position < std::ssize(jobs_) && pieces < kMostPieces; ++position) {
    const JobShape shape = ShapeAt(position);
    if (shape.count == 0 || graphs_.contains(shape)) continue;
    graphs_[shape] = step_.stream->Capture([&] { EnqueueAllPieces(shape); });
    pieces += Pieces(position);
  }
}

}  // namespace eagerpipe
