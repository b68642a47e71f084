#include "runtime/monitor/recorder.h"

#include <algorithm>

#include "kernels/device/status.h"

namespace eagerpipe::monitor {
namespace {

Exchange ExchangeOf(CollectiveKind kind) {
  if (kind == CollectiveKind::kAllReduce) return Exchange::kAllReduce;
  return kind == CollectiveKind::kAllGather ? Exchange::kAllGather : Exchange::kReduceScatter;
}

// The values that a step gives with everything selected, or more.
int64_t MostValues(const RunSpec& spec, const Layout& layout, const Trainer& trainer, int pipeline_rank) {
  constexpr int64_t kOfAPart = 16 + 2 * CeilDiv(kSummaryBins, kSummaryValues);  // outside micro-batches
  int64_t parts = 1;                                                            // a tied copy
  for (const Parameter& parameter : trainer.parameters().owned())
    parts += std::ssize(parameter.spec->parts) + std::ssize(parameter.slice_pieces) - 1;
  const Staging& staging = layout.staging;
  int64_t in_a_pass = CeilDiv(spec.shape().tokens(), kFewestHeadChunkTokens);  // chunks of logits
  for (int stage = 0; stage < staging.stages(); ++stage) {
    if (staging.stage_rank[stage] == pipeline_rank)
      in_a_pass += 2 + kSpots * (staging.cuts[stage + 1] - staging.cuts[stage]);
  }
  return kSummaryValues * (kOfAPart * parts + (2 * in_a_pass + parts) * spec.micro_batches +
                           2 * trainer.pipeline().MostCollectives());
}

}  // namespace

absl::StatusOr<std::unique_ptr<Recorder>> Recorder::Create(const Catalogue& catalogue, const RunSpec& spec,
                                                           const Layout& layout, Trainer& trainer,
                                                           Device& device, int rank) {
  const int64_t values = MostValues(spec, layout, trainer, spec.grid().PlaceOf(rank).pipeline);
  EP_ASSIGN_OR_RETURN(SummaryQueue queue,
                      SummaryQueue::Create(device, trainer.stream(), trainer.ops(), values));
  return std::unique_ptr<Recorder>(
      new Recorder(catalogue, spec, layout, trainer.parameters(), rank, std::move(queue)));
}

Recorder::Recorder(const Catalogue& catalogue, const RunSpec& spec, const Layout& layout,
                   const Parameters& parameters, int rank, SummaryQueue queue)
    : catalogue_(catalogue),
      spec_(spec),
      staging_(layout.staging),
      parameters_(parameters),
      pipeline_rank_(spec.grid().PlaceOf(rank).pipeline),
      jobs_(layout.plans[0].ranks[pipeline_rank_].jobs),
      alone_{.first = rank},
      tensor_group_(spec.grid().TensorGroupOf(rank)),
      stage_group_(spec.grid().StageGroupOf(rank)),
      sampler_(catalogue, std::move(queue)) {
  for (const Parameter& parameter : parameters.owned())
    computed_[parameter.spec->layer].push_back(&parameter);
  if (const Parameter& copy = parameters.tied_copy();
      copy.spec != nullptr && staging_.stage_rank.back() == pipeline_rank_)
    computed_[copy.spec->layer].push_back(&copy);
  for (int position = 0; position < std::ssize(jobs_); ++position) {
    if (jobs_[position].job.ComputesWeightGrad() && jobs_[position].merged > 0)
      last_weight_job_[jobs_[position].job.stage] = position;
  }
}

StepReadings Recorder::Results() const {
  StepReadings results = sampler_.Results();
  for (Reading& reading : results.summaries) {  // with no momentum yet, msprobe reports full agreement
    if (is_first_update_ && reading.key.kind == Kind::kSignAgreement)
      reading.summary.sum = reading.summary.count;
  }
  return results;
}

Key Recorder::InJob(Kind kind, int layer, int place, bool backward) const {
  const Job& job = jobs_[position_].job;
  return {.period = Period::kMicroBatches,
          .micro_batch = job.micro_batch,
          .backward = backward,
          .progress = ProgressAt(layer, place, backward),
          .kind = kind,
          .stage = job.stage};
}

Key Recorder::OutsideJobs(Kind kind, Period period, const Parameter& parameter) const {
  const bool backward = period != Period::kStart && period != Period::kUpdated;
  return {.period = period,
          .backward = backward,
          .progress = ProgressAt(parameter.spec->layer, kParameters, backward),
          .kind = kind,
          .stage = StageOfLayer(staging_.cuts, parameter.spec->layer)};
}

// The residual stream outlives its job, so only what lies between its tensors needs a look inside.
bool Recorder::LooksInside(const Job& job) const {
  if (job.kind == JobKind::kWeightGrad) return false;
  for (int layer = staging_.cuts[job.stage]; layer < staging_.cuts[job.stage + 1]; ++layer) {
    for (const Spot spot : {Spot::kNormed, Spot::kWide, Spot::kCore}) {
      const int subject = catalogue_.Activation(layer, spot);
      if (sampler_.IsAskedFor(Kind::kActivation, subject, tensor_group_) ||
          sampler_.IsAskedFor(Kind::kActivationGrad, subject, tensor_group_))
        return true;
    }
  }
  return false;
}

void Recorder::BeforePiece(int position, int piece) {
  const Job& job = jobs_[position].job;
  const int begin = staging_.cuts[job.stage], end = staging_.cuts[job.stage + 1];
  position_ = position;
  layer_ = begin == end ? kNone : job.IsForward() ? begin + piece : end - 1 - piece;
  calls_ = 0;
}

void Recorder::OfferActivation(int layer, Spot spot, bool is_gradient, const SummaryTask& task) {
  Key key = InJob(is_gradient ? Kind::kActivationGrad : Kind::kActivation, layer, PlaceOf(spot), is_gradient);
  key.subject = catalogue_.Activation(layer, spot);
  sampler_.Offer(key, tensor_group_, task);
}

void Recorder::See(Spot spot, bool is_gradient, Tensor tensor, int64_t padding) {
  const Kind kind = is_gradient ? Kind::kActivationGrad : Kind::kActivation;
  if (!sampler_.IsAskedFor(kind, catalogue_.Activation(layer_, spot), tensor_group_)) return;
  OfferActivation(layer_, spot, is_gradient, {.x = tensor, .padding = padding});
  sampler_.Launch();
}

void Recorder::AfterPiece() {
  const PlannedJob& planned = jobs_[position_];
  if (layer_ == kNone || planned.job.IsForward()) return;
  for (const Parameter* parameter : computed_.at(layer_))
    OfferGradient(*parameter, position_ == last_weight_job_.at(planned.job.stage));
  if (!planned.sums.empty()) sampler_.Launch();  // the sum over replicas follows, and writes over them
}

void Recorder::OfferGradient(const Parameter& parameter, bool is_last_pass) {
  const PlannedJob& planned = jobs_[position_];
  if (sampler_.config().gradients_by_micro_batch) {
    const bool in_weight_job =
        IsLeftToBackwardWeight(spec_.model, *parameter.spec) && !staging_.recompute[planned.job.stage];
    Key key = InJob(Kind::kUnreducedGrad, layer_, kParameters, /*backward=*/true);
    key.micro_batch += planned.merged - 1;
    if (in_weight_job ? planned.job.ComputesWeightGrad() : planned.job.ComputesInputGrad())
      OfferUnreduced(key, parameter);
  } else if (is_last_pass && !IsReducedAsItIs(parameter)) {
    OfferUnreduced(OutsideJobs(Kind::kUnreducedGrad, Period::kAccumulated, parameter), parameter);
  }
  if (!planned.sums.empty()) {
    OfferExchanged(Period::kSummed, Exchange::kReduceScatter, /*is_result=*/false,
                   {parameter, parameter.slice_pieces, parameter.padded_grad});
  }
}

// Each tensor rank has a term of such a gradient, and the statistics of terms do not give the sum's.
bool Recorder::IsPartialInTensorGroup(const Parameter& parameter) const {
  return parameter.spec->cut == Cut::kWhole && tensor_group_.count > 1;
}

// Then one reading serves for before and after.
bool Recorder::IsReducedAsItIs(const Parameter& parameter) const {
  const bool is_tied = parameter.spec->is_tied_copy || (parameter.index == 0 && spec_.model.tied_embeddings);
  return spec_.replicas == 1 && !IsPartialInTensorGroup(parameter) && !is_tied;
}

void Recorder::OfferUnreduced(const Key& key, const Parameter& parameter) {
  sampler_.Offer(key, IsPartialInTensorGroup(parameter) ? alone_ : tensor_group_,
                 ParameterView{parameter, parameter.slice_pieces, parameter.padded_grad});
}

void Recorder::AfterJob(std::span<const Tensor> residuals) {
  if (!residuals.empty()) {
    const Job& job = jobs_[position_].job;
    const int begin = staging_.cuts[job.stage], end = staging_.cuts[job.stage + 1];
    OfferMessage(job.stage - 1, begin, Spot::kInput, residuals.front());
    for (int layer = begin; layer < end; ++layer) {
      OfferActivation(layer, Spot::kInput, !job.IsForward(), {residuals[layer - begin]});
      OfferActivation(layer, Spot::kOutput, !job.IsForward(), {residuals[layer - begin + 1]});
    }
    OfferMessage(job.stage + 1, end - 1, Spot::kOutput, residuals.back());
  }
  sampler_.Launch();
  position_ = kNone;
}

// What a job received is still in its slot, and what it sends has yet to leave.
void Recorder::OfferMessage(int neighbour, int layer, Spot spot, Tensor tensor) {
  if (neighbour < 0 || neighbour == staging_.stages() || staging_.stage_rank[neighbour] == pipeline_rank_)
    return;
  const bool backward = !jobs_[position_].job.IsForward(), is_before = spot == Spot::kInput;
  Key key = InJob(Kind::kExchanged, layer, is_before ? kLinkBefore : kLinkAfter, backward);
  key.exchange = is_before == backward ? Exchange::kSend : Exchange::kReceive;
  key.subject = catalogue_.Activation(layer, spot);
  sampler_.Offer(key, alone_, SummaryTask{tensor});
}

void Recorder::OfferExchanged(Period period, Exchange exchange, bool is_result, const ParameterView& view) {
  if (!is_result && !sampler_.config().collective_inputs) return;
  Key key = OutsideJobs(Kind::kExchanged, period, view.parameter);
  key.exchange = exchange;
  key.is_result = is_result;
  if (staging_.stage_rank[key.stage] != pipeline_rank_)
    key.stage = 0;  // the embedding's end of a tied transfer
  sampler_.Offer(key, alone_, view);
}

void Recorder::AtCollective(CollectiveKind kind, std::span<const SharedTensor> tensors, bool has_run) {
  if (!sampler_.config().Has(Kind::kExchanged)) return;
  const bool reads_part = kind == (has_run ? CollectiveKind::kReduceScatter : CollectiveKind::kAllGather);
  for (const SharedTensor& shared : tensors) {
    const Tensor tensor = reads_part ? shared.part : shared.whole;
    if (position_ != kNone && (has_run || sampler_.config().collective_inputs)) {
      Key key = InJob(Kind::kExchanged, layer_, PlaceOf(Spot::kCore), !jobs_[position_].job.IsForward());
      std::tie(key.call, key.exchange, key.is_result) = std::tuple(calls_, ExchangeOf(kind), has_run);
      key.subject = catalogue_.WholeLayer(layer_);
      sampler_.Offer(key, alone_, SummaryTask{tensor});
    }
    // Outside jobs they are the optimizer's, and have padding.
    for (const Parameter& parameter :
         position_ == kNone ? parameters_.owned() : std::span<const Parameter>()) {
      if (shared.whole.data == parameter.own.grad.data) {
        OfferExchanged(Period::kSummed, ExchangeOf(kind), has_run, {parameter, parameter.pieces, tensor});
      } else if (shared.whole.data == parameter.padded_weight.data) {
        OfferExchanged(Period::kUpdated, ExchangeOf(kind), has_run,
                       {parameter, reads_part ? parameter.pieces : parameter.slice_pieces, tensor});
      }
    }
  }
  calls_ += has_run ? 1 : 0;
  sampler_.Launch();
}

void Recorder::AfterAllJobs() {
  for (const auto& [layer, parameters] : computed_) {
    for (const Parameter* parameter : spec_.replicas > 1 ? parameters : std::span<const Parameter* const>()) {
      OfferExchanged(Period::kSummed, Exchange::kReduceScatter, /*is_result=*/true,
                     {*parameter, parameter->pieces, parameter->own.grad});
    }
  }
  OfferTiedTransfers();
  sampler_.Launch();
}

// Both buffers are as they were sent until the update.
void Recorder::OfferTiedTransfers() {
  const Parameter& copy = parameters_.tied_copy();
  if (copy.spec == nullptr || staging_.stage_rank.front() == staging_.stage_rank.back()) return;
  const bool is_owner = parameters_.owns_tied_weight();
  OfferExchanged(Period::kStart, is_owner ? Exchange::kSend : Exchange::kReceive, /*is_result=*/true,
                 {copy, copy.slice_pieces, copy.weight});
  OfferExchanged(Period::kSummed, is_owner ? Exchange::kReceive : Exchange::kSend, /*is_result=*/true,
                 {copy, copy.pieces, copy.own.grad});
}

void Recorder::OfferOwn(Kind kind, Period period, const Parameter& parameter, Tensor x, Tensor y,
                        const SummaryFormula& formula) {
  if (parameters_.IsDuplicate(parameter)) return;
  sampler_.Offer(OutsideJobs(kind, period, parameter), stage_group_,
                 ParameterView{parameter, parameter.pieces, x, y, formula});
}

void Recorder::BeforeUpdate(bool is_first) {
  is_first_update_ = is_first;
  for (const Parameter& parameter : parameters_.owned()) {
    const AdamTensors& own = parameter.own;
    if (IsReducedAsItIs(parameter) && !sampler_.config().gradients_by_micro_batch)
      OfferUnreduced(OutsideJobs(Kind::kUnreducedGrad, Period::kAccumulated, parameter), parameter);
    OfferOwn(Kind::kReducedGrad, Period::kReduced, parameter, own.grad);
    OfferOwn(Kind::kSignAgreement, Period::kReduced, parameter, own.grad, own.momentum,
             {SummaryFormula::kSignAgreement});
    OfferOwn(Kind::kWeightBefore, Period::kStart, parameter, own.master);
  }
  sampler_.Launch();
}

void Recorder::AfterUpdate(const std::optional<SummaryFormula>& update) {
  if (!update) return sampler_.EndStep();
  SummaryFormula ratio = *update;
  ratio.epsilon = 0;
  for (const Parameter& parameter : parameters_.owned()) {
    const AdamTensors& own = parameter.own;
    OfferOwn(Kind::kMomentum, Period::kUpdated, parameter, own.momentum);
    OfferOwn(Kind::kVariance, Period::kUpdated, parameter, own.variance);
    OfferOwn(Kind::kUpdate, Period::kUpdated, parameter, own.momentum, own.variance, *update);
    OfferOwn(Kind::kRatio, Period::kUpdated, parameter, own.momentum, own.variance, ratio);
    OfferOwn(Kind::kWeightAfter, Period::kUpdated, parameter, own.master);
  }
  sampler_.EndStep();
}

}  // namespace eagerpipe::monitor
