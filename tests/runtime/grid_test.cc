#include <array>
#include <tuple>

#include "absl/strings/str_cat.h"
#include "tests/support/checks.h"
#include "tests/support/training.h"

namespace eagerpipe {
namespace {

constexpr std::array kFamilies = {Family::kLlama, Family::kMistral, Family::kQwen2, Family::kQwen3,
                                  Family::kGpt2};

// Sizes that two tensor ranks divide, a vocabulary that they do not, and masks that differ between replicas.
Training OfFamily(Family family, bool tied, DeviceKind device) {
  Training training(device);
  ModelConfig& model = training.spec.model;
  model.family = family;
  model.tied_embeddings = tied;
  model.ffn = 46;
  model.padding_token = 40;
  model.attention_bias = family == Family::kQwen3;
  if (model.is_gpt2()) std::tie(model.kv_heads, model.head_dim) = std::pair(4, 6);
  training.spec.seq = 10;
  training.fill = [](int /*step*/, int64_t first_sample, Batch& batch) {
    for (int64_t sample = 0; sample < batch.samples(); ++sample)
      std::ranges::fill(batch.Targets(sample).first(first_sample + sample), kMaskedTarget);
  };
  return training;
}

// The same samples.
Training OnGrid(Training training, const Grid& grid) {
  training.spec.micro_batches /= grid.replicas;
  std::tie(training.spec.replicas, training.spec.ranks, training.spec.tensor_ranks) =
      std::tie(grid.replicas, grid.pipeline, grid.tensor);
  return training;
}

void ExpectClose(const TrainingRecord& actual, const TrainingRecord& expected, double tolerance) {
  EXPECT_TRUE(actual.initial_weights == expected.initial_weights);
  for (size_t step = 0; step < expected.losses.size(); ++step) {
    EXPECT_NEAR(actual.losses[step] / expected.losses[step], 1, tolerance);
    EXPECT_NEAR(actual.norms[step] / expected.norms[step], 1, 10 * tolerance);
  }
  for (const auto& [name, values] : expected.first_gradients)
    EXPECT_LE(RelativeError(actual.first_gradients.at(name), values), tolerance) << name;
}

class Grids : public OnEachDevice {};

TEST_P(Grids, MatchOneRankInEveryFamily) {
  for (const Family family : kFamilies) {
    for (const bool tied : {false, true}) {
      const Training alone = OfFamily(family, tied, GetParam());
      const TrainingRecord expected = alone.Run();
      for (const Grid& grid : {Grid{2, 2, 1}, Grid{1, 2, 2}, Grid{2, 2, 2}}) {
        SCOPED_TRACE(absl::StrCat(static_cast<int>(family), tied ? " tied on " : " on ", grid.replicas,
                                  grid.pipeline, grid.tensor));
        ExpectClose(OnGrid(alone, grid).Run(), expected, 1e-5);
      }
    }
  }
}

EP_INSTANTIATE_ON_EACH_DEVICE(Grids);

}  // namespace

}  // namespace eagerpipe
