#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "kernels/device/device.h"
#include "kernels/op_arguments.h"

namespace eagerpipe {

namespace cuda {
class AttentionPath;
class GroupedPath;
}  // namespace cuda

// All that decides which attention kernel a run takes.
struct AttentionProblem {
  AttentionShape shape;
  DType dtype = DType::kF32;
  bool packed = false;  // a sequence holds several documents, which `AttentionTensors::positions` marks
  bool deterministic = false;
  bool has_backward = true;  // cuDNN takes more shapes without

  bool operator==(const AttentionProblem&) const = default;
};

// Which of several ways to run an operation was taken.
struct PathChoice {
  std::string name;
  std::vector<std::string> passed_over;  // each faster path, with the reason
  bool is_plain = false;                 // our own slow kernel
};

struct AttentionChoice {
  AttentionProblem problem;
  PathChoice choice;
  int64_t workspace_bytes = 0;                // that the path needs
  std::shared_ptr<cuda::AttentionPath> path;  // for the thread that chose it, on any stream of its GPU
};

// Takes the fastest path that `gpu` offers and that proves itself against the plain kernel. It allocates
// about one layer's activations meanwhile.
AttentionChoice ChooseAttention(Device& gpu, const AttentionProblem& problem);

// All that decides which grouped matmuls a layer of experts takes. Its weights are
// [experts x 2 x width, hidden] and [experts x hidden, width].
struct ExpertsProblem {
  int experts = 0;
  int64_t hidden = 0, width = 0;
  int64_t rows = 0;  // of one micro-batch
  DType dtype = DType::kF32;
  bool has_weight_grad = true;  // without it, its proof needs no memory for one

  // The problem whose second weight is that of `operands`.
  static ExpertsProblem With(const GroupedOperands& operands) {
    return {operands.experts(), operands.outputs(), operands.inputs(), operands.rows(), operands.a.dtype};
  }
  bool Covers(const GroupedOperands& operands) const {
    const std::pair sizes(operands.outputs(), operands.inputs());
    return operands.experts() == experts && operands.a.dtype == dtype &&
           (has_weight_grad || operands.pass != GroupedPass::kWeightGrad) &&
           (sizes == std::pair(2 * width, hidden) || sizes == std::pair(hidden, width));
  }
  bool operator==(const ExpertsProblem&) const = default;
};

struct ExpertsChoice {
  ExpertsProblem problem;
  PathChoice choice;
  std::shared_ptr<cuda::GroupedPath> path;  // as in `AttentionChoice`
};

// Likewise. It allocates one of the layer's weights and its gradient meanwhile.
ExpertsChoice ChooseGroupedMatmuls(Device& gpu, const ExpertsProblem& problem);

struct KernelChoices {
  std::vector<AttentionChoice> attention;
  std::vector<ExpertsChoice> experts;
};

}  // namespace eagerpipe
