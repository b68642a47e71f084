#pragma once

#include <cfloat>
#include <cmath>
#include <cstdint>

#include "kernels/formulas.h"

namespace eagerpipe {

// E4M3 holds weights and activations; E5M2, with its wider range, holds gradients.
enum class Fp8Format : uint8_t { kPlain, kE4M3, kE5M2 };

// How one tensor is scaled into FP8. A scale comes from earlier steps and holds for a whole step, so a kernel
// quantises in one pass, every schedule gets the same bits, and micro-batches can share a matmul.
struct alignas(16) Fp8Scale {
  float inverse;         // first, because cuBLASLt wants it aligned
  float factor;          // a power of two
  float largest;         // magnitude met since the last update
  float recent_largest;  // a maximum over steps that decays
};

// The scales of one matmul and its gradients.
struct LinearScales {
  Fp8Scale weight, input, output_grad;
};

inline constexpr float kLargestE4M3 = 448, kLargestE5M2 = 57344;

// Where a scale puts the largest magnitude. Activations may double from one step to the next before they
// saturate, and gradients grow 32 times beyond what the loss scale explains.
inline constexpr float kTargetE4M3 = kLargestE4M3 / 2, kTargetE5M2 = kLargestE5M2 / 32;

// Smaller magnitudes are scaled as this one is, so that the factor stays finite.
inline constexpr float kSmallestScaled = 1e-30F;

// Moves `largest` into `recent_largest`, which is kept in multiples of `unit`.
EP_HOST_DEVICE inline void RememberLargest(Fp8Scale& scale, float unit) {
  constexpr float kDecay = 0.9F;
  const float largest = scale.largest / unit;
  if (largest > 0 && largest <= FLT_MAX) {
    scale.recent_largest = fmaxf(fmaxf(largest, kDecay * scale.recent_largest), kSmallestScaled);
  }
  scale.largest = 0;
}

// `target` is where the largest magnitude should land.
EP_HOST_DEVICE inline void ChooseFactor(Fp8Scale& scale, float unit, float target) {
  scale.factor = scale.recent_largest > 0
                     ? ldexpf(1, ilogbf(target / fmaxf(scale.recent_largest * unit, kSmallestScaled)))
                     : 1;
  scale.inverse = 1 / scale.factor;
}

// With `keep` it learns from a pass that had this `loss_scale`, and weights must then be quantised again.
// Without, it forgets that pass, and prepares for one with this `loss_scale`.
EP_HOST_DEVICE inline void UpdateScales(LinearScales& scales, bool keep, float loss_scale = 1) {
  if (keep) {
    RememberLargest(scales.weight, 1);
    RememberLargest(scales.input, 1);
    RememberLargest(scales.output_grad, loss_scale);
    ChooseFactor(scales.weight, 1, kTargetE4M3);
    ChooseFactor(scales.input, 1, kTargetE4M3);
  }
  ChooseFactor(scales.output_grad, loss_scale, kTargetE5M2);
  scales.input.largest = scales.output_grad.largest = 0;
}

}  // namespace eagerpipe
