#include "scheduler/stage_cost.h"

#include <algorithm>
#include <array>

namespace eagerpipe {
namespace {

constexpr std::array kTimes = {&StageCost::forward,        &StageCost::input_grad,
                               &StageCost::weight_grad,    &StageCost::merge_saving,
                               &StageCost::forward_growth, &StageCost::input_grad_growth};

}  // namespace

void StageCost::operator+=(const StageCost& other) {
  for (const auto time : kTimes) this->*time += other.*time;
}

void StageCost::Scale(double factor) {
  for (const auto time : kTimes) this->*time *= factor;
}

void StageCost::AddToFit(const Job& job, double time) {
  const double slices = job.slices;
  (job.IsForward() ? forward : job.ComputesInputGrad() ? input_grad : weight_grad) += time / slices;
  if (job.slices == 1 || job.kind == JobKind::kWeightGrad) return;
  const double sum_of_squared_places = (slices * slices - 1) / (12 * slices);
  (job.IsForward() ? forward_growth : input_grad_growth) += time * PlaceOf(job) / sum_of_squared_places;
}

void StageCost::LimitGrowth() {
  forward_growth = std::clamp(forward_growth, 0.0, 2 * forward);
  input_grad_growth = std::clamp(input_grad_growth, 0.0, 2 * input_grad);
}

}  // namespace eagerpipe
