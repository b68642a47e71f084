#pragma once

#include <cfloat>
#include <cmath>
#include <cstdint>

#include "kernels/formulas.h"

namespace eagerpipe {

// E4M3 holds weights and activations; E5M2, with its wider range, holds gradients.
enum class Fp8Format : uint8_t { kPlain, kE4M3, kE5M2 };

// How one tensor is scaled into FP8. A scale comes from earlier steps and holds for a whole step, so a kernel
// quantises in one pass, every schedule gets the same bits, and micro-batches can share a product.
struct alignas(16) Fp8Scale {
  float inverse;         // first, because cuBLASLt wants it aligned
  float factor;          // a power of two
  float largest;         // magnitude met since the last update
  float recent_largest;  // a maximum over steps that decays
};

// The scales of one matrix product and its gradients.
struct LinearScales {
  Fp8Scale weight, input, output_grad;
};

// `target` is where the largest magnitude should land.
EP_HOST_DEVICE inline void UpdateScale(Fp8Scale& scale, float target) {
  constexpr float kDecay = 0.9F, kSmallest = 1e-30F;
  if (scale.largest > 0 && scale.largest <= FLT_MAX) {
    scale.recent_largest = fmaxf(fmaxf(scale.largest, kDecay * scale.recent_largest), kSmallest);
  }
  scale.largest = 0;
  scale.factor = scale.recent_largest > 0 ? ldexpf(1, ilogbf(target / scale.recent_largest)) : 1;
  scale.inverse = 1 / scale.factor;
}

// Activations may double from one step to the next, and gradients grow 32 times, before they saturate.
// Weights must then be quantised again. Without `keep`, it only forgets the last pass.
EP_HOST_DEVICE inline void UpdateScales(LinearScales& scales, bool keep) {
  constexpr float kLargestE4M3 = 448, kLargestE5M2 = 57344;
  if (keep) {
    UpdateScale(scales.weight, kLargestE4M3 / 2);
    UpdateScale(scales.input, kLargestE4M3 / 2);
    UpdateScale(scales.output_grad, kLargestE5M2 / 32);
  }
  scales.input.largest = scales.output_grad.largest = 0;
}

}  // namespace eagerpipe
