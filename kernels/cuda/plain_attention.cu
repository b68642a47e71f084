#include <cfloat>

#include "kernels/cuda/cuda_kernels.h"
#include "kernels/cuda/pack.cuh"

namespace eagerpipe::cuda {
namespace {

// A warp works on one head of one token; each lane holds a pack of it.
static_assert(kWarp * kPack == kMaxHeadDim);

__device__ float WarpDot(const Pack& a, const Pack& b) {
  float sum = 0;
#pragma unroll
  for (int i = 0; i < kPack; ++i) sum += a[i] * b[i];
  for (int distance = kWarp / 2; distance > 0; distance /= 2) sum += __shfl_xor_sync(~0U, sum, distance);
  return sum;
}

__device__ void AddScaled(Pack& sum, float factor, const Pack& pack) {
#pragma unroll
  for (int i = 0; i < kPack; ++i) sum[i] += factor * pack[i];
}

// A warp's view of one sequence in a tensor whose rows are tokens.
template <typename T>
struct SequenceHeads {
  __device__ SequenceHeads(T* tensor, int64_t row_width, const AttentionShape& shape, int sequence)
      : width(row_width),
        head_dim(shape.head_dim),
        offset(static_cast<int>(threadIdx.x) % kWarp * kPack),
        start(tensor + int64_t{sequence} * shape.seq * width + offset) {}

  __device__ T* At(int position, int head) const { return start + position * width + head * head_dim; }
  __device__ Pack Read(int position, int head) const { return Load(At(position, head), head_dim - offset); }
  __device__ void Write(int position, int head, const Pack& pack) const {
    Store(At(position, head), head_dim - offset, pack);
  }

  int64_t width;
  int head_dim, offset;
  T* start;
};

// Warps are numbered by sequence, then head, then position, like `log_sum_exp`.
struct WarpTask {
  __device__ WarpTask(const AttentionShape& shape, int heads)
      : index(GlobalThread() / kWarp),
        sequence(static_cast<int>(index / shape.seq / heads)),
        head(static_cast<int>(index / shape.seq % heads)),
        position(static_cast<int>(index % shape.seq)) {}

  int64_t index;
  int sequence, head, position;
};

template <typename T>
struct PlainArguments {
  T *qkv, *out, *dqkv, *dout;
  float *log_sum_exp, *out_dot_dout;
  const int32_t* positions;
  AttentionShape shape;

