#pragma once

#include <nlohmann/json.hpp>
#include <optional>
#include <string>

#include "runtime/planner/grid_ranking.h"

namespace eagerpipe {

// What `plan` says first: a command that fits, and what it is predicted to give.
struct PlanAnswer {
  std::string command;
  RankedGrid run;
  TargetMachine machine;
  std::optional<int64_t> steps;  // unless only data that is not at hand could tell
};

// "a GPU", or "a rank" on the CPU.
const char* PerDevice(const RunSpec& spec);

// The command, and lines on its speed, memory and length.
std::string AnswerText(const PlanAnswer& answer);

nlohmann::ordered_json AnswerJson(const PlanAnswer& answer);

}  // namespace eagerpipe
