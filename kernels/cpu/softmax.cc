#include "kernels/cpu/softmax.h"

#include <cmath>

#include "kernels/cpu/vector_exp.h"

namespace eagerpipe::cpu {

float Softmax(float* values, int64_t count, float scale) {
  float largest = values[0];
#pragma omp simd reduction(max : largest)
  for (int64_t i = 0; i < count; ++i) largest = values[i] > largest ? values[i] : largest;
  double sum = 0;
#pragma omp simd reduction(+ : sum)
  for (int64_t i = 0; i < count; ++i) {
    values[i] = expf(values[i] - largest);
    sum += values[i];
  }
  const auto factor = static_cast<float>(scale / sum);
  for (int64_t i = 0; i < count; ++i) values[i] *= factor;
  return largest + static_cast<float>(std::log(sum));
}

}  // namespace eagerpipe::cpu
