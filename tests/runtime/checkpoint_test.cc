#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <unistd.h>

#include <cmath>
#include <nlohmann/json.hpp>
#include <numeric>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "runtime/base/files.h"
#include "runtime/base/json_file.h"
#include "runtime/checkpoint/hf_export.h"
#include "runtime/checkpoint/hf_import.h"
#include "runtime/checkpoint/manifest.h"
#include "tests/support/training.h"

namespace eagerpipe {
namespace {

std::string KeptManifest() { return ReadTextFile("tests/checkpoint-v1/step-00000001/manifest.json").value(); }

// By the definition of the format, for a positive finite number.
float ValueOfHalf(int bits) {
  const int exponent = bits >> 10, fraction = bits & 1023;
  return std::ldexp(static_cast<float>(exponent == 0 ? 2 * fraction : 1024 + fraction), exponent - 25);
}

int BitsAsHalf(float value) { return ReadAt<uint16_t>(BytesOf(EncodeFloats({&value, 1}, "F16")), 0); }

TEST(EncodeFloats, KeepsEveryHalfAndRoundsBetweenThemToNearestEven) {
  for (int bits = 0; bits < 0x7C00; ++bits) {
    const float middle = std::midpoint(ValueOfHalf(bits), ValueOfHalf(bits + 1));
    ASSERT_EQ(BitsAsHalf(ValueOfHalf(bits)), bits);
    ASSERT_EQ(BitsAsHalf(-ValueOfHalf(bits)), bits | 0x8000);
    ASSERT_EQ(BitsAsHalf(std::nextafter(middle, 0.0F)), bits);
    ASSERT_EQ(BitsAsHalf(middle), bits + bits % 2);
    ASSERT_EQ(BitsAsHalf(std::nextafter(middle, INFINITY)), bits + 1);
  }
  EXPECT_EQ(BitsAsHalf(1e30F), 0x7C00);
  EXPECT_GT(BitsAsHalf(NAN), 0x7C00);
}

TEST(Manifest, AnyFlippedBitOrCutIsDamage) {
  const std::string text = KeptManifest();
  ASSERT_EQ(ParseManifest(text).value().progress.samples, 5);
  for (size_t at = 0; at < text.size(); ++at) {
    std::string flipped = text;
    flipped[at] = static_cast<char>(flipped[at] ^ 1 << at % 8);
    ASSERT_TRUE(absl::IsDataLoss(ParseManifest(flipped).status())) << at;
    ASSERT_TRUE(absl::IsDataLoss(ParseManifest(text.substr(0, at)).status())) << at;
  }
}

absl::Status ParseEdited(const std::string& from, const std::string& to) {
  const std::string text = absl::StrReplaceAll(KeptManifest(), {{from, to}});
  return ParseManifest(SealManifest(text.substr(text.find('\n') + 1))).status();
}

TEST(Manifest, ALaterVersionIsNotMistakenForDamage) {
  const absl::Status status = ParseEdited(R"("version": 1)", R"("version": 5)");
  EXPECT_TRUE(absl::IsUnimplemented(status));
  EXPECT_THAT(std::string(status.message()), testing::HasSubstr("format version 5"));
}

TEST(Manifest, RefusesNamesOutsideItsFolderAndCountsPastTheLimit) {
  EXPECT_FALSE(ParseEdited(R"("config.json")", R"("../config.json")").ok());
  EXPECT_FALSE(ParseEdited(R"("config.json")", R"("a/../../config.json")").ok());
  EXPECT_FALSE(ParseEdited(R"("state-00001)", R"("/state-00001)").ok());
  for (const char* count : {"-5", "5.5", "1e300", "4398046511105"})
    EXPECT_FALSE(ParseEdited(R"("samples": 5)", std::string(R"("samples": )") + count).ok()) << count;
}

std::filesystem::path ExportOver(int ranks, int64_t shard_bytes) {
  const ModelConfig model = Training().spec.model;
  const HfExport target{
      .folder = absl::StrCat(testing::TempDir(), "export-", getpid(), "-", ranks, "-", shard_bytes),
      .model = model,
      .files = CollectHfFiles("a preset", {model}, std::nullopt).value(),
      .shard_bytes = shard_bytes};
  OnRanks(ranks, [&](Peers& peers) {
    HfExport::Weights mine;
    for (const ParameterSpec& spec : ParameterTable(model)) {
      if (spec.layer % ranks != peers.rank()) continue;
      const auto read = [spec] {
        std::vector<float> values(spec.rows * spec.cols);
        std::iota(values.begin(), values.end(), spec.layer);
        return values;
      };
      mine.insert({spec.name, {WholeOf(spec), read}});
    }
    EXPECT_TRUE(target.Write(mine, 0, peers).ok());
  });
  return target.folder;
}

TEST(HfExport, ShardsFromManyRanksHoldWhatOneFileFromOneRankDoes) {
  const std::filesystem::path whole = ExportOver(1, 1 << 30), sharded = ExportOver(3, 5000);
  const std::string file = ReadTextFile(whole / kHfWeightsFile).value();
  const nlohmann::json index = ReadJsonObject(sharded / kHfIndexFile).value();
  const auto tensors = ParseSafetensors(BytesOf(file)).value();
  size_t total = 0;
  for (const auto& [name, tensor] : tensors) {
    const std::string shard = ReadTextFile(sharded / index["weight_map"].at(name).get<std::string>()).value();
    EXPECT_TRUE(std::ranges::equal(ParseSafetensors(BytesOf(shard))->at(name).data, tensor.data)) << name;
    total += tensor.data.size();
  }
  EXPECT_EQ(index["metadata"]["total_size"], total);
  EXPECT_GT(ListFolder(sharded)->size(), total / 5000 / 2 + 3);
  EXPECT_TRUE(HfWeights::Open(sharded, Training().spec.model).ok());
  for (const auto& folder : {whole, sharded}) std::filesystem::remove_all(folder);
}

}  // namespace
}  // namespace eagerpipe
