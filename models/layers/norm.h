#pragma once

#include <string>

#include "models/layers/declaration.h"
#include "models/layers/parameter_list.h"

namespace eagerpipe {

// What kernels add to a norm's weight.
inline float WeightOffset(NormKind kind) { return 1 - NeutralWeight(kind); }

void AddNormFields(const std::string& key, const NormSpec& norm, Fields& fields);

// A norm of the residual stream, over this rank's tokens. `statistics` is FP32 [own tokens, 2], written
// forward and read backward. An absent norm passes its input on.
class Norm {
 public:
  Norm(const NormSpec& spec, const ModelContext& context, int layer, const std::string& role);

  bool exists() const { return spec_.exists(); }
  bool trains() const { return !weight_.grad.empty() || !bias_.grad.empty(); }

  // y = norm(x) + residual.
  void Forward(const Pass& pass, Tensor y, Tensor x, Tensor statistics, Tensor residual = {}) const;
  // `dx`, which may be `x`, also gets `residual`, and `residual_sums` the sum of that one's rows.
  void Backward(const Pass& pass, Tensor dx, Tensor x, Tensor statistics, Tensor dy, Tensor residual = {},
                Tensor residual_sums = {}) const;

  // The same at the start of a tensor-parallel layer, where `y` has all tokens: it is all-gathered, and `dy`,
  // of which each rank has a term, is reduce-scattered.
  void ForwardAndGather(const Pass& pass, Tensor y, Tensor x, Tensor statistics) const;
  void ReduceAndBackward(const Pass& pass, Tensor dx, Tensor x, Tensor statistics, Tensor dy,
                         Tensor residual = {}, Tensor residual_sums = {}) const;

 private:
  NormTensors Tensors(Tensor x, Tensor statistics) const;

  const NormSpec& spec_;
  const Parameter &weight_, &bias_;
  Share tp_;
};

}  // namespace eagerpipe
