#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "runtime/planner/layout.h"

// What to do about a run that does not fit.
namespace eagerpipe {

// A change of flags that saves memory.
struct MemorySaving {
  // What it changes besides memory. Only the first is taken unasked, and the last is advised only where the
  // others are not enough.
  enum Cost : uint8_t { kTime, kMicroBatches, kAnotherRun };

  // Takes `spec` one notch further, and returns the flags for where it then stands; none if it cannot.
  std::string (*apply)(RunSpec& spec);
  Cost cost = kTime;
};

// In the order in which to try them: the later ones cost more.
std::span<const MemorySaving> MemorySavings();

// A sentence with the savings that would make `spec` fit.
std::string WhatWouldFit(const RunSpec& spec, const std::vector<MemoryBudget>& budgets);

// If `layout` does not fit, says which stage, its need, the budget, and flags that would fit.
absl::Status CheckFits(const RunSpec& spec, const Layout& layout, const std::vector<MemoryBudget>& budgets);

// Adds a budget of `bytes`, if given, for each pipeline rank.
std::vector<MemoryBudget> WithMemoryLimit(std::optional<int64_t> bytes, int pp_size,
                                          std::vector<MemoryBudget> budgets);

}  // namespace eagerpipe
