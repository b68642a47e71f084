#include "kernels/cuda/quantize.cuh"

namespace eagerpipe::cuda {
namespace {

struct PlainSource {
  static constexpr int kParts = 1;

  const __nv_bfloat16* values;
  int64_t width;

  __device__ Bf16Pack Load(int64_t row, int column) const { return LoadWhole(values + row * width + column); }
  __device__ void Compute(const Bf16Pack& loaded, int64_t /*row*/, int /*column*/, Pack* out) const {
    out[0] = Widen(loaded);
  }
};

__global__ void UpdateScalesKernel(LinearScales* scales, int64_t count, bool keep, float loss_scale) {
  if (GlobalThread() < count) UpdateScales(scales[GlobalThread()], keep, loss_scale);
}

}  // namespace

void Quantize(const Context& context, const Operand& operand) {
  QuantizeFrom(context, operand, PlainSource{operand.plain.As<__nv_bfloat16>(), operand.plain.cols});
}

void UpdateAllScales(const Context& context, Tensor scales, bool keep, float loss_scale) {
  UpdateScalesKernel<<<BlocksFor(scales.rows), kThreads, 0, context.stream>>>(scales.As<LinearScales>(),
                                                                              scales.rows, keep, loss_scale);
}

}  // namespace eagerpipe::cuda
