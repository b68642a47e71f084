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

// Keys and values, or their gradients: in the fused tensor, or for slices in tensors of their own.
template <typename T>
struct KeysAndValues {
  KeysAndValues() = default;
  KeysAndValues(Tensor fused, Tensor cached_keys, Tensor cached_values, const AttentionShape& shape)
      : keys(shape.slices > 1 ? cached_keys.As<T>() : fused.As<T>() + shape.query_width()),
        values(shape.slices > 1 ? cached_values.As<T>() : keys + shape.kv_width()),
        width(shape.slices > 1 ? shape.kv_width() : shape.qkv_width()) {}

  T *keys = nullptr, *values = nullptr;
  int64_t width = 0;
};

// Queries count from their sequence's start, and keys from their sample's, which is `first` before it.
template <typename T>
struct PlainArguments {
  PlainArguments(const AttentionTensors& tensors, const AttentionShape& attention, const TokenList& tokens)
      : qkv(tensors.qkv.As<T>()),
        out(tensors.out.As<T>()),
        kv(tensors.qkv, tensors.cache.keys, tensors.cache.values, attention),
        log_sum_exp(tensors.log_sum_exp.As<float>()),
        positions(tensors.positions.As<int32_t>()),
        first(tensors.cache.first),
        shape(attention),
        list(tokens) {}

  T *qkv, *out, *dqkv = nullptr, *dout = nullptr;
  KeysAndValues<T> kv, dkv;
  float *log_sum_exp, *out_dot_dout = nullptr;
  const int32_t* positions;
  int first;
  AttentionShape shape;
  TokenList list;
  HeadLanes lanes{shape};

  __device__ SequenceHeads<T> Heads(T* tensor, int64_t width, int sequence) const {
    return {tensor + int64_t{sequence} * shape.seq * width + lanes.Offset(), width, shape.head_dim,
            lanes.Offset()};
  }
  __device__ SequenceHeads<T> Sample(T* tensor, int sequence) const {
    return Heads(tensor, kv.width, sequence * shape.slices);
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
    return shape.FirstKey(first + query, positions == nullptr
                                             ? first + query
                                             : positions[int64_t{sequence} * shape.seq + query]);
  }
  __device__ float Score(const Pack& q, const Pack& k) const { return shape.scale() * lanes.Dot(q, k); }
  __device__ float Weight(const Pack& q, const Pack& k, int64_t row) const {
    return expf(Score(q, k) - log_sum_exp[row]);
  }
  __device__ int KeyHead(int head) const { return head / (shape.heads / shape.kv_heads); }
};

