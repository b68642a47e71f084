#include "launch/console/describe.h"

#include <algorithm>
#include <map>
#include <set>
#include <vector>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "runtime/base/text.h"
#include "runtime/train/run_records.h"

namespace eagerpipe {
namespace {

std::string TuningLine(const ModelConfig& model) {
  std::set<int> blocks;
  for (int layer = 1; layer + 1 < model.layers(); ++layer) {
    if (model.TuningOf(layer).trains) blocks.insert(BlockOfLayer(layer));
  }
  const std::string trained =
      absl::StrFormat("%s parameters train, in %d of the blocks\n",
                      WithCommas(static_cast<double>(CountTrainedParameters(model))), blocks.size());
  const Tuning& tuning = model.tuning;
  return tuning.lora_rank == 0 ? "Frozen    in part: " + trained
                               : absl::StrFormat("LoRA      rank %d, alpha %g: %s", tuning.lora_rank,
                                                 tuning.lora_alpha, trained);
}

std::string ExpertsLine(const RunSpec& spec) {
  const ModelConfig& model = spec.model;
  std::vector<RouterShape> routers;
  for (int layer = 0; layer < model.layers(); ++layer) {
    if (const std::optional<RouterShape> router = RouterOf(model, layer)) routers.push_back(*router);
  }
  return absl::StrFormat(
      "Experts   %d of %d for each token, in %d of the blocks: %s parameters are active\n%s",
      routers[0].top_k, routers[0].experts, routers.size(),
      WithCommas(static_cast<double>(CountActiveParameters(model))),
      spec.fp8 ? "          Routers and routed experts compute in bf16.\n" : "");
}

std::string BalanceLine(const RunSpec& spec) {
  const bool has_bias = std::ranges::any_of(ParameterTable(spec.model), &ParameterSpec::is_router_bias);
  return absl::StrFormat(
      "Balance   auxiliary loss x %g%s\n", spec.balancing.aux_loss_coeff,
      has_bias ? absl::StrFormat(", router bias update rate %g", spec.balancing.bias_update_rate) : "");
}

}  // namespace

std::string DescribeRun(const std::string& model_name, const char* weights, const RunSpec& spec) {
  const ModelConfig& model = spec.model;
  std::string text = absl::StrFormat("Model     %s: %s parameters in %d blocks, %s weights%s\n", model_name,
                                     WithCommas(static_cast<double>(CountParameters(model))), model.blocks(),
                                     weights, model.tied_embeddings ? ", tied embeddings" : "");
  if (HasExperts(model)) text += ExpertsLine(spec);
  if (model.tuning.is_partial()) text += TuningLine(model);
  if (model.has_dropout) text += "          The config's dropout is not applied.\n";
  if (spec.seq > model.max_positions) {
    absl::StrAppendFormat(&text, "          --seq-length is past the config's %d positions.\n",
                          model.max_positions);
  }
  absl::StrAppendFormat(&text, "Step      %d micro-batch%s x %d x %d tokens%s, in %s%s%s\n",
                        spec.micro_batches, spec.micro_batches == 1 ? "" : "es", spec.micro_batch_size,
                        spec.seq, spec.slices > 1 ? absl::StrFormat(" in %d slices", spec.slices) : "",
                        PrecisionName(spec),
                        spec.recompute ? absl::StrCat(", ", RecomputeText(spec.recompute_mode())) : "",
                        spec.deterministic ? ", deterministic" : "");
  if (const Grid grid = spec.grid(); grid.size() > grid.pp_size) {
    absl::StrAppendFormat(&text, "Grid      %d data x %d pipeline x %d tensor; %s sample%s a step\n",
                          grid.dp_size, grid.pp_size, grid.tp_size,
                          WithCommas(static_cast<double>(spec.samples_per_step())),
                          spec.samples_per_step() == 1 ? "" : "s");
  }
  if (spec.more_schedules.empty()) {
    absl::StrAppendFormat(&text, "Schedule  %s, overlap %s\n", spec.schedule.name,
                          spec.schedule.overlap ? "on" : "off");
    if (!spec.schedule.reason.empty()) text += Wrap(spec.schedule.reason, 10);
  }
  return text;
}

std::string DescribeByRank(const std::vector<std::string>& values) {
  std::map<std::string, std::vector<int>> others;
  for (int rank = 0; rank < std::ssize(values); ++rank) {
    if (values[rank] != values[0]) others[values[rank]].push_back(rank);
  }
  std::string text = values[0];
  for (const auto& [value, ranks] : others)
    absl::StrAppend(&text, "; ", value, " on rank", ranks.size() > 1 ? "s " : " ",
                    absl::StrJoin(ranks, ", "));
  return text;
}

std::vector<std::vector<std::string>> PlacementRows(const Cluster& cluster) {
  std::vector<std::vector<std::string>> rows = {{"rank", "host", "device", "uuid"}};
  for (const Placement& placement : cluster.ranks) {
    rows.push_back({absl::StrCat(rows.size() - 1), placement.host, placement.device.name,
                    placement.device.uuid.empty() ? "-" : placement.device.uuid});
  }
  return rows;
}

std::string StartUpText(const Run& run, bool loads_checkpoint) {
  const RunInputs& inputs = run.inputs();
  const RunSpec& spec = run.spec();
  const char* weights = inputs.model.folder ? "pretrained" : "random";
  std::string text =
      DescribeRun(inputs.model_name.value_or("the checkpoint's"), loads_checkpoint ? "saved" : weights, spec);
  if (inputs.model.is_preset && !loads_checkpoint) {
    text.insert(text.find('\n') + 1,
                "          A preset is only a shape: this model is not pretrained. For published weights,\n"
                "          give --model the model's hub name (org/name) or its Hugging Face folder.\n");
  }
  if (inputs.added_tokens > 0) {
    absl::StrAppendFormat(
        &text, "          the embedding grows by %d rows, for the tokens that the data's tokenizer adds\n",
        inputs.added_tokens);
  }
  if (HasExperts(spec.model) && spec.trains) text += BalanceLine(spec);
  absl::StrAppend(&text, "Data      ", inputs.dataset.Describe(), "\n");
  if (inputs.validation) absl::StrAppend(&text, "Held out  ", inputs.validation->Describe(), "\n");
  const Grid grid = spec.grid();
  if (const PipelineOptions& options = run.options().pipeline; grid.size() > 1) {
    absl::StrAppend(
        &text, "Link      ", options.link,
        options.link_delay_ms > 0 ? absl::StrFormat(", delayed by %g ms", options.link_delay_ms) : "", "\n");
  }
  if (const std::vector<std::string>& names = run.setup().attention_names; !names.empty())
    absl::StrAppend(&text, "Attention ", DescribeByRank(names), "\n");
  if (const std::vector<std::string>& names = run.setup().experts_names; !names.empty())
    absl::StrAppend(&text, "Grouped   matmuls by ", DescribeByRank(names), "\n");

  std::vector<std::vector<std::string>> rows = PlacementRows(run.cluster());
  const bool shows_places = grid.size() > grid.pp_size;
  if (shows_places) rows[0].emplace_back("data,pipeline,tensor");
  rows[0].insert(rows[0].end(), {"layers", "memory"});
  for (int rank = 0; rank < grid.size(); ++rank) {
    const GridPlace place = grid.PlaceOf(rank);
    std::vector<std::string>& row = rows[rank + 1];
    if (shows_places) row.push_back(absl::StrCat(place.dp.index, ",", place.pp_rank, ",", place.tp.index));
    row.push_back(DescribeLayers(spec, run.layout(), place.pp_rank));
    row.push_back(FormatBytes(run.layout().ArenaBytes(place.pp_rank)));
  }
  return text + "\n" + FormatTable(rows) + "\n";
}

}  // namespace eagerpipe
