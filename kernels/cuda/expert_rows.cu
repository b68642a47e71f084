#include "kernels/cuda/common/elementwise.cuh"

namespace eagerpipe::cuda {
namespace {

// Rows move as whole words, so one kernel serves every type.
template <typename Word>
struct PermuteItem {
  Word* to;
  Tensor rows;
  RowSource from;
  int64_t words;  // in a row

  __device__ void operator()(int64_t choice, int word) const {
    to[rows.As<int32_t>()[choice] * words + word] =
        from.values.As<Word>()[from.RowOf(choice, rows.cols) * words + word];
  }
};

template <typename T>
struct CombineItem {
  Tensor out, from, rows, addend;

  __device__ void operator()(int64_t token, int item) const {
    const int64_t column = int64_t{item} * kPack, available = out.cols - column;
    Pack sum{};
#pragma unroll 4
    for (int choice = 0; choice < rows.cols; ++choice)
      sum += Load(from.Row<T>(rows.Row<int32_t>(token)[choice]) + column, available);
    if (addend.data != nullptr) sum += Load(addend.Row<T>(token) + column, available);
    Store(out.Row<T>(token) + column, available, sum);
  }
};

template <typename Word>
void PermuteWords(const Context& context, Tensor to, Tensor rows, const RowSource& from) {
  const int64_t words = to.Rows(0, 1).bytes() / int64_t{sizeof(Word)};
  ForEachItem(context, to.rows, words, PermuteItem<Word>{to.As<Word>(), rows, from, words});
}

}  // namespace

void PermuteRows(const Context& context, Tensor to, Tensor rows, const RowSource& from) {
  const uintptr_t sizes = reinterpret_cast<uintptr_t>(to.data) |
                          reinterpret_cast<uintptr_t>(from.values.data) |
                          static_cast<uintptr_t>(to.Rows(0, 1).bytes());
  (sizes % sizeof(uint4) == 0 ? PermuteWords<uint4> : PermuteWords<uint16_t>)(context, to, rows, from);
}

void CombineRows(const Context& context, Tensor out, Tensor from, Tensor rows, Tensor addend) {
  WithElementType(out, [&]<typename T>() {
    ForEachItem(context, out.rows, CeilDiv(out.cols, kPack), CombineItem<T>{out, from, rows, addend});
  });
}

}  // namespace eagerpipe::cuda
