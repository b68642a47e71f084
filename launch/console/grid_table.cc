#include "launch/console/grid_table.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "launch/console/plan_answer.h"
#include "runtime/base/text.h"

namespace eagerpipe {
namespace {

// The flags that choose `ranked`.
std::string AddedFlags(const RankedGrid& ranked) {
  const RunSpec& spec = ranked.spec;
  std::string text =
      absl::StrFormat("--data-parallel-size %d --tensor-parallel-size %d", spec.dp_size, spec.tp_size);
  if (spec.schedule.name != ScheduleChoice().name) absl::StrAppend(&text, " --schedule ", spec.schedule.name);
  if (spec.slices > 1) absl::StrAppend(&text, " --sequence-slices ", spec.slices);
  for (const std::string& flags : ranked.savings) absl::StrAppend(&text, " ", flags);
  return text;
}

const char* RecomputeCell(const RunSpec& spec) {
  if (spec.recompute) return spec.keep_attention ? "not attention" : "yes";
  return spec.schedule.is_auto() ? "as needed" : "no";
}

}  // namespace

std::string RunnersUpTable(const std::vector<RankedGrid>& grids, bool has_one_batch) {
  std::vector<std::vector<std::string>> rows = {
      {"data", "pipeline", "tensor", "schedule", "slices", "recompute", "samples",
       absl::StrCat("tokens/s ", PerDevice(grids[0].spec)), "fullest rank"}};
  for (size_t place = 1; place < std::min<size_t>(grids.size(), kLeadingGrids) && grids[place].fits;
       ++place) {
    const RunSpec& spec = grids[place].spec;
    rows.push_back({absl::StrCat(spec.dp_size), absl::StrCat(spec.pp_size), absl::StrCat(spec.tp_size),
                    spec.schedule.name, absl::StrCat(spec.slices), RecomputeCell(spec),
                    absl::StrCat(spec.samples_per_step()), WithCommas(grids[place].tokens_per_s_per_rank()),
                    FormatBytes(grids[place].memory_bytes)});
  }
  if (rows.size() == 1) return "";
  return absl::StrCat("Runners-up", has_one_batch ? "" : " (--global-batch-size compares them on one batch)",
                      ":\n", FormatTable(rows));
}

nlohmann::ordered_json GridsJson(const std::vector<RankedGrid>& grids) {
  auto json = nlohmann::ordered_json::array();
  for (const RankedGrid& ranked : grids) {
    json.push_back({{"data_parallel_size", ranked.spec.dp_size},
                    {"pipeline_size", ranked.spec.pp_size},
                    {"tensor_parallel_size", ranked.spec.tp_size},
                    {"micro_batches", ranked.spec.micro_batches},
                    {"global_batch_size", ranked.spec.samples_per_step()},
                    {"schedule", ranked.spec.schedule.name},
                    {"sequence_slices", ranked.spec.slices},
                    {"flags", AddedFlags(ranked)},
                    {"step_ms", ranked.step_ms},
                    {"tokens_per_s", ranked.tokens_per_s},
                    {"bubble", ranked.bubble},
                    {"memory_bytes", ranked.memory_bytes},
                    {"fits", ranked.fits}});
  }
  return json;
}

}  // namespace eagerpipe
