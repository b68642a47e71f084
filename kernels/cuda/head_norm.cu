#include <algorithm>
#include <bit>

#include "kernels/cuda/cuda_kernels.h"
#include "kernels/cuda/pack.cuh"

namespace eagerpipe::cuda {
namespace {

// A group of `lanes` threads of one warp takes a head, a pack each. Heads are numbered through the whole
// tensor.
template <typename T>
struct HeadNormArguments {
  T* qkv;
  const T* weight;
  AttentionShape shape;
  float epsilon;
  int lanes;

  __device__ int HeadsPerToken() const { return shape.heads + 2 * shape.kv_heads; }
  __device__ int64_t Heads() const { return shape.tokens() * HeadsPerToken(); }
  __device__ int Offset() const { return static_cast<int>(threadIdx.x) % lanes * kPack; }

  // 0 for a query head, 1 for a key head, 2 for a value head.
  __device__ int KindOf(int64_t head) const {
    const auto index = static_cast<int>(head <= UINT32_MAX ? static_cast<unsigned>(head) % HeadsPerToken()
                                                           : head % HeadsPerToken());
    return index < shape.heads ? 0 : index < shape.heads + shape.kv_heads ? 1 : 2;
  }

  __device__ Pack Weight(int kind) const {
    return Load(weight + kind * shape.head_dim + Offset(), shape.head_dim - Offset());
  }

  // The mean over a head of a[i] * b[i].
  __device__ float MeanProduct(const Pack& a, const Pack& b) const {
    const unsigned group = (~0U >> (kWarp - lanes)) << (threadIdx.x % kWarp / lanes * lanes);
    float sum = 0;
#pragma unroll
    for (int i = 0; i < kPack; ++i) sum += a[i] * b[i];
    for (int distance = lanes / 2; distance > 0; distance /= 2) sum += __shfl_xor_sync(group, sum, distance);
    return sum / static_cast<float>(shape.head_dim);
  }
};

template <typename T>
HeadNormArguments<T> ArgumentsOf(const HeadNormTensors& norm, int lanes) {
  return {norm.qkv.As<T>(), norm.weight.As<T>(), norm.shape, norm.epsilon, lanes};
}

int LanesPerHead(const AttentionShape& shape) {
  return static_cast<int>(std::bit_ceil<unsigned>(CeilDiv(shape.head_dim, kPack)));
}

template <typename T>
__global__ void __launch_bounds__(kThreads) HeadNormKernel(T* out, const HeadNormArguments<T> args) {
  const int64_t head = GlobalThread() / args.lanes, at = head * args.shape.head_dim + args.Offset();
  if (head >= args.Heads()) return;
  const int available = args.shape.head_dim - args.Offset(), kind = args.KindOf(head);
  Pack x = Load(args.qkv + at, available);
  if (kind < 2) {
    const float inv_rms = rsqrtf(args.MeanProduct(x, x) + args.epsilon);
    const Pack weight = args.Weight(kind);
#pragma unroll
    for (int i = 0; i < kPack; ++i) x[i] = x[i] * inv_rms * weight[i];
  }
  Store(out + at, available, x);
}

// Each group leaves a row of `partial_dweight`.
template <typename T>
__global__ void __launch_bounds__(kThreads)
    HeadNormBackwardKernel(float* partial_dweight, const HeadNormArguments<T> args, const T* dout) {
  const int64_t group = GlobalThread() / args.lanes, groups = int64_t{gridDim.x} * kThreads / args.lanes;
  const int dim = args.shape.head_dim, available = dim - args.Offset();
  Pack dquery_weight = {}, dkey_weight = {};
  for (int64_t head = group; head < args.Heads(); head += groups) {
    const int64_t at = head * dim + args.Offset();
    const int kind = args.KindOf(head);
    const StoredPack<T> stored_x = LoadStored(args.qkv + at, available);
    Pack dy = Load(dout + at, available);
    if (kind < 2) {
      Pack x = Widen(stored_x), dweight;
      const Pack weight = args.Weight(kind);
      const float inv_rms = rsqrtf(args.MeanProduct(x, x) + args.epsilon);
#pragma unroll
      for (int i = 0; i < kPack; ++i) {
        x[i] *= inv_rms;
        dweight[i] = dy[i] * x[i];
        dy[i] *= weight[i];
      }
      if (kind == 0) dquery_weight += dweight;
      if (kind == 1) dkey_weight += dweight;
      const float along_x = args.MeanProduct(dy, x);
#pragma unroll
      for (int i = 0; i < kPack; ++i) dy[i] = inv_rms * (dy[i] - x[i] * along_x);
    }
    Store(args.qkv + at, available, dy);
  }
  float* row = partial_dweight + group * 2 * dim + args.Offset();
  Store(row, available, dquery_weight);
  Store(row + dim, available, dkey_weight);
}

}  // namespace

void HeadNorm(const Context& context, Tensor out, const HeadNormTensors& norm) {
  const int lanes = LanesPerHead(norm.shape);
  WithElementType(out, [&]<typename T>() {
    HeadNormKernel<<<BlocksFor(out.size() / norm.shape.head_dim * lanes), kThreads, 0, context.stream>>>(
        out.As<T>(), ArgumentsOf<T>(norm, lanes));
  });
}

void HeadNormBackward(const Context& context, const HeadNormTensors& norm, Tensor dout, Tensor dweight,
                      bool accumulate) {
  constexpr unsigned kMaxBlocks = 512;  // 8 MiB of partial sums at most
  const int lanes = LanesPerHead(norm.shape);
  const unsigned blocks = std::min(BlocksFor(dout.size() / norm.shape.head_dim * lanes), kMaxBlocks);
  auto* partial = context.workspace.As<float>();
  WithElementType(dout, [&]<typename T>() {
    HeadNormBackwardKernel<<<blocks, kThreads, 0, context.stream>>>(partial, ArgumentsOf<T>(norm, lanes),
                                                                    dout.As<T>());
  });
  SumPartialRows(context, {dweight}, partial, static_cast<int>(blocks) * kThreads / lanes, accumulate);
}

}  // namespace eagerpipe::cuda
