#include "runtime/profile/timed_variants.h"

#include <algorithm>

#include "absl/strings/str_join.h"
#include "runtime/base/shell_quote.h"

namespace eagerpipe {
namespace {

std::string FlagsFor(const TimedVariant& variant, const TimedVariant& present) {
  const ScheduleChoice& choice = variant.schedule;
  std::vector<std::string> flags;
  if (choice.name != present.schedule.name) flags.push_back("--schedule " + ShellQuoted(choice.name));
  if (choice.overlap != present.schedule.overlap)
    flags.push_back(absl::StrCat("--send-recv-overlap ", choice.overlap ? "true" : "false"));
  if (variant.layer_split != present.layer_split && !choice.is_auto())
    flags.push_back("--layer-split " + absl::StrJoin(variant.layer_split, ","));
  return absl::StrJoin(flags, " ");
}

}  // namespace

std::vector<FlagChange> FasterVariants(const TimedVariant& present, std::vector<TimedVariant> all) {
  constexpr size_t kMostVariants = 3;
  std::ranges::stable_sort(all, {}, &TimedVariant::step_ms);
  std::vector<FlagChange> changes;
  for (const TimedVariant& variant : all) {
    const FlagChange change{.flags = FlagsFor(variant, present),
                            .step_ms = variant.step_ms,
                            .gain = present.step_ms / variant.step_ms - 1,
                            .memory_bytes = variant.memory_bytes,
                            .is_measured = true};
    if (change.gain < kLeastAdvisedGain || changes.size() == kMostVariants) break;
    if (!change.flags.empty()) changes.push_back(change);  // a schedule may be listed twice
  }
  return changes;
}

}  // namespace eagerpipe
