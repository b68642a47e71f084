#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace eagerpipe::monitor {

// Approaches the largest eigenvalue of a positive semidefinite matrix from below, given only its products
// with vectors. The start depends on the size alone.
class Lanczos {
 public:
  // From a random start, the chance that these leave a singular value 10% short is under
  // 1.7 sqrt(size) exp(-0.43 (2 steps - 1)) for any matrix: 4e-4 at a size of 16,384.
  static constexpr int kSteps = 16;

  explicit Lanczos(int64_t size);

  // What the next `Step` needs the product with.
  std::span<const double> vector() const { return vector_; }
  void Step(std::span<const double> product);

  // NaN if a product was not finite.
  double LargestEigenvalue() const;

 private:
  bool IsAboveAllEigenvalues(double value) const;

  std::vector<double> vector_, previous_;
  std::vector<double> diagonal_, beside_ = {0};  // of the tridiagonal matrix; `beside_[i]` joins i - 1 and i
};

// Scales `values` to a norm of 1 unless they are all zero, and returns the norm that they had.
double Normalize(std::span<double> values);

}  // namespace eagerpipe::monitor
