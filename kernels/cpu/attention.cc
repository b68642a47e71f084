#include <algorithm>
#include <vector>

#include "kernels/cpu/cpu_kernels.h"
#include "kernels/cpu/float_block.h"
#include "kernels/cpu/loops.h"
#include "kernels/cpu/softmax.h"

namespace eagerpipe::cpu {
namespace {

constexpr int64_t kQueryBlock = 64;  // scores exist for this many queries at a time

// Where one head of one sequence lies in a tensor whose rows are tokens. Heads count from the row's start.
Rectangle HeadPart(const AttentionShape& shape, int64_t sequence, int64_t head) {
  return {sequence * shape.seq, head * shape.head_dim, shape.seq, shape.head_dim};
}

// One sequence's key and value head, with the query heads that share it.
class HeadGroup {
 public:
  HeadGroup(const AttentionTensors& tensors, const AttentionShape& shape, int64_t index)
      : sequence(index / shape.kv_heads),
        first_head(index % shape.kv_heads * (shape.heads / shape.kv_heads)),
        end_head(first_head + shape.heads / shape.kv_heads),
        keys(HeadPart(shape, sequence, shape.heads + index % shape.kv_heads)),
        values(HeadPart(shape, sequence, shape.heads + shape.kv_heads + index % shape.kv_heads)),
        tensors_(tensors),
        is_slice_(shape.slices > 1),
        cached_{sequence * shape.sample_length(), index % shape.kv_heads * shape.head_dim,
                tensors.cache.first + shape.seq, shape.head_dim} {}

  // These take `keys` or `values`, with its tensor in the cache. Blocks start at the sample's first token.
  void Store(const Rectangle& own, Tensor cache, std::vector<float>& buffer) const {
    if (!is_slice_) return;
    StoreBlock(cache, {cached_.row + tensors_.cache.first, cached_.col, own.rows, own.cols},
               LoadBlock(tensors_.qkv, own, buffer));
  }
  FloatBlock Load(const Rectangle& own, Tensor cache, std::vector<float>& buffer) const {
    return is_slice_ ? LoadBlock(cache, cached_, buffer) : LoadBlock(tensors_.qkv, own, buffer);
  }
  FloatBlock GradientSoFar(Tensor cache, std::vector<float>& buffer) const {
    if (is_slice_) return OutputBlock(cache, cached_, buffer);
    const FloatBlock block = Scratch(keys.rows, keys.cols, buffer);
    std::fill_n(block.data, block.rows * block.cols, 0.0F);
    return block;
  }

  const int64_t sequence, first_head, end_head;
  const Rectangle keys, values;

 private:
  const AttentionTensors& tensors_;
  bool is_slice_;
  Rectangle cached_;
};

// Queries [first, first + count) of one sequence, and the keys that some of them may see.
struct QueryBlock {
  QueryBlock(const AttentionShape& shape, int64_t first_query, int keys_before)
      : first(first_query),
        count(std::min(kQueryBlock, shape.seq - first)),
        own_key(keys_before + first),
        first_key(shape.FirstKey(static_cast<int>(own_key), static_cast<int>(own_key))) {}

  FloatBlock Queries(const FloatBlock& head) const { return head.Rows(first, count); }
  FloatBlock Keys(const FloatBlock& head) const { return head.Rows(first_key, own_key + count - first_key); }

