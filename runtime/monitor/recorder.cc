#include "runtime/monitor/recorder.h"

#include <algorithm>

#include "runtime/base/status.h"

namespace eagerpipe::monitor {
namespace {

Exchange ExchangeOf(CollectiveKind kind) {
  switch (kind) {
    case CollectiveKind::kAllGather:
      return Exchange::kAllGather;
    case CollectiveKind::kReduceScatter:
      return Exchange::kReduceScatter;
    case CollectiveKind::kAllReduce:
      break;
  }
  return Exchange::kAllReduce;
}

// An upper bound on the values that a step gives with everything selected.
int64_t MostValues(const Catalogue& catalogue, const RunSpec& spec, const ExecutionPlan& execution,
                   const Trainer& trainer, int pipeline_rank) {
  // A part of a parameter is one Hugging Face tensor's share of one region. The first is for an alias.
  int64_t parts = 1, matrices = 1;
  for (const Parameter& parameter : trainer.parameters().held()) {
    if (parameter.spec->trains)
      parts += std::ssize(parameter.spec->parts) + std::ssize(parameter.shard_regions) - 1;
    matrices += std::ssize(catalogue.FeaturesOfWeight(parameter.index));
  }
  const Staging& staging = execution.staging;
  int64_t activations = CeilDiv(spec.tokens(), kFewestHeadChunkTokens);  // chunks of logits
  for (int stage = 0; stage < staging.stages(); ++stage) {
    if (staging.stage_rank[stage] == pipeline_rank)  // two messages, and each layer's hook points and softmax
      activations += 2 + (kHookPoints + 1) * (staging.cuts[stage + 1] - staging.cuts[stage]);
  }
  // Each part has up to 16 summaries and two histograms a step, and one summary for each micro-batch.
  const int64_t of_parameters = parts * (16 + 2 * CeilDiv(kSummaryBins, kSummaryValues) + spec.micro_batches);
  const int64_t of_activations = 2 * activations * spec.units();            // with their gradients
  const int64_t of_collectives = 2 * trainer.pipeline().MostCollectives();  // before and after
  return kSummaryValues * (of_parameters + matrices + of_activations + of_collectives);
}

}  // namespace

absl::StatusOr<std::unique_ptr<Recorder>> Recorder::Create(const Catalogue& catalogue, const RunSpec& spec,
                                                           const ExecutionPlan& execution, Trainer& trainer,
                                                           Device& device, int rank) {
  const int64_t values = MostValues(catalogue, spec, execution, trainer, spec.grid().PlaceOf(rank).pp_rank);
  EP_ASSIGN_OR_RETURN(SummaryQueue queue,
                      SummaryQueue::Create(device, trainer.stream(), trainer.ops(), values));
  EP_ASSIGN_OR_RETURN(Memory entropies,
                      device.Allocate((2 * spec.tokens() + 1) * SizeOf(DType::kF32), MemoryKind::kDevice));
  std::unique_ptr<Recorder> recorder(
      new Recorder(catalogue, spec, execution, trainer, rank, std::move(queue), std::move(entropies)));
  recorder->WarmUp(trainer.stream());
  return recorder;
}

Recorder::Recorder(const Catalogue& catalogue, const RunSpec& spec, const ExecutionPlan& execution,
                   Trainer& trainer, int rank, SummaryQueue queue, Memory entropies)
    : catalogue_(catalogue),
      spec_(spec),
      staging_(execution.staging),
      parameters_(trainer.parameters()),
      optimizer_state_(trainer.optimizer_state()),
      ops_(trainer.ops()),
      pipeline_rank_(spec.grid().PlaceOf(rank).pp_rank),
      jobs_(execution.plans[0].ranks[pipeline_rank_].jobs),
      alone_{.first = rank},
      tp_group_(spec.grid().TpGroupOf(rank)),
      stage_group_(spec.grid().StageGroupOf(rank)),
      sampler_(catalogue, std::move(queue)),
      entropies_(std::move(entropies)) {
  for (const Parameter& parameter : parameters_.owned())
    computed_[parameter.spec->layer].push_back(&parameter);
  if (const Parameter& copy = parameters_.alias();
      copy.is_updated && staging_.stage_rank.back() == pipeline_rank_)
    computed_[copy.spec->layer].push_back(&copy);
  for (int position = 0; position < std::ssize(jobs_); ++position) {
    if (jobs_[position].job.ComputesWeightGrad() && jobs_[position].merged > 0)
      last_weight_job_[jobs_[position].job.stage] = position;
  }
}

// `Create` leaves room for the input, after the two results.
void Recorder::WarmUp(Stream& stream) {
  const Tensor zero = Entropies(3, 1).Rows(2, 1), head{zero.data, spec_.dtype, 1, 1};
  stream.Zero(zero);
  ops_.AttentionEntropy(Entropies(2, 1), {.queries = head, .keys = head, .shape = {1, 1, 1, 1, 1}});
  ops_.SoftmaxEntropy(Entropies(1, 1), zero, 1);
  stream.Synchronize();
}

void Recorder::BeginStep(const Selection* asked, const Selection* traced,
                         std::vector<WeightFeature> weight_features) {
  sampler_.BeginStep(asked, traced);
  weight_features_ = std::move(weight_features);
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
    if (job.IsForward() &&
        (WatchesSoftmax(Kind::kAttention, layer) || WatchesSoftmax(Kind::kRouterLogits, layer)))
      return true;
    for (const HookPoint point : {HookPoint::kNormOutput, HookPoint::kInProjectionOutput,
                                  HookPoint::kOutProjectionInput, HookPoint::kOutProjectionOutput}) {
      const int subject = catalogue_.Activation(layer, point);
      if (sampler_.IsAskedFor(Kind::kActivation, subject, tp_group_) ||
          sampler_.IsAskedFor(Kind::kActivationGrad, subject, tp_group_))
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

void Recorder::OfferActivation(int layer, HookPoint point, bool is_gradient, const SummaryTask& task) {
  Key key =
      InJob(is_gradient ? Kind::kActivationGrad : Kind::kActivation, layer, PlaceOf(point), is_gradient);
  key.subject = catalogue_.Activation(layer, point);
  sampler_.Offer(key, tp_group_, task);
}

void Recorder::See(HookPoint point, bool is_gradient, Tensor tensor, int64_t padding) {
  const Kind kind = is_gradient ? Kind::kActivationGrad : Kind::kActivation;
  if (!sampler_.IsAskedFor(kind, catalogue_.Activation(layer_, point), tp_group_)) return;
  OfferActivation(layer_, point, is_gradient, {.x = tensor, .padding = padding});
  sampler_.Launch();
}

// The first tensor-parallel rank has head 0.
bool Recorder::WatchesSoftmax(Kind kind, int layer) const {
  return sampler_.IsAskedFor(kind, catalogue_.SoftmaxOf(layer), tp_group_) &&
         (kind != Kind::kAttention || alone_.first == tp_group_.first);
}

void Recorder::SeeAttention(const AttentionHead& head) {
  if (!WatchesSoftmax(Kind::kAttention, layer_)) return;
  const Tensor results = Entropies(2, head.queries.rows);
  ops_.AttentionEntropy(results, head);
  OfferEntropies(Kind::kAttention, HookPoint::kInProjectionOutput, results.Rows(0, 1), results.Rows(1, 1));
}

void Recorder::SeeRouterLogits(Tensor logits, int experts) {
  if (!WatchesSoftmax(Kind::kRouterLogits, layer_)) return;
  const Tensor results = Entropies(1, logits.rows);
  ops_.SoftmaxEntropy(results, logits, experts);
  OfferEntropies(Kind::kRouterLogits, HookPoint::kNormOutput, results);
}

void Recorder::OfferEntropies(Kind kind, HookPoint after, Tensor entropies, Tensor largest) {
  Key key = InJob(kind, layer_, PlaceOf(after), /*backward=*/false);
  key.subject = catalogue_.SoftmaxOf(layer_);
  sampler_.Offer(key, tp_group_, {entropies}, {.terms = largest});
  sampler_.Launch();
}

void Recorder::AfterPiece() {
  const PlannedJob& planned = jobs_[position_];
  if (layer_ == kNone || planned.job.IsForward()) return;
  for (const Parameter* parameter : computed_[layer_])
    OfferGradient(*parameter, position_ == last_weight_job_.at(planned.job.stage));
  if (!planned.grad_reduces.empty()) sampler_.Launch();  // the reduce-scatter follows, and writes over them
}

void Recorder::OfferGradient(const Parameter& parameter, bool is_last_pass) {
  const PlannedJob& planned = jobs_[position_];
  if (sampler_.config().gradients_by_micro_batch) {
    const bool in_weight_job =
        parameter.spec->has_deferrable_grad && staging_.recompute[planned.job.stage] == Recompute::kNothing;
    Key key = InJob(Kind::kUnreducedGrad, layer_, kParameters, /*backward=*/true);
    key.micro_batch += planned.merged - 1;
    // Slice 0 ends a micro-batch's backward pass.
    if (planned.job.slice == 0 &&
        (in_weight_job ? planned.job.ComputesWeightGrad() : planned.job.ComputesInputGrad()))
      OfferUnreduced(key, parameter);
  } else if (is_last_pass && !IsReducedAsItIs(parameter)) {
    OfferUnreduced(OutsideJobs(Kind::kUnreducedGrad, Period::kAccumulated, parameter), parameter);
  }
  if (!planned.grad_reduces.empty()) {
    OfferExchanged(Period::kSummed, Exchange::kReduceScatter, /*is_result=*/false,
                   {parameter, parameter.shard_regions, parameter.padded_grad});
  }
}

// Each tensor-parallel rank has a term of such a gradient, and the statistics of terms do not give the sum's.
bool Recorder::IsPartialInTpGroup(const Parameter& parameter) const {
  return parameter.spec->shard_dim == ShardDim::kReplicated && tp_group_.count > 1;
}

// Then one reading serves for before and after.
bool Recorder::IsReducedAsItIs(const Parameter& parameter) const {
  const bool is_tied = parameter.spec->alias_of || &parameter == parameters_.aliased();
  return spec_.dp_size == 1 && !IsPartialInTpGroup(parameter) && !is_tied;
}

void Recorder::OfferUnreduced(const Key& key, const Parameter& parameter) {
  sampler_.Offer(key, IsPartialInTpGroup(parameter) ? alone_ : tp_group_,
                 ParameterView{parameter, parameter.shard_regions, parameter.padded_grad});
}

void Recorder::AfterJob(std::span<const Tensor> residuals) {
  if (!residuals.empty()) {
    const Job& job = jobs_[position_].job;
    const int begin = staging_.cuts[job.stage], end = staging_.cuts[job.stage + 1];
    OfferMessage(job.stage - 1, begin, HookPoint::kInput, residuals.front());
    for (int layer = begin; layer < end; ++layer) {
      OfferActivation(layer, HookPoint::kInput, !job.IsForward(), {residuals[layer - begin]});
      OfferActivation(layer, HookPoint::kOutput, !job.IsForward(), {residuals[layer - begin + 1]});
    }
    OfferMessage(job.stage + 1, end - 1, HookPoint::kOutput, residuals.back());
  }
  sampler_.Launch();
  position_ = kNone;
}

// What a job received is still in its slot, and what it sends has yet to leave.
void Recorder::OfferMessage(int neighbour, int layer, HookPoint point, Tensor tensor) {
  if (neighbour < 0 || neighbour == staging_.stages() || staging_.stage_rank[neighbour] == pipeline_rank_)
    return;
  const bool backward = !jobs_[position_].job.IsForward(), is_before = point == HookPoint::kInput;
  Key key = InJob(Kind::kExchanged, layer, is_before ? kLinkBefore : kLinkAfter, backward);
  key.exchange = is_before == backward ? Exchange::kSend : Exchange::kReceive;
  key.subject = catalogue_.Activation(layer, point);
  if (backward && key.subject != kNone && !catalogue_.subjects()[key.subject].has_gradient)
    return;  // unwritten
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
      Key key = InJob(Kind::kExchanged, layer_, PlaceOf(HookPoint::kOutProjectionInput),
                      !jobs_[position_].job.IsForward());
      std::tie(key.call, key.exchange, key.is_result) = std::tuple(calls_, ExchangeOf(kind), has_run);
      key.subject = catalogue_.WholeLayer(layer_);
      sampler_.Offer(key, alone_, SummaryTask{tensor});
    }
    // Outside jobs they are the optimizer's, and have padding.
    for (const Parameter& parameter :
         position_ == kNone ? parameters_.owned() : std::span<const Parameter>()) {
      if (shared.whole.data == parameter.own.grad.data) {
        OfferExchanged(Period::kSummed, ExchangeOf(kind), has_run,
                       {parameter, parameter.own_regions, tensor});
      } else if (shared.whole.data == parameter.padded_weight.data) {
        OfferExchanged(Period::kUpdated, ExchangeOf(kind), has_run,
                       {parameter, reads_part ? parameter.own_regions : parameter.shard_regions, tensor});
      }
    }
  }
  calls_ += has_run ? 1 : 0;
  sampler_.Launch();
}

void Recorder::AfterAllJobs() {
  for (const auto& [layer, parameters] : computed_) {
    for (const Parameter* parameter : spec_.dp_size > 1 ? parameters : std::span<const Parameter* const>()) {
      OfferExchanged(Period::kSummed, Exchange::kReduceScatter, /*is_result=*/true,
                     {*parameter, parameter->own_regions, parameter->own.grad});
    }
  }
  OfferTiedTransfers();
  sampler_.Launch();
}

// Both buffers are as they were sent until the update.
void Recorder::OfferTiedTransfers() {
  const Parameter& copy = parameters_.alias();
  if (!copy.is_updated || staging_.stage_rank.front() == staging_.stage_rank.back()) return;
  const bool is_owner = parameters_.aliased() != nullptr;
  OfferExchanged(Period::kStart, is_owner ? Exchange::kSend : Exchange::kReceive, /*is_result=*/true,
                 {copy, copy.shard_regions, copy.weight});
  OfferExchanged(Period::kSummed, is_owner ? Exchange::kReceive : Exchange::kSend, /*is_result=*/true,
                 {copy, copy.own_regions, copy.own.grad});
}

void Recorder::OfferOwn(Kind kind, Period period, const Parameter& parameter, Tensor x, Tensor y,
                        const SummaryFormula& formula) {
  if (parameters_.IsDuplicate(parameter)) return;
  sampler_.Offer(OutsideJobs(kind, period, parameter), stage_group_,
                 ParameterView{parameter, parameter.own_regions, x, y, formula});
}

// With the routers' biases, which the optimizer does not own.
void Recorder::OfferMasters(Kind kind, Period period) {
  for (const Parameter& parameter : parameters_.held())
    OfferOwn(kind, period, parameter, parameter.own.master);
}

void Recorder::BeforeUpdate(bool is_first) {
  is_first_update_ = is_first;
  for (const Parameter& parameter : parameters_.owned()) {
    const OwnPart& own = parameter.own;
    const OptimizerState::Moments& moments = optimizer_state_.Of(parameter);
    if (IsReducedAsItIs(parameter) && !sampler_.config().gradients_by_micro_batch)
      OfferUnreduced(OutsideJobs(Kind::kUnreducedGrad, Period::kAccumulated, parameter), parameter);
    OfferOwn(Kind::kReducedGrad, Period::kReduced, parameter, own.grad);
    OfferOwn(Kind::kSignAgreement, Period::kReduced, parameter, own.grad, moments.momentum,
             {SummaryFormula::kSignAgreement});
  }
  OfferMasters(Kind::kWeightBefore, Period::kStart);
  for (const WeightFeature& weight : weight_features_) {
    Key key = OutsideJobs(weight.feature.kind, Period::kStart, *weight.parameter);
    key.subject = weight.feature.subject;
    if (!weight.part.empty()) sampler_.Offer(key, weight.holders, {weight.part}, {weight.value});
  }
  sampler_.Launch();
}

void Recorder::AfterUpdate(const std::optional<SummaryFormula>& update) {
  if (!update) return sampler_.EndStep();
  SummaryFormula ratio = *update;
  ratio.epsilon = 0;
  for (const Parameter& parameter : parameters_.owned()) {
    const OptimizerState::Moments& moments = optimizer_state_.Of(parameter);
    OfferOwn(Kind::kMomentum, Period::kUpdated, parameter, moments.momentum);
    OfferOwn(Kind::kVariance, Period::kUpdated, parameter, moments.variance);
    OfferOwn(Kind::kUpdate, Period::kUpdated, parameter, moments.momentum, moments.variance, *update);
    OfferOwn(Kind::kRatio, Period::kUpdated, parameter, moments.momentum, moments.variance, ratio);
  }
  OfferMasters(Kind::kWeightAfter, Period::kUpdated);
  sampler_.EndStep();
}

}  // namespace eagerpipe::monitor
