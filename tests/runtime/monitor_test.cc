#include "runtime/monitor/monitor.h"

#include <unistd.h>

#include <numeric>

#include "absl/strings/str_split.h"
#include "kernels/device/cpu_device.h"
#include "runtime/base/json_file.h"
#include "runtime/base/status.h"
#include "runtime/data/dataset.h"
#include "runtime/monitor/lanczos.h"
#include "runtime/monitor/line_files.h"
#include "tests/support/backend.h"
#include "tests/support/checks.h"
#include "tests/support/training.h"

namespace eagerpipe::monitor {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

class MonitorFile : public testing::Test {
 protected:
  absl::StatusOr<Selection> Select(const std::string& text) const {
    EP_ASSIGN_OR_RETURN(const Config config, ParseConfig(text, /*ranks=*/4));
    return Selection::Create(config, catalogue);
  }

  std::vector<std::string> Chosen(Kind kind, const std::string& targets) const {
    const Selection selection =
        Select(R"({"xy_distribution": true, "wg_distribution": true, "targets": )" + targets + "}").value();
    std::vector<std::string> names;
    for (int subject = 0; subject < std::ssize(catalogue.subjects()); ++subject) {
      if (selection.Has(kind, subject)) names.push_back(catalogue.subjects()[subject].name);
    }
    return names;
  }

  RunSpec spec{.model = FindPreset("llama-1b").value(), .seq = 8};
  Catalogue catalogue{spec, ParameterTable(spec.model)};
};

TEST_F(MonitorFile, TargetsTakeEitherFamilyOfNames) {
  for (const char* block : {R"("blocks.1")", R"(["Model.Layers.1."])", R"({"0:model.layers.1": {}})"}) {
    EXPECT_THAT(Chosen(Kind::kActivation, block),
                ElementsAre("blocks.1.attention.input", "blocks.1.attention.output", "blocks.1.mlp.input",
                            "blocks.1.mlp.output"));
    EXPECT_EQ(Chosen(Kind::kReducedGrad, block).size(), 9) << "blocks 10 to 15 are not under it";
  }
  EXPECT_THAT(Chosen(Kind::kReducedGrad, R"("model.layers.2.mlp.up_proj")"),
              ElementsAre("model.layers.2.mlp.up_proj.weight"));
  EXPECT_EQ(Chosen(Kind::kReducedGrad, R"("blocks.*.attention.qkv")").size(), 3 * spec.model.blocks());
  EXPECT_THAT(Chosen(Kind::kActivation, R"("lm_head")"), ElementsAre("head.norm.output", "head.out.output"));
  EXPECT_THAT(Chosen(Kind::kActivation, R"("blocks.3.mlp.down.input")"),
              ElementsAre("blocks.3.mlp.down.input"));
  EXPECT_THAT(Chosen(Kind::kActivation, R"({"blocks.0.mlp": {"input": false}})"),
              ElementsAre("blocks.0.mlp.output"));
  const std::string sides = R"({"blocks.0.mlp": {"output": "tensor", "input_grad": "tuple[2]:0"}})";
  EXPECT_THAT(Chosen(Kind::kActivation, sides), ElementsAre("blocks.0.mlp.output"));
  EXPECT_THAT(Chosen(Kind::kActivationGrad, sides), ElementsAre("blocks.0.mlp.input"));
}

TEST_F(MonitorFile, FeaturesTakeTheSameNames) {
  const auto watched = [&](const std::string& hooks) {
    return Select(R"({"sa_order": "b,s,h,d", "l2_targets": )" + hooks + "}").value().Describe();
  };
  EXPECT_THAT(watched(R"({"Linear_Hook": "0:model.layers.1", "attention_hook": ["*.[8-11].self_attn"]})"),
              HasSubstr("linear_hook (7), attention_hook (4) at"));
  EXPECT_THAT(watched(R"({"attention_hook": [], "moe_router_weight_hook": []})"),
              testing::StartsWith("attention_hook (16) at"));
  EXPECT_THAT(watched(R"({"linear_hook": "typo"}, "recording_l2_features": false)"), HasSubstr("nothing"));
}

TEST_F(MonitorFile, GranitesExpertsAreOneModuleAndEachIsAMatrix) {
  spec.model = FindPreset("granite-3.1-1b-a400m").value();
  catalogue = {spec, ParameterTable(spec.model)};
  EXPECT_THAT(Chosen(Kind::kActivation, R"("model.layers.1.block_sparse_moe")"),
              ElementsAre("blocks.1.moe.input", "blocks.1.moe.output"));
  EXPECT_THAT(Select(R"({"l2_targets": {"linear_hook": ["blocks.0.moe", "*.1.*.input_linear.weight.7"],
      "moe_router_logit_hook": "*.2.block_sparse_moe.router"}})")
                  .value()
                  .Describe(),
              HasSubstr("linear_hook (66), moe_router_logit_hook (1) at"));
}

