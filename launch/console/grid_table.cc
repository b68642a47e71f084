#include "launch/console/grid_table.h"

#include <nlohmann/json.hpp>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "runtime/base/text.h"

namespace eagerpipe {
namespace {

// Each after a space.
std::string SavingFlags(const RankedGrid& ranked) {
  std::string text;
  for (const std::string& flags : ranked.savings) absl::StrAppend(&text, " ", flags);
  return text;
}

}  // namespace

std::string AddedFlags(const RankedGrid& ranked) {
  return absl::StrFormat("--data-parallel-size %d --tensor-parallel-size %d%s", ranked.spec.dp_size,
                         ranked.spec.tp_size, SavingFlags(ranked));
}

std::string GridTable(const std::vector<RankedGrid>& grids, bool has_one_batch) {
  std::vector<std::vector<std::string>> rows = {{"data", "pipeline", "tensor", "micro-batches", "samples",
                                                 "step ms", "tokens/s", "fullest rank", "fits"}};
  for (const RankedGrid& ranked : grids) {
    const std::string savings = SavingFlags(ranked);
    rows.push_back({absl::StrCat(ranked.spec.dp_size), absl::StrCat(ranked.spec.pp_size),
                    absl::StrCat(ranked.spec.tp_size), absl::StrCat(ranked.spec.micro_batches),
                    absl::StrCat(ranked.spec.samples_per_step()), absl::StrFormat("%.1f", ranked.step_ms),
                    WithCommas(ranked.tokens_per_s), FormatBytes(ranked.memory_bytes),
                    !ranked.fits      ? "no"
                    : savings.empty() ? "yes"
                                      : "with" + savings});
  }
  return absl::StrFormat("Grids of %d ranks, fastest first as predicted%s:\n%s", grids[0].spec.grid().size(),
                         has_one_batch ? "" : " (--global-batch-size compares them on one batch)",
                         FormatTable(rows));
}

nlohmann::ordered_json GridsJson(const std::vector<RankedGrid>& grids) {
  auto json = nlohmann::ordered_json::array();
  for (const RankedGrid& ranked : grids) {
    json.push_back({{"data_parallel_size", ranked.spec.dp_size},
                    {"pipeline_size", ranked.spec.pp_size},
                    {"tensor_parallel_size", ranked.spec.tp_size},
                    {"micro_batches", ranked.spec.micro_batches},
                    {"global_batch_size", ranked.spec.samples_per_step()},
                    {"flags", AddedFlags(ranked)},
                    {"step_ms", ranked.step_ms},
                    {"tokens_per_s", ranked.tokens_per_s},
                    {"memory_bytes", ranked.memory_bytes},
                    {"fits", ranked.fits}});
  }
  return json;
}

}  // namespace eagerpipe
