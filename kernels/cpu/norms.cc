#include <algorithm>
#include <cmath>
#include <vector>

#include "kernels/cpu/cpu_kernels.h"
#include "kernels/cpu/loops.h"

namespace eagerpipe::cpu {
namespace {

// A row of `NormTensors::statistics`.
struct Moments {
  float mean, inv_rms;

  template <typename T>
  float Normalize(T x) const {
    return (float(x) - mean) * inv_rms;
  }
};

template <typename T>
Moments MomentsOf(const T* x, int64_t width, bool centered, float epsilon) {
  float sum = 0, squares = 0;
#pragma omp simd reduction(+ : sum)
  for (int64_t i = 0; i < width; ++i) sum += float(x[i]);
  const float mean = centered ? sum / static_cast<float>(width) : 0;
#pragma omp simd reduction(+ : squares)
  for (int64_t i = 0; i < width; ++i) squares += (float(x[i]) - mean) * (float(x[i]) - mean);
  return {mean, 1 / std::sqrt(squares / static_cast<float>(width) + epsilon)};
}

// `bias` may be null.
template <typename T>
void NormalizeRow(T* y, const T* x, const T* weight, const T* bias, int64_t width, Moments moments) {
#pragma omp simd
  for (int64_t i = 0; i < width; ++i) {
    y[i] = T(moments.Normalize(x[i]) * float(weight[i]) + (bias == nullptr ? 0 : float(bias[i])));
  }
}

// `dx` may be `x`, and `residual` may be null.
template <typename T>
void RowInputGradient(T* dx, const T* x, const T* weight, const T* dy, const T* residual, int64_t width,
                      Moments moments, bool centered) {
  float sum = 0, dot = 0;
#pragma omp simd reduction(+ : sum, dot)
  for (int64_t i = 0; i < width; ++i) {
    sum += float(dy[i]) * float(weight[i]);
    dot += float(dy[i]) * float(weight[i]) * moments.Normalize(x[i]);
  }
  const float mean = centered ? sum / static_cast<float>(width) : 0,
              along_x = dot / static_cast<float>(width);
#pragma omp simd
  for (int64_t i = 0; i < width; ++i) {
    const float through_norm =
        moments.inv_rms * (float(dy[i]) * float(weight[i]) - mean - moments.Normalize(x[i]) * along_x);
    dx[i] = T(residual == nullptr ? through_norm : through_norm + float(residual[i]));
  }
}

// sums[column] (+)= the sum over rows of `term(row, column)`, in row order.
template <typename Term>
void SumOverRows(Tensor sums, int64_t rows, bool accumulate, Term term) {
  constexpr int64_t kColumns = 256;
  auto* totals = sums.As<float>();
  ParallelPieces(sums.cols, kColumns, [&](int64_t begin, int64_t end) {
    if (!accumulate) std::fill(totals + begin, totals + end, 0.0F);
    for (int64_t row = 0; row < rows; ++row) {
#pragma omp simd
      for (int64_t i = begin; i < end; ++i) totals[i] += term(row, i);
    }
  });
}

}  // namespace

void SumRows(Tensor sums, Tensor x, bool accumulate) {
  WithElementType(x, [&]<typename T>() {
    SumOverRows(sums, x.rows, accumulate, [=](int64_t row, int64_t i) { return float(RowOf<T>(x, row)[i]); });
  });
}

void Norm(Tensor y, const NormTensors& norm, float epsilon) {
  WithElementType(y, [&]<typename T>() {
    ParallelRows(y, [&](int64_t row) {
      const T* x = RowOf<T>(norm.x, row);
      const Moments moments = norm.statistics.As<Moments>()[row] =
          MomentsOf(x, y.cols, !norm.bias.empty(), epsilon);
      NormalizeRow(RowOf<T>(y, row), x, norm.weight.As<T>(), norm.bias.As<T>(), y.cols, moments);
    });
  });
}

void NormBackward(const NormTensors& norm, const NormGradients& gradients) {
  const auto* moments = norm.statistics.As<Moments>();
  if (!norm.bias.empty()) SumRows(gradients.dbias, gradients.dy, gradients.accumulate);
  if (!gradients.residual_sums.empty())
    SumRows(gradients.residual_sums, gradients.residual, gradients.accumulate);
  WithElementType(norm.x, [&]<typename T>() {
    // The weight's gradient comes first, since dx may overwrite x.
    SumOverRows(gradients.dweight, norm.x.rows, gradients.accumulate, [=](int64_t row, int64_t i) {
      return float(RowOf<T>(gradients.dy, row)[i]) * moments[row].Normalize(RowOf<T>(norm.x, row)[i]);
    });
    ParallelRows(norm.x, [&](int64_t row) {
      RowInputGradient(RowOf<T>(gradients.dx, row), RowOf<T>(norm.x, row), norm.weight.As<T>(),
                       RowOf<T>(gradients.dy, row),
                       gradients.residual.empty() ? nullptr : RowOf<T>(gradients.residual, row), norm.x.cols,
                       moments[row], !norm.bias.empty());
    });
  });
}

void HeadNorm(Tensor out, const HeadNormTensors& norm) {
  const int64_t dim = norm.shape.head_dim, values = norm.shape.query_width() + norm.shape.kv_width();
  WithElementType(out, [&]<typename T>() {
    ParallelRows(out, [&](int64_t row) {
      const T* x = RowOf<T>(norm.qkv, row);
      T* y = RowOf<T>(out, row);
      for (int64_t at = 0; at < values; at += dim) {
        const T* weight = norm.weight.As<T>() + (at < norm.shape.query_width() ? 0 : dim);
        NormalizeRow<T>(y + at, x + at, weight, nullptr, dim, MomentsOf(x + at, dim, false, norm.epsilon));
      }
      std::copy(x + values, x + out.cols, y + values);
    });
  });
}

void HeadNormBackward(const HeadNormTensors& norm, Tensor dout, Tensor dweight, bool accumulate) {
  const int64_t dim = norm.shape.head_dim, values = norm.shape.query_width() + norm.shape.kv_width();
  if (!accumulate) std::fill_n(dweight.As<float>(), dweight.size(), 0.0F);
  WithElementType(dout, [&]<typename T>() {
    for (int64_t row = 0; row < dout.rows; ++row) {
      T* x = RowOf<T>(norm.qkv, row);
      const T* dy = RowOf<T>(dout, row);
      for (int64_t at = 0; at < values; at += dim) {
        const int64_t which = at < norm.shape.query_width() ? 0 : dim;
        const Moments moments = MomentsOf(x + at, dim, false, norm.epsilon);
        for (int64_t i = 0; i < dim; ++i)
          dweight.As<float>()[which + i] += float(dy[at + i]) * moments.Normalize(x[at + i]);
        RowInputGradient<T>(x + at, x + at, norm.weight.As<T>() + which, dy + at, nullptr, dim, moments,
                            false);
      }
      std::copy(dy + values, dy + dout.cols, x + values);
    }
  });
}

}  // namespace eagerpipe::cpu
