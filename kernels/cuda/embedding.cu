#include <algorithm>

#include "kernels/cuda/common/elementwise.cuh"
#include "kernels/cuda/common/warp_lanes.cuh"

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

// The backward pass sorts the tokens by id, and adds up each id's rows in runs. An id with one run goes
// straight into the table. The runs of the others leave partial sums, which a last kernel adds in order. So
// it needs no atomics, and no thread adds more than a few hundred rows, even if all tokens are alike.
constexpr int kRun = 64;
constexpr int kMostSorted = 16384;  // at once, since the sort takes time in their square
static_assert(2 * kMostSorted / kRun < kMaxPartialRows, "the workspace also holds the sorted tokens");

struct SortedToken {
  int32_t row;              // in `dout`
  int32_t repeat, repeats;  // how many tokens with its id come before it, and how many there are
};

struct SortTokensItem {
  SortedToken* sorted;
  const int32_t* ids;
  int count;

  __device__ void operator()(const WarpLanes& lanes, int64_t row) const {
    const int32_t id = ids[row];
    int32_t lower = 0, before = 0, equal = 0;
#pragma unroll 4
    for (int other = lanes.index; other < count; other += kWarp) {
      lower += ids[other] < id ? 1 : 0;
      equal += ids[other] == id ? 1 : 0;
      before += ids[other] == id && other < row ? 1 : 0;
    }
    lower = lanes.Sum(lower);
    const SortedToken token{static_cast<int32_t>(row), lanes.Sum(before), lanes.Sum(equal)};
    if (lanes.index == 0) sorted[lower + token.repeat] = token;
  }
};

struct TableGradient {
  Tensor dtable;
  float* partial_sums;
  const SortedToken* sorted;
  const int32_t* ids;
  int64_t first_id;
  int count;

  // Null for an id that another tensor-parallel rank holds.
  __device__ float* RowOf(const SortedToken& token) const {
    const int64_t row = ids[token.row] - first_id;
    return row >= 0 && row < dtable.rows ? dtable.Row<float>(row) : nullptr;
  }

  // Of the run that starts at `place`. Among ids with several runs, each `kRun` places start at most one
  // first run and one later run.
  __device__ float* PartialSum(int place, bool is_first) const {
    return partial_sums + (place / kRun * 2 + (is_first ? 1 : 0)) * dtable.cols;
  }
};

template <typename T>
struct AddRunItem {
  TableGradient gradient;
  Tensor dout;
  float scale;

  __device__ void operator()(int64_t place, int item) const {
    const SortedToken token = gradient.sorted[place];
    float* row = gradient.RowOf(token);
    if (token.repeat % kRun != 0 || row == nullptr) return;
    const int column = item * kPack, length = min(kRun, token.repeats - token.repeat);
    const int64_t available = dout.cols - column;
    const bool is_only_run = token.repeats <= kRun;
    Pack sum = is_only_run ? Load(row + column, available) : Pack{};
#pragma unroll 4
    for (int i = 0; i < length; ++i)
      sum.AddScaled(scale, Load(dout.Row<T>(gradient.sorted[place + i].row) + column, available));
    Store((is_only_run ? row : gradient.PartialSum(static_cast<int>(place), token.repeat == 0)) + column,
          available, sum);
  }
};

// For the id with several runs that starts among some `kRun` places. If there is one, it has their last.
struct AddPartialSumsItem {
  TableGradient gradient;

  __device__ void operator()(int64_t places, int item) const {
    const int last = min(static_cast<int>(places + 1) * kRun, gradient.count) - 1;
    const SortedToken token = gradient.sorted[last];
    const int start = last - token.repeat, column = item * kPack;
    float* row = gradient.RowOf(token);
    if (token.repeats <= kRun || start / kRun != places || row == nullptr) return;
    const int64_t available = gradient.dtable.cols - column;
    Pack sum = Load(row + column, available);
#pragma unroll 4
    for (int repeat = 0; repeat < token.repeats; repeat += kRun)
      sum += Load(gradient.PartialSum(start + repeat, repeat == 0) + column, available);
    Store(row + column, available, sum);
  }
};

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
  auto* sorted = context.workspace.As<SortedToken>();
  const int64_t packs = CeilDiv(dout.cols, kPack);
  for (int64_t first = 0; first < dout.rows; first += kMostSorted) {
    const auto count = static_cast<int>(std::min<int64_t>(kMostSorted, dout.rows - first));
    const TableGradient gradient{dtable,       reinterpret_cast<float*>(sorted + kMostSorted),
                                 sorted,       tokens.ids.Row<int32_t>(first),
                                 tokens.first, count};
    ForEachWarp(context, count, SortTokensItem{sorted, gradient.ids, count});
    WithElementType(dout, [&]<typename T>() {
      ForEachItem(context, count, packs, AddRunItem<T>{gradient, dout.Rows(first, count), scale});
    });
    ForEachItem(context, CeilDiv(count, kRun), packs, AddPartialSumsItem{gradient});
  }
}

}  // namespace eagerpipe::cuda
