#include "kernels/cuda/elementwise.cuh"

namespace eagerpipe::cuda {
namespace {

template <typename T>
struct EmbedItem {
  T* out;
  const T* table;
  const int32_t* tokens;
  int width;
  bool accumulate;

  __device__ void operator()(int64_t row, int item) const {
    const int column = item * kPack, available = width - column;
    T* to = out + row * width + column;
    Pack sum = Load(table + int64_t{tokens[row]} * width + column, available);
    if (accumulate) sum += Load(to, available);
    Store(to, available, sum);
  }
};

// One block per position. The first position that holds a token adds up all that do, in order: no atomics.
template <typename T>
__global__ void __launch_bounds__(kThreads)
    EmbedBackwardKernel(float* dtable, const T* dout, const int32_t* tokens, int count, int width) {
  const int position = static_cast<int>(blockIdx.x), thread = static_cast<int>(threadIdx.x);
  const int32_t token = tokens[position];
  bool earlier = false, later = false;
  for (int other = thread; other < count; other += kThreads) {
    const bool same = tokens[other] == token;
    earlier |= same && other < position;
    later |= same && other > position;
  }
  if (__syncthreads_or(earlier) != 0) return;
  const int end = __syncthreads_or(later) != 0 ? count : position + 1;

  // Whole warps stay in these loops, for the ballot; past the row's end, loads and stores do nothing.
  for (int first_column = 0; first_column < width; first_column += kThreads * kPack) {
    const int column = first_column + thread * kPack, available = width - column;
    float* sums = dtable + int64_t{token} * width + column;
    Pack sum = Load(sums, available);
    for (int first = position; first < end; first += kWarp) {
      const int mine = first + thread % kWarp;
      for (unsigned rows = __ballot_sync(~0U, mine < end && tokens[mine] == token); rows != 0;
           rows &= rows - 1) {
        sum += Load(dout + int64_t{first + __ffs(static_cast<int>(rows)) - 1} * width + column, available);
      }
    }
    Store(sums, available, sum);
  }
}

}  // namespace

void Embed(const Context& context, Tensor out, Tensor table, Tensor tokens, bool accumulate) {
  WithElementType(out, [&]<typename T>() {
    ForEachItem(context, out.rows, CeilDiv(out.cols, kPack),
                EmbedItem<T>{out.As<T>(), table.As<T>(), tokens.As<int32_t>(), static_cast<int>(out.cols),
                             accumulate});
  });
}

void EmbedBackward(const Context& context, Tensor dtable, Tensor dout, Tensor tokens) {
  WithElementType(dout, [&]<typename T>() {
    EmbedBackwardKernel<<<static_cast<unsigned>(dout.rows), kThreads, 0, context.stream>>>(
        dtable.As<float>(), dout.As<T>(), tokens.As<int32_t>(), static_cast<int>(dout.rows),
        static_cast<int>(dout.cols));
  });
}

}  // namespace eagerpipe::cuda
