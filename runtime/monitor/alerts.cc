#include "runtime/monitor/alerts.h"

#include <cmath>

namespace eagerpipe::monitor {
namespace {

std::optional<Alert> FindExcess(const Reading& reading, const Config& config) {
  if (!config.alerts.limit) return std::nullopt;
  for (const Statistic statistic : config.statistics) {
    if (statistic != Statistic::kZeros && std::abs(ValueOf(statistic, reading)) > *config.alerts.limit)
      return Alert{reading, statistic, *config.alerts.limit};
  }
  return std::nullopt;
}

}  // namespace

std::optional<Alert> AlertScanner::FindTurbulence(const Reading& reading, const Config& config) {
  constexpr double kWeightOfTheNewest = 0.01;
  std::optional<Alert> alert;
  if (!config.alerts.turbulence) return alert;
  for (const Statistic statistic : config.statistics) {
    if (statistic != Statistic::kNorm && statistic != Statistic::kMean) continue;
    const double value = std::abs(ValueOf(statistic, reading));
    double& average = averages_[{reading.key, statistic}];
    if (average == 0) average = value;  // a rise from zero raises no alert
    if (!alert && value > (1 + *config.alerts.turbulence) * average) alert = {reading, statistic, average};
    average = std::lerp(average, value, kWeightOfTheNewest);
  }
  return alert;
}

StepAlerts AlertScanner::Scan(std::span<const Reading> readings, const Config& config) {
  StepAlerts alerts;
  const auto report = [&](Rule rule, const Alert& alert) { alerts[static_cast<int>(rule)].push_back(alert); };
  for (const Reading& reading : readings) {
    if (!IsFinite(reading.summary)) {  // it stays out of the averages, which would never recover
      report(Rule::kNotFinite, {reading});
    } else if (reading.is_asked_for && FixedStatisticsOf(reading.key.kind).empty()) {
      const std::optional<Alert> turbulence = FindTurbulence(reading, config);
      if (const std::optional<Alert> excess = FindExcess(reading, config)) {
        report(Rule::kOverLimit, *excess);
      } else if (turbulence) {
        report(Rule::kTurbulence, *turbulence);
      }
    }
  }
  return alerts;
}

}  // namespace eagerpipe::monitor
