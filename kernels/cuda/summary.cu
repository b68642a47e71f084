#include <algorithm>

#include "kernels/cuda/common/pack.cuh"
#include "kernels/cuda/common/reduce.cuh"
#include "kernels/cuda/cuda_kernels.h"
#include "kernels/cuda/workspace_limits.h"

namespace eagerpipe::cuda {
namespace {

constexpr int kMostTasks = 48;      // of one launch, whose arguments are limited to 4 KiB
constexpr int kMostBlocks = 1024;   // of one task; not taken from the device, so every GPU sums in one order
constexpr int kPacksAtOnce = 2;     // that a thread asks for before it uses one
constexpr int kPacksInAThread = 8;  // at least, so that a block's final reduction costs little

struct DeviceTask {
  const void* x;
  const float* y;
  double* out;
  int64_t size, cols, padding;
  SummaryFormula formula;
  int first_block, blocks;
  bool is_bf16, has_bins;
};

struct TaskList {
  DeviceTask tasks[kMostTasks];
  float zero_below;
};

struct BlockResult {
  Summary summary;
  unsigned bins[kSummaryBins];
};

static_assert(sizeof(TaskList) + sizeof(BlockResult*) <= 4096);
static_assert(kMostBlocks * sizeof(BlockResult) <= kSummaryWorkspaceBytes);
static_assert(kMostTasks * kSummaryWorkspaceBytes <= kMatmulWorkspaceBytes);

// How many elements count, from the start of a pack on. It may be negative.
__device__ int64_t Available(const DeviceTask& task, int64_t at) {
  return task.padding == 0 || at >= task.size ? task.size - at : task.cols - task.padding - at % task.cols;
}

// Any formula, and any numbers: every element goes through FP64, which most GPUs are slow at.
template <typename T>
__device__ void AddElements(const DeviceTask& task, int64_t at, float zero_below, Summary& summary,
                            unsigned* bins) {
  const int64_t end = at + min(Available(task, at), int64_t{kPack});
#pragma unroll 1
  for (int64_t i = at; i < end; ++i) {
    float value = 0;
    if (!task.formula.Apply(float(static_cast<const T*>(task.x)[i]), task.y == nullptr ? 0 : task.y[i],
                            value))
      continue;
    summary.Add(value, zero_below);
    if (task.has_bins) atomicAdd(&bins[BinOf(value)], 1);
  }
}

// Whole packs of ordinary numbers, each summed in FP32.
struct PackTotals {
  float low = INFINITY, high = -INFINITY;
  double sum = 0, squares = 0;
  int packs = 0, zeros = 0;

