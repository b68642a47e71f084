#pragma once

#include <cublasLt.h>

#include <array>
#include <map>
#include <memory>

#include "absl/status/statusor.h"
#include "kernels/cuda/cuda_kernels.h"

namespace eagerpipe::cuda {

// Matrix products through cuBLASLt, with one algorithm chosen per shape and then kept.
class CublasMatmul {
 public:
  static absl::StatusOr<std::unique_ptr<CublasMatmul>> Create(const Context& context, bool deterministic);
  ~CublasMatmul();

  void SetTuning(bool on) { tuning_ = on && !deterministic_; }
  void Run(Tensor out, const Operand& a, const Operand& b, const MatmulOptions& options);

 private:
  struct Call;
  struct Product;

  CublasMatmul(const Context& context, bool deterministic, cublasLtHandle_t handle);

  static std::unique_ptr<Product> Describe(const Call& call);
  void ChooseAlgorithm(Product& product, const Call& call);
  cublasStatus_t Launch(Product& product, const Call& call);

  Context context_;
  bool deterministic_;
  bool tuning_ = false;
  cublasLtHandle_t handle_;
  using Key = std::array<int64_t, 13>;
  std::map<Key, std::unique_ptr<Product>> products_;
};

}  // namespace eagerpipe::cuda
