#include <utility>

#include "tests/support/op_cases.h"

namespace eagerpipe {
namespace {

// A micro-batch that has been routed and sorted. The bias keeps expert 1 empty where it can.
struct Routed {
  Routed(const ExpertSizes& of, Backend& on, DType type) : sizes(of), backend(on), dtype(type) {
    const RouterShape& shape = sizes.router;
    routing = {shape, backend.Random(DType::kF32, sizes.tokens, RoundUp(shape.experts, 8)),
               backend.Output(DType::kF32, sizes.tokens, 1), Choices(DType::kI32), Choices(DType::kF32)};
    std::vector<float> steering(shape.experts), marks(sizes.tokens);
    if (shape.experts > 1) steering[1] = -10;
    for (int64_t token = 4; token < sizes.tokens; token += 5) marks[token] = kPaddingTarget;
    bias = backend.Upload(DType::kF32, 1, shape.experts, steering);
    load = {backend.Uninitialized(DType::kI32, 1, shape.experts),
            backend.Upload(DType::kI32, sizes.tokens, 1, marks),
            backend.Uninitialized(DType::kF64, 1, shape.experts)};
    sorted = {Choices(DType::kI32), backend.Uninitialized(DType::kI32, 1, shape.experts + 1)};
    backend.ops().Route(routing, bias);
    backend.ops().CountLoad(load, routing, /*accumulate=*/false, {});
    backend.ops().SortChoices(sorted, routing.experts);
  }

  Tensor Choices(DType type) const { return backend.Uninitialized(type, sizes.tokens, sizes.router.top_k); }
  Tensor Rows(int64_t cols) const { return backend.Random(dtype, sizes.tokens * sizes.router.top_k, cols); }
  Tensor Tokens() const { return backend.Random(dtype, sizes.tokens, sizes.hidden); }