  // Leaves out a pack that holds a NaN, or whose squares leave FP32's range.
  __device__ bool TryAdd(const Pack& pack, float zero_below) {
    float pack_low = pack[0], pack_high = pack[0], pack_sum = 0, pack_squares = 0;
    int pack_zeros = 0;
#pragma unroll
    for (int i = 0; i < kPack; ++i) {
      pack_low = fminf(pack_low, pack[i]);
      pack_high = fmaxf(pack_high, pack[i]);
      pack_sum += pack[i];
      pack_squares += pack[i] * pack[i];
      pack_zeros += static_cast<int>(fabsf(pack[i]) < zero_below);
    }
    const bool is_zero = pack_low == 0 && pack_high == 0;
    if (!(pack_squares < 1e36F && (pack_squares > 1e-30F || is_zero))) return false;
    low = fminf(low, pack_low);
    high = fmaxf(high, pack_high);
    sum += pack_sum;
    squares += pack_squares;
    ++packs;
    zeros += pack_zeros;
    return true;
  }
};

template <typename T>
__device__ Summary SummarizeThreadsPacks(const DeviceTask& task, float zero_below, unsigned* bins) {
  const bool is_plain = task.formula.kind == SummaryFormula::kFirst && !task.has_bins;
  const int64_t stride = int64_t{task.blocks} * kThreads * kPack;
  const int64_t first = (int64_t{blockIdx.x - task.first_block} * kThreads + threadIdx.x) * kPack;
  Summary summary = Summary::OfNothing();
  PackTotals totals;
  for (int64_t at = first; at < task.size; at += kPacksAtOnce * stride) {
    StoredPack<T> packs[kPacksAtOnce];
    bool loaded[kPacksAtOnce];
#pragma unroll
    for (int i = 0; i < kPacksAtOnce; ++i) {
      loaded[i] = is_plain && Available(task, at + i * stride) >= kPack;
      if (loaded[i]) packs[i] = LoadStored(static_cast<const T*>(task.x) + at + i * stride, kPack);
    }
#pragma unroll
    for (int i = 0; i < kPacksAtOnce; ++i) {
      if (!loaded[i] || !totals.TryAdd(Widen(packs[i]), zero_below))
        AddElements<T>(task, at + i * stride, zero_below, summary, bins);
    }
  }
  summary.Merge({totals.low, totals.high, totals.sum, totals.squares,
                 static_cast<double>(totals.packs) * kPack, static_cast<double>(totals.zeros), 0});
  return summary;
}

__device__ Summary MergeInBlock(const Summary& mine) {
  return BlockAllReduce<kThreads>(mine, [](Summary a, const Summary& b) {
    a.Merge(b);
    return a;
  });
}

// One kernel for all types and formulas, so that one launch takes any mix of them.
__global__ void __launch_bounds__(kThreads)
    SummarizeBlocksKernel(BlockResult* results, const __grid_constant__ TaskList list) {
  __shared__ unsigned bins[kSummaryBins];
  int index = 0;
  while (static_cast<int>(blockIdx.x) >= list.tasks[index].first_block + list.tasks[index].blocks) ++index;
  const DeviceTask& task = list.tasks[index];
  if (threadIdx.x < kSummaryBins) bins[threadIdx.x] = 0;
  __syncthreads();
  const Summary summary =
      MergeInBlock(task.is_bf16 ? SummarizeThreadsPacks<__nv_bfloat16>(task, list.zero_below, bins)
                                : SummarizeThreadsPacks<float>(task, list.zero_below, bins));
  // The merge ends in a barrier, so the bins are complete.
  if (threadIdx.x == 0) results[blockIdx.x].summary = summary;
  if (task.has_bins && threadIdx.x < kSummaryBins) results[blockIdx.x].bins[threadIdx.x] = bins[threadIdx.x];
}

// A block for each task.
__global__ void __launch_bounds__(kThreads)
    MergeBlocksKernel(const BlockResult* all_results, const __grid_constant__ TaskList list) {
  const DeviceTask& task = list.tasks[blockIdx.x];
  const BlockResult* results = all_results + task.first_block;
  Summary mine = Summary::OfNothing();
  for (int block = threadIdx.x; block < task.blocks; block += kThreads) mine.Merge(results[block].summary);
  const Summary whole = MergeInBlock(mine);
  if (threadIdx.x == 0) *reinterpret_cast<Summary*>(task.out) = whole;
  if (!task.has_bins || threadIdx.x >= kSummaryBins) return;
  int64_t count = 0;
  for (int block = 0; block < task.blocks; ++block) count += results[block].bins[threadIdx.x];
  task.out[kSummaryValues + threadIdx.x] = static_cast<double>(count);
}

}  // namespace

void Summarize(const Context& context, const std::vector<SummaryTask>& tasks, float zero_below) {
  for (size_t first = 0; first < tasks.size(); first += kMostTasks) {
    const int count = static_cast<int>(std::min<size_t>(kMostTasks, tasks.size() - first));
    TaskList list{.zero_below = zero_below};
    int all_blocks = 0;
    for (int i = 0; i < count; ++i) {
      const SummaryTask& task = tasks[first + i];
      const auto blocks = static_cast<int>(
          std::clamp<int64_t>(CeilDiv(task.x.size(), kThreads * kPack * kPacksInAThread), 1, kMostBlocks));
      list.tasks[i] = {.x = task.x.data,
                       .y = task.y.As<float>(),
                       .out = task.out.As<double>(),
                       .size = task.x.size(),
                       .cols = task.x.cols,
                       .padding = task.padding,
                       .formula = task.formula,
                       .first_block = all_blocks,
                       .blocks = blocks,
                       .is_bf16 = task.x.dtype == DType::kBF16,
                       .has_bins = task.has_bins()};
      all_blocks += blocks;
    }
    auto* results = context.workspace.As<BlockResult>();
    SummarizeBlocksKernel<<<all_blocks, kThreads, 0, context.stream>>>(results, list);
    MergeBlocksKernel<<<count, kThreads, 0, context.stream>>>(results, list);
  }
}

}  // namespace eagerpipe::cuda
