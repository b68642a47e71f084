#include "kernels/features.h"

#include <algorithm>
#include <vector>

#include "kernels/cpu/cpu_kernels.h"
#include "kernels/cpu/loops.h"

namespace eagerpipe::cpu {
namespace {

template <typename T>
void MultiplyVector(const MatVecTask& task) {
  constexpr int64_t kColumnsAtOnce = 256;
  const Tensor& matrix = task.matrix;
  const auto* x = task.x.As<float>();
  auto* y = task.y.As<float>();
  if (!task.transposed) {
    return ParallelRows(
        matrix, [&](int64_t row) { y[row] = DotOverLanes(OneLane(), matrix.Row<T>(row), x, matrix.cols); });
  }
  ParallelChunks(matrix.cols, kColumnsAtOnce, [&](int64_t begin, int64_t end) {
    std::fill(y + begin, y + end, 0);
    for (int64_t row = 0; row < matrix.rows; ++row) {
      const T* values = matrix.Row<T>(row);
      const float factor = x[row];
      for (int64_t col = begin; col < end; ++col) y[col] += factor * float(values[col]);
    }
  });
}

}  // namespace

void AttentionEntropy(Tensor out, const AttentionHead& head) {
  constexpr int64_t kQueriesAtOnce = 32;
  WithElementType(head.queries, [&]<typename T>() {
    ParallelChunks(head.queries.rows, kQueriesAtOnce, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) AttentionEntropyOfRow<T>(OneLane(), out, head, row);
    });
  });
}

void SoftmaxEntropy(Tensor out, Tensor logits, int64_t columns) {
  ParallelRows(logits,
               [&](int64_t row) { out.As<float>()[row] = EntropyOfLogits(logits.Row<float>(row), columns); });
}

void MatVecs(const std::vector<MatVecTask>& tasks) {
  for (const MatVecTask& task : tasks)
    WithElementType(task.matrix, [&]<typename T>() { MultiplyVector<T>(task); });
}

}  // namespace eagerpipe::cpu
