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

// A norm's weights, as they multiply.
template <typename T>
struct Gains {
  const T* weight;
  float offset;

  float operator[](int64_t i) const { return float(weight[i]) + offset; }
};

// `addend` may be null.
template <typename T>
void NormalizeRow(T* y, const T* x, Gains<T> gains, const T* addend, int64_t width, Moments moments) {
#pragma omp simd
  for (int64_t i = 0; i < width; ++i) {
    y[i] = T(moments.Normalize(x[i]) * gains[i] + (addend == nullptr ? 0 : float(addend[i])));
  }
}

// The means over a row of dy * gain, and of that times the normalised x.
struct GradientMeans {
  float plain, along_x;
};

template <typename T>
GradientMeans GradientMeansOf(const T* x, Gains<T> gains, const T* dy, int64_t width, Moments moments,
                              bool centered) {
  float sum = 0, dot = 0;
#pragma omp simd reduction(+ : sum, dot)
  for (int64_t i = 0; i < width; ++i) {
    sum += float(dy[i]) * gains[i];
    dot += float(dy[i]) * gains[i] * moments.Normalize(x[i]);
  }
  return {centered ? sum / static_cast<float>(width) : 0, dot / static_cast<float>(width)};
}

// `dx` may be `x`, and `residual` may be null.
template <typename T>
void RowInputGradient(T* dx, const T* x, Gains<T> gains, const T* dy, const T* residual, int64_t width,
                      Moments moments, GradientMeans means) {
#pragma omp simd
  for (int64_t i = 0; i < width; ++i) {
    const float through_norm =
        moments.inv_rms * (float(dy[i]) * gains[i] - means.plain - moments.Normalize(x[i]) * means.along_x);
    dx[i] = T(residual == nullptr ? through_norm : through_norm + float(residual[i]));
  }
}

// Calls `body(part, first column, width)` on a row's queries (part 0) and on its keys (part 1).
template <typename Body>
void ForQueriesAndKeys(const AttentionShape& shape, Body body) {
  body(0, int64_t{0}, shape.query_width());
  body(1, shape.query_width(), shape.kv_width());
}

Moments QkMoments(const QkNormTensors& norm, int64_t token, int part) {
  return {0, 1 / std::sqrt(norm.MeanOf(norm.squares.As<float>(), token, part) + norm.epsilon)};
}

// sums[column] (+)= the sum over rows of `term(row, column)`, in row order.
template <typename Term>
void SumOverRows(Tensor sums, int64_t rows, bool accumulate, Term term) {
  constexpr int64_t kColumns = 256;
  auto* totals = sums.As<float>();
  ParallelChunks(sums.cols, kColumns, [&](int64_t begin, int64_t end) {
    if (!accumulate) std::fill(totals + begin, totals + end, 0.0F);
    for (int64_t row = 0; row < rows; ++row) {
#pragma omp simd
      for (int64_t i = begin; i < end; ++i) totals[i] += term(row, i);
    }
  });
}

}  // namespace

void SumRows(Tensor sums, Tensor x, bool accumulate, float scale) {
  WithElementType(x, [&]<typename T>() {
    SumOverRows(sums, x.rows, accumulate,
                [=](int64_t row, int64_t i) { return scale * float(x.Row<T>(row)[i]); });
  });
}

void Norm(Tensor y, const NormTensors& norm, float epsilon, Tensor residual) {
  WithElementType(y, [&]<typename T>() {
    ParallelRows(y, [&](int64_t row) {
      const T* x = norm.x.Row<T>(row);
      const Moments moments = norm.statistics.As<Moments>()[row] =
          MomentsOf(x, y.cols, !norm.bias.empty(), epsilon);
      NormalizeRow(y.Row<T>(row), x, {norm.weight.As<T>(), norm.weight_offset},
                   residual.empty() ? norm.bias.As<T>() : residual.Row<T>(row), y.cols, moments);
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
      return float(gradients.dy.Row<T>(row)[i]) * moments[row].Normalize(norm.x.Row<T>(row)[i]);
    });
    ParallelRows(norm.x, [&](int64_t row) {
      const T *x = norm.x.Row<T>(row), *dy = gradients.dy.Row<T>(row);
      const Gains<T> gains{norm.weight.As<T>(), norm.weight_offset};
      RowInputGradient(gradients.dx.Row<T>(row), x, gains, dy,
                       gradients.residual.empty() ? nullptr : gradients.residual.Row<T>(row), norm.x.cols,
                       moments[row],
                       GradientMeansOf(x, gains, dy, norm.x.cols, moments[row], !norm.bias.empty()));
    });
  });
}

