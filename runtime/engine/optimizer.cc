#include "runtime/engine/optimizer.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

namespace eagerpipe {

double GradientNorm(std::span<const double> squares) {
  return std::sqrt(std::accumulate(squares.begin(), squares.end(), 0.0));
}

double ClipFactor(double norm, double clip_norm) {
  return clip_norm > 0 ? std::min(1.0, clip_norm / (norm + 1e-6)) : 1;
}

void OptimizerState::Allocate(Arena& arena, const Parameters& parameters) {
  for (const Parameter& parameter : parameters.owned()) {
    Moments& moments = moments_[parameter.index];
    for (Tensor* moment : {&moments.momentum, &moments.variance})
      *moment = arena.Allocate(DType::kF32, parameter.own.master.rows, parameter.own.master.cols);
  }
}

std::vector<std::pair<std::string, Tensor>> OptimizerState::NamedOf(const Parameter& parameter) const {
  return {{"momentum", Of(parameter).momentum}, {"variance", Of(parameter).variance}};
}

void Optimizer::MeasureGradients(Tensor squares) {
  if (const Parameter* tied = parameters_.aliased(); tied != nullptr && tied->is_updated)
    ops_.Add(tied->own.grad, parameters_.alias().own.grad);
  if (groups_.tp) {
    std::vector<SharedTensor> replicated;
    for (const Parameter& parameter : parameters_.owned()) {
      if (parameter.spec->shard_dim == ShardDim::kReplicated) replicated.push_back({parameter.own.grad});
    }
    groups_.tp->Run(CollectiveKind::kAllReduce, replicated);
  }
  for (const Parameter& parameter : parameters_.owned()) {
    if (!parameters_.IsDuplicate(parameter))
      ops_.SumSquares(squares.Rows(parameter.index, 1), parameter.own.grad);
  }
}

void Optimizer::GatherWeights() {
  if (!groups_.dp) return;
  std::vector<SharedTensor> weights;
  for (const Parameter& parameter : parameters_.owned())
    weights.push_back({parameter.padded_weight, parameter.own.weight});
  groups_.dp->Run(CollectiveKind::kAllGather, weights);
}

double Optimizer::BiasCorrection(double beta) const {
  return 1 - std::pow(beta, static_cast<double>(updates_));
}

SummaryFormula Optimizer::LastUpdate() const {
  return {.kind = SummaryFormula::kAdamRatio,
          .x_scale = static_cast<float>(1 / BiasCorrection(options_.beta1)),
          .root_scale = static_cast<float>(1 / std::sqrt(BiasCorrection(options_.beta2))),
          .epsilon = static_cast<float>(options_.epsilon)};
}

void Optimizer::Update(double learning_rate, double norm) {
  ++updates_;
  AdamStep step{.grad_scale = static_cast<float>(ClipFactor(norm, options_.clip_norm)),
                .one_minus_beta1 = static_cast<float>(1 - options_.beta1),
                .beta2 = static_cast<float>(options_.beta2),
                .one_minus_beta2 = static_cast<float>(1 - options_.beta2),
                .step_size = static_cast<float>(learning_rate / BiasCorrection(options_.beta1)),
                .inv_sqrt_correction2 = static_cast<float>(1 / std::sqrt(BiasCorrection(options_.beta2))),
                .epsilon = static_cast<float>(options_.epsilon)};
  for (const Parameter& parameter : parameters_.owned()) {
    step.decay_factor =
        parameter.spec->is_vector ? 1 : static_cast<float>(1 - learning_rate * options_.weight_decay);
    const OwnPart& own = parameter.own;
    const auto& [momentum, variance] = state_.Of(parameter);
    ops_.AdamW({own.weight, own.master, own.grad, momentum, variance}, step);
  }
  GatherWeights();
}

void Optimizer::WarmUp(Tensor scratch, DType dtype) {
  const auto piece = [&](int index, DType type) { return Tensor{scratch.Rows(index, 1).data, type, 1, 1}; };
  const AdamTensors tensors{piece(dtype == DType::kF32 ? 1 : 0, dtype), piece(1, DType::kF32),
                            piece(2, DType::kF32), piece(3, DType::kF32), piece(4, DType::kF32)};
  ops_.Add(tensors.grad, tensors.master);
  ops_.SumSquares(piece(5, DType::kF64), tensors.grad);
  ops_.AdamW(tensors, AdamStep());
}

}  // namespace eagerpipe
