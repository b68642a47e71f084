#pragma once

#include "models/layer.h"

namespace eagerpipe {

// A layer's RMSNorm or LayerNorm. `statistics` is FP32 [tokens, 2], written forward and read backward.
class Norm {
 public:
  Norm(const ModelContext& context, int layer)
      : weight_(context.parameters.Get(layer, Role::kNorm)),
        bias_(context.parameters.Get(layer, Role::kNormBias)),
        epsilon_(static_cast<float>(context.config.norm_epsilon)) {}

  void Forward(const Pass& pass, const Operand& y, Tensor x, Tensor statistics) const {
    pass.ops.Norm(y.plain, {x, weight_.weight, bias_.weight, statistics}, epsilon_);
    pass.ops.Quantize(y);
  }

  void Backward(const Pass& pass, Tensor dx, Tensor x, Tensor statistics, Tensor dy, Tensor residual = {},
                Tensor residual_sums = {}) const {
    pass.ops.NormBackward({x, weight_.weight, bias_.weight, statistics},
                          {dy, residual, dx, weight_.grad, bias_.grad, residual_sums, pass.accumulate});
  }

 private:
  const Parameter &weight_, &bias_;
  float epsilon_;
};

}  // namespace eagerpipe
