#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>
#include <vector>

#include "kernels/cpu/cpu_kernels.h"
#include "kernels/cpu/float_block.h"
#include "kernels/cpu/loops.h"
#include "kernels/cpu/softmax.h"
#include "kernels/cpu/vector_exp.h"

namespace eagerpipe::cpu {
namespace {

template <typename T>
void NormWeightGradient(const NormTensors& norm, const NormGradients& gradients) {
  constexpr int64_t kColumns = 256;
  auto* dweight = gradients.dweight.As<float>();
  ParallelPieces(norm.x.cols, kColumns, [&](int64_t begin, int64_t end) {
    if (!gradients.accumulate) std::fill(dweight + begin, dweight + end, 0.0F);
    for (int64_t row = 0; row < norm.x.rows; ++row) {
      const T *x = RowOf<T>(norm.x, row), *dy = RowOf<T>(gradients.dy, row);
      const float inv_rms = norm.inv_rms.As<float>()[row];
      for (int64_t i = begin; i < end; ++i) dweight[i] += float(dy[i]) * float(x[i]) * inv_rms;
    }
  });
}

template <typename T>
void NormInputGradient(const NormTensors& norm, const NormGradients& gradients, int64_t row) {
  const int64_t width = norm.x.cols;
  const T *x = RowOf<T>(norm.x, row), *dy = RowOf<T>(gradients.dy, row), *weight = norm.weight.As<T>();
  const T* residual = gradients.residual.empty() ? nullptr : RowOf<T>(gradients.residual, row);
  const float inv_rms = norm.inv_rms.As<float>()[row];
  float dot = 0;
#pragma omp simd reduction(+ : dot)
  for (int64_t i = 0; i < width; ++i) dot += float(dy[i]) * float(weight[i]) * float(x[i]);
  const float along_x = dot * inv_rms * inv_rms / static_cast<float>(width);
  T* dx = RowOf<T>(gradients.dx, row);
#pragma omp simd
  for (int64_t i = 0; i < width; ++i) {
    const float through_norm = inv_rms * (float(dy[i]) * float(weight[i]) - float(x[i]) * along_x);
    dx[i] = T(residual == nullptr ? through_norm : through_norm + float(residual[i]));
  }
}

}  // namespace

void RmsNorm(Tensor y, const NormTensors& norm, float epsilon) {
  WithElementType(y, [&]<typename T>() {
    ParallelRows(y, [&](int64_t row) {
      const T *x = RowOf<T>(norm.x, row), *weight = norm.weight.As<T>();
      float squares = 0;
#pragma omp simd reduction(+ : squares)
      for (int64_t i = 0; i < y.cols; ++i) squares += float(x[i]) * float(x[i]);
      const float inv_rms = 1 / std::sqrt(squares / static_cast<float>(y.cols) + epsilon);
      norm.inv_rms.As<float>()[row] = inv_rms;
      T* out = RowOf<T>(y, row);
#pragma omp simd
      for (int64_t i = 0; i < y.cols; ++i) out[i] = T(float(x[i]) * inv_rms * float(weight[i]));
    });
  });
}

void RmsNormBackward(const NormTensors& norm, const NormGradients& gradients) {
  WithElementType(norm.x, [&]<typename T>() {
    NormWeightGradient<T>(norm, gradients);  // first, since dx may overwrite x
    ParallelRows(norm.x, [&](int64_t row) { NormInputGradient<T>(norm, gradients, row); });
  });
}

void Rope(Tensor out, Tensor qkv, Tensor table, const AttentionShape& shape, bool inverse) {
  const int64_t half = shape.head_dim / 2, rotated_width = shape.query_width() + shape.kv_width();
  const float direction = inverse ? -1 : 1;
  WithElementType(qkv, [&]<typename T>() {
    ParallelRows(qkv, [&](int64_t row) {
      const T* from = RowOf<T>(qkv, row);
      T* to = RowOf<T>(out, row);
      const float* angles = RowOf<float>(table, row % shape.seq);
      for (int64_t head = 0; head < rotated_width; head += shape.head_dim) {
#pragma omp simd
        for (int64_t i = 0; i < half; ++i) {
          auto first = float(from[head + i]), second = float(from[head + half + i]);
          Rotate(angles[i], direction * angles[half + i], first, second);
          to[head + i] = T(first);
          to[head + half + i] = T(second);
        }
      }
      if (to != from) std::copy(from + rotated_width, from + qkv.cols, to + rotated_width);
    });
  });
}

void SwiGlu(Tensor out, Tensor gate_up) {
  WithElementType(out, [&]<typename T>() {
    ParallelRows(out, [&](int64_t row) {
      const T *gate = RowOf<T>(gate_up, row), *up = gate + out.cols;
      T* to = RowOf<T>(out, row);
#pragma omp simd
      for (int64_t i = 0; i < out.cols; ++i) to[i] = T(SwiGluValue(float(gate[i]), float(up[i])));
    });
  });
}

void SwiGluBackward(Tensor gate_up, Tensor dout) {
  WithElementType(dout, [&]<typename T>() {
    ParallelRows(dout, [&](int64_t row) {
      T *gates = RowOf<T>(gate_up, row), *ups = gates + dout.cols;
      const T* from = RowOf<T>(dout, row);
#pragma omp simd
      for (int64_t i = 0; i < dout.cols; ++i) {
        auto gate = float(gates[i]), up = float(ups[i]);
        SwiGluGradient(float(from[i]), gate, up);
        gates[i] = T(gate);
        ups[i] = T(up);
      }
    });
  });
}

void Embed(Tensor out, Tensor table, Tensor tokens) {
  ParallelRows(out, [&](int64_t row) {
    const Tensor from = table.Rows(tokens.As<int32_t>()[row], 1);
    std::memcpy(out.Rows(row, 1).data, from.data, from.bytes());
  });
}

void EmbedBackward(Tensor dtable, Tensor dout, Tensor tokens) {
  WithElementType(dout, [&]<typename T>() {
    for (int64_t row = 0; row < dout.rows; ++row) {
      const T* from = RowOf<T>(dout, row);
      auto* to = RowOf<float>(dtable, tokens.As<int32_t>()[row]);
      for (int64_t i = 0; i < dout.cols; ++i) to[i] += float(from[i]);
    }
  });
}

void CrossEntropy(Tensor loss_sum, Tensor logits, Tensor targets, int64_t vocabulary, float scale) {
  std::vector<double> losses(logits.rows);
  ParallelRows(logits, [&](int64_t row) {
    thread_local std::vector<float> buffer;
    const Rectangle part{row, 0, 1, logits.cols};
    const FloatBlock block = LoadBlock(logits, part, buffer);
    const int32_t target = targets.As<int32_t>()[row];
    if (target >= 0) {
      const float target_logit = block.data[target];
      losses[row] = Softmax(block.data, vocabulary, scale) - target_logit;
      block.data[target] -= scale;
    }
    std::fill(block.data + (target >= 0 ? vocabulary : 0), block.data + logits.cols, 0.0F);
    StoreBlock(logits, part, block);
  });
  *loss_sum.As<double>() += std::accumulate(losses.begin(), losses.end(), 0.0);
}

}  // namespace eagerpipe::cpu
