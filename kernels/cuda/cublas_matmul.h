#pragma once

#include <cublasLt.h>

#include <map>
#include <memory>
#include <tuple>

#include "absl/status/statusor.h"
#include "kernels/cuda/cuda_kernels.h"

namespace eagerpipe::cuda {

// Matrix products through cuBLASLt, with one algorithm chosen per shape and then kept.
class CublasMatmul {
 public:
  static absl::StatusOr<std::unique_ptr<CublasMatmul>> Create(const Context& context, bool deterministic);
  ~CublasMatmul();

  void SetTuning(bool on) { tuning_ = on && !deterministic_; }
  void Run(Tensor out, Tensor a, Tensor b, const MatmulOptions& options);

 private:
  struct Product;

  CublasMatmul(const Context& context, bool deterministic, cublasLtHandle_t handle);

  void ChooseAlgorithm(Product& product, Tensor out, Tensor a, Tensor b, const MatmulOptions& options);
  cublasStatus_t Launch(Product& product, Tensor out, Tensor a, Tensor b, const MatmulOptions& options);

  Context context_;
  bool deterministic_;
  bool tuning_ = false;
  cublasLtHandle_t handle_;
  // Output rows and columns, depth, input and output types, both transposes, and whether there is an addend.
  using Key = std::tuple<int64_t, int64_t, int64_t, DType, DType, bool, bool, bool>;
  std::map<Key, std::unique_ptr<Product>> products_;
};

}  // namespace eagerpipe::cuda
