#pragma once

#include "models/layer.h"

namespace eagerpipe {

// y = x W' + b for a weight W of [outputs, inputs], and its gradients. In FP8 it also keeps the copies of x
// and dy that the products read.
class Linear {
 public:
  // `bias` may be absent. A call takes at most `tokens` rows from each slot.
  Linear(const Parameter& weight, const Parameter& bias, int64_t tokens)
      : weight_(weight), bias_(bias), tokens_(tokens) {}

  int64_t inputs() const { return weight_.weight.cols; }
  int64_t outputs() const { return weight_.weight.rows; }
  bool is_fp8() const { return weight_.operand.is_fp8(); }

  // The sum of dy's rows, which is left to whichever kernel reads them anyway.
  Tensor bias_grad() const { return bias_.grad; }

  void AllocateScratch(Arena& arena);
  void AllocateSaved(Arena& arena, int slots);

  // `x` and `dy` as operands, which an operation has yet to write or quantise. In FP8, only their shapes
  // matter by the time of `BackwardWeight`.
  Operand Input(Tensor x, int slot) const;
  Operand OutputGrad(Tensor dy, int slot) const;

  void Forward(Ops& ops, Tensor y, const Operand& x, Tensor residual = {}) const;
  // For a weight that is cut by columns: one tensor rank's term of y, without the bias unless `is_first`.
  void ForwardTerm(Ops& ops, Tensor term, const Operand& x, bool is_first) const;

  void BackwardInput(Ops& ops, Tensor dx, const Operand& dy) const;

  void BackwardWeight(Ops& ops, const Operand& x, const Operand& dy, bool accumulate) const;

 private:
  // Only the weight's gradient reads the transposed copy, so only that one is saved.
  struct Copies {
    Tensor by_rows, by_columns;
  };

  Operand WithCopies(Tensor plain, const Copies& copies, int slot, Fp8Format format,
                     Fp8Scale LinearScales::* scale) const;

  const Parameter &weight_, &bias_;
  int64_t tokens_;
  Copies input_, output_grad_;
};

}  // namespace eagerpipe
