#include "runtime/trainer.h"

#include <glog/logging.h>
#include <xxhash.h>

#include <algorithm>
#include <cmath>
#include <utility>

#include "absl/strings/str_join.h"
#include "kernels/device/status.h"
#include "models/rope_table.h"

namespace eagerpipe {

absl::StatusOr<std::unique_ptr<Trainer>> Trainer::Create(const RunSpec& spec, const Layout& layout,
                                                         const TrainerOptions& options, Peers& peers,
                                                         Device& device) {
  std::unique_ptr<Trainer> trainer(new Trainer(spec, layout, peers, device));
  EP_RETURN_IF_ERROR(trainer->CheckSameRunOnAllRanks());
  absl::Status status = trainer->Allocate(options);
  {
    const Watchdog::Pause for_the_disk(peers.watchdog());
    if (status.ok()) status = trainer->LoadWeights(options);
    EP_RETURN_IF_ERROR(peers.Agree(status, "after loading its weights"));
  }
  trainer->WarmUp();
  trainer->Connect(options.transport);
  peers.StartTraining();
  trainer->RestartClock();
  return trainer;
}

Trainer::Trainer(const RunSpec& spec, const Layout& layout, Peers& peers, Device& device)
    : spec_(spec),
      layout_(layout),
      peers_(peers),
      device_(device),
      stream_(device.CreateStream(StreamPriority::kNormal)) {
  for (auto* event :
       {&clock_started_, &norm_started_, &norm_finished_, &update_started_, &update_finished_}) {
    *event = device.CreateEvent();
  }
}

Trainer::~Trainer() { stream_->Synchronize(); }

absl::Status Trainer::CheckSameRunOnAllRanks() {
  std::string run = absl::StrCat(Serialize(spec_.model), " ", spec_.message_bytes(), " ",
                                 absl::StrJoin(layout_.staging.cuts, ","));
  for (const Plan& plan : layout_.plans) run += Serialize(plan);
  const std::vector<std::string> hashes =
      peers_.Gather(absl::StrCat(XXH64(run.data(), run.size(), 0)), "while starting");
  const auto other = std::ranges::find_if(hashes, [&](const std::string& hash) { return hash != hashes[0]; });
  if (other == hashes.end()) return absl::OkStatus();
  return Invalid(
      "ranks 0 and %d have different models or plans; give all ranks the same files and the same build",
      other - hashes.begin());
}

absl::Status Trainer::Allocate(const TrainerOptions& options) {
  peers_.watchdog().Report("while allocating memory");
  const int64_t bytes = layout_.ArenaBytes(peers_.rank());
  EP_ASSIGN_OR_RETURN(arena_, device_.Allocate(bytes, MemoryKind::kDevice));
  stream_->Zero({arena_.get(), DType::kU8, bytes, 1});
  state_ = std::make_unique<RankState>(spec_, layout_.table, layout_.staging, layout_.plans, peers_.rank(),
                                       Arena(arena_.get()));
  const RankTables& tables = state_->tables();
  EP_ASSIGN_OR_RETURN(host_statistics_, device_.Allocate(tables.statistics.bytes(), MemoryKind::kPinnedHost));
  EP_ASSIGN_OR_RETURN(batch_, Batch::Create(device_, spec_.micro_batches, spec_.micro_batch_size, spec_.seq));
  EP_ASSIGN_OR_RETURN(host_copier_, HostCopier::Create(device_, *stream_));
  EP_ASSIGN_OR_RETURN(ops_, CreateOps(device_, *stream_, {spec_.deterministic, spec_.fp8, tables.workspace}));
  optimizer_.emplace(options.adam, state_->parameters(), *ops_);
  for (int variant = 0; variant < std::ssize(layout_.plans); ++variant) {
    state_->pipeline(variant).Bind(
        {ops_.get(), stream_.get(), &*batch_, tables.loss_sum(), options.poison_free_slots});
  }
  const std::vector<float> rope = RopeTable(spec_.model, spec_.seq);
  host_copier_->Upload(tables.rope, [&](int64_t first, std::span<float> values) {
    std::copy_n(rope.begin() + first, values.size(), values.begin());
  });
  return absl::OkStatus();
}

absl::Status Trainer::LoadWeights(const TrainerOptions& options) {
  Parameters& parameters = state_->parameters();
  if (options.load_weights) {
    EP_RETURN_IF_ERROR(options.load_weights(parameters, *host_copier_));
  } else {
    parameters.Randomize(*ops_, options.seed);
  }
  parameters.PublishMasters(*ops_);
  return absl::OkStatus();
}

// A kernel's first launch loads its module, which waits for the GPU: with a transfer in flight, for ever.
void Trainer::WarmUp() {
  peers_.watchdog().Report("while warming up");
  Parameters& parameters = state_->parameters();
  if (parameters.tied_copy().spec != nullptr && !parameters.owns_tied_weight()) {
    ops_->FillNormal(parameters.tied_copy().weight, 0, 0, parameters.tied_copy().spec->init_stddev);
  }
  for (int64_t sample = 0; sample < batch_->samples(); ++sample) {
    for (const std::span<int32_t> tokens : {batch_->Tokens(sample), batch_->Targets(sample)}) {
      for (size_t i = 0; i < tokens.size(); ++i)
        tokens[i] = static_cast<int32_t>(RandomBits(sample, i) % spec_.model.vocabulary);
    }
  }
  batch_->CountTargets();
  parameters.UpdateFp8(*ops_, /*keep=*/true);
  ops_->SetTuning(true);
  for (int variant = 0; variant < std::ssize(spec_.variants); ++variant) state_->pipeline(variant).WarmUp();
  ops_->SetTuning(false);
  for (int plan = 0; plan < std::ssize(layout_.plans); ++plan) state_->pipeline(plan).Capture();
  optimizer_->WarmUp(state_->tables().statistics, spec_.dtype);
  stream_->Synchronize();
}

void Trainer::Connect(const Transport& transport) {
  std::set<Route> routes;
  for (const Plan& plan : layout_.plans) routes.merge(RoutesOf(plan));
  links_.emplace(peers_, device_, transport, routes, spec_.message_bytes());
  for (int variant = 0; variant < std::ssize(layout_.plans); ++variant) {
    executors_.push_back(std::make_unique<Executor>(layout_.plans[variant], state_->pipeline(variant), peers_,
                                                    device_, *stream_, *links_));
  }
}

void Trainer::RestartClock() { stream_->Record(*clock_started_); }

// FP8 scales come from earlier steps, so before the first they come from passes over its batch that change
// nothing else. A gradient that flushes to zero hides those behind it, so it takes a few.
void Trainer::CalibrateOnce() {
  constexpr int kPasses = 4;
  if (!spec_.fp8 || calibrated_ || batch_->CountTargets() == 0) return;
  calibrated_ = true;
  Parameters& parameters = state_->parameters();
  stream_->Zero(parameters.fp8_scales());
  parameters.UpdateFp8(*ops_, /*keep=*/true);
  for (int pass = 0; pass < kPasses; ++pass) {
    executors_[0]->Run(when_);
    SumStatistics();  // waits for every rank, as the end of a step does
    parameters.UpdateFp8(*ops_, /*keep=*/true);
  }
}

std::span<double> Trainer::SumStatistics() {
  const Tensor statistics = state_->tables().statistics;
  const Tensor on_host{host_statistics_.get(), statistics.dtype, statistics.rows, 1};
  stream_->Copy(on_host, statistics);
  stream_->Record(*norm_finished_);
  peers_.Await(when_ + ", waiting for its device to finish its jobs and transfers", [&] {
    links_->Flush();  // notices a failed link
    return norm_finished_->Done();
  });
  // Each value is zero on all ranks but one, so the sum is exact and the layout cannot change it.
  const std::span<double> sums(on_host.As<double>(), on_host.rows);
  peers_.Sum(sums, when_ + ", after its last job");
  return sums;
}

Evaluation Trainer::Evaluate(const std::string& when) {
  CHECK(spec_.evaluates);
  when_ = when;
  const int64_t targets = batch_->CountTargets();
  CalibrateOnce();
  stream_->Zero(state_->tables().statistics);
  executors_.back()->Run(when_);
  state_->parameters().UpdateFp8(*ops_, /*keep=*/false);
  return {SumStatistics().back(), targets};
}

std::vector<StateTensor> Trainer::State() const {
  using Kind = StateTensor::Kind;
  std::vector<StateTensor> state;
  const auto add_scales = [&](const Parameter& parameter) {
    if (!parameter.scales.empty())
      state.push_back({parameter.spec->name + ".scales", Kind::kScales, parameter.spec, parameter.scales});
  };
  for (const Parameter& parameter : parameters().owned()) {
    const ParameterSpec& spec = *parameter.spec;
    state.push_back({spec.name, Kind::kMaster, &spec, parameter.master.Rows(0, spec.rows)});
    state.push_back({spec.name + ".momentum", Kind::kMomentum, &spec, parameter.momentum.Rows(0, spec.rows)});
    state.push_back({spec.name + ".variance", Kind::kVariance, &spec, parameter.variance.Rows(0, spec.rows)});
    add_scales(parameter);
  }
  add_scales(parameters().tied_copy());
  return state;
}

void Trainer::StateWasLoaded(int64_t updates, bool has_scales) {
  optimizer_->set_updates(updates);
  state_->parameters().PublishMasters(*ops_);
  calibrated_ = has_scales;
  if (has_scales) state_->parameters().QuantizeWeights(*ops_);
}

StepResult Trainer::Step(int64_t step, double learning_rate, int variant) {
  when_ = absl::StrCat("in step ", step);
  last_variant_ = variant;
  const Tensor statistics = state_->tables().statistics;
  const int64_t counted_tokens = batch_->CountTargets();
  CalibrateOnce();
  stream_->Zero(statistics);
  executors_[variant]->Run(when_);

  stream_->Record(*norm_started_);
  optimizer_->MeasureGradients(statistics);
  const std::span<double> sums = SumStatistics();
  StepResult result{.loss = sums.back() / static_cast<double>(std::max<int64_t>(counted_tokens, 1)),
                    .grad_norm = GradientNorm(sums.first(sums.size() - 1))};
  result.skipped = !std::isfinite(result.loss) || !std::isfinite(result.grad_norm);

  stream_->Record(*update_started_);
  if (!result.skipped) optimizer_->Update(learning_rate, result.grad_norm);
  state_->parameters().UpdateFp8(*ops_, /*keep=*/!result.skipped);
  stream_->Record(*update_finished_);
  return result;
}

StepTiming Trainer::FinishStep() {
  peers_.Await(when_ + ", waiting for its own update", [&] { return update_finished_->Done(); });
  const auto at = [&](const std::unique_ptr<Event>& event) {
    return event->MillisecondsSince(*clock_started_);
  };
  activity_ = executors_[last_variant_]->Measure(*clock_started_);
  activity_.compute.push_back({at(norm_started_), at(norm_finished_)});
  activity_.compute.push_back({at(update_started_), at(update_finished_)});
  const StepTiming timing = BreakDown(activity_, at(update_finished_));
  std::swap(clock_started_, update_finished_);
  return timing;
}

}  // namespace eagerpipe
