#pragma once

#include <nlohmann/json_fwd.hpp>

#include "runtime/profile/flag_changes.h"

namespace eagerpipe {

// What the report shows of one step: {"diagnosis", "timeline"}. Summaries quote the first.
nlohmann::ordered_json StepJson(const ProfiledRun& run, const GridStep& step,
                                const std::optional<OtherSchedules>& others);

}  // namespace eagerpipe
