#pragma once

#include "models/layers/adapter.h"
#include "models/layers/layer.h"

namespace eagerpipe {

// y = scale (x W' + b) for a weight W of [outputs, inputs], with any LoRA term, and its gradients. In FP8 it
// also keeps the copies of x and dy that the matmuls read.
class Linear {
 public:
  // Its parameters are `role` and, if there is one, `role`.bias. A call takes at most `tokens` rows from each
  // slot.
  Linear(const ModelContext& context, int layer, const std::string& role, int64_t tokens, double scale = 1);

  int64_t inputs() const { return weight_.weight.cols; }
  int64_t outputs() const { return weight_.weight.rows; }
  bool is_fp8() const { return weight_.operand.is_fp8(); }
  bool weight_trains() const { return !weight_.grad.empty(); }
  // In FP8 the matmuls keep their own copies of x and dy.
  bool WeightGradReadsPlain() const { return weight_trains() && !is_fp8(); }
  // If so, it reads the plain x and dy in `Forward` and `BackwardInput`.
  bool has_adapter() const { return adapter_.exists(); }

  // `scale` times the sum of dy's rows, which is left to whichever kernel reads them anyway.
  Tensor bias_grad() const { return bias_.grad; }

  void AllocateScratch(Arena& arena);
  void AllocateSaved(Arena& arena, int slots);

  // `x` and `dy` as operands, which an operation has yet to write or quantise. In FP8, only their shapes
  // matter by the time of `BackwardWeight`.
  Operand Input(Tensor x, int slot) const;
  Operand OutputGrad(Tensor dy, int slot) const;

  // With a weight that is sharded by columns, y is one rank's term, and only one rank `adds_bias`. Without
  // `y` it only rebuilds what the backward pass needs.
  void Forward(const Pass& pass, Tensor y, const Operand& x, Tensor residual = {},
               bool adds_bias = true) const;

  // `dx` may be absent, or be `x`, which only an adapter reads.
  void BackwardInput(const Pass& pass, Tensor dx, const Operand& dy, Tensor x = {}) const;

  // Nothing, for a frozen weight.
  void BackwardWeight(Ops& ops, const Operand& x, const Operand& dy, bool accumulate) const;

 private:
  // Only the weight's gradient reads the transposed copy, so only that one is saved, and only if
  // the weight trains.
  struct Copies {
    Tensor by_rows, by_columns;
  };

  void AllocateTransposedCopies(Arena& arena, int slots);
  Operand WithCopies(Tensor plain, const Copies& copies, int slot, Fp8Format format,
                     Fp8Scale LinearScales::* scale) const;

  Tensor ScaledBias(Ops& ops) const;

  const Parameter &weight_, &bias_;
  Adapter adapter_;
  int64_t tokens_;
  float scale_;
  Tensor scaled_bias_;  // scratch
  Copies input_, output_grad_;
};

}  // namespace eagerpipe
