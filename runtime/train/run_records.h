#pragma once

#include <filesystem>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <vector>

#include "runtime/train/run.h"

// What a run's records say of it and of its ranks.
namespace eagerpipe {

// What one rank measured under one plan.
struct RankReport {
  StepTiming timing;                // its median step
  int64_t peak_memory_bytes = 0;    // the arena's high-water mark
  int64_t device_memory_bytes = 0;  // in use on its GPU by all processes, as the driver reports it
  MemoryUse memory;
  ProfilerCost profiler;
  double event_ms = 0;  // see `TimeAnEvent`
};

// What a training run says at its end.
struct RunSummary {
  std::vector<RankReport> ranks;
  nlohmann::ordered_json diagnosis;             // on rank 0
  std::optional<std::filesystem::path> report;  // likewise, if it could be written
};

// Collective. Every rank's report on the steps that its profiler has settled, after `warm_up` of them.
std::vector<RankReport> GatherReports(Run& run, int plan_index, int64_t warm_up);

// `RunOptions::settings`, with the layer split that was chosen.
nlohmann::ordered_json SettingsJson(const Run& run);

// Where a rank is, and what it holds. `RanksJson` adds what each has measured.
nlohmann::ordered_json RankJson(const Run& run, int rank, const MemoryUse& memory);
nlohmann::ordered_json RanksJson(const Run& run, const std::vector<RankReport>& reports);

// One plan's totals and ranks, for the report.
nlohmann::ordered_json CaseJson(const Run& run, int plan_index, const std::vector<RankReport>& reports);

// As --precision names it.
std::string PrecisionName(const RunSpec& spec);

// For a `mode` other than `kNothing`.
const char* RecomputeText(Recompute mode);

// A pipeline rank's layers, as in "embedding + 4.5 blocks".
std::string DescribeLayers(const RunSpec& spec, const Layout& layout, int rank);

}  // namespace eagerpipe
