#pragma once

#include <gtest/gtest.h>

#include <tuple>

#include "tests/support/checks.h"
#include "tests/support/training.h"

namespace eagerpipe {

// Sizes that two tensor-parallel ranks divide, a vocabulary that they do not, and masks that differ between
// data-parallel ranks.
inline Training OfFamily(const std::string& family, bool tied, DeviceKind device) {
  Training training(device);
  training.spec.model = SmallModel(family);
  SetKeys(training.spec.model,
          {{"tie_word_embeddings", tied}, {"intermediate_size", 46}, {"n_inner", 46}, {"pad_token_id", 40}});
  training.spec.seq = 10;
  training.fill = [](int /*step*/, int64_t first_sample, Batch& batch) {
    for (int64_t sample = 0; sample < batch.samples(); ++sample)
      std::ranges::fill(batch.Targets(sample).first(first_sample + sample), kMaskedTarget);
  };
  return training;
}

// The same samples.
inline Training OnGrid(Training training, const Grid& grid) {
  training.spec.micro_batches /= grid.dp_size;
  std::tie(training.spec.dp_size, training.spec.pp_size, training.spec.tp_size) =
      std::tie(grid.dp_size, grid.pp_size, grid.tp_size);
  return training;
}

inline void ExpectClose(const TrainingRecord& actual, const TrainingRecord& expected, double tolerance) {
  EXPECT_TRUE(actual.initial_weights == expected.initial_weights);
  for (size_t step = 0; step < expected.losses.size(); ++step) {
    EXPECT_NEAR(actual.losses[step] / expected.losses[step], 1, tolerance);
    EXPECT_NEAR(actual.norms[step] / expected.norms[step], 1, 10 * tolerance);
  }
  for (const auto& [name, values] : expected.first_gradients)
    EXPECT_LE(RelativeError(actual.first_gradients.at(name), values), tolerance) << name;
}

}  // namespace eagerpipe
