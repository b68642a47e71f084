// Times each operation at a model's sizes: kernel_benchmark [PRESET [MICRO_BATCH_SIZE [SEQ]]].
// Compare GB/s with the "copy" row, which is what the memory can do.

#include <benchmark/benchmark.h>

#include <string>

#include "kernels/device/gpu.h"
#include "models/families/registry.h"
#include "models/layers/work.h"
#include "runtime/base/status.h"
#include "tests/support/op_cases.h"

namespace eagerpipe {
namespace {

void TimeOp(benchmark::State& state, const OpCase& op, DeviceKind kind) {
  constexpr double kBytesPastTheCache = 400e6;
  Backend backend(kind);
  // Several sets of tensors take turns, so that none is found in the cache.
  std::vector<PreparedOp> sets = {
      op.prepare(backend, kind == DeviceKind::kCuda ? DType::kBF16 : DType::kF32)};
  while (sets[0].bytes > 0 && static_cast<double>(sets.size()) * sets[0].bytes < kBytesPastTheCache &&
         sets.size() < 32) {
    sets.push_back(op.prepare(backend, kind == DeviceKind::kCuda ? DType::kBF16 : DType::kF32));
  }
  backend.ops().SetTuning(true);
  sets[0].run();
  backend.ops().SetTuning(false);

  const int calls = kind == DeviceKind::kCuda ? 32 : 1;
  const auto start = backend.device().CreateEvent(), end = backend.device().CreateEvent();
  for ([[maybe_unused]] auto iteration : state) {
    backend.stream().Record(*start);
    for (int call = 0; call < calls; ++call) sets[call % sets.size()].run();
    backend.stream().Record(*end);
    backend.stream().Synchronize();
    state.SetIterationTime(end->MillisecondsSince(*start) / 1e3 / calls);
  }
  const bool moves_memory = sets[0].bytes > 0;
  state.counters[moves_memory ? "bytes" : "flops"] = {moves_memory ? sets[0].bytes : sets[0].flops,
                                                      benchmark::Counter::kIsIterationInvariantRate};
}

}  // namespace
}  // namespace eagerpipe

int main(int argc, char** argv) {
  using namespace eagerpipe;
  benchmark::Initialize(&argc, argv);
  const std::optional<ModelConfig> model = FindPreset(argc > 1 ? argv[1] : "llama-1b");
  if (!model) Die("the first argument is not a preset");
  const AttentionShape shape =
      AttentionShapeOf(std::get<AttentionSpec>(model->SpecOf(1)),
                       {argc > 2 ? std::stoi(argv[2]) : 4, argc > 3 ? std::stoi(argv[3]) : 2048});
  const DeviceKind kind = CountGpus().value() > 0 ? DeviceKind::kCuda : DeviceKind::kCpu;
  const LayerSpec& last_mlp = model->SpecOf(model->layers() - 2);
  const auto* moe = std::get_if<MoeSpec>(&last_mlp);
  const OpSizes sizes{shape, model->hidden,
                      (moe != nullptr ? moe->expert : std::get<MlpSpec>(last_mlp)).width, model->vocabulary};
  std::vector<OpCase> cases = OpCases(sizes);
  if (moe != nullptr)
    std::ranges::move(ExpertOpCases({shape.tokens(), sizes.hidden, sizes.ffn, moe->router.shape}),
                      std::back_inserter(cases));
  if (kind == DeviceKind::kCuda) std::ranges::move(Fp8OpCases(sizes), std::back_inserter(cases));
  for (const OpCase& op : cases) {
    benchmark::RegisterBenchmark(op.name.c_str(), TimeOp, op, kind)
        ->UseManualTime()
        ->Iterations(3)
        ->Unit(benchmark::kMicrosecond);
  }
  benchmark::RunSpecifiedBenchmarks();
}
