#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "kernels/cuda/cuda_kernels.h"

namespace eagerpipe::cuda {

// BF16 flash attention for one shape through cuDNN, in place on the fused QKV buffer.
class CudnnAttention {
 public:
  // Fails if cuDNN has no kernel for the shape on this GPU.
  static absl::StatusOr<std::unique_ptr<CudnnAttention>> Create(const Context& context,
                                                                const AttentionShape& shape,
                                                                bool separate_documents, bool deterministic);
  virtual ~CudnnAttention() = default;

  virtual void Forward(const AttentionTensors& tensors) = 0;
  virtual void Backward(Tensor dqkv, Tensor dout, const AttentionTensors& tensors) = 0;
};

}  // namespace eagerpipe::cuda
