#include "models/rope_table.h"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace eagerpipe {
namespace {

double Frequency(const ModelConfig& config, int pair) {
  const double frequency = std::pow(config.rope_theta, -2.0 * pair / config.head_dim);
  if (!config.rope_scaling) return frequency;
  const RopeScaling& scaling = *config.rope_scaling;
  const double turns = scaling.original_positions * frequency / (2 * std::numbers::pi);
  const double unscaled_share = std::clamp(
      (turns - scaling.low_freq_factor) / (scaling.high_freq_factor - scaling.low_freq_factor), 0.0, 1.0);
  return std::lerp(frequency / scaling.factor, frequency, unscaled_share);
}

}  // namespace

std::vector<float> RopeTable(const ModelConfig& config, int seq) {
  const int half = config.head_dim / 2;
  std::vector<float> table(static_cast<size_t>(seq) * config.head_dim);
  for (int pair = 0; pair < half; ++pair) {
    const auto frequency = static_cast<float>(Frequency(config, pair));
    for (int position = 0; position < seq; ++position) {
      const float angle =
          static_cast<float>(position) * frequency;  // in FP32, as published models were trained
      const size_t at = static_cast<size_t>(position) * config.head_dim + pair;
      table[at] = std::cos(angle);
      table[at + half] = std::sin(angle);
    }
  }
  return table;
}

}  // namespace eagerpipe
