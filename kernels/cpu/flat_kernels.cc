#include <numeric>
#include <vector>

#include "kernels/cpu/cpu_kernels.h"
#include "kernels/cpu/loops.h"
#include "kernels/cpu/vector_exp.h"

namespace eagerpipe::cpu {
namespace {

// Calls `body(i)` for each element; the calls are independent.
template <typename Body>
void ParallelElements(const Tensor& tensor, Body body) {
  ParallelChunks(tensor.size(), kGrainElements, [&](int64_t begin, int64_t end) {
    const Body local = body;  // lets the compiler keep what it captures in registers
#pragma omp simd
    for (int64_t i = begin; i < end; ++i) local(i);
  });
}

}  // namespace

void Gelu(Tensor out, Tensor x) {
  WithElementType(x, [&]<typename T>() {
    ParallelElements(x, [=](int64_t i) { out.As<T>()[i] = T(GeluValue(float(x.As<T>()[i]))); });
  });
}

void GeluBackward(Tensor x, Tensor dout) {
  WithElementType(x, [&]<typename T>() {
    ParallelElements(
        x, [=](int64_t i) { x.As<T>()[i] = T(float(dout.As<T>()[i]) * GeluSlope(float(x.As<T>()[i]))); });
  });
}

void SumSquares(Tensor sum, Tensor x) {
  std::vector<double> partial(CeilDiv(x.size(), kGrainElements));
  ParallelChunks(x.size(), kGrainElements, [&](int64_t begin, int64_t end) {
    const auto* values = x.As<float>();
    double squares = 0;
#pragma omp simd reduction(+ : squares)
    for (int64_t i = begin; i < end; ++i) squares += double{values[i]} * values[i];
    partial[begin / kGrainElements] = squares;
  });
  *sum.As<double>() = std::accumulate(partial.begin(), partial.end(), 0.0);
}

void AdamW(const AdamTensors& tensors, const AdamStep& step) {
  ParallelElements(tensors.master, [tensors, step](int64_t i) {
    AdamUpdate(step, tensors.grad.As<float>()[i], tensors.master.As<float>()[i],
               tensors.momentum.As<float>()[i], tensors.variance.As<float>()[i]);
  });
  if (tensors.weight.data != tensors.master.data) Convert(tensors.weight, tensors.master);
}

void Add(Tensor to, Tensor from) {
  WithElementType(to, [&]<typename T>() {
    ParallelElements(to,
                     [=](int64_t i) { to.As<T>()[i] = T(float(to.As<T>()[i]) + float(from.As<T>()[i])); });
  });
}

void Scale(Tensor to, Tensor from, float factor) {
  WithElementType(to, [&]<typename T>() {
    ParallelElements(to, [=](int64_t i) { to.As<T>()[i] = T(factor * float(from.As<T>()[i])); });
  });
}

void SpreadBlocks(Tensor full, Tensor compact, const BlockDiagonal& layout) {
  WithElementType(full, [&]<typename T>() {
    ParallelRows(full, [&](int64_t row) {
      for (int64_t col = 0; col < full.cols; col += layout.block_cols) {
        T* to = full.Row<T>(row) + col;
        const int64_t from = layout.CompactIndex(row, col);
        from < 0 ? std::fill_n(to, layout.block_cols, T(0))
                 : std::copy_n(compact.As<T>() + from, layout.block_cols, to);
      }
    });
  });
}

void GatherBlocks(Tensor compact, Tensor full, const BlockDiagonal& layout, bool accumulate) {
  ParallelRows(full, [&](int64_t row) {
    for (int64_t col = 0; col < full.cols; col += layout.block_cols) {
      const int64_t at = layout.CompactIndex(row, col);
      for (int64_t i = 0; at >= 0 && i < layout.block_cols; ++i) {
        float& to = compact.As<float>()[at + i];
        to = (accumulate ? to : 0) + full.Row<float>(row)[col + i];
      }
    }
  });
}

void Convert(Tensor to, Tensor from) {
  WithElementType(to, [&]<typename T>() {
    ParallelElements(to, [=](int64_t i) { to.As<T>()[i] = T(from.As<float>()[i]); });
  });
}

void FillNormal(Tensor out, uint64_t seed, float mean, float stddev, Numbering numbering) {
  WithElementType(out, [&]<typename T>() {
    ParallelElements(out, [=](int64_t i) {
      out.As<T>()[i] = T(mean + stddev * StandardNormal(seed, numbering.Of(i, out.cols)));
    });
  });
}

}  // namespace eagerpipe::cpu
