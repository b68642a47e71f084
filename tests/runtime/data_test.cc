#include <rapidcheck.h>

#include <fstream>
#include <numeric>
#include <set>

#include "absl/strings/str_format.h"
#include "kernels/device/cpu_device.h"
#include "runtime/data/dataset.h"
#include "tests/support/checks.h"

namespace eagerpipe {
namespace {

using Ids = std::vector<int32_t>;
using testing::ElementsAre;
using testing::HasSubstr;

struct FilledSample {
  Ids tokens, targets, positions;
};

class Data : public testing::Test {
 protected:
  void SetUp() override { ASSERT_NE(mkdtemp(folder_.data()), nullptr); }
  void TearDown() override { std::filesystem::remove_all(folder_); }

  // Megatron files whose ids count up from `first`. A document has a sequence for each of its tokens.
  DataSource Write(const std::string& name, const std::vector<int>& lengths, int32_t first = 0) {
    const std::string prefix = folder_ + "/" + name;
    const int64_t tokens = std::reduce(lengths.begin(), lengths.end());
    std::ofstream bin(prefix + ".bin"), index(prefix + ".idx");
    const auto put = [](std::ofstream& file, auto... values) {
      (file.write(reinterpret_cast<const char*>(&values), sizeof(values)), ...);
    };
    index.write("MMIDIDX\0\0", 9);
    put(index, int64_t{1}, uint8_t{4}, tokens, std::ssize(lengths) + 1);
    for (int32_t i = 0; i < tokens; ++i) put(bin, first + i);
    for (int64_t i = 0; i < tokens; ++i) put(index, int32_t{1});
    for (int64_t i = 0; i < tokens; ++i) put(index, 4 * i);
    int64_t boundary = 0;
    put(index, boundary);
    for (const int length : lengths) put(index, boundary += length);
    return {name, {prefix + ".bin"}};
  }

  // `mask` has a 0 or a 1 for each token.
  DataSource WriteChat(const std::vector<int>& lengths, const std::string& mask) {
    std::ofstream mask_file(folder_ + "/chat.mask");
    for (const char digit : mask) mask_file.put(static_cast<char>(digit - '0'));
    std::ofstream(folder_ + "/chat.meta.json") << absl::StrFormat(
        R"({"format_version": 1, "model": "m", "vocabulary_size": 1, "vocabulary_hash": "", "chat": true,
            "tokens": %d, "documents": %d})",
        mask.size(), lengths.size());
    return Write("chat", lengths, 100);
  }

  static DataOptions InOrder(std::vector<DataSource> sources, int seq) {
    return {.sources = std::move(sources), .seq = seq, .vocabulary = 1 << 20, .shuffle = false};
  }

  static std::vector<FilledSample> Samples(const DataOptions& options, int position, int count) {
    const Dataset dataset = Dataset::Open(options).value();
    CpuDevice device(1);
    Batch batch = Batch::Create(device, count, 1, options.seq).value();
    EXPECT_EQ(ErrorOf(dataset.Fill(1, batch)), "");  // nothing of an earlier step may stay
    const auto fill = options.for_validation ? &Dataset::FillWithoutRepeats : &Dataset::Fill;
    EXPECT_EQ(ErrorOf((dataset.*fill)(position, batch)), "");
    const auto copy = [](std::span<int32_t> values) { return Ids(values.begin(), values.end()); };
    std::vector<FilledSample> samples;
    for (int i = 0; i < count; ++i)
      samples.push_back({copy(batch.Tokens(i)), copy(batch.Targets(i)), copy(batch.Positions(i))});
    return samples;
  }

  static Ids FirstTargets(const DataOptions& options, int position, int count) {
    Ids targets;
    for (const FilledSample& sample : Samples(options, position, count)) targets.push_back(sample.targets[0]);
    return targets;
  }

  std::string folder_ = testing::TempDir() + "data_test_XXXXXX";
};

