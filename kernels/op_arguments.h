#pragma once

#include <cstdint>

#include "kernels/device/tensor.h"
#include "kernels/formulas.h"

namespace eagerpipe {

inline constexpr int kMaxHiddenSize = 16384;  // a norm keeps its row in registers
inline constexpr int kMaxHeadDim = 256;

// Causal grouped-query attention over `batch` sequences. A row of `qkv` is one token's query heads, then its
// key heads, then its value heads.
struct AttentionShape {
  int batch = 0, seq = 0, heads = 0, kv_heads = 0, head_dim = 0;

  EP_HOST_DEVICE int64_t tokens() const { return int64_t{batch} * seq; }
  EP_HOST_DEVICE int64_t query_width() const { return int64_t{heads} * head_dim; }
  EP_HOST_DEVICE int64_t kv_width() const { return int64_t{kv_heads} * head_dim; }
  EP_HOST_DEVICE int64_t qkv_width() const { return query_width() + 2 * kv_width(); }
  EP_HOST_DEVICE float scale() const { return 1 / sqrtf(static_cast<float>(head_dim)); }
  bool operator==(const AttentionShape&) const = default;
};

struct AttentionTensors {
  Tensor qkv;          // [tokens, qkv_width]
  Tensor out;          // [tokens, query_width]
  Tensor log_sum_exp;  // FP32, batch x heads x seq values
};

struct MatmulOptions {
  bool transpose_a = false, transpose_b = false;
  Tensor addend;  // added to the product if present; may be the output itself
};

struct NormTensors {
  Tensor x;        // [tokens, width]
  Tensor weight;   // [1, width]
  Tensor inv_rms;  // FP32 [tokens, 1]
};

struct NormGradients {
  Tensor dy;
  Tensor residual;  // added to dx if present
  Tensor dx;        // may be x itself
  Tensor dweight;   // FP32
  bool accumulate = false;
};

// FP32, except `weight`, which is the BF16 copy of `master` or `master` itself.
struct AdamTensors {
  Tensor weight, master, grad, momentum, variance;
};

}  // namespace eagerpipe
