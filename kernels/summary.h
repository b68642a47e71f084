#pragma once

#include <cstdint>

#include "kernels/device/tensor.h"
#include "kernels/formulas.h"

namespace eagerpipe {

// Statistics of some numbers. Those of a tensor's parts merge into those of the whole.
struct Summary {
  double min, max;  // NaNs aside
  double sum, squares;
  double count, zeros, nans;

  EP_HOST_DEVICE static Summary OfNothing() { return {INFINITY, -INFINITY, 0, 0, 0, 0, 0}; }

  EP_HOST_DEVICE void Merge(const Summary& other) {
    min = other.min < min ? other.min : min;
    max = other.max > max ? other.max : max;
    sum += other.sum;
    squares += other.squares;
    count += other.count;
    zeros += other.zeros;
    nans += other.nans;
  }

  EP_HOST_DEVICE void Add(float x, float zero_below) {
    const double wide = x;
    Merge({wide, wide, wide, wide * wide, 1, fabsf(x) < zero_below ? 1.0 : 0.0, std::isnan(x) ? 1.0 : 0.0});
  }
};

inline constexpr int kSummaryValues = sizeof(Summary) / sizeof(double);
inline constexpr int kSummaryBins = 30;

// Equal bins on [-1, 1]. The outer two also take what lies beyond, and the first takes NaN.
EP_HOST_DEVICE inline int BinOf(float x) {
  return static_cast<int>(fminf(fmaxf((x + 1) * (kSummaryBins / 2.0F), 0), kSummaryBins - 1));
}

// How elements of two tensors give the number that is summarised.
struct SummaryFormula {
  enum Kind : uint8_t {
    kFirst,          // x
    kSignAgreement,  // 1 if x and y have one sign, 0 if opposite signs, and a half if either is zero
    kAdamRatio,      // x_scale x / (root_scale sqrt(y) + epsilon), where that divides by more than zero
  };

  Kind kind = kFirst;
  float x_scale = 1, root_scale = 1, epsilon = 0;

  // False if these elements give none.
  EP_HOST_DEVICE bool Apply(float x, float y, float& result) const {
    if (kind == kAdamRatio) {
      const float denominator = fmaf(root_scale, sqrtf(y), epsilon);
      result = x_scale * x / denominator;
      return denominator != 0;
    }
    result = kind == kFirst ? x : static_cast<float>(Sign(x) * Sign(y) + 1) / 2;
    return true;
  }

  EP_HOST_DEVICE static int Sign(float x) { return static_cast<int>(x > 0) - static_cast<int>(x < 0); }
};

struct SummaryTask {
  Tensor x;  // FP32 or BF16
  Tensor y;  // for a formula of two tensors; both are then FP32, of one size
  SummaryFormula formula;
  int64_t padding = 0;  // columns at the end of each row that do not count; 8 then divides a row
  Tensor out;  // F64: a `Summary`, and after it the counts of `kSummaryBins` bins if it is long enough

  bool has_bins() const { return out.size() > kSummaryValues; }
};

}  // namespace eagerpipe
