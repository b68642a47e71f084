#include "runtime/engine/trainer.h"

#include <glog/logging.h>

#include <algorithm>
#include <cmath>
#include <utility>

#include "models/layers/rope.h"
#include "runtime/base/status.h"

namespace eagerpipe {
namespace {

// Like other random weights, they depend on the seed, a parameter's name and an element's index alone.
void RandomizeAdapters(const Parameters& parameters, uint64_t seed, HostCopier& copier) {
  for (const Parameter& parameter : parameters.held()) {
    const ParameterSpec& spec = *parameter.spec;
    if (spec.init_bound == 0) continue;
    const uint64_t own_seed = SeedOf(spec, seed);
    for (const LocalRegion& local : parameter.own_regions) {
      const Numbering numbering = NumberingOf(spec, local.region);
      copier.Upload(local.In(parameter.own.master), [&](int64_t first, std::span<float> values) {
        for (float& value : values) {
          const uint64_t bits = RandomBits(own_seed, numbering.Of(first++, local.region.cols));
          value = spec.init_bound * (static_cast<float>(bits >> 40) * 0x1p-23F - 1);
        }
      });
    }
  }
}

}  // namespace

absl::StatusOr<std::unique_ptr<Trainer>> Trainer::Create(const RunSpec& spec, const ExecutionPlan& execution,
                                                         const TrainerOptions& options,
                                                         Communicators& communicators, Peers& peers,
                                                         Device& device) {
  std::unique_ptr<Trainer> trainer(new Trainer(spec, execution, communicators, peers, device));
  EP_RETURN_IF_ERROR(communicators.Connect(spec, execution).status());
  absl::Status status = trainer->Allocate(options);
  {
    const Watchdog::Pause for_the_disk(peers.watchdog());
    if (status.ok()) status = trainer->LoadWeights(options);
    EP_RETURN_IF_ERROR(peers.Agree(status, "after loading its weights"));
  }
  trainer->JoinGroups(options.poison_free_slots);
  trainer->WarmUp();
  trainer->CreateExecutors();
  // No transfer may start before every rank has loaded all its kernels.
  peers.Gather("", "after warming up");
  peers.StartTraining();
  trainer->RestartClock();
  return trainer;
}

Trainer::Trainer(const RunSpec& spec, const ExecutionPlan& execution, Communicators& communicators,
                 Peers& peers, Device& device)
    : spec_(spec),
      execution_(execution),
      communicators_(communicators),
      peers_(peers),
      device_(device),
      grid_(spec.grid()),
      place_(grid_.PlaceOf(peers.rank())),
      stream_(device.CreateStream(StreamPriority::kNormal)),
      expert_loads_(spec.model) {}

Trainer::~Trainer() { stream_->Synchronize(); }

absl::Status Trainer::Allocate(const TrainerOptions& options) {
  peers_.watchdog().Report("while allocating memory");
  const int64_t bytes = execution_.ArenaBytes(place_.pp_rank);
  EP_ASSIGN_OR_RETURN(arena_, device_.Allocate(bytes, MemoryKind::kDevice));
  stream_->Zero({arena_.get(), DType::kU8, bytes, 1});
  state_ = std::make_unique<RankState>(spec_, execution_.table, execution_.staging, execution_.plans, place_,
                                       Arena(arena_.get()));
  const RankTables& tables = state_->tables();
  const int64_t with_misfits = tables.statistics.bytes() + int64_t{sizeof(double)};
  EP_ASSIGN_OR_RETURN(host_statistics_, device_.Allocate(with_misfits, MemoryKind::kPinnedHost));
  EP_ASSIGN_OR_RETURN(fp8_range_, Fp8Range::Create(device_, *stream_, state_->parameters().fp8_scales()));
  EP_ASSIGN_OR_RETURN(router_biases_,
                      RouterBiases::Create(device_, state_->parameters(), spec_.balancing.bias_update_rate));
  EP_ASSIGN_OR_RETURN(batch_, Batch::Create(device_, spec_.micro_batches, spec_.micro_batch_size, spec_.seq));
  EP_ASSIGN_OR_RETURN(host_copier_, HostCopier::Create(device_, *stream_));
  EP_ASSIGN_OR_RETURN(ops_, CreateOps(device_, *stream_,
                                      {spec_.deterministic, spec_.fp8, tables.workspace, options.kernels}));
  optimizer_.emplace(options.adam, state_->parameters(), state_->optimizer_state(), *ops_, groups_);
  int64_t in_jobs = 0;
  for (int plan = 0; plan < std::ssize(execution_.plans); ++plan)
    in_jobs = std::max(in_jobs, state_->pipeline(plan).MostCollectives());
  clock_.emplace(device_, *stream_, in_jobs + 2);  // and the optimizer's

  for (size_t spec = 0; spec < tables.ropes.size(); ++spec) {
    if (const RopeSpec* rope = RopeOf(spec_.model.specs[spec]))
      host_copier_->Upload(tables.ropes[spec], RopeTable(*rope, spec_.seq));
  }
  return absl::OkStatus();
}

absl::Status Trainer::LoadWeights(const TrainerOptions& options) {
  Parameters& parameters = state_->parameters();
  if (options.load_weights) {
    EP_RETURN_IF_ERROR(options.load_weights(parameters, *host_copier_));
  } else {
    parameters.Randomize(*ops_, options.seed);
  }
  if (options.load_adapters) {
    EP_RETURN_IF_ERROR(options.load_adapters(parameters, *host_copier_));
  } else {
    RandomizeAdapters(parameters, options.seed, *host_copier_);
  }
  parameters.PublishMasters(*ops_);
  return absl::OkStatus();
}

void Trainer::JoinGroups(bool poison_free_slots) {
  const auto join = [&](GroupKind kind) -> std::unique_ptr<RankGroup> {
    Collectives* collectives = communicators_.group(kind);
    if (collectives == nullptr) return nullptr;
    return std::make_unique<RankGroup>(kind, communicators_.NameOf(kind), *collectives, peers_, *stream_,
                                       *clock_);
  };
  groups_ = {join(GroupKind::kTensorParallel), join(GroupKind::kDataParallel)};
  optimizer_->GatherWeights();
  for (int plan = 0; plan < std::ssize(execution_.plans); ++plan) {
    state_->pipeline(plan).Bind({ops_.get(), stream_.get(), groups_.tp.get(), &*batch_,
                                 state_->tables().loss_sum, poison_free_slots});
  }
}

// A kernel's first launch loads its module, which waits for the GPU: with a transfer in flight, for ever.
void Trainer::WarmUp() {
  peers_.watchdog().Report("while warming up");
  Parameters& parameters = state_->parameters();
  if (parameters.alias().spec != nullptr && parameters.aliased() == nullptr) {
    ops_->FillNormal(parameters.alias().weight, 0, 0, parameters.alias().spec->init_stddev);
  }
  for (int64_t sample = 0; sample < batch_->samples(); ++sample) {
    for (const std::span<int32_t> tokens : {batch_->Tokens(sample), batch_->Targets(sample)}) {
      for (size_t i = 0; i < tokens.size(); ++i)
        tokens[i] = static_cast<int32_t>(RandomBits(sample, i) % spec_.model.vocabulary);
    }
  }
  batch_->ScaleLoss(batch_->CountTargets());
  UpdateFp8(/*keep=*/true);
  ops_->SetTuning(true);
  for (int plan_index = 0; plan_index < spec_.schedule_count(); ++plan_index)
    state_->pipeline(plan_index).WarmUp();
  ops_->SetTuning(false);
  for (int plan = 0; plan < std::ssize(execution_.plans); ++plan) state_->pipeline(plan).Capture();
  optimizer_->WarmUp(state_->tables().statistics, spec_.dtype);
  WarmUpGradReduces();
  stream_->Synchronize();
}

// NCCL picks an algorithm by size, and blocks the host to connect each on its first use.
void Trainer::WarmUpGradReduces() {
  const Plan& plan = execution_.plans[0];
  for (const int id : plan.ranks[place_.pp_rank].transfers) {
    if (plan.transfers[id].is_grad_reduce())
      groups_.dp->Run(CollectiveKind::kReduceScatter, state_->pipeline(0).Gradients(plan.transfers[id]));
  }
  if (groups_.tp) optimizer_->MeasureGradients(state_->tables().statistics);
}

void Trainer::CreateExecutors() {
  const Connections connections{peers_, grid_.PipelineOf(peers_.rank()), communicators_.links(), groups_};
  for (int plan_index = 0; plan_index < std::ssize(execution_.plans); ++plan_index) {
    executors_.push_back(std::make_unique<Executor>(
        execution_.plans[plan_index], state_->pipeline(plan_index), connections, device_, *stream_));
  }
}

void Trainer::UpdateFp8(bool keep) { state_->parameters().UpdateFp8(*ops_, keep, batch_->loss_scale()); }

void Trainer::GatherLoadedWeights(const std::string& when) {
  if (!std::exchange(masters_changed_, false)) return;
  groups_.SetWaitContext({when});
  optimizer_->GatherWeights();
  if (has_scales_) state_->parameters().QuantizeWeights(*ops_);
}

// Returns the step's unmasked targets.
int64_t Trainer::PrepareToRun() {
  GatherLoadedWeights(when_);
  auto targets = static_cast<double>(batch_->CountTargets());
  peers_.Sum({&targets, 1}, grid_.DpGroupOf(peers_.rank()), when_);
  batch_->ScaleLoss(static_cast<int64_t>(targets));
  if (spec_.fp8 && !std::exchange(has_scales_, true)) {
    // The first quantising of the weights measures them. The other scales are found by redoing the pass.
    stream_->Zero(state_->parameters().fp8_scales());
    for (int round = 0; round < 2; ++round) UpdateFp8(/*keep=*/true);
  }
  UpdateFp8(/*keep=*/false);
  BeginPass();
  return static_cast<int64_t>(targets);
}

void Trainer::BeginPass() {
  clock_->ForgetCollectives();
  stream_->Zero(state_->tables().statistics);
}

// A gradient that saturates or flushes to zero hides the size of those behind it, so it can take a few.
bool Trainer::PrepareToRedo(const Statistics& pass, int redone) {
  constexpr int kMostRedone = 8;
  if (pass.fits_fp8 || !pass.IsFinite() || redone == kMostRedone) return false;
  fp8_range_.Refit(batch_->loss_scale());
  state_->parameters().QuantizeWeights(*ops_);
  BeginPass();
  return true;
}

Trainer::Statistics Trainer::SumStatistics() {
  const Tensor statistics = state_->tables().statistics;
  const Tensor on_host{host_statistics_.get(), statistics.dtype, statistics.rows, 1};
  stream_->Copy(on_host, statistics);
  fp8_range_.Fetch();
  clock_->Mark(StepClock::kNormFinished);
  Await(StepClock::kNormFinished, "its device to finish its jobs and transfers");
  // Each parameter's squares, the loss, the experts' loads, and the ranks whose FP8 scales did not fit.
  const std::span<double> sums(on_host.As<double>(), on_host.rows + 1);
  sums.back() = fp8_range_.Fits() ? 0 : 1;
  // After the first sum each value is zero on all stages but one, so the pipeline's layout cannot change it.
  for (const Members& members : {grid_.StageGroupOf(peers_.rank()), grid_.PipelineOf(peers_.rank())})
    peers_.Sum(sums, members, when_ + ", after its last job");
  const size_t parameters = execution_.table.size();
  return {GradientNorm(sums.first(parameters)), sums[parameters], sums.back() == 0,
          expert_loads_.Read(sums.subspan(parameters + 1))};
}

void Trainer::Await(StepClock::Moment moment, const char* what) {
  peers_.Await(absl::StrCat(when_, ", waiting for ", what), [&] {
    communicators_.links().Flush();  // these two notice a failed connection
    groups_.CheckHealth();
    return clock_->At(moment).Done();
  });
}

Evaluation Trainer::Evaluate(const std::string& when) {
  CHECK(spec_.evaluates);
  when_ = when;
  const int64_t targets = PrepareToRun();
  std::vector<LinearScales> for_training;
  for (int redone = 0;; ++redone) {
    executors_.back()->Run(when_);
    const Statistics pass = SumStatistics();
    if (redone == 0 && !pass.fits_fp8) for_training = fp8_range_.Copy();
    if (PrepareToRedo(pass, redone)) continue;
    if (redone > 0 && spec_.trains) {
      fp8_range_.Restore(for_training);
      state_->parameters().QuantizeWeights(*ops_);
    }
    return {pass.loss_sum, targets};
  }
}

void Trainer::StateWasLoaded(int64_t updates, bool has_scales) {
  optimizer_->set_updates(updates);
  state_->parameters().PublishMasters(*ops_);
  has_scales_ = has_scales;
  masters_changed_ = true;
}

void Trainer::ShowPassesTo(Watcher* watcher) {
  state_->pipeline(0).SetWatcher(watcher);
  groups_.SetWatcher(watcher);
}

StepResult Trainer::Step(int64_t step, double learning_rate, int plan_index) {
  when_ = absl::StrCat("in step ", step);
  last_plan_ = plan_index;
  const int64_t targets = PrepareToRun();
  CHECK(spec_.trains && (watcher_ == nullptr || plan_index == 0));
  ShowPassesTo(watcher_);
  StepResult result;
  for (;; ++result.redone) {
    executors_[plan_index]->Run(when_);
    clock_->Mark(StepClock::kNormStarted);
    if (watcher_ != nullptr) watcher_->AfterAllJobs();
    optimizer_->MeasureGradients(state_->tables().statistics);
    if (watcher_ != nullptr) watcher_->BeforeUpdate(/*is_first=*/updates() == 0);
    const Statistics pass = SumStatistics();
    result.loss = pass.loss_sum / static_cast<double>(std::max<int64_t>(targets, 1));
    result.grad_norm = pass.grad_norm;
    result.expert_loads = pass.expert_loads;
    skipped_ = result.skipped = !pass.IsFinite() || !pass.fits_fp8;
    if (!PrepareToRedo(pass, result.redone)) break;
    if (watcher_ != nullptr) watcher_->StartOver();
  }

  for (const LayerLoad& load : result.expert_loads) result.aux_loss += spec_.aux_loss_scale() * load.aux_loss;

  clock_->Mark(StepClock::kUpdateStarted);
  stream_->BeginRange("update");
  if (!result.skipped) {
    optimizer_->Update(learning_rate, result.grad_norm);
    router_biases_.Update(result.expert_loads, state_->tables().statistics, *stream_, *ops_);
  }
  UpdateFp8(/*keep=*/!result.skipped);
  if (watcher_ != nullptr)
    watcher_->AfterUpdate(result.skipped ? std::nullopt : std::optional(optimizer_->LastUpdate()));
  ShowPassesTo(nullptr);
  stream_->EndRange();
  clock_->Mark(StepClock::kUpdateFinished);
  return result;
}

const Activity& Trainer::FinishStep() {
  Await(StepClock::kUpdateFinished, "its own update");
  activity_ = executors_[last_plan_]->Measure(clock_->At(StepClock::kStarted));
  clock_->Finish(activity_);
  return activity_;
}

}  // namespace eagerpipe
