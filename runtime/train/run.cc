#include "runtime/train/run.h"

#include <algorithm>

#include "models/layers/work.h"
#include "runtime/base/json_file.h"
#include "runtime/base/status.h"
#include "runtime/checkpoint/peft_adapter.h"

namespace eagerpipe {

absl::StatusOr<std::unique_ptr<Run>> Run::Create(Cluster cluster, RunInputs inputs, RunOptions options,
                                                 Peers& peers, Console& console) {
  std::unique_ptr<Run> run(new Run(std::move(cluster), std::move(inputs), std::move(options), peers));
  EP_RETURN_IF_ERROR(run->CheckSameData());
  if (const std::optional<std::string>& folder = run->options_.output_dir)
    EP_RETURN_IF_ERROR(peers.Agree(run->is_first_rank() ? run->LockOutput(*folder) : absl::OkStatus()));
  EP_ASSIGN_OR_RETURN(run->setup_,
                      SetUpPipeline(run->options_.pipeline, run->inputs_.spec, run->cluster_, peers));
  console.Warn(run->setup_.warnings);
  return run;
}

absl::Status Run::CheckSameData() {
  for (const auto& [flag, fingerprint] :
       {std::pair("data-path", dataset().Fingerprint()),
        {"valid-data-path", inputs_.validation ? inputs_.validation->Fingerprint() : ""}}) {
    const std::vector<std::string> all = peers_.Gather(fingerprint, "while starting");
    if (std::ranges::count(all, all[0]) != peers_.size())
      return Invalid("the ranks see different files at --%s; give every host the same data", flag);
  }
  return absl::OkStatus();
}

absl::Status Run::Start(bool loads_checkpoint) {
  TrainerOptions options{.seed = options_.seed, .adam = options_.adam, .kernels = setup_.kernels};
  const ModelSource& model = inputs_.model;
  if (const std::optional<BaseModel>& base = inputs_.base) {
    options.seed = base->seed;
    if (!base->folder.empty()) options.load_weights = HfLoader(base->folder, base->ConfigOf(model.config));
  } else if (model.folder && !loads_checkpoint) {
    options.load_weights = HfLoader(*model.folder, model.config);
  }
  if (inputs_.adapter_folder && !loads_checkpoint)
    options.load_adapters = PeftLoader(*inputs_.adapter_folder, spec().model);
  EP_ASSIGN_OR_RETURN(trainer_,
                      Trainer::Create(spec(), layout(), options, *setup_.communicators, peers_, device()));
  profiler_.emplace(spec().grid(), layout().plans, peers_);
  event_ms_ = TimeAnEvent(device(), trainer_->stream());
  return absl::OkStatus();
}

absl::Status Run::OpenOutput(const Lineage& lineage, Console& console) {
  return peers_.Agree(is_first_rank() ? OpenOutputLocally(lineage, console) : absl::OkStatus());
}

absl::Status Run::LockOutput(const std::filesystem::path& folder) {
  EP_ASSIGN_OR_RETURN(output_lock_, LockOutputFolder(folder, options_.lock_patience));
  return absl::OkStatus();
}

absl::Status Run::OpenOutputLocally(const Lineage& lineage, Console& console) {
  EP_ASSIGN_OR_RETURN(output_, OutputFolder::Create(options_.output_dir, lineage));
  if (!output_lock_) EP_RETURN_IF_ERROR(LockOutput(output_->path()));
  const auto& earlier = output_->earlier_run();
  console.Print(absl::StrCat("Records go to ", output_->path().string(),
                             earlier ? "; an earlier run's were moved to " + earlier->string() : "", "\n\n"));
  if (spec().measures_costs)
    EP_RETURN_IF_ERROR(output_->Write("costs.json", JsonText(CostsToJson(layout().machine, spec()), 2)));
  return output_->Write("run.flags", options_.flag_file);
}

absl::Status Run::LoadBatch(int64_t step, int64_t position, absl::Status earlier) {
  const std::string when = absl::StrCat("before step ", step);
  peers_.watchdog().Report(when + ", reading data");
  const double started = HostMilliseconds();
  earlier.Update(dataset().Fill(position + spec().FirstSampleOf(peers_.rank()), trainer_->batch()));
  profiler_->AddDataRead(step, {started, HostMilliseconds()});
  return peers_.Agree(earlier, when);
}

absl::Status Run::WriteJson(const std::string& name, const nlohmann::ordered_json& json) {
  return peers_.Agree(is_first_rank() ? output_->Write(name, JsonText(json, 2)) : absl::OkStatus(),
                      "after the last step");
}

double Run::TokensPerSecond(double step_ms) const {
  return static_cast<double>(spec().tokens_per_step()) * 1e3 / step_ms;
}

std::optional<double> Run::Mfu(double tokens_per_s) const {
  double peak = 0;
  for (const MemoryBudget& gpu : BudgetsOf(cluster_.ranks)) {
    const DeviceModel* model = RecogniseGpu(cluster_.ranks[gpu.ranks[0]].device);
    if (model == nullptr) return std::nullopt;
    peak += model->PeakFlops(spec().dtype);
  }
  return tokens_per_s * TrainingFlopsPerToken(spec().model, spec().seq) / peak;
}

ProfiledRun Run::Profiled(int plan_index) const {
  return {spec(),         layout(),
          cluster_.ranks, BudgetsOfRun(options_.pipeline, spec(), cluster_),
          plan_index,     options_.pipeline.link_delay_ms};
}

}  // namespace eagerpipe
