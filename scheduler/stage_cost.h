#pragma once

#include "scheduler/schedule.h"

namespace eagerpipe {

// Times for one micro-batch, in any one unit. With slices, they are the means for one slice.
struct StageCost {
  double forward = 1, input_grad = 1, weight_grad = 1;
  double merge_saving = 0;  // of a W job that is merged into the matmuls of the one before it
  // Later slices attend to more keys: a slice's time rises by this much from a sample's start to its end.
  double forward_growth = 0, input_grad_growth = 0;

  double total() const { return forward + input_grad + weight_grad; }

  void operator+=(const StageCost& other);
  void Scale(double factor);

  // `merged`: it is a W job that the W job before it runs as part of its own matmuls.
  double Of(const Job& job, bool merged) const {
    const double place = job.slices == 1 ? 0 : PlaceOf(job);
    return (job.IsForward() ? forward + place * forward_growth : 0) +
           (job.ComputesInputGrad() ? input_grad + place * input_grad_growth : 0) +
           (job.ComputesWeightGrad() ? weight_grad : 0) - (merged ? merge_saving : 0);
  }

  // Over one micro-batch's jobs, these add up to the least-squares fit of their times. B counts as I.
  void AddToFit(const Job& job, double time);

  // So that no slice's time is negative.
  void LimitGrowth();

  // Of a slice's middle, from -0.5 at a sample's start to 0.5 at its end.
  static double PlaceOf(const Job& job) { return (job.slice + 0.5) / job.slices - 0.5; }
};

}  // namespace eagerpipe