TEST(Blend, KeepsEverySourceNearItsShareAndSkipsNoSample) {
  EXPECT_TRUE(rc::check([] {
    const auto whole = *rc::gen::nonEmpty(rc::gen::container<std::vector<int>>(rc::gen::inRange(1, 1000)));
    const std::vector<double> weights(whole.begin(), whole.end());
    const Blend blend(weights);
    std::vector<int64_t> counts(weights.size());
    constexpr int kPositions = 500;
    for (int position = 0; position < kPositions; ++position) {
      const Blend::Pick pick = blend.At(position);
      RC_ASSERT(pick.index == counts[pick.source]++);
    }
    const double total = std::reduce(weights.begin(), weights.end());
    for (int source = 0; source < std::ssize(weights); ++source) {
      RC_ASSERT(blend.Taken(source, kPositions) == counts[source]);
      RC_ASSERT(std::abs(counts[source] - kPositions * weights[source] / total) <=
                std::ceil(std::log2(weights.size())) / 2 + 1e-6);
    }
  }));
  EXPECT_EQ(Blend({0.7, 0.3}).Taken(1, 10'000'000'000'000), 3'000'000'000'000);
}

TEST(Packing, PlacesEachItemThatFitsOnceAndLeavesNoTwoBinsThatWouldMerge) {
  EXPECT_TRUE(rc::check([] {
    constexpr int kCapacity = 40;
    const auto sizes = *rc::gen::container<std::vector<int64_t>>(rc::gen::inRange<int64_t>(0, 50));
    const Packing packing(sizes, kCapacity);
    std::multiset<int64_t> placed, fitting;
    int half_empty_bins = 0;
    for (int64_t bin = 0; bin < packing.bins(); ++bin) {
      int64_t filled = 0;
      for (const int64_t item : packing.Items(bin)) filled += sizes[*placed.insert(item)];
      RC_ASSERT(filled <= kCapacity);
      half_empty_bins += filled <= kCapacity / 2 ? 1 : 0;
    }
    for (int64_t item = 0; item < std::ssize(sizes); ++item) {
      if (sizes[item] > 0 && sizes[item] <= kCapacity) fitting.insert(item);
    }
    RC_ASSERT(placed == fitting);
    RC_ASSERT(half_empty_bins <= 1);
    RC_ASSERT(packing.too_large() == std::ranges::count_if(sizes, [](int64_t n) { return n > kCapacity; }));
  }));
  const std::vector<int64_t> rising = {1, 2, 3, 4, 6, 7, 8, 9};  // taken in order, they would need five bins
  EXPECT_EQ(Packing(rising, 10).bins(), 4);
}

TEST_F(Data, ConversationsArePackedWholeWithNoTargetAcrossThem) {
  const DataOptions options = InOrder({WriteChat({4, 10, 9, 3},
                                                 "1011"
                                                 "0000000001"
                                                 "000000011"
                                                 "101")},
                                      8);
  const std::vector<FilledSample> samples = Samples(options, 0, 2);
  EXPECT_THAT(samples[0].tokens, ElementsAre(100, 101, 102, 123, 124, 0, 0, 0));
  EXPECT_THAT(samples[0].targets,
              ElementsAre(-1, 102, 103, -1, 125, kPaddingTarget, kPaddingTarget, kPaddingTarget));
  EXPECT_THAT(samples[0].positions, ElementsAre(0, 1, 2, 0, 1, 2, 3, 4));
  EXPECT_THAT(samples[1].targets, ElementsAre(-1, -1, -1, -1, -1, -1, 121, 122));
  EXPECT_THAT(samples[1].positions, ElementsAre(0, 1, 2, 3, 4, 5, 6, 7));
  EXPECT_TRUE(Dataset::Open(options)->separates_documents());
  EXPECT_THAT(Dataset::Open(options)->Describe(),
              HasSubstr("3 conversations fill their samples to 81.2%; 1 too"));
}

TEST_F(Data, PositionsRestartAtTheDocumentsOfTheIndex) {
  DataOptions options = InOrder({Write("a", {2, 0, 1, 1, 6, 3})}, 4);
  EXPECT_THAT(Samples(options, 0, 1)[0].positions, ElementsAre(0, 1, 2, 3));
  options.separate_documents = true;
  const std::vector<FilledSample> samples = Samples(options, 0, 3);
  EXPECT_THAT(samples[0].positions, ElementsAre(0, 1, 0, 0));
  EXPECT_THAT(samples[1].positions, ElementsAre(0, 1, 2, 3));
  EXPECT_THAT(samples[2].positions, ElementsAre(0, 1, 0, 1));
  EXPECT_THAT(samples[2].targets, ElementsAre(9, 10, 11, 12));
}