void HeadNorm(Tensor out, const HeadNormTensors& norm) {
  const int64_t dim = norm.shape.head_dim, values = norm.shape.query_width() + norm.shape.kv_width();
  WithElementType(out, [&]<typename T>() {
    ParallelRows(out, [&](int64_t row) {
      const T* x = norm.qkv.Row<T>(row);
      T* y = out.Row<T>(row);
      for (int64_t at = 0; at < values; at += dim) {
        const T* weight = norm.weight.As<T>() + (at < norm.shape.query_width() ? 0 : dim);
        NormalizeRow<T>(y + at, x + at, {weight, norm.weight_offset}, nullptr, dim,
                        MomentsOf(x + at, dim, false, norm.epsilon));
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
      T* x = norm.qkv.Row<T>(row);
      const T* dy = dout.Row<T>(row);
      for (int64_t at = 0; at < values; at += dim) {
        const int64_t which = at < norm.shape.query_width() ? 0 : dim;
        const Moments moments = MomentsOf(x + at, dim, false, norm.epsilon);
        for (int64_t i = 0; i < dim && !dweight.empty(); ++i)
          dweight.As<float>()[which + i] += float(dy[at + i]) * moments.Normalize(x[at + i]);
        const Gains<T> gains{norm.weight.As<T>() + which, norm.weight_offset};
        RowInputGradient<T>(x + at, x + at, gains, dy + at, nullptr, dim, moments,
                            GradientMeansOf<T>(x + at, gains, dy + at, dim, moments, false));
      }
      std::copy(dy + values, dy + dout.cols, x + values);
    }
  });
}

void QkDots(Tensor dots, Tensor qkv, Tensor other, Tensor weight, const AttentionShape& shape) {
  WithElementType(qkv, [&]<typename T>() {
    ParallelRows(qkv, [&](int64_t row) {
      const T *x = qkv.Row<T>(row), *y = other.Row<T>(row), *gains = weight.As<T>();
      ForQueriesAndKeys(shape, [&](int part, int64_t first, int64_t width) {
        float dot = 0;
#pragma omp simd reduction(+ : dot)
        for (int64_t i = first; i < first + width; ++i)
          dot += float(x[i]) * float(y[i]) * (gains == nullptr ? 1 : float(gains[i]));
        dots.Row<float>(row)[part] = dot;
      });
    });
  });
}

void QkNorm(Tensor out, const QkNormTensors& norm) {
  WithElementType(out, [&]<typename T>() {
    ParallelRows(out, [&](int64_t row) {
      const T* x = norm.qkv.Row<T>(row);
      T* y = out.Row<T>(row);
      ForQueriesAndKeys(norm.shape, [&](int part, int64_t first, int64_t width) {
        NormalizeRow<T>(y + first, x + first, {norm.weight.As<T>() + first, 0}, nullptr, width,
                        QkMoments(norm, row, part));
      });
      std::copy(x + norm.weight.cols, x + out.cols, y + norm.weight.cols);
    });
  });
}

void QkNormBackward(const QkNormTensors& norm, Tensor dout, Tensor dots, Tensor dweight, bool accumulate) {
  std::vector<Moments> moments(2 * dout.rows);
  for (int64_t i = 0; i < std::ssize(moments); ++i)
    moments[i] = QkMoments(norm, i / 2, static_cast<int>(i % 2));
  WithElementType(dout, [&]<typename T>() {
    SumOverRows(dweight, dout.rows, accumulate, [&](int64_t row, int64_t i) {
      const Moments& of_part = moments[2 * row + (i < norm.shape.query_width() ? 0 : 1)];
      return float(dout.Row<T>(row)[i]) * of_part.Normalize(norm.qkv.Row<T>(row)[i]);
    });
    ParallelRows(dout, [&](int64_t row) {
      T* x = norm.qkv.Row<T>(row);
      const T* dy = dout.Row<T>(row);
      ForQueriesAndKeys(norm.shape, [&](int part, int64_t first, int64_t width) {
        const Moments& of_part = moments[2 * row + part];
        RowInputGradient<T>(x + first, x + first, {norm.weight.As<T>() + first, 0}, dy + first, nullptr,
                            width, of_part, {0, of_part.inv_rms * norm.MeanOf(dots.As<float>(), row, part)});
      });
      std::copy(dy + norm.weight.cols, dy + dout.cols, x + norm.weight.cols);
    });
  });
}

}  // namespace eagerpipe::cpu
