#pragma once

#include <cstdint>

#include "kernels/device/tensor.h"

namespace eagerpipe {

// Each token makes `top_k` choices of an expert, and each choice is a row of the experts' matmuls. So
// the number of rows is fixed, and only the boundaries between experts depend on the data.

inline constexpr int kMaxExperts = 1024, kMaxExpertsPerToken = 64, kMaxExpertGroups = 64;

inline constexpr int32_t kMaskedTarget = -1;
inline constexpr int32_t kPaddingTarget = -2;  // masked too, and its token counts for no expert's load

inline constexpr float kTinyScoreSum = 1e-20F;  // added to sums of scores that divide, as in transformers

enum class RouterScore : uint8_t { kSoftmax, kSigmoid };

struct RouterShape {
  int experts = 0, top_k = 0;
  RouterScore score = RouterScore::kSoftmax;
  bool normalizes = false;  // a token's weights are divided by their sum
  float scale = 1;          // of the weights, after that
  // A token chooses within the `top_groups` of these equal groups whose two best experts have the largest
  // sum.
  int groups = 1, top_groups = 1;

  bool operator==(const RouterShape&) const = default;
};

struct Routing {
  RouterShape shape;
  Tensor scores;   // FP32 [tokens, experts or more]; later columns are padding
  Tensor totals;   // FP32 [tokens, 1]: the sum of a token's scores
  Tensor experts;  // I32 [tokens, top_k], the best first
  Tensor weights;  // FP32, likewise
};

// Where choices stand among the experts' rows: by expert, and then in their own order.
struct ExpertRows {
  Tensor rows;     // I32 [tokens, top_k]
  Tensor offsets;  // I32, experts + 1 values: each expert's first row, and then the number of rows
};

// The choices of one micro-batch's tokens, padding aside.
struct ExpertLoad {
  Tensor counts;         // I32, a value for each expert
  Tensor targets;        // I32 [tokens, 1], which mark the padding
  Tensor probabilities;  // F64: each expert's, summed over the tokens; only `CountLoad` uses them

  EP_HOST_DEVICE bool IsPadding(int64_t token) const {
    return *targets.Row<int32_t>(token) == kPaddingTarget;
  }
};

struct RoutingGradients {
  Tensor dlogits;   // of the activations' type, and the scores' shape
  Tensor dweights;  // FP32 [tokens, top_k]
  // The gradient of this many times the auxiliary loss is added. With 0, `load` may be absent.
  float aux_loss_scale = 0;
  ExpertLoad load;
};

// Where `PermuteRows` finds the row of each choice.
struct RowSource {
  Tensor values;
  // Absent if `values` has a row for each token. Otherwise an `ExpertRows::rows` for each of `micro_batches`,
  // one under the other, as their values are.
  Tensor rows;
  int micro_batches = 1;

  // Rows are counted in 32 bits, which a GPU divides much faster.
  EP_HOST_DEVICE int64_t RowOf(int64_t choice, int64_t top_k) const {
    const auto index = static_cast<uint32_t>(choice);
    if (rows.data == nullptr) return index / static_cast<uint32_t>(top_k);
    const uint32_t each = static_cast<uint32_t>(values.rows) / micro_batches;
    return index - index % each + rows.As<int32_t>()[choice];
  }
};

// A weight for each row of a gated linear unit.
struct RowWeights {
  Tensor weights;  // FP32, a value for each choice; absent for ones
  Tensor rows;     // `ExpertRows::rows`; absent if choices and rows are in one order

  EP_HOST_DEVICE float Of(int64_t choice) const {
    return weights.data == nullptr ? 1 : weights.As<float>()[choice];
  }
  EP_HOST_DEVICE int64_t RowOf(int64_t choice) const {
    return rows.data == nullptr ? choice : rows.As<int32_t>()[choice];
  }
};

// With a weight W of [experts x outputs, inputs], x of [rows, inputs] and y of [rows, outputs], and each
// expert on its own rows:
enum class GroupedPass : uint8_t {
  kForward,     // out = y, a = x, b = W:    y = x W'
  kInputGrad,   // out = dx, a = dy, b = W:  dx = dy W
  kWeightGrad,  // out = dW, a = dy, b = x:  dW = dy' x, in FP32; zeros for an expert without rows
};

struct GroupedOperands {
  GroupedPass pass = GroupedPass::kForward;
  Tensor out, a, b;
  Tensor offsets;           // `ExpertRows::offsets`
  bool accumulate = false;  // adds to dW

  int experts() const { return static_cast<int>(offsets.size()) - 1; }
  int64_t rows() const { return a.rows; }
  int64_t outputs() const { return pass == GroupedPass::kForward ? out.cols : a.cols; }
  int64_t inputs() const { return b.cols; }
};

}  // namespace eagerpipe