// The matrices are diagonal: a flat spectrum, the same under one higher value, a rank of one, and zeros.
TEST(Lanczos, FindsTheLargestEigenvalueAmongManyCloseOnes) {
  constexpr int kSize = 4096;
  for (const auto& [bulk, largest] : {std::pair(1.0, 1.0), {1.0, 1.2}, {0.0, 3.0}, {0.0, 0.0}}) {
    Lanczos lanczos(kSize);
    std::vector<double> product(kSize);
    for (int step = 0; step < Lanczos::kSteps; ++step) {
      for (int i = 0; i < kSize; ++i)
        product[i] = static_cast<float>(lanczos.vector()[i] * (i == 0 ? largest : bulk * i / kSize));
      lanczos.Step(product);
    }
    EXPECT_NEAR(lanczos.LargestEigenvalue(), largest, 0.01 * largest);
  }
}

TEST_F(MonitorFile, MistakesAreRefusedWithTheirValue) {
  for (const auto& [text, words] : std::vector<std::pair<const char*, const char*>>{
           {R"({"stack_info": true})", "stack_info is true; there is no Python stack"},
           {R"({"l2_targets": {"linear": []}})", "in l2_targets: unknown key 'linear'"},
           {R"({"l2_targets": {"linear_hook": [1]}})", "it must be a list of names"},
           {R"({"l2_targets": {"linear_hook": "model.norm"}})", "'model.norm' names no matrix; the nearest"},
           {R"({"l2_targets": {"attention_hook": "blocks.0.mlp"}})",
            "no attention layer; the nearest are blocks.0.attention"},
           {R"({"l2_targets": {"moe_router_logit_hook": "blocks.0"}})", "no router; this model has none"},
           {R"({"ops": "sr"})", "is not one of min, max"},
           {R"({"cc_distribution": {"enable": true, "cc_codeline": ["a.py"]}})",
            "in cc_distribution: cc_codeline is"},
           {R"({"format": "api"})", "format is \"api\"; choose csv or tensorboard"},
           {R"({"ops": ["norm", "median"]})", "\"median\" is not one of min, max"},
           {R"({"module_ranks": [4]})", "module_ranks is [4]; this run's ranks are the numbers 0 to 3"},
           {R"({"step_interval": 0})", "step_interval is 0; the least is 1"},
           {R"({"start_step": 1.5})", "whole number"},
           {R"({"eps": -1})", "eps is -1; it cannot be negative"},
           {R"({"wg_distribution": "yes"})", "it must be of type boolean"},
           {R"({"ops": "norm", "OPS": "max"})", "ops appears twice"},
           {R"({"forward_only": true, "backward_only": true})", "choose one"},
           {R"({"alert": {"rules": [{"rule_name": "AnomalyTurbulence"}]}})", "threshold is missing"},
           {R"({"alert": {"rules": [{"rule_name": "Spike"}]}})", "the rules are AnomalyNan and"},
           {R"({"alert": [1]})", "alert is [1]; it must be an object"},
           {R"({"targets": {"head": {"outputs": {}}}})", "in the target head: unknown key 'outputs'"},
           {R"({"targets": [3]})", "it must be a list of names"},
           {R"({"targets": ["blocks.16"]})", "the target 'blocks.16' names nothing"},
           {R"({"targets": ["model.norm.weight"], "xy_distribution": true})",
            "xy_distribution needs a module"}})
    EXPECT_THAT(ErrorOf(Select(text)), HasSubstr(words)) << text;
}

TEST_F(MonitorFile, MsprobesKeysMayStayWhileTheyAreOff) {
  const auto selection =
      Select(R"({"targets": {}, "Wg-Distribution": true, "stack_info": false, "append_output": [],
      "cc_distribution": {"enable": false, "cc_codeline": []}, "ops": ["Max", "shape"], "collect_times": 1e8,
      "start_step": 0, "step_interval": 3, "module_ranks": [3]})");
  ASSERT_EQ(ErrorOf(selection), "");
  EXPECT_THAT(selection->config().statistics, ElementsAre(Statistic::kMax));
  EXPECT_EQ(selection->Describe(),
            "grad_unreduced (147), grad_reduced (147) of ranks 3 every 3 steps from 1");
  EXPECT_TRUE(selection->HasAnyOf({1, 2, 2}));
  EXPECT_FALSE(selection->HasAnyOf({0, 2, 3}) || selection->HasAnyOf({0, 1, 3}));
}

Reading ReadingOf(float value, Key key = {}) {
  Reading reading{key};
  reading.summary.Add(value, 0);
  return reading;
}

