#include "runtime/engine/cluster.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

namespace eagerpipe {
namespace {

std::vector<int> GpusOfRun(const std::vector<int>& local_ranks, int gpus) {
  std::vector<int> chosen;
  for (int index = 0; index < std::ssize(local_ranks); ++index)
    chosen.push_back(ChooseGpu({local_ranks, index}, gpus));
  return chosen;
}

TEST(ChooseGpuTest, TwoPoolsOnOneHostTakeDifferentGpus) {
  EXPECT_THAT(GpusOfRun({0, 1}, 4), testing::ElementsAre(0, 1));
  EXPECT_THAT(GpusOfRun({2, 3}, 4), testing::ElementsAre(2, 3));
  EXPECT_THAT(GpusOfRun({3}, 4), testing::ElementsAre(3));
}

TEST(ChooseGpuTest, ARunUsesAllTheGpusThatItSeesBeforeItSharesOne) {
  EXPECT_THAT(GpusOfRun({0, 2}, 2), testing::ElementsAre(0, 1));        // its own CUDA_VISIBLE_DEVICES
  EXPECT_THAT(GpusOfRun({0, 0, 0}, 4), testing::ElementsAre(0, 1, 2));  // a launcher that gives no numbers
  EXPECT_THAT(GpusOfRun({1, 2}, 2), testing::ElementsAre(1, 0));        // the host's rank 0 does not train
  EXPECT_THAT(GpusOfRun({0, 1, 2}, 1), testing::ElementsAre(0, 0, 0));
}

}  // namespace
}  // namespace eagerpipe
