#include <algorithm>
#include <cfloat>

#include "kernels/cuda/common/head_lanes.cuh"
#include "kernels/cuda/cuda_kernels.h"

namespace eagerpipe::cuda {
namespace {

// A lane's view of one sequence in a tensor whose rows are tokens.
template <typename T>
struct SequenceHeads {
  __device__ T* At(int position, int head) const { return start + position * width + head * head_dim; }
  __device__ Pack Read(int position, int head) const { return Load(At(position, head), head_dim - offset); }
  __device__ void Write(int position, int head, const Pack& pack) const {
    Store(At(position, head), head_dim - offset, pack);
  }

  T* start;
  int64_t width;
  int head_dim, offset;
};

// One head of one listed token, which a group of `HeadLanes` works on.
struct Task {
  int entry;  // in the list
  int sequence, position, head;
};

template <typename T>
struct PlainArguments {
  T *qkv, *out, *dqkv, *dout;
  float *log_sum_exp, *out_dot_dout;
  const int32_t* positions;
  AttentionShape shape;
  TokenList list;
  HeadLanes lanes{shape};

  __device__ SequenceHeads<T> Heads(T* tensor, int64_t width, int sequence) const {
    return {tensor + int64_t{sequence} * shape.seq * width + lanes.Offset(), width, shape.head_dim,
            lanes.Offset()};
  }

  __device__ int BeginEntry() const { return list.tokens == nullptr ? 0 : list.range[0]; }
  __device__ int EndEntry() const {
    return list.tokens == nullptr ? static_cast<int>(shape.tokens()) : list.range[1];
  }
  __device__ int TokenAt(int entry) const { return list.tokens == nullptr ? entry : list.tokens[entry]; }

  // Calls `body(task)` on this group's share of the listed tokens times `heads`.
  template <typename Body>
  __device__ void ForEachTask(int heads, Body body) const {
    const int begin = BeginEntry(), count = EndEntry() - begin;
    const int64_t groups = int64_t{gridDim.x} * kThreads / lanes.count;
    for (int64_t index = GlobalThread() / lanes.count; index < int64_t{count} * heads; index += groups) {
      const int entry = begin + static_cast<int>(index % count), token = TokenAt(entry);
      body(Task{entry, token / shape.seq, token % shape.seq, static_cast<int>(index / count)});
    }
  }