TEST(MonitorAlerts, TurbulenceIsARiseOverAnAverageThatANanDoesNotSpoil) {
  const Config config{.alerts = {.limit = 100, .turbulence = 0.5}};
  AlertScanner scanner;
  std::string broken;
  // The average stands at 2, 2.01, 2.0209, 2.0209, 2.0209, 2.0007 and 3.98 after these.
  for (const float value : {2.0F, 3.0F, -3.1F, NAN, INFINITY, 0.0F, 200.0F, 5.9F, 6.1F}) {
    const StepAlerts alerts = scanner.Scan(std::vector{ReadingOf(value)}, config);
    broken += !alerts[0].empty() ? 'N' : !alerts[1].empty() ? 'L' : !alerts[2].empty() ? 'T' : '.';
  }
  EXPECT_EQ(broken, "..TNN.L.T");
}

TEST(MonitorAlerts, TheBackwardPassMeetsLaterLayersFirst) {
  const auto at = [](int micro_batch, bool backward, int layer, HookPoint point) {
    return ReadingOf(
        NAN, {Period::kMicroBatches, micro_batch, backward, ProgressAt(layer, PlaceOf(point), backward)});
  };
  const std::vector causal = {at(0, true, 5, HookPoint::kInProjectionOutput),
                              at(0, true, 5, HookPoint::kInput),
                              at(0, true, 4, HookPoint::kOutput),
                              at(1, false, 4, HookPoint::kOutput),
                              at(1, false, 5, HookPoint::kInput),
                              ReadingOf(NAN, {Period::kReduced})};
  const StepAlerts alerts =
      AlertScanner().Scan(Merge({{causal.rbegin(), causal.rend()}}).summaries, Config());
  EXPECT_TRUE(std::ranges::equal(
      alerts[0], causal, {}, [](const Alert& alert) { return alert.reading.key; }, &Reading::key));
}

TEST(SummaryQueue, KeepsMoreResultsThanTheDeviceHoldsAndSharesRepeats) {
  constexpr int kTasks = 5000;
  Backend backend(DeviceKind::kCpu);
  std::vector<float> numbers(kTasks);
  std::iota(numbers.begin(), numbers.end(), 0);
  const Tensor all = backend.Upload(DType::kF32, kTasks, 1, numbers);
  SummaryQueue queue =
      SummaryQueue::Create(backend.device(), backend.stream(), backend.ops(), kTasks * kSummaryValues)
          .value();
  queue.BeginStep(0);
  std::vector<int64_t> places;
  for (int i = 0; i < kTasks; ++i) places.push_back(queue.Add({all.Rows(i, 1)}, false));
  EXPECT_EQ(queue.Add({all.Rows(kTasks - 3, 1)}, false), places[kTasks - 3]);
  queue.Drain();
  backend.stream().Synchronize();
  EXPECT_TRUE(std::ranges::equal(places, numbers, {}, [&](int64_t place) { return *queue.At(place); }));
}

class MonitorFolder : public testing::Test {
 protected:
  ~MonitorFolder() override { std::filesystem::remove_all(folder); }

  std::filesystem::path folder = testing::TempDir() + absl::StrCat("eagerpipe-monitor-", getpid());
};

TEST_F(MonitorFolder, RewindingMovesLaterRowsAsideAndDropsATornOne) {
  ASSERT_EQ(ErrorOf(WriteText(folder / "actv_1-10.csv", "h\n0,a,1,x\n0,a,2,x\n0,a,3,x\n0,a,")), "");
  ASSERT_EQ(ErrorOf(WriteText(folder / "actv_11-20.csv", "h\n0,a,11,x\n")), "");
  ASSERT_EQ(ErrorOf(WriteText(folder / "cc_1-10.csv", "h\n0,a,2,x\n0,a,3")), "");
  ASSERT_EQ(ErrorOf(WriteText(folder / "anomalies.jsonl", "{\"step\": 3, \"rule\": \"turbulence\"}\n")), "");
  ASSERT_EQ(ErrorOf(WriteText(folder / "first_anomaly.json", "{}")), "");
  ASSERT_EQ(ErrorOf(Records::Rewind(folder, 2)), "");
  EXPECT_EQ(ReadTextFile(folder / "actv_1-10.csv").value(), "h\n0,a,1,x\n0,a,2,x\n");
  EXPECT_EQ(ReadTextFile(folder / "undone/actv_1-10.csv").value(), "h\n0,a,3,x\n");
  EXPECT_EQ(ReadTextFile(folder / "cc_1-10.csv").value(), "h\n0,a,2,x\n");
  for (const char* name : {"actv_11-20.csv", "anomalies.jsonl", "first_anomaly.json"})
    EXPECT_FALSE(std::filesystem::exists(folder / name)) << name;
}