  ExpertSizes sizes;
  Backend& backend;
  DType dtype;
  Routing routing;
  Tensor bias;
  ExpertLoad load;
  ExpertRows sorted;
};

PreparedOp RouteForward(const Routed& in) {
  const Routing& routing = in.routing;
  return {[=] { in.backend.ops().Route(routing, in.bias); },
          {routing.scores, routing.totals, routing.experts, routing.weights},
          BytesOf({routing.scores, routing.scores})};
}

PreparedOp RouteBackward(const Routed& in) {
  const Tensor scores = in.routing.scores;
  const RoutingGradients gradients{in.backend.Output(in.dtype, scores.rows, scores.cols),
                                   in.backend.Random(DType::kF32, scores.rows, in.sizes.router.top_k), 30,
                                   in.load};
  return {[=] { in.backend.ops().RouteBackward(in.routing, gradients); },
          {gradients.dlogits},
          BytesOf({scores, gradients.dlogits})};
}

PreparedOp CountLoad(const Routed& in) {
  const int experts = in.sizes.router.experts;
  const Tensor statistics =
      in.backend.Upload(DType::kF64, experts + 1, 1, std::vector<float>(experts + 1, 1));
  return {[=] { in.backend.ops().CountLoad(in.load, in.routing, /*accumulate=*/true, statistics); },
          {in.load.counts, statistics, statistics.Rows(experts, 1)},
          BytesOf({in.routing.scores})};
}

PreparedOp SortChoices(const Routed& in) {
  return {[=] { in.backend.ops().SortChoices(in.sorted, in.routing.experts); },
          {in.sorted.rows, in.sorted.offsets},
          BytesOf({in.sorted.rows, in.sorted.rows})};
}

PreparedOp PermuteRows(const Routed& in) {
  const Tensor from = in.Tokens(), to = in.Rows(from.cols);
  return {[=] { in.backend.ops().PermuteRows(to, in.sorted.rows, {from}); }, {to}, BytesOf({from, to})};
}

// Two micro-batches that chose alike.
PreparedOp MergeRows(const Routed& in) {
  const auto twice = [&](Tensor one) {
    const Tensor both = in.backend.Uninitialized(one.dtype, 2 * one.rows, one.cols);
    for (const int half : {0, 1}) in.backend.stream().Copy(both.Part({half, 2}), one);
    return both;
  };
  const RowSource from{in.backend.Random(in.dtype, 2 * in.sorted.rows.size(), in.sizes.width),
                       twice(in.sorted.rows), 2};
  const ExpertRows merged{twice(in.sorted.rows), in.sorted.offsets};
  in.backend.ops().SortChoices(merged, twice(in.routing.experts));
  const Tensor to = in.backend.Output(in.dtype, from.values.rows, from.values.cols);
  return {[=] { in.backend.ops().PermuteRows(to, merged.rows, from); }, {to}, BytesOf({to, to})};
}

PreparedOp CombineRows(const Routed& in) {
  const Tensor out = in.Tokens(), from = in.Rows(out.cols);
  return {[=] { in.backend.ops().CombineRows(out, from, in.sorted.rows, out); },
          {out},
          BytesOf({from, out, out})};
}

PreparedOp WeightedGlu(const Routed& in, bool backward) {
  const Tensor gate_up = in.Rows(2 * in.sizes.width), out = in.Rows(in.sizes.width),
               dweights = in.Choices(DType::kF32);
  const RowWeights weights{in.routing.weights, in.sorted.rows};
  if (!backward)
    return {[=] { in.backend.ops().WeightedGlu(out, gate_up, weights, GateActivation::kSilu); },
            {out},
            BytesOf({gate_up, out})};
  return {
      [=] { in.backend.ops().WeightedGluBackward(gate_up, dweights, out, weights, GateActivation::kSilu); },
      {gate_up, dweights},
      BytesOf({gate_up, gate_up, out})};
}

PreparedOp GroupedMatmul(const Routed& in, GroupedPass pass, int64_t outputs, int64_t inputs,
                         bool accumulate) {
  const bool is_weight_grad = pass == GroupedPass::kWeightGrad;
  const Tensor x = in.Rows(inputs), y = in.Rows(outputs),
               weight = in.backend.Random(is_weight_grad ? DType::kF32 : in.dtype,
                                          in.sizes.router.experts * outputs, inputs);
  GroupedOperands operands = is_weight_grad                  ? GroupedOperands{pass, weight, y, x}
                             : pass == GroupedPass::kForward ? GroupedOperands{pass, y, x, weight}
                                                             : GroupedOperands{pass, x, y, weight};
  operands.offsets = in.sorted.offsets;
  operands.accumulate = accumulate;
  return {[=] { in.backend.ops().GroupedMatmul(operands); },
          {operands.out},
          0,
          2 * static_cast<double>(x.rows * outputs * inputs)};
}

}  // namespace

std::vector<OpCase> ExpertOpCases(const ExpertSizes& sizes) {
  std::vector<OpCase> cases;
  const auto add = [&](const std::string& name, auto prepare, auto... arguments) {
    cases.push_back({name, [=](Backend& backend, DType dtype) {
                       return prepare(Routed(sizes, backend, dtype), arguments...);
                     }});
  };
  add("route", RouteForward);
  add("route_backward", RouteBackward);
  add("count_load", CountLoad);
  add("sort_choices", SortChoices);
  add("permute_rows", PermuteRows);
  add("merge_rows", MergeRows);
  add("combine_rows", CombineRows);
  add("weighted_glu", WeightedGlu, false);
  add("weighted_glu_backward", WeightedGlu, true);
  for (const bool is_down : {false, true}) {
    const std::string name = is_down ? "experts_down" : "experts_gate_up";
    const auto [outputs, inputs] =
        is_down ? std::pair(sizes.hidden, sizes.width) : std::pair(2 * sizes.width, sizes.hidden);
    add(name + "_forward", GroupedMatmul, GroupedPass::kForward, outputs, inputs, false);
    add(name + "_input_grad", GroupedMatmul, GroupedPass::kInputGrad, outputs, inputs, false);
    add(name + "_weight_grad", GroupedMatmul, GroupedPass::kWeightGrad, outputs, inputs,
        /*accumulate=*/!is_down);
  }
  return cases;
}

}  // namespace eagerpipe
