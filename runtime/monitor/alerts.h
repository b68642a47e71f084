#pragma once

#include <array>
#include <map>
#include <span>
#include <vector>

#include "runtime/monitor/config.h"

namespace eagerpipe::monitor {

enum class Rule : uint8_t { kNotFinite, kOverLimit, kTurbulence };
inline constexpr std::array kRuleNames = {"not_finite", "over_threshold", "turbulence"};

struct Alert {
  Reading reading;
  Statistic statistic = Statistic::kNans;
  double reference = 0;  // the limit, or the moving average
};

// By rule, in the order of the readings. A reading breaks at most one rule: the first.
using StepAlerts = std::array<std::vector<Alert>, kRuleNames.size()>;

class AlertScanner {
 public:
  // `readings` are one step's, merged.
  StepAlerts Scan(std::span<const Reading> readings, const Config& config);

 private:
  // Moves the averages on, also past a value that breaks the rule.
  std::optional<Alert> FindTurbulence(const Reading& reading, const Config& config);

  std::map<std::pair<Key, Statistic>, double> averages_;  // of magnitudes
};

}  // namespace eagerpipe::monitor
