#pragma once

#include <cfloat>

#include "kernels/op_arguments.h"

// The arithmetic of the monitor's L2 features, for both back ends. kernels/routing.h explains `Lanes`.
namespace eagerpipe {

template <typename Lanes, typename A, typename B>
EP_HOST_DEVICE float DotOverLanes(const Lanes& lanes, const A* a, const B* b, int64_t count) {
  constexpr int64_t kSums = 4, kStride = Lanes::kCount;  // independent sums, whose loads overlap
  float sums[kSums] = {};                                // NOLINT(modernize-avoid-c-arrays): for kernels
  int64_t i = lanes.index;
  for (; i + (kSums - 1) * kStride < count; i += kSums * kStride) {
    for (int64_t k = 0; k < kSums; ++k) sums[k] += float(a[i + k * kStride]) * float(b[i + k * kStride]);
  }
  for (; i < count; i += kStride) sums[0] += float(a[i]) * float(b[i]);
  return lanes.Sum((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

// A softmax that meets its scores one by one, and keeps none.
class OnlineSoftmax {
 public:
  EP_HOST_DEVICE void Add(float score) {
    const float largest = fmaxf(score, largest_), shift = largest_ - largest, below = score - largest;
    const float rescale = expf(shift), term = expf(below);
    weighted_ = rescale * (weighted_ + total_ * shift) + term * below;
    total_ = rescale * total_ + term;
    largest_ = largest;
  }

  EP_HOST_DEVICE float Entropy() const { return logf(total_) - weighted_ / total_; }
  EP_HOST_DEVICE float LargestProbability() const { return 1 / total_; }

 private:
  float largest_ = -FLT_MAX;
  float total_ = 0, weighted_ = 0;  // the sums of exp(d) and of d exp(d), where d = score - largest_
};

template <typename T, typename Lanes>
EP_HOST_DEVICE void AttentionEntropyOfRow(const Lanes& lanes, const Tensor& out, const AttentionHead& head,
                                          int64_t row) {
  const AttentionShape& shape = head.shape;
  const int query = head.first_query + static_cast<int>(row);
  const int position = head.positions.data == nullptr ? query : *head.positions.Row<int32_t>(row);
  const float scale = shape.scale();
  OnlineSoftmax softmax;
  for (int key = shape.FirstKey(query, position); key <= query; ++key) {
    softmax.Add(scale * DotOverLanes(lanes, head.queries.Row<T>(row), head.keys.Row<T>(key) + head.key_column,
                                     shape.head_dim));
  }
  if (lanes.index != 0) return;
  out.Row<float>(0)[row] = softmax.Entropy();
  out.Row<float>(1)[row] = softmax.LargestProbability();
}

EP_HOST_DEVICE inline float EntropyOfLogits(const float* logits, int64_t count) {
  OnlineSoftmax softmax;
  for (int64_t i = 0; i < count; ++i) softmax.Add(logits[i]);
  return softmax.Entropy();
}

}  // namespace eagerpipe
