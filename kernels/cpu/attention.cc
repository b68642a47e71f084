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
struct HeadGroup {
  HeadGroup(const AttentionShape& shape, int64_t index)
      : sequence(index / shape.kv_heads),
        first_head(index % shape.kv_heads * (shape.heads / shape.kv_heads)),
        end_head(first_head + shape.heads / shape.kv_heads),
        keys(HeadPart(shape, sequence, shape.heads + index % shape.kv_heads)),
        values(HeadPart(shape, sequence, shape.heads + shape.kv_heads + index % shape.kv_heads)) {}

  int64_t sequence, first_head, end_head;
  Rectangle keys, values;
};

// Attention weights of queries [first, first + count) over keys [0, first + count). Unseen keys get zero.
// `positions` is the sequence's, or null.
FloatBlock CausalWeights(const FloatBlock& q, const FloatBlock& k, int64_t first, int64_t count, float scale,
                         const int32_t* positions, float* log_sum_exp) {
  thread_local std::vector<float> buffer;
  const FloatBlock weights = Scratch(count, first + count, buffer);
  Gemm(weights, scale, q.Rows(first, count), false, k.Rows(0, weights.cols), true, 0);
  for (int64_t row = 0; row < count; ++row) {
    const int64_t visible = first + row + 1;
    const int64_t start = positions == nullptr ? 0 : first + row - positions[first + row];
    const float total = Softmax(weights.Row(row) + start, visible - start, 1);
    std::fill_n(weights.Row(row), start, 0.0F);
    if (log_sum_exp != nullptr) log_sum_exp[first + row] = total;
    std::fill(weights.Row(row) + visible, weights.Row(row) + weights.cols, 0.0F);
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

FloatBlock Zeros(int64_t rows, int64_t cols, std::vector<float>& buffer) {
  const FloatBlock block = Scratch(rows, cols, buffer);
  std::fill_n(block.data, rows * cols, 0.0F);
  return block;
}

}  // namespace

void Attention(const AttentionTensors& tensors, const AttentionShape& shape) {
  ParallelPieces(int64_t{shape.batch} * shape.kv_heads, 1, [&](int64_t index, int64_t /*end*/) {
    thread_local std::vector<float> q_buffer, k_buffer, v_buffer, out_buffer;
    const HeadGroup group(shape, index);
    const auto* positions = tensors.positions.Rows(group.sequence * shape.seq, shape.seq).As<int32_t>();
    const FloatBlock k = LoadBlock(tensors.qkv, group.keys, k_buffer);
    const FloatBlock v = LoadBlock(tensors.qkv, group.values, v_buffer);
    for (int64_t head = group.first_head; head < group.end_head; ++head) {
      const Rectangle part = HeadPart(shape, group.sequence, head);
      const FloatBlock q = LoadBlock(tensors.qkv, part, q_buffer),
                       out = OutputBlock(tensors.out, part, out_buffer);
      float* log_sum_exp =
          tensors.log_sum_exp.As<float>() + (group.sequence * shape.heads + head) * shape.seq;
      for (int64_t first = 0; first < shape.seq; first += kQueryBlock) {
        const int64_t count = std::min(kQueryBlock, shape.seq - first);
        const FloatBlock weights = CausalWeights(q, k, first, count, shape.scale(), positions, log_sum_exp);
        Gemm(out.Rows(first, count), 1, weights, false, v.Rows(0, weights.cols), false, 0);
      }
      StoreBlock(tensors.out, part, out);
    }
  });
}

void AttentionBackward(Tensor dqkv, Tensor dout, const AttentionTensors& tensors,
                       const AttentionShape& shape) {
  ParallelPieces(int64_t{shape.batch} * shape.kv_heads, 1, [&](int64_t index, int64_t /*end*/) {
    thread_local std::vector<float> q_buffer, k_buffer, v_buffer, dout_buffer, scores_buffer;
    thread_local std::vector<float> dq_buffer, dk_buffer, dv_buffer;
    const HeadGroup group(shape, index);
    const auto* positions = tensors.positions.Rows(group.sequence * shape.seq, shape.seq).As<int32_t>();
    const FloatBlock k = LoadBlock(tensors.qkv, group.keys, k_buffer);
    const FloatBlock v = LoadBlock(tensors.qkv, group.values, v_buffer);
    const FloatBlock dk = Zeros(k.rows, k.cols, dk_buffer), dv = Zeros(v.rows, v.cols, dv_buffer);
    for (int64_t head = group.first_head; head < group.end_head; ++head) {
      const Rectangle part = HeadPart(shape, group.sequence, head);
      const FloatBlock q = LoadBlock(tensors.qkv, part, q_buffer), dq = OutputBlock(dqkv, part, dq_buffer);
      const FloatBlock head_dout = LoadBlock(dout, part, dout_buffer);
      for (int64_t first = 0; first < shape.seq; first += kQueryBlock) {
        const int64_t count = std::min(kQueryBlock, shape.seq - first), keys = first + count;
        const FloatBlock weights = CausalWeights(q, k, first, count, shape.scale(), positions, nullptr);
        const FloatBlock dscores = Scratch(count, keys, scores_buffer);
        Gemm(dv.Rows(0, keys), 1, weights, true, head_dout.Rows(first, count), false, 1);
        Gemm(dscores, 1, head_dout.Rows(first, count), false, v.Rows(0, keys), true, 0);
        SoftmaxBackward(dscores, weights);
        Gemm(dq.Rows(first, count), shape.scale(), dscores, false, k.Rows(0, keys), false, 0);
        Gemm(dk.Rows(0, keys), shape.scale(), dscores, true, q.Rows(first, count), false, 1);
      }
      StoreBlock(dqkv, part, dq);
    }
    StoreBlock(dqkv, group.keys, dk);
    StoreBlock(dqkv, group.values, dv);
  });
}

}  // namespace eagerpipe::cpu
