#include "kernels/cuda/common/elementwise.cuh"

namespace eagerpipe::cuda {
namespace {

template <typename T>
struct EmbedItem {
  T* out;
  const T* table;
  const int32_t* tokens;
  int64_t first_token, table_rows;
  int width;
  bool accumulate;
  float scale;

  __device__ void operator()(int64_t row, int item) const {
    const int column = item * kPack, available = width - column;
    T* to = out + row * width + column;
    const int64_t source = tokens[row] - first_token;
    Pack sum = source >= 0 && source < table_rows ? Load(table + source * width + column, available) : Pack{};
    sum.Scale(scale);
    if (accumulate) sum += Load(to, available);
    Store(to, available, sum);
  }
};

// One block per position. The first position that holds a token adds up all that do, in order: no atomics.
template <typename T>
__global__ void __launch_bounds__(kThreads)
    EmbedBackwardKernel(float* dtable, const T* dout, const int32_t* tokens, int64_t first_token,
                        int64_t table_rows, int count, int width, float scale) {
  const int position = static_cast<int>(blockIdx.x), thread = static_cast<int>(threadIdx.x);
  const int32_t token = tokens[position];
  const int64_t table_row = token - first_token;
  if (table_row < 0 || table_row >= table_rows) return;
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
    float* sums = dtable + table_row * width + column;
    Pack sum = Load(sums, available);
    for (int first = position; first < end; first += kWarp) {
      const int mine = first + thread % kWarp;
      for (unsigned rows = __ballot_sync(~0U, mine < end && tokens[mine] == token); rows != 0;
           rows &= rows - 1) {
        const int64_t row = first + __ffs(static_cast<int>(rows)) - 1;
        sum.AddScaled(scale, Load(dout + row * width + column, available));
      }
    }
    Store(sums, available, sum);
  }
}

}  // namespace

void Embed(const Context& context, Tensor out, Tensor table, const TokenIds& tokens, bool accumulate,
           float scale) {
  WithElementType(out, [&]<typename T>() {
    ForEachItem(context, out.rows, CeilDiv(out.cols, kPack),
                EmbedItem<T>{out.As<T>(), table.As<T>(), tokens.ids.As<int32_t>(), tokens.first, table.rows,
                             static_cast<int>(out.cols), accumulate, scale});
  });
}

void EmbedBackward(const Context& context, Tensor dtable, Tensor dout, const TokenIds& tokens, float scale) {
  WithElementType(dout, [&]<typename T>() {
    EmbedBackwardKernel<<<static_cast<unsigned>(dout.rows), kThreads, 0, context.stream>>>(
        dtable.As<float>(), dout.As<T>(), tokens.ids.As<int32_t>(), tokens.first, dtable.rows,
        static_cast<int>(dout.rows), static_cast<int>(dout.cols), scale);
  });
}

}  // namespace eagerpipe::cuda
