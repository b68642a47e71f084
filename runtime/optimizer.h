#pragma once

#include <cstdint>
#include <span>

#include "kernels/ops.h"
#include "models/parameters.h"
#include "runtime/rank_group.h"

namespace eagerpipe {

struct AdamOptions {
  double beta1 = 0.9, beta2 = 0.95, epsilon = 1e-8;
  double weight_decay = 0.1;  // of matrices and embeddings
  double clip_norm = 1;       // 0 is off
};

// The global gradient norm, from every parameter's sum of squares in table order.
double GradientNorm(std::span<const double> squares);

// What gradients are multiplied by, as in torch.nn.utils.clip_grad_norm_.
double ClipFactor(double norm, double clip_norm);

// AdamW over one rank's part of the parameters.
class Optimizer {
 public:
  // `parameters`, `ops` and `groups` outlive this.
  Optimizer(const AdamOptions& options, const Parameters& parameters, Ops& ops, const RankGroups& groups)
      : options_(options), parameters_(parameters), ops_(ops), groups_(groups) {}

  // Completes the gradients of tied weights, and of those that every tensor rank holds. Then writes the sum
  // of squares of this rank's part of each to its row of `squares`.
  void MeasureGradients(Tensor squares);

  // `norm` is global and finite.
  void Update(double learning_rate, double norm);

  // Gives every replica the working weights that the others hold the masters of.
  void GatherWeights();

  // How many updates were made, for the bias correction.
  int64_t updates() const { return updates_; }
  void set_updates(int64_t updates) { updates_ = updates; }

  // The last update before its rate and decay, as a formula of the two moments.
  SummaryFormula LastUpdate() const;

  // Launches each kernel once. `scratch` is a column of at least six F64.
  void WarmUp(Tensor scratch, DType dtype);

 private:
  double BiasCorrection(double beta) const;

  AdamOptions options_;
  const Parameters& parameters_;
  Ops& ops_;
  const RankGroups& groups_;
  int64_t updates_ = 0;
};

}  // namespace eagerpipe