  int64_t first, count;
  int64_t own_key, first_key;  // of the first query, from the sample's start
};

// Attention weights [the block's queries, its keys]. Unseen keys get zero. `positions` is the sequence's, or
// null.
FloatBlock CausalWeights(const FloatBlock& q, const FloatBlock& k, const QueryBlock& block,
                         const AttentionShape& shape, const int32_t* positions, float* log_sum_exp) {
  thread_local std::vector<float> buffer;
  const FloatBlock weights = Scratch(block.count, block.Keys(k).rows, buffer);
  Gemm(weights, shape.scale(), block.Queries(q), false, block.Keys(k), true, 0);
  for (int64_t row = 0; row < block.count; ++row) {
    const auto query = static_cast<int>(block.own_key + row);
    const int64_t start =
        shape.FirstKey(query, positions == nullptr ? query : positions[block.first + row]) - block.first_key;
    const int64_t end = query + 1 - block.first_key;
    const float total = Softmax(weights.Row(row) + start, end - start, 1);
    if (log_sum_exp != nullptr) log_sum_exp[block.first + row] = total;
    std::fill_n(weights.Row(row), start, 0.0F);
    std::fill(weights.Row(row) + end, weights.Row(row) + weights.cols, 0.0F);
  }
  return weights;
}

// Turns the gradient of the weights into the gradient of the scores.
void SoftmaxBackward(const FloatBlock& gradient, const FloatBlock& weights) {
  for (int64_t row = 0; row < weights.rows; ++row) {
    float* values = gradient.Row(row);
    const float* probability = weights.Row(row);
    float mean = 0;
#pragma omp simd reduction(+ : mean)
    for (int64_t i = 0; i < weights.cols; ++i) mean += probability[i] * values[i];
    for (int64_t i = 0; i < weights.cols; ++i) values[i] = probability[i] * (values[i] - mean);
  }
}

}  // namespace

void Attention(const AttentionTensors& tensors, const AttentionShape& shape) {
  const KeyCache& cache = tensors.cache;
  ParallelChunks(int64_t{shape.batch} * shape.kv_heads, 1, [&](int64_t index, int64_t /*end*/) {
    thread_local std::vector<float> q_buffer, k_buffer, v_buffer, out_buffer;
    const HeadGroup group(tensors, shape, index);
    const auto* positions = tensors.positions.Rows(group.sequence * shape.seq, shape.seq).As<int32_t>();
    group.Store(group.keys, cache.keys, k_buffer);
    group.Store(group.values, cache.values, v_buffer);
    const FloatBlock k = group.Load(group.keys, cache.keys, k_buffer);
    const FloatBlock v = group.Load(group.values, cache.values, v_buffer);
    for (int64_t head = group.first_head; head < group.end_head; ++head) {
      const Rectangle part = HeadPart(shape, group.sequence, head);
      const FloatBlock q = LoadBlock(tensors.qkv, part, q_buffer),
                       out = OutputBlock(tensors.out, part, out_buffer);
      float* log_sum_exp =
          tensors.log_sum_exp.As<float>() + (group.sequence * shape.heads + head) * shape.seq;
      for (int64_t first = 0; first < shape.seq; first += kQueryBlock) {
        const QueryBlock block(shape, first, cache.first);
        const FloatBlock weights = CausalWeights(q, k, block, shape, positions, log_sum_exp);
        Gemm(block.Queries(out), 1, weights, false, block.Keys(v), false, 0);
      }
      StoreBlock(tensors.out, part, out);
    }
  });
}

void AttentionBackward(Tensor dqkv, Tensor dout, const AttentionTensors& tensors,
                       const AttentionShape& shape) {
  const KeyCache& cache = tensors.cache;
  ParallelChunks(int64_t{shape.batch} * shape.kv_heads, 1, [&](int64_t index, int64_t /*end*/) {
    thread_local std::vector<float> q_buffer, k_buffer, v_buffer, dout_buffer, scores_buffer;
    thread_local std::vector<float> dq_buffer, dk_buffer, dv_buffer;
    const HeadGroup group(tensors, shape, index);
    const auto* positions = tensors.positions.Rows(group.sequence * shape.seq, shape.seq).As<int32_t>();
    const FloatBlock k = group.Load(group.keys, cache.keys, k_buffer);
    const FloatBlock v = group.Load(group.values, cache.values, v_buffer);
    const FloatBlock dk = group.GradientSoFar(cache.dkeys, dk_buffer),
                     dv = group.GradientSoFar(cache.dvalues, dv_buffer);
    for (int64_t head = group.first_head; head < group.end_head; ++head) {
      const Rectangle part = HeadPart(shape, group.sequence, head);
      const FloatBlock q = LoadBlock(tensors.qkv, part, q_buffer), dq = OutputBlock(dqkv, part, dq_buffer);
      const FloatBlock head_dout = LoadBlock(dout, part, dout_buffer);
      for (int64_t first = 0; first < shape.seq; first += kQueryBlock) {
        const QueryBlock block(shape, first, cache.first);
        const FloatBlock weights = CausalWeights(q, k, block, shape, positions, nullptr);
        const FloatBlock dscores = Scratch(weights.rows, weights.cols, scores_buffer);
        Gemm(block.Keys(dv), 1, weights, true, block.Queries(head_dout), false, 1);
        Gemm(dscores, 1, block.Queries(head_dout), false, block.Keys(v), true, 0);
        SoftmaxBackward(dscores, weights);
        Gemm(block.Queries(dq), shape.scale(), dscores, false, block.Keys(k), false, 0);
        Gemm(block.Keys(dk), shape.scale(), dscores, true, block.Queries(q), false, 1);
      }
      StoreBlock(dqkv, part, dq);
    }
    StoreBlock(dqkv, group.keys, dk.Rows(cache.first, shape.seq));
    StoreBlock(dqkv, group.values, dv.Rows(cache.first, shape.seq));
  });
}

}  // namespace eagerpipe::cpu