TEST_F(Data, EveryOneOfManyTinyDocumentsStaysApart) {
  const DataOptions chat = InOrder({WriteChat(std::vector(200, 2), std::string(400, '1'))}, 300);
  int64_t targets = 0;
  for (const FilledSample& sample : Samples(chat, 0, 1)) {
    targets += std::ranges::count_if(sample.targets, [](int32_t target) { return target >= 0; });
  }
  EXPECT_EQ(targets, 200);

  DataOptions plain = InOrder({Write("a", std::vector(301, 1))}, 300);
  plain.separate_documents = true;
  const FilledSample sample = Samples(plain, 0, 1)[0];
  EXPECT_EQ(std::ranges::count(sample.positions, 0), 300);
  EXPECT_EQ(std::ranges::count(sample.targets, kMaskedTarget), 0);
}

TEST_F(Data, ASplitSharesOutEvenFilesTooSmallToSplit) {
  DataSource files;
  for (int i = 0; i < 5; ++i) files.paths.push_back(Write(std::to_string(i), {3}, 10 * i).paths[0]);
  DataOptions options = InOrder({files}, 1);
  options.split = Split{.validation = 0.2, .test = 0.1};
  EXPECT_THAT(FirstTargets(options, 0, 8), ElementsAre(1, 2, 11, 21, 31, 41, 42, 1));
  options.for_validation = true;
  EXPECT_THAT(FirstTargets(options, 0, 4), ElementsAre(12, 32, kPaddingTarget, kPaddingTarget));
}

TEST_F(Data, ABlendIsTheSameInStepsOfAnySizeAndValidationRepeatsNothing) {
  DataOptions options = InOrder({Write("a", {31}), Write("b", {3}, 100)}, 1);
  options.sources[0].weight = 3;
  options.shuffle = true;
  const Ids whole = FirstTargets(options, 0, 40);
  EXPECT_EQ(FirstTargets(options, 17, 5), Ids(whole.begin() + 17, whole.begin() + 22));
  EXPECT_EQ(std::set(whole.begin(), whole.end()).size(), 32);
  EXPECT_EQ(std::ranges::count(whole, 101), 5);

  options.shuffle = false;
  options.for_validation = true;
  EXPECT_THAT(FirstTargets(options, 0, 12),
              ElementsAre(1, 2, 101, 3, 4, 5, 102, 6, 7, 8, kPaddingTarget, kPaddingTarget));
}

TEST_F(Data, TheFingerprintChangesWithTheSamplesAndNotWithThePaths) {
  const auto fingerprint = [](const DataOptions& options) { return Dataset::Open(options)->Fingerprint(); };
  DataOptions base = InOrder({Write("a", {20, 21}), Write("b", {41}, 100)}, 4);
  base.separate_documents = true;
  DataOptions same = base;
  same.sources[0] = Write("moved", {20, 21});
  same.sources[0].weight = same.sources[1].weight = 7;
  same.seed = 5;  // nothing is shuffled
  EXPECT_EQ(fingerprint(same), fingerprint(base));

  std::vector changed(10, base);
  changed[1].sources[0] = Write("other ids", {20, 21}, 1);
  changed[2].sources[0] = Write("other documents", {21, 20});
  std::swap(changed[3].sources[0], changed[3].sources[1]);
  changed[4].sources[0].weight = 2;
  changed[5].split = Split{.validation = 0.2};
  changed[6].seq = 5;
  changed[7].separate_documents = false;
  changed[8].shuffle = changed[9].shuffle = true;
  changed[9].seed = 5;
  std::set<std::string> fingerprints;
  for (const DataOptions& options : changed) fingerprints.insert(fingerprint(options));
  EXPECT_EQ(fingerprints.size(), changed.size());
}

TEST_F(Data, ADamagedIndexEntryOrMaskIsReported) {
  EXPECT_THAT(ErrorOf(Dataset::Open(InOrder({WriteChat({4, -1, 3}, "111111")}, 8))),
              HasSubstr("chat.idx: it is damaged: document 1 runs from token 4 back to 3"));
  const DataOptions options = InOrder({WriteChat({3}, "011")}, 8);
  std::filesystem::resize_file(folder_ + "/chat.mask", 2);
  EXPECT_THAT(ErrorOf(Dataset::Open(options)), HasSubstr("chat.mask marks 2 tokens"));
  std::filesystem::remove(folder_ + "/chat.meta.json");
  EXPECT_THAT(ErrorOf(Dataset::Open(options)), HasSubstr("chat.meta.json: No such file"));
}

}  // namespace
}  // namespace eagerpipe
