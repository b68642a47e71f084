#pragma once

#include <bitset>
#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "runtime/monitor/reading.h"

namespace eagerpipe::monitor {

// A name in the file, and which sides of the modules under it are wanted.
struct Target {
  std::string name;
  bool input = true, output = true, input_grad = true, output_grad = true;
};

// Steps `first`, `first + interval` and so on, `count` in all.
struct Steps {
  static constexpr int64_t kEndless = 100'000'000;  // msprobe's default

  int64_t first = 1, interval = 1, count = kEndless;

  int64_t last() const { return first + (count - 1) * interval; }
  bool Has(int64_t step) const { return step >= first && step <= last() && (step - first) % interval == 0; }
};

// NaN and infinity are always reported. These rules add to that.
struct AlertRules {
  std::optional<double> limit;       // on the magnitude of a statistic
  std::optional<double> turbulence;  // how far one may rise above its moving average, as a fraction of that
  bool dump = true;                  // to files, beside the console
};

// What a monitor file says. docs/monitor.md lists its keys.
struct Config {
  std::bitset<kKinds> kinds;
  std::vector<Target> targets;                               // none for all
  bool all_activations = false;                              // those inside layers too, whatever the targets
  std::map<Kind, std::vector<std::string>> feature_targets;  // no names for all
  bool gradients_by_micro_batch = false;
  bool collective_inputs = false;
  std::vector<int> ranks;  // none for all
  Steps steps;
  float zero_below = 1e-8F;

  std::vector<Statistic> statistics = {Statistic::kNorm};
  bool csv = true, tensorboard = true;
  std::optional<int> decimals;
  int64_t steps_in_a_file = 1000;
  bool lists_names = false;
  AlertRules alerts;
  bool applies_as_edit = true;

  bool Has(Kind kind) const { return kinds[static_cast<int>(kind)]; }
  std::span<const Statistic> StatisticsOf(Kind kind) const {
    const std::span<const Statistic> fixed = FixedStatisticsOf(kind);
    return fixed.empty() ? statistics : fixed;
  }
  void Set(std::initializer_list<Kind> some, bool on) {
    for (const Kind kind : some) kinds[static_cast<int>(kind)] = on;
  }
};

// For a run of `ranks` ranks. Keys and their words ignore case.
absl::StatusOr<Config> ParseConfig(const std::string& text, int ranks);

}  // namespace eagerpipe::monitor
