#include <algorithm>

#include "kernels/cuda/common/elementwise.cuh"
#include "kernels/cuda/common/reduce.cuh"

namespace eagerpipe::cuda {
namespace {

__global__ void __launch_bounds__(kThreads)
    SumInOrderKernel(double* sum, const double* values, int64_t count, bool accumulate) {
  double mine = 0;
  for (int64_t i = threadIdx.x; i < count; i += kThreads) mine += values[i];
  const double total = BlockSum<kThreads>(mine);
  if (threadIdx.x == 0) *sum = accumulate ? *sum + total : total;
}

__global__ void __launch_bounds__(kThreads) SumSquaresKernel(double* partial, const float* x, int64_t count) {
  double mine = 0;
  const int64_t stride = int64_t{gridDim.x} * kThreads * kPack;
  for (int64_t at = GlobalThread() * kPack; at < count; at += stride) {
    const Pack pack = Load(x + at, count - at);
    float squares = 0;
#pragma unroll
    for (int i = 0; i < kPack; ++i) squares += pack[i] * pack[i];
    mine += squares;
  }
  const double total = BlockSum<kThreads>(mine);
  if (threadIdx.x == 0) partial[blockIdx.x] = total;
}

struct AdamPack {
  __nv_bfloat16* weight;  // null when the master weights are the working ones
  float *master, *momentum, *variance;
  const float* grad;
  AdamStep step;

  __device__ void operator()(int64_t at, int64_t available) const {
    const Pack g = Load(grad + at, available);
    Pack w = Load(master + at, available), m = Load(momentum + at, available),
         v = Load(variance + at, available);
#pragma unroll
    for (int i = 0; i < kPack; ++i) AdamUpdate(step, g[i], w[i], m[i], v[i]);
    Store(master + at, available, w);
    Store(momentum + at, available, m);
    Store(variance + at, available, v);
    if (weight != nullptr) Store(weight + at, available, w);
  }
};

template <typename T>
struct AddPack {
  T* to;
  const T* from;

  __device__ void operator()(int64_t at, int64_t available) const {
    Pack sum = Load(to + at, available);
    sum += Load(from + at, available);
    Store(to + at, available, sum);
  }
};

template <typename T>
struct ScalePack {
  T* to;
  const T* from;
  float factor;

  __device__ void operator()(int64_t at, int64_t available) const {
    Pack pack = Load(from + at, available);
    pack.Scale(factor);
    Store(to + at, available, pack);
  }
};

template <typename T>
struct SpreadItem {
  T* full;
  const T* compact;
  BlockDiagonal layout;

  __device__ void operator()(int64_t row, int col) const {
    const int64_t from = layout.CompactIndex(row, col);
    full[row * layout.blocks * layout.block_cols + col] = from < 0 ? T(0.0F) : compact[from];
  }
};

struct GatherItem {
  float* compact;
  const float* full;
  BlockDiagonal layout;
  bool accumulate;

  __device__ void operator()(int64_t row, int col) const {
    const int64_t to = layout.CompactIndex(row, col);
    if (to >= 0)
      compact[to] = (accumulate ? compact[to] : 0) + full[row * layout.blocks * layout.block_cols + col];
  }
};

template <typename T>
struct ConvertPack {
  T* to;
  const float* from;

  __device__ void operator()(int64_t at, int64_t available) const {
    Store(to + at, available, Load(from + at, available));
  }
};

template <typename T>
struct NormalPack {
  T* out;
  uint64_t seed;
  float mean, stddev;
  Numbering numbering;
  int64_t cols;

  __device__ void operator()(int64_t at, int64_t available) const {
    Pack pack;
#pragma unroll
    for (int i = 0; i < kPack; ++i)
      pack[i] = mean + stddev * StandardNormal(seed, numbering.Of(at + i, cols));
    Store(out + at, available, pack);
  }
};

}  // namespace

void SumInOrder(const Context& context, Tensor sum, const double* values, int64_t count, bool accumulate) {
  SumInOrderKernel<<<1, kThreads, 0, context.stream>>>(sum.As<double>(), values, count, accumulate);
}

void SumSquares(const Context& context, Tensor sum, Tensor x) {
  constexpr unsigned kMaxBlocks = 4096;  // not taken from the device, so that every GPU sums in one order
  const unsigned blocks = std::min(BlocksFor(CeilDiv(x.size(), kPack)), kMaxBlocks);
  auto* partial = context.workspace.As<double>();
  SumSquaresKernel<<<blocks, kThreads, 0, context.stream>>>(partial, x.As<float>(), x.size());
  SumInOrder(context, sum, partial, blocks, /*accumulate=*/false);
}

void AdamW(const Context& context, const AdamTensors& tensors, const AdamStep& step) {
  auto* weight = tensors.weight.dtype == DType::kBF16 ? tensors.weight.As<__nv_bfloat16>() : nullptr;
  ForEachPack(context, tensors.master.size(),
              AdamPack{weight, tensors.master.As<float>(), tensors.momentum.As<float>(),
                       tensors.variance.As<float>(), tensors.grad.As<float>(), step});
}

void Add(const Context& context, Tensor to, Tensor from) {
  WithElementType(
      to, [&]<typename T>() { ForEachPack(context, to.size(), AddPack<T>{to.As<T>(), from.As<T>()}); });
}

void Scale(const Context& context, Tensor to, Tensor from, float factor) {
  WithElementType(to, [&]<typename T>() {
    ForEachPack(context, to.size(), ScalePack<T>{to.As<T>(), from.As<T>(), factor});
  });
}

void SpreadBlocks(const Context& context, Tensor full, Tensor compact, const BlockDiagonal& layout) {
  WithElementType(full, [&]<typename T>() {
    ForEachItem(context, full.rows, full.cols, SpreadItem<T>{full.As<T>(), compact.As<T>(), layout});
  });
}

void GatherBlocks(const Context& context, Tensor compact, Tensor full, const BlockDiagonal& layout,
                  bool accumulate) {
  ForEachItem(context, full.rows, full.cols,
              GatherItem{compact.As<float>(), full.As<float>(), layout, accumulate});
}

void Convert(const Context& context, Tensor to, Tensor from) {
  WithElementType(to, [&]<typename T>() {
    ForEachPack(context, to.size(), ConvertPack<T>{to.As<T>(), from.As<float>()});
  });
}

void FillNormal(const Context& context, Tensor out, uint64_t seed, float mean, float stddev,
                Numbering numbering) {
  WithElementType(out, [&]<typename T>() {
    ForEachPack(context, out.size(), NormalPack<T>{out.As<T>(), seed, mean, stddev, numbering, out.cols});
  });
}

}  // namespace eagerpipe::cuda
