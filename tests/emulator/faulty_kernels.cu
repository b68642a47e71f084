#include "tests/emulator/faulty_kernels.h"

namespace eagerpipe::cuda {
namespace {

constexpr int kValues = 64;

__global__ void ReverseKernel(float* x, KernelFault fault) {
  __shared__ float values[kValues];
  __shared__ unsigned arrivals;
  const auto thread = static_cast<int>(threadIdx.x);
  if (thread == 0) arrivals = 0;
  __syncthreads();
  float value = x[fault == KernelFault::kReadsPastTheEnd ? thread + 1 : thread];
  if (fault == KernelFault::kMisalignedLoad && thread == 1) value = reinterpret_cast<float4*>(x + thread)->x;
  if (fault == KernelFault::kShuffleWithAbsentLane && thread < 16) value = __shfl_xor_sync(0xFFFF, value, 16);
  if (fault != KernelFault::kUnsetSharedMemory || thread > 0) values[thread] = value;
  if (fault == KernelFault::kLostAtomic) {
    ++arrivals;
  } else {
    atomicAdd(&arrivals, 1);
  }
  if (fault == KernelFault::kDivergentBarrier && thread == 0) __syncthreads();
  if (fault != KernelFault::kMissingBarrier) __syncthreads();
  x[thread] = values[kValues - 1 - thread];
}

__global__ void EmptyKernel() { static_cast<void>(threadIdx.x); }

}  // namespace

void ReverseWith(KernelFault fault, const Context& context, Tensor x) {
  ReverseKernel<<<1, kValues, 0, context.stream>>>(x.As<float>(), fault);
}

void LaunchRows(const Context& context, unsigned rows) {
  EmptyKernel<<<dim3(1, rows), 1, 0, context.stream>>>();
}

}  // namespace eagerpipe::cuda
