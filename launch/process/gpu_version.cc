#include <cublasLt.h>
#include <cuda_runtime_api.h>
#include <cudnn.h>
#include <cudnn_frontend_version.h>
#include <nccl.h>

#include "absl/strings/str_format.h"
#include "launch/process/version.h"

namespace eagerpipe {

std::string GpuVersionText() {
  const auto dotted = [](size_t number) {
    return absl::StrFormat("%d.%d.%d", number / 10000, number / 100 % 100, number % 100);
  };
  int nccl = 0;
  ncclGetVersion(&nccl);
  return absl::StrFormat(
      "CUDA back end: CUDA %d.%d for architectures %s, cuBLASLt %s, cuDNN %s, cudnn-frontend %s, NCCL %s\n",
      CUDART_VERSION / 1000, CUDART_VERSION % 1000 / 10, EAGERPIPE_CUDA_ARCHITECTURES,
      dotted(cublasLtGetVersion()), dotted(cudnnGetVersion()), dotted(CUDNN_FRONTEND_VERSION), dotted(nccl));
}

}  // namespace eagerpipe
