#pragma once

#include <optional>
#include <span>
#include <vector>

#include "absl/status/status.h"
#include "runtime/planner/layout.h"

// What to do about a run that does not fit.
namespace eagerpipe {

// A change of flags that saves memory.
struct MemorySaving {
  const char* flags;
  bool (*apply)(RunSpec&);  // false if it changes nothing
  bool changes_micro_batches = false;
};

// In the order in which to try them: the later ones cost more time.
std::span<const MemorySaving> MemorySavings();

// If `layout` does not fit, says which stage, its need, the budget, and flags that would fit.
absl::Status CheckFits(const RunSpec& spec, const Layout& layout, const std::vector<MemoryBudget>& budgets);

// Adds a budget of `bytes`, if given, for each pipeline rank.
std::vector<MemoryBudget> WithMemoryLimit(std::optional<int64_t> bytes, int pp_size,
                                          std::vector<MemoryBudget> budgets);

}  // namespace eagerpipe
