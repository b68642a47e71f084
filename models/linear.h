#pragma once

#include "models/layer.h"

namespace eagerpipe {

// y = x W' for a weight W of [outputs, inputs], and its two gradients.
class Linear {
 public:
  explicit Linear(const Parameter& parameter) : weight_(parameter.weight), grad_(parameter.grad) {}

  int64_t inputs() const { return weight_.cols; }
  int64_t outputs() const { return weight_.rows; }

  void Forward(Ops& ops, Tensor y, Tensor x, Tensor residual = {}) const {
    ops.Matmul(y, x, weight_, {.transpose_b = true, .addend = residual});
  }

  void BackwardInput(Ops& ops, Tensor dx, Tensor dy) const { ops.Matmul(dx, dy, weight_, {}); }

  void BackwardWeight(Ops& ops, Tensor x, Tensor dy, bool accumulate) const {
    ops.Matmul(grad_, dy, x, {.transpose_a = true, .addend = accumulate ? grad_ : Tensor()});
  }

 private:
  Tensor weight_, grad_;
};

}  // namespace eagerpipe