  __device__ int FirstKey(int sequence, int query) const {
    return positions == nullptr ? 0 : query - positions[int64_t{sequence} * shape.seq + query];
  }
  __device__ float Score(const Pack& q, const Pack& k) const { return shape.scale() * WarpDot(q, k); }
  __device__ float Weight(const Pack& q, const Pack& k, int64_t row) const {
    return expf(Score(q, k) - log_sum_exp[row]);
  }
  __device__ int KeyHead(int head) const { return shape.heads + head / (shape.heads / shape.kv_heads); }
};

template <typename T>
__global__ void __launch_bounds__(kThreads) PlainForwardKernel(const PlainArguments<T> args) {
  const AttentionShape& shape = args.shape;
  const WarpTask task(shape, shape.heads);
  if (task.sequence >= shape.batch) return;
  const SequenceHeads qkv(args.qkv, shape.qkv_width(), shape, task.sequence);
  const int key_head = args.KeyHead(task.head);
  const Pack q = qkv.Read(task.position, task.head);
  const auto score = [&](int key) { return args.Score(q, qkv.Read(key, key_head)); };

  float largest = -FLT_MAX, sum = 0;
  for (int key = args.FirstKey(task.sequence, task.position); key <= task.position; ++key)
    largest = fmaxf(largest, score(key));
  Pack weighted = {}, out = {};
  for (int key = args.FirstKey(task.sequence, task.position); key <= task.position; ++key) {
    const float weight = expf(score(key) - largest);
    sum += weight;
    AddScaled(weighted, weight, qkv.Read(key, key_head + shape.kv_heads));
  }
  AddScaled(out, 1 / sum, weighted);
  SequenceHeads(args.out, shape.query_width(), shape, task.sequence).Write(task.position, task.head, out);
  if (threadIdx.x % kWarp == 0) args.log_sum_exp[task.index] = largest + logf(sum);
}

template <typename T>
__global__ void __launch_bounds__(kThreads) PlainQueryGradientKernel(const PlainArguments<T> args) {
  const AttentionShape& shape = args.shape;
  const WarpTask task(shape, shape.heads);
  if (task.sequence >= shape.batch) return;
  const SequenceHeads qkv(args.qkv, shape.qkv_width(), shape, task.sequence);
  const auto read_query_head = [&](T* tensor) {
    return SequenceHeads(tensor, shape.query_width(), shape, task.sequence).Read(task.position, task.head);
  };
  const int key_head = args.KeyHead(task.head);
  const Pack q = qkv.Read(task.position, task.head), dout = read_query_head(args.dout);
  const float mean = WarpDot(read_query_head(args.out), dout);
  if (threadIdx.x % kWarp == 0) args.out_dot_dout[task.index] = mean;

  Pack dq = {};
  for (int key = args.FirstKey(task.sequence, task.position); key <= task.position; ++key) {
    const Pack k = qkv.Read(key, key_head), v = qkv.Read(key, key_head + shape.kv_heads);
    const float weight = args.Weight(q, k, task.index);
    AddScaled(dq, shape.scale() * weight * (WarpDot(dout, v) - mean), k);
  }
  SequenceHeads(args.dqkv, shape.qkv_width(), shape, task.sequence).Write(task.position, task.head, dq);
}

template <typename T>
__global__ void __launch_bounds__(kThreads) PlainKeyValueGradientKernel(const PlainArguments<T> args) {
  const AttentionShape& shape = args.shape;
  const WarpTask task(shape, shape.kv_heads);
  if (task.sequence >= shape.batch) return;
  const SequenceHeads qkv(args.qkv, shape.qkv_width(), shape, task.sequence);
  const SequenceHeads douts(args.dout, shape.query_width(), shape, task.sequence);
  const int key_head = shape.heads + task.head, value_head = key_head + shape.kv_heads;
  const int group = shape.heads / shape.kv_heads;
  const Pack k = qkv.Read(task.position, key_head), v = qkv.Read(task.position, value_head);

  Pack dk = {}, dv = {};
  for (int head = task.head * group; head < (task.head + 1) * group; ++head) {
    for (int query = task.position; query < shape.seq && args.FirstKey(task.sequence, query) <= task.position;
         ++query) {
      const int64_t index = (int64_t{task.sequence} * shape.heads + head) * shape.seq + query;
      const Pack q = qkv.Read(query, head), dout = douts.Read(query, head);
      const float weight = args.Weight(q, k, index);
      AddScaled(dv, weight, dout);
      AddScaled(dk, shape.scale() * weight * (WarpDot(dout, v) - args.out_dot_dout[index]), q);
    }
  }
  const SequenceHeads dqkv(args.dqkv, shape.qkv_width(), shape, task.sequence);
  dqkv.Write(task.position, key_head, dk);
  dqkv.Write(task.position, value_head, dv);
}

}  // namespace

void PlainAttention(const Context& context, const AttentionTensors& tensors, const AttentionShape& shape) {
  WithElementType(tensors.qkv, [&]<typename T>() {
    PlainForwardKernel<T><<<BlocksFor(shape.tokens() * shape.heads * kWarp), kThreads, 0, context.stream>>>(
        {tensors.qkv.As<T>(), tensors.out.As<T>(), nullptr, nullptr, tensors.log_sum_exp.As<float>(), nullptr,
         tensors.positions.As<int32_t>(), shape});
  });
}

void PlainAttentionBackward(const Context& context, Tensor dqkv, Tensor dout, const AttentionTensors& tensors,
                            const AttentionShape& shape) {
  WithElementType(dqkv, [&]<typename T>() {
    const PlainArguments<T> args{tensors.qkv.As<T>(),
                                 tensors.out.As<T>(),
                                 dqkv.As<T>(),
                                 dout.As<T>(),
                                 tensors.log_sum_exp.As<float>(),
                                 context.workspace.As<float>(),
                                 tensors.positions.As<int32_t>(),
                                 shape};
    const int64_t threads_per_head = shape.tokens() * kWarp;
    PlainQueryGradientKernel<<<BlocksFor(threads_per_head * shape.heads), kThreads, 0, context.stream>>>(
        args);
    PlainKeyValueGradientKernel<<<BlocksFor(threads_per_head * shape.kv_heads), kThreads, 0,
                                  context.stream>>>(args);
  });
}

}  // namespace eagerpipe::cuda
