#pragma once

#include <filesystem>
#include <nlohmann/json_fwd.hpp>

namespace eagerpipe {

// A metrics.jsonl of any length as {"steps", "last_step", "skipped", "expert_loads", "series"}.
// The loads are a few of the lines', each as {"step", "layers"}. Each series has at most a
// thousand points [first step, last step, mean, lowest, highest], so a spike of one step stays. A line's
// "initial_KEY" is the value of KEY one step earlier. Lines and values that cannot be read, such as a line
// that is still being written, are passed over.
nlohmann::ordered_json ReadCurves(const std::filesystem::path& metrics);

}  // namespace eagerpipe
