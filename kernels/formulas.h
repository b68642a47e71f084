#pragma once

// The arithmetic of single elements, shared by the CPU and CUDA back ends.

#include <cmath>
#include <cstdint>

#include "kernels/device/tensor.h"

namespace eagerpipe {

// A GPU's plain exp and division would make memory-bound kernels compute-bound. These are within 2 ulp for
// the arguments that matter.
EP_HOST_DEVICE inline float FastExp(float x) {
#ifdef __CUDA_ARCH__
  return __expf(x);
#else
  return std::exp(x);
#endif
}

EP_HOST_DEVICE inline float Sigmoid(float x) {
#ifdef __CUDA_ARCH__
  return __fdividef(1, 1 + FastExp(-x));
#else
  return 1 / (1 + FastExp(-x));
#endif
}

// GELU's tanh form, which is x times the sigmoid of a cubic.
inline constexpr float kGeluLinear = 1.5957691F, kGeluCubic = 0.044715F * kGeluLinear;

EP_HOST_DEVICE inline float GeluValue(float x) { return x * Sigmoid(x * (kGeluLinear + kGeluCubic * x * x)); }

EP_HOST_DEVICE inline float GeluSlope(float x) {
  const float sigmoid = Sigmoid(x * (kGeluLinear + kGeluCubic * x * x));
  return sigmoid + x * sigmoid * (1 - sigmoid) * (kGeluLinear + 3 * kGeluCubic * x * x);
}

// A gated linear unit's two kinds. `Gradient` replaces `gate` and `up` with their gradients.
struct SwiGlu {
  EP_HOST_DEVICE static float Value(float gate, float up) { return gate * Sigmoid(gate) * up; }
  EP_HOST_DEVICE static void Gradient(float dout, float& gate, float& up) {
    const float sigmoid = Sigmoid(gate), silu = gate * sigmoid;
    gate = dout * up * (sigmoid + silu * (1 - sigmoid));
    up = dout * silu;
  }
};

struct GeGlu {
  EP_HOST_DEVICE static float Value(float gate, float up) { return GeluValue(gate) * up; }
  EP_HOST_DEVICE static void Gradient(float dout, float& gate, float& up) {
    const float gelu = GeluValue(gate);
    gate = dout * up * GeluSlope(gate);
    up = dout * gelu;
  }
};

EP_HOST_DEVICE inline void Rotate(float cosine, float sine, float& first, float& second) {
  const float rotated = first * cosine - second * sine;
  second = second * cosine + first * sine;
  first = rotated;
}

// log(sum(exp(x))) of `count` values that stand `stride` apart.
EP_HOST_DEVICE inline float CombineLogSums(const float* values, int64_t count, int64_t stride) {
  float largest = values[0], sum = 0;
  for (int64_t i = 1; i < count; ++i) largest = fmaxf(largest, values[i * stride]);
  for (int64_t i = 0; i < count; ++i) sum += expf(values[i * stride] - largest);
  return largest + logf(sum);
}

// One update's constants, worked out in double precision on the host.
struct AdamStep {
  float grad_scale = 1;    // from clipping
  float decay_factor = 1;  // 1 - lr * weight decay
  float one_minus_beta1 = 0;
  float beta2 = 0, one_minus_beta2 = 0;
  float step_size = 0;             // lr / (1 - beta1^t)
  float inv_sqrt_correction2 = 1;  // 1 / sqrt(1 - beta2^t)
  float epsilon = 1;
};

// The arithmetic of torch.optim.AdamW.
EP_HOST_DEVICE inline void AdamUpdate(const AdamStep& step, float grad, float& weight, float& momentum,
                                      float& variance) {
  grad *= step.grad_scale;
  momentum += step.one_minus_beta1 * (grad - momentum);
  variance = step.beta2 * variance + step.one_minus_beta2 * grad * grad;
  const float denominator = sqrtf(variance) * step.inv_sqrt_correction2 + step.epsilon;
  weight = weight * step.decay_factor - step.step_size * (momentum / denominator);
}

// Output `index` of the SplitMix64 generator started at `seed`.
EP_HOST_DEVICE inline uint64_t RandomBits(uint64_t seed, uint64_t index) {
  uint64_t bits = seed + (index + 1) * 0x9E3779B97F4A7C15ULL;
  bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9ULL;
  bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EBULL;
  return bits ^ (bits >> 31);
}

// Where a region's elements stand in a larger matrix, counted row by row.
struct Numbering {
  int64_t first = 0;
  int64_t row_gap = 0;  // the matrix's columns that the region lacks

  EP_HOST_DEVICE int64_t Of(int64_t index, int64_t cols) const {
    return first + index + (row_gap == 0 ? 0 : index / cols * row_gap);
  }
};

// Box-Muller. It depends on its arguments alone, so any rank can make any part of any tensor.
EP_HOST_DEVICE inline float StandardNormal(uint64_t seed, uint64_t index) {
  constexpr float kUnit = 1.0F / (1 << 24), kTwoPi = 6.2831853F;
  const uint64_t bits = RandomBits(seed, index);
  const float radius = sqrtf(-2 * logf(static_cast<float>((bits >> 40) + 1) * kUnit));
  return radius * cosf(kTwoPi * kUnit * static_cast<float>(bits & 0xFFFFFF));
}

}  // namespace eagerpipe
