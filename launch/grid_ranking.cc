#include "launch/grid_ranking.h"

#include <algorithm>
#include <optional>

#include "absl/strings/str_format.h"
#include "launch/console.h"
#include "launch/prediction.h"

namespace eagerpipe {
namespace {

// Those that fit come first, by speed, and then the others by size.
std::pair<bool, double> Standing(const RankedGrid& ranked) {
  return {!ranked.fits, ranked.fits ? -ranked.tokens_per_s : static_cast<double>(ranked.memory_bytes)};
}

// The best of the flags as they are, 1F1B, and recompute too: a split that barely fits can be far from even.
// Nothing if the grid is refused.
std::optional<RankedGrid> TryGrid(Settings settings) {
  std::optional<RankedGrid> best;
  for (const int economy : {0, 1, 2}) {
    if (economy == 1) settings.schedule = "1f1b";
    if (economy == 2) settings.recompute = true;
    const absl::StatusOr<Prediction> prediction = Predict(settings, /*explain_misfit=*/false);
    if (!prediction.ok()) break;
    const RunSpec& spec = *prediction->spec;
    const RankedGrid ranked{settings,
                            spec.grid(),
                            spec.micro_batches,
                            spec.samples_per_step(),
                            prediction->timeline.step,
                            prediction->TokensPerSecond(),
                            prediction->FullestArenaBytes(),
                            prediction->fits.ok()};
    if (!best || Standing(ranked) < Standing(*best)) best = ranked;
    if (ranked.fits && !prediction->layout->split_yields_to_memory) break;
  }
  return best;
}

std::string Economies(const RankedGrid& ranked, const Settings& settings) {
  return absl::StrCat(
      ranked.settings.schedule == settings.schedule ? "" : " --schedule " + *ranked.settings.schedule,
      ranked.settings.recompute == settings.recompute ? "" : " --recompute");
}

}  // namespace

std::vector<RankedGrid> RankGrids(const Settings& settings, const ModelConfig& model) {
  const int ranks = *settings.ranks;
  std::vector<RankedGrid> grids;
  Settings candidate = settings;
  for (int tensor = 1; tensor <= std::min(ranks, settings.gpus_per_host); ++tensor) {
    if (ranks > settings.gpus_per_host && settings.gpus_per_host % tensor != 0) continue;
    for (int pipeline = 1; pipeline <= model.blocks; ++pipeline) {
      if (ranks % (tensor * pipeline) != 0) continue;
      candidate.tensor_parallel_size = tensor;
      candidate.data_parallel_size = ranks / (tensor * pipeline);
      if (std::optional<RankedGrid> ranked = TryGrid(candidate)) grids.push_back(*std::move(ranked));
    }
  }
  std::ranges::stable_sort(grids, {}, Standing);
  return grids;
}

std::string AddedFlags(const RankedGrid& ranked, const Settings& settings) {
  return absl::StrFormat("--data-parallel-size %d --tensor-parallel-size %d%s", ranked.grid.replicas,
                         ranked.grid.tensor, Economies(ranked, settings));
}

std::string GridTable(const std::vector<RankedGrid>& grids, const Settings& settings) {
  std::vector<std::vector<std::string>> rows = {{"data", "pipeline", "tensor", "micro-batches", "samples",
                                                 "step ms", "tokens/s", "fullest rank", "fits"}};
  for (const RankedGrid& ranked : grids) {
    const std::string economies = Economies(ranked, settings);
    rows.push_back({absl::StrCat(ranked.grid.replicas), absl::StrCat(ranked.grid.pipeline),
                    absl::StrCat(ranked.grid.tensor), absl::StrCat(ranked.micro_batches),
                    absl::StrCat(ranked.samples), absl::StrFormat("%.1f", ranked.step_ms),
                    WithCommas(ranked.tokens_per_s), FormatBytes(ranked.memory_bytes),
                    !ranked.fits        ? "no"
                    : economies.empty() ? "yes"
                                        : "with" + economies});
  }
  return absl::StrFormat(
      "Grids of %d ranks, fastest first as predicted%s:\n%s", *settings.ranks,
      settings.global_batch_size ? "" : " (--global-batch-size compares them on one batch)",
      FormatTable(rows));
}

nlohmann::ordered_json GridsJson(const std::vector<RankedGrid>& grids, const Settings& settings) {
  auto json = nlohmann::ordered_json::array();
  for (const RankedGrid& ranked : grids) {
    json.push_back({{"data_parallel_size", ranked.grid.replicas},
                    {"pipeline_size", ranked.grid.pipeline},
                    {"tensor_parallel_size", ranked.grid.tensor},
                    {"micro_batches", ranked.micro_batches},
                    {"global_batch_size", ranked.samples},
                    {"flags", AddedFlags(ranked, settings)},
                    {"step_ms", ranked.step_ms},
                    {"tokens_per_s", ranked.tokens_per_s},
                    {"memory_bytes", ranked.memory_bytes},
                    {"fits", ranked.fits}});
  }
  return json;
}

}  // namespace eagerpipe