template <typename T>
__global__ void __launch_bounds__(kThreads) PlainForwardKernel(const PlainArguments<T> args) {
  const AttentionShape& shape = args.shape;
  args.ForEachTask(shape.heads, [&](const Task& task) {
    const auto qkv = args.Heads(args.qkv, shape.qkv_width(), task.sequence);
    const auto keys = args.Sample(args.kv.keys, task.sequence),
               values = args.Sample(args.kv.values, task.sequence);
    const int key_head = args.KeyHead(task.head), first_key = args.FirstKey(task.sequence, task.position);
    const Pack q = qkv.Read(task.position, task.head);

    // One pass over the keys: the sums so far are scaled down whenever a larger score comes.
    float largest = -FLT_MAX, sum = 0;
    Pack weighted = {}, out = {};
    for (int key = first_key; key <= args.first + task.position; ++key) {
      const float score = args.Score(q, keys.Read(key, key_head)), next_largest = fmaxf(largest, score);
      const float decay = expf(largest - next_largest), weight = expf(score - next_largest);
      const Pack v = values.Read(key, key_head);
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
    const auto keys = args.Sample(args.kv.keys, task.sequence),
               values = args.Sample(args.kv.values, task.sequence);
    const int key_head = args.KeyHead(task.head);
    const int64_t row = args.Row(task.sequence, task.head, task.position);
    const Pack q = qkv.Read(task.position, task.head), dout = read_query_head(args.dout);
    const float mean = args.lanes.Dot(read_query_head(args.out), dout);
    if (args.lanes.Offset() == 0) args.out_dot_dout[row] = mean;

    Pack dq = {};
    for (int key = args.FirstKey(task.sequence, task.position); key <= args.first + task.position; ++key) {
      const Pack k = keys.Read(key, key_head), v = values.Read(key, key_head);
      const float weight = args.Weight(q, k, row);
      dq.AddScaled(shape.scale() * weight * (args.lanes.Dot(dout, v) - mean), k);
    }
    args.Heads(args.dqkv, shape.qkv_width(), task.sequence).Write(task.position, task.head, dq);
  });
}

// From the listed queries, starting with `task.entry`. An earlier slice's key has a negative position.
template <typename T>
__device__ void WriteKeyGradients(const PlainArguments<T>& args, const Task& task) {
  const AttentionShape& shape = args.shape;
  const auto qkv = args.Heads(args.qkv, shape.qkv_width(), task.sequence);
  const auto douts = args.Heads(args.dout, shape.query_width(), task.sequence);
  const int key = args.first + task.position, group = shape.heads / shape.kv_heads, end = args.EndEntry();
  const Pack k = args.Sample(args.kv.keys, task.sequence).Read(key, task.head),
             v = args.Sample(args.kv.values, task.sequence).Read(key, task.head);

  Pack dk = {}, dv = {};
  for (int head = task.head * group; head < (task.head + 1) * group; ++head) {
    for (int entry = task.entry; entry < end; ++entry) {
      const int query = args.TokenAt(entry) - task.sequence * shape.seq;
      if (query < 0) continue;
      if (query >= shape.seq || args.FirstKey(task.sequence, query) > key) break;
      const int64_t row = args.Row(task.sequence, head, query);
      const Pack q = qkv.Read(query, head), dout = douts.Read(query, head);
      const float weight = args.Weight(q, k, row);
      dv.AddScaled(weight, dout);
      dk.AddScaled(shape.scale() * weight * (args.lanes.Dot(dout, v) - args.out_dot_dout[row]), q);
    }
  }
  args.Sample(args.dkv.keys, task.sequence).Write(key, task.head, dk);
  args.Sample(args.dkv.values, task.sequence).Write(key, task.head, dv);
}

template <typename T>
__global__ void __launch_bounds__(kThreads) PlainKeyGradientKernel(const PlainArguments<T> args) {
  args.ForEachTask(args.shape.kv_heads, [&](const Task& task) { WriteKeyGradients(args, task); });
}

// A group of lanes for each head of the last `keys` keys before each sequence.
template <typename T>
__global__ void __launch_bounds__(kThreads)
    PlainPrefixGradientKernel(const PlainArguments<T> args, int keys) {
  const AttentionShape& shape = args.shape;
  const int64_t index = GlobalThread() / args.lanes.count, head = index / keys;
  const auto sequence = static_cast<int>(head / shape.kv_heads);
  if (sequence >= shape.batch) return;
  const int entry = args.list.tokens == nullptr ? sequence * shape.seq : args.BeginEntry();
  WriteKeyGradients(args, {entry, sequence, static_cast<int>(index % keys) - keys,
                           static_cast<int>(head % shape.kv_heads)});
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
        PlainArguments<T>(tensors, shape, tokens));
  });
}

void PlainAttentionBackward(const Context& context, Tensor dqkv, Tensor dout, const AttentionTensors& tensors,
                            const AttentionShape& shape, const TokenList& tokens) {
  WithElementType(dqkv, [&]<typename T>() {
    PlainArguments<T> args(tensors, shape, tokens);
    args.dqkv = dqkv.As<T>();
    args.dout = dout.As<T>();
    args.dkv = {dqkv, tensors.cache.dkeys, tensors.cache.dvalues, shape};
    args.out_dot_dout = context.workspace.As<float>();
    PlainQueryGradientKernel<<<BlocksForTasks(shape, shape.heads, tokens), kThreads, 0, context.stream>>>(
        args);
    PlainKeyGradientKernel<<<BlocksForTasks(shape, shape.kv_heads, tokens), kThreads, 0, context.stream>>>(
        args);
    const int keys = args.first - shape.FirstKey(args.first, args.first);
    if (keys == 0 || tokens.are_whole_documents) return;
    const int64_t threads = int64_t{shape.batch} * shape.kv_heads * keys * args.lanes.count;
    PlainPrefixGradientKernel<<<BlocksFor(threads), kThreads, 0, context.stream>>>(args, keys);
  });
}

}  // namespace eagerpipe::cuda
