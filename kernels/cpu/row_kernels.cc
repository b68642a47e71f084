#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

#include "kernels/cpu/cpu_kernels.h"
#include "kernels/cpu/float_block.h"
#include "kernels/cpu/loops.h"
#include "kernels/cpu/softmax.h"
#include "kernels/cpu/vector_exp.h"

namespace eagerpipe::cpu {
namespace {

// Null if `table` does not hold that token.
template <typename T>
T* RowOfToken(const Tensor& table, const TokenIds& tokens, int64_t position) {
  const int64_t row = tokens.ids.As<int32_t>()[position] - tokens.first;
  return row >= 0 && row < table.rows ? table.Row<T>(row) : nullptr;
}

}  // namespace

void Rope(Tensor out, Tensor qkv, Tensor table, const AttentionShape& shape, bool inverse) {
  const int64_t half = table.cols / 2, rotated_width = shape.query_width() + shape.kv_width();
  const float direction = inverse ? -1 : 1;
  WithElementType(qkv, [&]<typename T>() {
    ParallelRows(qkv, [&](int64_t row) {
      const T* from = qkv.Row<T>(row);
      T* to = out.Row<T>(row);
      const float* angles = table.Row<float>(row % shape.seq);
      if (to != from) std::copy_n(from, qkv.cols, to);
      for (int64_t head = 0; head < rotated_width; head += shape.head_dim) {
#pragma omp simd
        for (int64_t i = 0; i < half; ++i) {
          auto first = float(from[head + i]), second = float(from[head + half + i]);
          Rotate(angles[i], direction * angles[half + i], first, second);
          to[head + i] = T(first);
          to[head + half + i] = T(second);
        }
      }
    });
  });
}

void WeightedGlu(Tensor out, Tensor gate_up, const RowWeights& weights, GateActivation activation) {
  WithElementType(out, [&]<typename T>() {
    WithGluFormula(activation, [&]<typename Formula>() {
      ParallelRows(out, [&](int64_t choice) {
        const int64_t row = weights.RowOf(choice);
        const T *gate = gate_up.Row<T>(row), *up = gate + out.cols;
        const float weight = weights.Of(choice);
        T* to = out.Row<T>(row);
#pragma omp simd
        for (int64_t i = 0; i < out.cols; ++i)
          to[i] = T(weight * Formula::Value(float(gate[i]), float(up[i])));
      });
    });
  });
}

void WeightedGluBackward(Tensor gate_up, Tensor dweights, Tensor dout, const RowWeights& weights,
                         GateActivation activation) {
  WithElementType(dout, [&]<typename T>() {
    WithGluFormula(activation, [&]<typename Formula>() {
      ParallelRows(dout, [&](int64_t choice) {
        const int64_t row = weights.RowOf(choice);
        T *gates = gate_up.Row<T>(row), *ups = gates + dout.cols;
        const T* from = dout.Row<T>(row);
        const float weight = weights.Of(choice);
        float dweight = 0;
#pragma omp simd reduction(+ : dweight)
        for (int64_t i = 0; i < dout.cols; ++i) {
          auto gate = float(gates[i]), up = float(ups[i]);
          dweight += float(from[i]) * Formula::Value(gate, up);
          Formula::Gradient(weight * float(from[i]), gate, up);
          gates[i] = T(gate);
          ups[i] = T(up);
        }
        if (!dweights.empty()) dweights.As<float>()[choice] = dweight;
      });
    });
  });
}

void Glu(Tensor out, Tensor gate_up, GateActivation activation) { WeightedGlu(out, gate_up, {}, activation); }

void GluBackward(Tensor gate_up, Tensor dout, GateActivation activation) {
  WeightedGluBackward(gate_up, {}, dout, {}, activation);
}

void Embed(Tensor out, Tensor table, const TokenIds& tokens, bool accumulate, float scale) {
  WithElementType(out, [&]<typename T>() {
    ParallelRows(out, [&](int64_t row) {
      const T* from = RowOfToken<T>(table, tokens, row);
      T* to = out.Row<T>(row);
      for (int64_t i = 0; i < out.cols; ++i) {
        const float value = from != nullptr ? scale * float(from[i]) : 0;
        to[i] = T(accumulate ? float(to[i]) + value : value);
      }
    });
  });
}

void EmbedBackward(Tensor dtable, Tensor dout, const TokenIds& tokens, float scale) {
  WithElementType(dout, [&]<typename T>() {
    for (int64_t row = 0; row < dout.rows; ++row) {
      const T* from = dout.Row<T>(row);
      auto* to = RowOfToken<float>(dtable, tokens, row);
      if (to == nullptr) continue;
      for (int64_t i = 0; i < dout.cols; ++i) to[i] += scale * float(from[i]);
    }
  });
}

void LogSumExp(Tensor out, Tensor logits, int64_t vocabulary) {
  ParallelRows(logits, [&](int64_t row) {
    thread_local std::vector<float> buffer, copy;
    const float* values = LoadBlock(logits, {row, 0, 1, vocabulary}, buffer).data;
    copy.assign(values, values + vocabulary);
    out.As<float>()[row] = Softmax(copy.data(), vocabulary, 1);
  });
}

void CrossEntropy(Tensor logits, const LossArguments& loss) {
  const float scale = *loss.scale.As<float>();
  std::vector<double> losses(logits.rows);
  ParallelRows(logits, [&](int64_t row) {
    thread_local std::vector<float> buffer;
    const Rectangle part{row, 0, 1, logits.cols};
    const FloatBlock block = LoadBlock(logits, part, buffer);
    const int32_t target = loss.targets.As<int32_t>()[row];
    if (target >= 0) {
      const int64_t column = target - loss.first_token;
      const bool holds_target = column >= 0 && column < loss.vocabulary;
      const float target_logit = holds_target ? block.data[column] : 0;
      float log_sum = Softmax(block.data, loss.vocabulary, scale);
      if (!loss.log_sums.empty()) {
        const float of_all = CombineLogSums(loss.log_sums.As<float>() + row, loss.log_sums.rows, logits.rows);
        const float share = std::exp(log_sum - of_all);
        for (int64_t i = 0; i < loss.vocabulary; ++i) block.data[i] *= share;
        log_sum = of_all;
      }
      if (holds_target) {
        losses[row] = log_sum - target_logit;
        block.data[column] -= scale;
      }
    }
    std::fill(block.data + (target >= 0 ? loss.vocabulary : 0), block.data + logits.cols, 0.0F);
    StoreBlock(logits, part, block);
  });
  *loss.loss_sum.As<double>() += std::accumulate(losses.begin(), losses.end(), 0.0);
}

}  // namespace eagerpipe::cpu
