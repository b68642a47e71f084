#include <algorithm>

#include "kernels/cuda/common/head_lanes.cuh"
#include "kernels/cuda/cuda_kernels.h"

namespace eagerpipe::cuda {
namespace {

// Heads are numbered through the whole tensor.
template <typename T>
struct HeadNormArguments {
  T* qkv;
  const T* weight;
  AttentionShape shape;
  float epsilon, weight_offset;
  HeadLanes lanes;

  __device__ int HeadsPerToken() const { return shape.heads + 2 * shape.kv_heads; }
  __device__ int64_t Heads() const { return shape.tokens() * HeadsPerToken(); }
  __device__ int Offset() const { return lanes.Offset(); }

  // 0 for a query head, 1 for a key head, 2 for a value head.
  __device__ int KindOf(int64_t head) const {
    const auto index = static_cast<int>(head <= UINT32_MAX ? static_cast<unsigned>(head) % HeadsPerToken()
                                                           : head % HeadsPerToken());
    return index < shape.heads ? 0 : index < shape.heads + shape.kv_heads ? 1 : 2;
  }

  __device__ Pack Weight(int kind) const {
    Pack pack = Load(weight + kind * shape.head_dim + Offset(), shape.head_dim - Offset());
#pragma unroll
    for (int i = 0; i < kPack; ++i) pack[i] += weight_offset;
    return pack;
  }

  // The mean over a head of a[i] * b[i].
  __device__ float MeanProduct(const Pack& a, const Pack& b) const {
    return lanes.Dot(a, b) / static_cast<float>(shape.head_dim);
  }
};

template <typename T>
HeadNormArguments<T> ArgumentsOf(const HeadNormTensors& norm) {
  return {norm.qkv.As<T>(), norm.weight.As<T>(), norm.shape,
          norm.epsilon,     norm.weight_offset,  HeadLanes(norm.shape)};
}

template <typename T>
__global__ void __launch_bounds__(kThreads) HeadNormKernel(T* out, const HeadNormArguments<T> args) {
  const int64_t head = GlobalThread() / args.lanes.count, at = head * args.shape.head_dim + args.Offset();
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
  const int64_t group = GlobalThread() / args.lanes.count,
                groups = int64_t{gridDim.x} * kThreads / args.lanes.count;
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
  const int lanes = HeadLanes(norm.shape).count;
  WithElementType(out, [&]<typename T>() {
    HeadNormKernel<<<BlocksFor(out.size() / norm.shape.head_dim * lanes), kThreads, 0, context.stream>>>(
        out.As<T>(), ArgumentsOf<T>(norm));
  });
}

void HeadNormBackward(const Context& context, const HeadNormTensors& norm, Tensor dout, Tensor dweight,
                      bool accumulate) {
  constexpr unsigned kMaxBlocks = 512;  // 8 MiB of partial sums at most
  const int lanes = HeadLanes(norm.shape).count;
  const unsigned blocks = std::min(BlocksFor(dout.size() / norm.shape.head_dim * lanes), kMaxBlocks);
  auto* partial = context.workspace.As<float>();
  WithElementType(dout, [&]<typename T>() {
    HeadNormBackwardKernel<<<blocks, kThreads, 0, context.stream>>>(partial, ArgumentsOf<T>(norm),
                                                                    dout.As<T>());
  });
  SumPartialRows(context, {dweight}, partial, static_cast<int>(blocks) * kThreads / lanes, accumulate);
}

}  // namespace eagerpipe::cuda
