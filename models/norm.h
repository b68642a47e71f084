#pragma once

#include "models/layer.h"

namespace eagerpipe {

// A layer's RMSNorm or LayerNorm. `statistics` is FP32 [own tokens, 2], written forward and read backward.
class Norm {
 public:
  Norm(const ModelContext& context, int layer)
      : weight_(context.parameters.Get(layer, Role::kNorm)),
        bias_(context.parameters.Get(layer, Role::kNormBias)),
        epsilon_(static_cast<float>(context.config.norm_epsilon)),
        tensor_(context.tensor) {}

  // `x` has this rank's tokens, and `y` all.
  void Forward(const Pass& pass, Tensor y, Tensor x, Tensor statistics) const {
    pass.ops.Norm(y.Part(tensor_), {x, weight_.weight, bias_.weight, statistics}, epsilon_);
    pass.Show(Spot::kNormed, y.Part(tensor_));
    if (pass.group != nullptr) pass.group->AllGather(y, y.Part(tensor_));
  }

  // `dy` is this rank's term of a sum over the group, for all tokens.
  void Backward(const Pass& pass, Tensor dx, Tensor x, Tensor statistics, Tensor dy, Tensor residual = {},
                Tensor residual_sums = {}) const {
    if (pass.group != nullptr) pass.group->ReduceScatter(dy.Part(tensor_), dy);
    pass.ShowGradient(Spot::kNormed, dy.Part(tensor_));
    pass.ops.NormBackward(
        {x, weight_.weight, bias_.weight, statistics},
        {dy.Part(tensor_), residual, dx, weight_.grad, bias_.grad, residual_sums, pass.accumulate});
  }

 private:
  const Parameter &weight_, &bias_;
  float epsilon_;
  Share tensor_;
};

}  // namespace eagerpipe
