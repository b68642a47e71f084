#include <nlohmann/json.hpp>

#include "absl/strings/str_cat.h"
#include "models/families/hf_config.h"
#include "runtime/base/json_file.h"
#include "runtime/checkpoint/peft_adapter.h"
#include "runtime/checkpoint/safetensors.h"
#include "tests/support/checks.h"
#include "tests/support/training.h"

namespace eagerpipe {
namespace {

constexpr const char* kReferences = "tests/reference";  // tests run in the checkout

NamedTensors ReadTensors(const std::filesystem::path& path) {
  const MappedFile file = MappedFile::Open(path).value();
  const auto stored = ParseSafetensors(file.bytes()).value();
  NamedTensors tensors;
  for (const auto& [name, tensor] : stored) {
    tensors[name].resize(tensor.data.size() / sizeof(float));
    tensor.Read(0, tensors[name]);
  }
  return tensors;
}

void ExpectClose(const NamedTensors& actual, const NamedTensors& expected, double tolerance) {
  ASSERT_EQ(actual.size(), expected.size());
  for (const auto& [name, values] : expected)
    EXPECT_LE(RelativeError(actual.at(name), values), tolerance) << name;
}

// Softmax ignores a key bias that is not rotated, so its gradient is rounding noise, which Adam turns into
// full steps.
NamedTensors WithoutKeyBiases(NamedTensors tensors) {
  for (auto& [name, values] : tensors) {
    if (name.ends_with("c_attn.bias"))
      std::fill_n(values.begin() + std::ssize(values) / 3, values.size() / 3, 0);
  }
  return tensors;
}

// What transformers and torch.optim.AdamW gave, from tests/reference/make_reference.py.
class Reference {
 public:
  Reference(const std::string& name, DeviceKind device)
      : folder(std::filesystem::path(kReferences) / name),
        expected(ReadJsonObject(folder / "expected.json").value()),
        training(device) {
    training.spec.model = FindModel(folder).value().config;
    training.spec.seq = expected["seq_length"];
    training.spec.micro_batch_size = expected["micro_batch_size"];
    training.spec.micro_batches = expected["micro_batches"];
    training.spec.deterministic = false;
    training.spec.separate_documents = expected.contains("positions");
    training.spec.balancing = {expected.value("aux_loss_coeff", 0.0),
                               expected.value("bias_update_rate", 0.0)};
    training.options.load_weights = HfLoader(folder, training.spec.model);
    training.learning_rate = expected["lr"];
    training.steps = static_cast<int>(expected["loss"].size());
    training.fill = [this](int step, int64_t first, Batch& batch) {
      const nlohmann::json& data = expected;
      for (int64_t sample = 0; sample < batch.samples(); ++sample) {
        std::ranges::copy(data["inputs"][step][first + sample].get<std::vector<int32_t>>(),
                          batch.Tokens(sample).begin());
        std::ranges::copy(data["targets"][step][first + sample].get<std::vector<int32_t>>(),
                          batch.Targets(sample).begin());
        if (!data.contains("positions")) continue;
        std::ranges::copy(data["positions"][first + sample].get<std::vector<int32_t>>(),
                          batch.Positions(sample).begin());
      }
    };
  }

  void ExpectSameBalance(const TrainingRecord& record) const {
    if (!expected.contains("expert_load")) return;
    EXPECT_EQ(nlohmann::json(record.expert_loads), expected["expert_load"]);
    for (size_t step = 0; step < record.aux_losses.size(); ++step)
      EXPECT_NEAR(record.aux_losses[step], expected["aux_loss"][step].get<double>(), 1e-5);
  }