  // In `log_sum_exp` and `out_dot_dout`.
  __device__ int64_t Row(int sequence, int head, int position) const {
    return (int64_t{sequence} * shape.heads + head) * shape.seq + position;
  }
  __device__ int FirstKey(int sequence, int query) const {
    return shape.FirstKey(query,
                          positions == nullptr ? query : positions[int64_t{sequence} * shape.seq + query]);
  }
  __device__ float Score(const Pack& q, const Pack& k) const { return shape.scale() * lanes.Dot(q, k); }
  __device__ float Weight(const Pack& q, const Pack& k, int64_t row) const {
    return expf(Score(q, k) - log_sum_exp[row]);
  }
  __device__ int KeyHead(int head) const { return shape.heads + head / (shape.heads / shape.kv_heads); }
};

template <typename T>
__global__ void __launch_bounds__(kThreads) PlainForwardKernel(const PlainArguments<T> args) {
  const AttentionShape& shape = args.shape;
  args.ForEachTask(shape.heads, [&](const Task& task) {
    const auto qkv = args.Heads(args.qkv, shape.qkv_width(), task.sequence);
    const int key_head = args.KeyHead(task.head), first_key = args.FirstKey(task.sequence, task.position);
    const Pack q = qkv.Read(task.position, task.head);

    // One pass over the keys: the sums so far are scaled down whenever a larger score comes.
    float largest = -FLT_MAX, sum = 0;
    Pack weighted = {}, out = {};
    for (int key = first_key; key <= task.position; ++key) {
      const float score = args.Score(q, qkv.Read(key, key_head)), next_largest = fmaxf(largest, score);
      const float decay = expf(largest - next_largest), weight = expf(score - next_largest);
      const Pack v = qkv.Read(key, key_head + shape.kv_heads);
#pragma unroll
      for (int i = 0; i < kPack; ++i) weighted[i] = weighted[i] * decay + weight * v[i];
      sum = sum * decay + weight;
      largest = next_largest;
    }
    out.AddScaled(1 / sum, weighted);
    args.Heads(args.out, shape.query_width(), task.sequence).Write(task.position, task.head, out);
    if (args.lanes.Offset() == 0)
      args.log_sum_exp[args.Row(task.sequence, task.head, task.position)] = largest + logf(sum);
  });
}

template <typename T>
__global__ void __launch_bounds__(kThreads) PlainQueryGradientKernel(const PlainArguments<T> args) {
  const AttentionShape& shape = args.shape;
  args.ForEachTask(shape.heads, [&](const Task& task) {
    const auto qkv = args.Heads(args.qkv, shape.qkv_width(), task.sequence);
    const auto read_query_head = [&](T* tensor) {
      return args.Heads(tensor, shape.query_width(), task.sequence).Read(task.position, task.head);
    };
    const int key_head = args.KeyHead(task.head);
    const int64_t row = args.Row(task.sequence, task.head, task.position);
    const Pack q = qkv.Read(task.position, task.head), dout = read_query_head(args.dout);
    const float mean = args.lanes.Dot(read_query_head(args.out), dout);
    if (args.lanes.Offset() == 0) args.out_dot_dout[row] = mean;

    Pack dq = {};
    for (int key = args.FirstKey(task.sequence, task.position); key <= task.position; ++key) {
      const Pack k = qkv.Read(key, key_head), v = qkv.Read(key, key_head + shape.kv_heads);
      const float weight = args.Weight(q, k, row);
      dq.AddScaled(shape.scale() * weight * (args.lanes.Dot(dout, v) - mean), k);
    }
    args.Heads(args.dqkv, shape.qkv_width(), task.sequence).Write(task.position, task.head, dq);
  });
}

template <typename T>
__global__ void __launch_bounds__(kThreads) PlainKeyValueGradientKernel(const PlainArguments<T> args) {
  const AttentionShape& shape = args.shape;
  args.ForEachTask(shape.kv_heads, [&](const Task& task) {
    const auto qkv = args.Heads(args.qkv, shape.qkv_width(), task.sequence);
    const auto douts = args.Heads(args.dout, shape.query_width(), task.sequence);
    const int key_head = shape.heads + task.head, value_head = key_head + shape.kv_heads;
    const int group = shape.heads / shape.kv_heads, end = args.EndEntry();
    const Pack k = qkv.Read(task.position, key_head), v = qkv.Read(task.position, value_head);

    Pack dk = {}, dv = {};
    for (int head = task.head * group; head < (task.head + 1) * group; ++head) {
      for (int entry = task.entry; entry < end; ++entry) {
        const int query = args.TokenAt(entry) - task.sequence * shape.seq;
        if (query >= shape.seq || args.FirstKey(task.sequence, query) > task.position) break;
        const int64_t row = args.Row(task.sequence, head, query);
        const Pack q = qkv.Read(query, head), dout = douts.Read(query, head);
        const float weight = args.Weight(q, k, row);
        dv.AddScaled(weight, dout);
        dk.AddScaled(shape.scale() * weight * (args.lanes.Dot(dout, v) - args.out_dot_dout[row]), q);
      }
    }
    const auto dqkv = args.Heads(args.dqkv, shape.qkv_width(), task.sequence);
    dqkv.Write(task.position, key_head, dk);
    dqkv.Write(task.position, value_head, dv);
  });
}

// A list is mostly short or empty, and only the device knows, so it gets just enough blocks to fill a GPU.
unsigned BlocksForTasks(const AttentionShape& shape, int heads, const TokenList& tokens) {
  constexpr unsigned kMostForAList = 1024;
  const unsigned blocks = BlocksFor(shape.tokens() * heads * HeadLanes(shape).count);
  return tokens.tokens == nullptr ? blocks : std::min(blocks, kMostForAList);
}

}  // namespace

void PlainAttention(const Context& context, const AttentionTensors& tensors, const AttentionShape& shape,
                    const TokenList& tokens) {
  WithElementType(tensors.qkv, [&]<typename T>() {
    PlainForwardKernel<T><<<BlocksForTasks(shape, shape.heads, tokens), kThreads, 0, context.stream>>>(
        {tensors.qkv.As<T>(), tensors.out.As<T>(), nullptr, nullptr, tensors.log_sum_exp.As<float>(), nullptr,
         tensors.positions.As<int32_t>(), shape, tokens});
  });
}

void PlainAttentionBackward(const Context& context, Tensor dqkv, Tensor dout, const AttentionTensors& tensors,
                            const AttentionShape& shape, const TokenList& tokens) {
  WithElementType(dqkv, [&]<typename T>() {
    const PlainArguments<T> args{tensors.qkv.As<T>(),
                                 tensors.out.As<T>(),
                                 dqkv.As<T>(),
                                 dout.As<T>(),
                                 tensors.log_sum_exp.As<float>(),
                                 context.workspace.As<float>(),
                                 tensors.positions.As<int32_t>(),
                                 shape,
                                 tokens};
    PlainQueryGradientKernel<<<BlocksForTasks(shape, shape.heads, tokens), kThreads, 0, context.stream>>>(
        args);
    PlainKeyValueGradientKernel<<<BlocksForTasks(shape, shape.kv_heads, tokens), kThreads, 0,
                                  context.stream>>>(args);
  });
}

}  // namespace eagerpipe::cuda
