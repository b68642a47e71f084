#include "kernels/cuda/common/reduce.cuh"
#include "kernels/cuda/common/warp_lanes.cuh"
#include "kernels/routing.h"

namespace eagerpipe::cuda {
namespace {

struct RouteItem {
  Routing routing;
  const float* bias;

  __device__ void operator()(const WarpLanes& lanes, int64_t token) const {
    RouteToken(lanes, routing, bias, token);
  }
};

template <typename T>
struct RouteBackwardItem {
  Routing routing;
  RoutingGradients gradients;

  __device__ void operator()(const WarpLanes& lanes, int64_t token) const {
    RouteTokenBackward<T>(lanes, routing, gradients, token);
  }
};

// A block for each expert.
__global__ void __launch_bounds__(kThreads)
    CountLoadKernel(ExpertLoad load, Routing routing, bool accumulate) {
  const int expert = static_cast<int>(blockIdx.x);
  int32_t count = 0;
  float probability = 0;
  for (int64_t token = threadIdx.x; token < routing.scores.rows; token += kThreads) {
    if (load.IsPadding(token)) continue;
    for (int i = 0; i < routing.shape.top_k; ++i)
      count += routing.experts.Row<int32_t>(token)[i] == expert ? 1 : 0;
    probability += routing.scores.Row<float>(token)[expert] / *routing.totals.Row<float>(token);
  }
  count = BlockSum<kThreads>(count);
  probability = BlockSum<kThreads>(probability);
  if (threadIdx.x != 0) return;
  int32_t& counted = load.counts.As<int32_t>()[expert];
  double& summed = load.probabilities.As<double>()[expert];
  counted = (accumulate ? counted : 0) + count;
  summed = (accumulate ? summed : 0) + probability;
}

struct LoadStatisticsItem {
  RouterShape shape;
  const int32_t* counts;
  const double* probabilities;
  double* statistics;

  __device__ void operator()(const WarpLanes& lanes, int64_t /*item*/) const {
    AddToLoadStatistics(lanes, shape, counts, probabilities, statistics);
  }
};

constexpr int kSortThreads = 512, kSortWarps = kSortThreads / kWarp;

// A stable counting sort. Each expert's block reads all the choices, of which each warp takes one run.
__global__ void __launch_bounds__(kSortThreads)
    SortChoicesKernel(ExpertRows sorted, const int32_t* experts, int64_t choices, int64_t run) {
  __shared__ int32_t lower[kSortWarps];
  __shared__ int32_t equal[kSortWarps];
  const WarpLanes lanes;
  const int expert = static_cast<int>(blockIdx.x), warp = static_cast<int>(threadIdx.x) / kWarp;
  const int64_t begin = warp * run, end = begin + run < choices ? begin + run : choices;
  int32_t my_lower = 0, my_equal = 0;
#pragma unroll 4
  for (int64_t choice = begin + lanes.index; choice < end; choice += kWarp) {
    my_lower += experts[choice] < expert ? 1 : 0;
    my_equal += experts[choice] == expert ? 1 : 0;
  }
  my_lower = lanes.Sum(my_lower);
  my_equal = lanes.Sum(my_equal);
  if (lanes.index == 0) lower[warp] = my_lower, equal[warp] = my_equal;
  __syncthreads();

  int32_t next = 0;
  for (int other = 0; other < kSortWarps; ++other) next += lower[other] + (other < warp ? equal[other] : 0);
  if (threadIdx.x == 0) {
    sorted.offsets.As<int32_t>()[expert] = next;
    if (expert == 0) sorted.offsets.As<int32_t>()[gridDim.x] = static_cast<int32_t>(choices);
  }
  for (int64_t first = begin; first < end; first += kWarp) {
    const int64_t choice = first + lanes.index;
    const bool is_mine = choice < end && experts[choice] == expert;
    const unsigned mine = __ballot_sync(kAllLanes, is_mine);
    if (is_mine) sorted.rows.As<int32_t>()[choice] = next + __popc(mine & ((1U << lanes.index) - 1));
    next += __popc(mine);
  }
}

}  // namespace

void Route(const Context& context, const Routing& routing, Tensor bias) {
  ForEachWarp(context, routing.scores.rows, RouteItem{routing, bias.As<float>()});
}

void RouteBackward(const Context& context, const Routing& routing, const RoutingGradients& gradients) {
  WithElementType(gradients.dlogits, [&]<typename T>() {
    ForEachWarp(context, routing.scores.rows, RouteBackwardItem<T>{routing, gradients});
  });
}

void CountLoad(const Context& context, const ExpertLoad& load, const Routing& routing, bool accumulate,
               Tensor statistics) {
  CountLoadKernel<<<routing.shape.experts, kThreads, 0, context.stream>>>(load, routing, accumulate);
  if (statistics.empty()) return;
  ForEachWarp(context, 1,
              LoadStatisticsItem{routing.shape, load.counts.As<int32_t>(), load.probabilities.As<double>(),
                                 statistics.As<double>()});
}

void SortChoices(const Context& context, const ExpertRows& sorted, Tensor experts) {
  const auto blocks = static_cast<unsigned>(sorted.offsets.size() - 1);
  SortChoicesKernel<<<blocks, kSortThreads, 0, context.stream>>>(
      sorted, experts.As<int32_t>(), experts.size(), RoundUp(CeilDiv(experts.size(), kSortWarps), kWarp));
}

}  // namespace eagerpipe::cuda
