#pragma once

#include <nlohmann/json_fwd.hpp>

#include "runtime/profile/diagnosis.h"

namespace eagerpipe {

// `step` is the number of the diagnosed one.
nlohmann::ordered_json DiagnosisJson(const Diagnosis& diagnosis, int64_t step);

nlohmann::ordered_json TimelineJson(const ProfiledRun& run, const GridStep& step, const Diagnosis& diagnosis);

// What the report shows of one step: {"diagnosis", "timeline"}. Summaries quote the first. See `Diagnose` for
// `median_ms`.
nlohmann::ordered_json StepJson(const ProfiledRun& run, const GridStep& step,
                                const std::optional<OtherSchedules>& others,
                                std::optional<double> median_ms = std::nullopt);

}  // namespace eagerpipe