// Watches everything in two steps, with ranks as threads, and gives each file's rows without their place.
std::vector<std::string> WatchEverything(const Training& training, const std::filesystem::path& folder) {
  const RunSpec& spec = training.spec;
  const Layout layout = MakeLayout(spec, ClosestModel(DeviceInfo()), {}).value();
  OnRanks(spec.grid().size(), [&](Peers& peers) {
    CpuDevice device(1);
    Communicators communicators(spec, training.transport, peers, device);
    const auto trainer =
        Trainer::Create(spec, layout, training.options, communicators, peers, device).value();
    const Dataset tokens = Dataset::Open({.seq = spec.seq, .vocabulary = spec.model.vocabulary}).value();
    Monitor monitor(spec, layout, peers);
    absl::Status status = monitor.Start(*trainer, device, folder, 1);
    status.Update(monitor.Select(monitor
                                     .Read(R"({"all_xy": true, "monitor_mbs_grad": true, "mg_direction": true,
        "param_distribution": true, "mv_distribution": true, "ur_distribution": true, "ops": ["min", "norm"],
        "recording_l2_features": true, "cc_distribution": {"enable": true, "cc_pre_hook": true}})")
                                     .value()));
    std::vector<std::string> lines;
    for (int step = 1; step <= 2; ++step) {
      status.Update(
          tokens.Fill(step * spec.samples_per_step() + spec.FirstSampleOf(peers.rank()), trainer->batch()));
      monitor.BeforeStep(step);
      trainer->Step(step, training.learning_rate);
      trainer->FinishStep();
      status.Update(monitor.AfterStep(step, /*waits_for_files=*/false, lines));
    }
    status.Update(monitor.Finish(lines));
    EXPECT_EQ(ErrorOf(status), "");
    EXPECT_THAT(lines, testing::IsEmpty());
  });
  std::vector<std::string> rows;
  for (int kind = 0; kind <= static_cast<int>(Kind::kAttention); ++kind) {
    if (kind == static_cast<int>(Kind::kExchanged)) continue;
    const std::string text =
        ReadTextFile(folder / absl::StrCat(NamesOf(static_cast<Kind>(kind)).file, "_1-1000.csv")).value();
    for (const absl::string_view row : absl::StrSplit(text, '\n', absl::SkipEmpty()))
      rows.emplace_back(row.substr(1, row.find('"')));
  }
  return rows;
}

// Under ThreadSanitizer, this also shows that nothing is read while a sum or a transfer writes it.
TEST_F(MonitorFolder, NoReadingDependsOnThePipelinesLayout) {
  Training training;
  training.spec.model.tied_embeddings = true;
  SetKeys(training.spec.model, {{"num_hidden_layers", 2}});
  training.spec.micro_batches = training.spec.dp_size = 2;
  const std::vector<std::string> expected = WatchEverything(training, folder / "one stage");
  EXPECT_GT(expected.size(), 500);
  training.spec.pp_size = 2;
  training.spec.recompute = true;
  training.spec.schedule.name = "zb-v";
  EXPECT_EQ(WatchEverything(training, folder / "four"), expected);
}

TEST_F(MonitorFolder, MergedWeightJobsGiveAMatrixOneRowForTheirLastMicroBatch) {
  Training training;
  training.spec.deterministic = false;
  SetKeys(training.spec.model, {{"num_hidden_layers", 1}});
  training.spec.micro_batches = 2;
  // In step 1, by micro-batch.
  const auto norms_of = [&](const std::vector<std::string>& rows, const std::string& name) {
    std::map<std::string, double> norms;
    for (const std::string& row : rows) {
      const std::vector<std::string> cells = absl::StrSplit(row, ',');
      if (cells.size() == 7 && cells[1] == name && cells[2] == "1") norms[cells[3]] = std::stod(cells[5]);
    }
    return norms;
  };
  const std::vector<std::string> apart = WatchEverything(training, folder / "apart");
  Schedule schedule{.micro_batches = 2, .stage_rank = {0}, .jobs = {{}}, .weight_group = 2};
  for (const JobKind kind : {JobKind::kForward, JobKind::kInputGrad, JobKind::kWeightGrad})
    schedule.jobs[0].insert(schedule.jobs[0].end(), {{0, kind, 0}, {0, kind, 1}});
  training.spec.schedule = {.given = schedule};
  const std::vector<std::string> merged = WatchEverything(training, folder / "merged");
  const char* matrix = "model.layers.0.mlp.down_proj.weight";
  EXPECT_THAT(norms_of(merged, matrix),
              ElementsAre(testing::Pair("1", testing::DoubleNear(norms_of(apart, matrix).at("1"), 1e-5))));
  EXPECT_EQ(norms_of(merged, "model.norm.weight").size(), 2);
}

}  // namespace
}  // namespace eagerpipe::monitor
