#include "runtime/monitor/lanczos.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "kernels/formulas.h"

namespace eagerpipe::monitor {

double Normalize(std::span<double> values) {
  const double norm = std::sqrt(std::inner_product(values.begin(), values.end(), values.begin(), 0.0));
  const double factor = norm == 0 ? 1 : 1 / norm;
  for (double& value : values) value *= factor;
  return norm;
}

Lanczos::Lanczos(int64_t size) : vector_(size), previous_(size) {
  for (int64_t i = 0; i < size; ++i) vector_[i] = static_cast<double>(RandomBits(0, i) >> 11) * 0x1p-52 - 1;
  Normalize(vector_);
}

// Without reorthogonalisation, which would only keep eigenvalues from appearing twice.
void Lanczos::Step(std::span<const double> product) {
  std::vector<double>& next = previous_;
  for (size_t i = 0; i < next.size(); ++i) next[i] = product[i] - beside_.back() * previous_[i];
  const double along = std::inner_product(next.begin(), next.end(), vector_.begin(), 0.0);
  for (size_t i = 0; i < next.size(); ++i) next[i] -= along * vector_[i];
  diagonal_.push_back(along);
  beside_.push_back(Normalize(next));
  vector_.swap(next);
}

// Then `value` I - T is positive definite, so all its pivots are positive.
bool Lanczos::IsAboveAllEigenvalues(double value) const {
  double pivot = 1;
  for (size_t i = 0; i < diagonal_.size() && pivot > 0; ++i)
    pivot = value - diagonal_[i] - beside_[i] * beside_[i] / pivot;
  return pivot > 0;
}

double Lanczos::LargestEigenvalue() const {
  constexpr int kBisections = 50;
  double low = 0, high = 0;  // the trace is an upper bound
  for (const double value : diagonal_) high += std::abs(value);
  if (!std::isfinite(high)) return NAN;
  for (int i = 0; i < kBisections; ++i) {
    const double middle = (low + high) / 2;
    (IsAboveAllEigenvalues(middle) ? high : low) = middle;
  }
  return high;
}

}  // namespace eagerpipe::monitor