  std::filesystem::path folder;
  nlohmann::json expected;
  Training training;
};

// Those that have `file`.
std::vector<std::string> ReferenceNames(const std::string& file = "expected.json") {
  std::vector<std::string> names;
  for (const auto& entry : std::filesystem::directory_iterator(kReferences)) {
    if (std::filesystem::exists(entry.path() / file)) names.push_back(entry.path().filename());
  }
  return names;
}

class Transformers : public OnEachDevice {};

// Covers tied weights across stages, clipping by the global norm, and micro-batches with 1, 31, 0 and 8
// targets; and the balancing of experts, with padding.
TEST_P(Transformers, Fp32LossGradientsAndUpdatesMatch) {
  ASSERT_GE(ReferenceNames().size(), 20);
  for (const std::string& name : ReferenceNames()) {
    for (const int ranks : {1, 3}) {
      SCOPED_TRACE(name + " on " + std::to_string(ranks) + " ranks");
      Reference reference(name, GetParam());
      reference.training.spec.pp_size = ranks;
      const TrainingRecord record = reference.training.Run();
      for (size_t step = 0; step < record.losses.size(); ++step) {
        EXPECT_NEAR(record.losses[step], reference.expected["loss"][step].get<double>(), 1e-5);
        EXPECT_NEAR(record.norms[step] / reference.expected["grad_norm"][step].get<double>(), 1, 1e-4);
      }
      reference.ExpectSameBalance(record);
      EXPECT_GT(record.norms[0], 1) << "the case must clip";
      ExpectClose(record.first_gradients, ReadTensors(reference.folder / "gradients.safetensors"), 1e-4);
      ExpectClose(WithoutKeyBiases(record.final_weights),
                  WithoutKeyBiases(ReadTensors(reference.folder / "trained.safetensors")), 1e-4);
    }
  }
}

void ExpectSlicesMatch(const std::string& name, int slices, DeviceKind device) {
  SCOPED_TRACE(absl::StrCat(name, " in ", slices, " slices"));
  Reference reference(name, device);
  reference.training.spec.slices = slices;
  reference.training.spec.pp_size = 2;
  reference.training.spec.SetRecompute(kRecomputes[slices % kRecomputes.size()]);
  const TrainingRecord record = reference.training.Run();
  for (size_t step = 0; step < record.losses.size(); ++step)
    EXPECT_NEAR(record.losses[step], reference.expected["loss"][step].get<double>(), 1e-5);
  reference.ExpectSameBalance(record);
  ExpectClose(record.first_gradients, ReadTensors(reference.folder / "gradients.safetensors"), 1e-4);
}

TEST_P(Transformers, SlicesMatchWithDocumentsAndWindowsAcrossThem) {
  for (const int slices : {1, 2, 3, 8}) ExpectSlicesMatch("packed-long", slices, GetParam());
  ExpectSlicesMatch("packed-olmoe", 4, GetParam());
}

TEST_P(Transformers, SlicesMatchInEveryFamily) {
  for (int turn = 0; const std::string& name : ReferenceNames()) {
    const std::vector<int> possible = PossibleSlices(Reference(name, GetParam()).training.spec);
    ExpectSlicesMatch(name, possible[1 + turn++ % std::min<size_t>(3, possible.size() - 1)], GetParam());
  }
}

TEST(TransformersReferences, HaveAnExpertWithEveryTokenAndOneWithNone) {
  const Reference reference("qwen3-moe-skewed", DeviceKind::kCpu);
  const nlohmann::json& counts = reference.expected["expert_load"][0][0];
  EXPECT_EQ(counts[0], reference.training.spec.tokens_per_step());
  EXPECT_EQ(counts[1], 0);
}

TEST_P(Transformers, DataAndTensorParallelRanksMatchToo) {
  int sharded = 0;
  for (const std::string& name : ReferenceNames()) {
    SCOPED_TRACE(name);
    Reference reference(name, GetParam());
    RunSpec& spec = reference.training.spec;
    std::swap(spec.dp_size, spec.micro_batches);
    if (CheckTpSize(spec.model, spec.tokens(), 2).ok()) spec.tp_size = 2, ++sharded;
    const TrainingRecord record = reference.training.Run();
    EXPECT_NEAR(record.losses.back(), reference.expected["loss"].back().get<double>(), 1e-5);
    reference.ExpectSameBalance(record);
    ExpectClose(record.first_gradients, ReadTensors(reference.folder / "gradients.safetensors"), 1e-4);
  }
  EXPECT_GT(sharded, 10);
}

TEST_P(Transformers, Bf16MatchesWithinRounding) {
  int rerouted = 0;
  for (const std::string& name : ReferenceNames()) {
    SCOPED_TRACE(name);
    Reference reference(name, GetParam());
    reference.training.spec.pp_size = 2;
    reference.training.spec.dtype = DType::kBF16;
    const TrainingRecord record = reference.training.Run();
    EXPECT_NEAR(record.losses.front(), reference.expected["loss"].front().get<double>(), 0.02);
    EXPECT_NEAR(record.losses.back(), reference.expected["loss"].back().get<double>(), 0.05);
    // Rounding may tip a near tie between experts, and here one token is much of an expert's gradient.
    if (reference.expected.contains("expert_load") &&
        nlohmann::json(record.expert_loads[0]) != reference.expected["expert_load"][0]) {
      ++rerouted;
      continue;
    }
    ExpectClose(record.first_gradients, ReadTensors(reference.folder / "gradients.safetensors"), 0.08);
  }
  EXPECT_LE(rerouted, 4);
}

// PEFT trained these adapters, which start with no matrix at zero, on the same samples.
TEST_P(Transformers, LoraMatchesPeftOnOneRankAndOnAGrid) {
  ASSERT_GE(ReferenceNames("lora").size(), 8);
  for (const std::string& name : ReferenceNames("lora")) {
    Reference reference(name, GetParam());
    const std::filesystem::path folder = reference.folder / "lora";
    const nlohmann::json expected = ReadJsonObject(folder / "expected.json").value();
    RunSpec& spec = reference.training.spec;
    spec.model = PeftAdapter::Open(folder, spec.model).value().model;
    reference.training.options.load_adapters = PeftLoader(folder, spec.model);
    for (const bool on_grid : {false, true}) {
      SCOPED_TRACE(absl::StrCat(name, on_grid ? " on a grid" : ""));
      if (on_grid) {
        spec.pp_size = 2;
        if (spec.micro_batches % 2 == 0) spec.dp_size = 2, spec.micro_batches /= 2;
        if (CheckTpSize(spec.model, spec.tokens(), 2).ok()) spec.tp_size = 2;
      }
      const TrainingRecord record = reference.training.Run();
      for (size_t step = 0; step < record.losses.size(); ++step) {
        EXPECT_NEAR(record.losses[step], expected["loss"][step].get<double>(), 1e-5);
        EXPECT_NEAR(record.norms[step] / expected["grad_norm"][step].get<double>(), 1, 1e-4);
      }
      ExpectClose(record.first_gradients, ReadTensors(folder / "gradients.safetensors"), 1e-4);
      ExpectClose(record.final_weights, ReadTensors(folder / "trained.safetensors"), 1e-4);
    }
  }
}

EP_INSTANTIATE_ON_EACH_DEVICE(Transformers);

}  // namespace
}  // namespace eagerpipe
