#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "kernels/ops.h"
#include "models/params/parameters.h"
#include "runtime/engine/rank_group.h"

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

// What the optimizer keeps for this rank's part of each parameter, beside its master weights.
class OptimizerState {
 public:
  struct Moments {
    Tensor momentum, variance;  // FP32, like `OwnPart::master`
  };

  void Allocate(Arena& arena, const Parameters& parameters);

  const Moments& Of(const Parameter& parameter) const { return moments_.at(parameter.index); }

  // The same by the names that checkpoints give them.
  std::vector<std::pair<std::string, Tensor>> NamedOf(const Parameter& parameter) const;

 private:
  std::map<int, Moments> moments_;  // by the parameter's index
};

// AdamW over one rank's part of the parameters: a distributed optimizer, as in ZeRO-1.
class Optimizer {
 public:
  // All but `options` outlive this.
  Optimizer(const AdamOptions& options, const Parameters& parameters, const OptimizerState& state, Ops& ops,
            const RankGroups& groups)
      : options_(options), parameters_(parameters), state_(state), ops_(ops), groups_(groups) {}

  // Completes the gradients of tied weights, and of those that every tensor-parallel rank holds. Then writes
  // the sum of squares of this rank's part of each to its row of `squares`.
  void MeasureGradients(Tensor squares);

  // `norm` is global and finite.
  void Update(double learning_rate, double norm);

  // Gives every data-parallel rank the working weights that the others hold the masters of.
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
  const OptimizerState& state_;
  Ops& ops_;
  const RankGroups& groups_;
  int64_t updates_ = 0;
};

}  // namespace eagerpipe
