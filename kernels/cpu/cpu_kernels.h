#pragma once

#include <cstdint>
#include <vector>

#include "kernels/op_arguments.h"

// Blocking versions of the operations in ops.h, which documents them.
namespace eagerpipe::cpu {

void Matmul(Tensor out, const Operand& a, const Operand& b, const MatmulOptions& options);
void GroupedMatmul(const GroupedOperands& operands);
void Quantize(const Operand& operand);
void UpdateAllScales(Tensor scales, bool keep, float loss_scale);

void Attention(const AttentionTensors& tensors, const AttentionShape& shape);
void AttentionBackward(Tensor dqkv, Tensor dout, const AttentionTensors& tensors,
                       const AttentionShape& shape);

void Norm(Tensor y, const NormTensors& norm, float epsilon, Tensor residual);
void NormBackward(const NormTensors& norm, const NormGradients& gradients);
void HeadNorm(Tensor out, const HeadNormTensors& norm);
void HeadNormBackward(const HeadNormTensors& norm, Tensor dout, Tensor dweight, bool accumulate);
void QkDots(Tensor dots, Tensor qkv, Tensor other, Tensor weight, const AttentionShape& shape);
void QkNorm(Tensor out, const QkNormTensors& norm);
void QkNormBackward(const QkNormTensors& norm, Tensor dout, Tensor dots, Tensor dweight, bool accumulate);
void SumRows(Tensor sums, Tensor x, bool accumulate, float scale = 1);

void Rope(Tensor out, Tensor qkv, Tensor table, const AttentionShape& shape, bool inverse);
void Glu(Tensor out, Tensor gate_up, GateActivation activation);
void GluBackward(Tensor gate_up, Tensor dout, GateActivation activation);
void Embed(Tensor out, Tensor table, const TokenIds& tokens, bool accumulate, float scale);
void EmbedBackward(Tensor dtable, Tensor dout, const TokenIds& tokens, float scale);
void LogSumExp(Tensor out, Tensor logits, int64_t vocabulary);
void CrossEntropy(Tensor logits, const LossArguments& loss);

void Route(const Routing& routing, Tensor bias);
void RouteBackward(const Routing& routing, const RoutingGradients& gradients);
void CountLoad(const ExpertLoad& load, const Routing& routing, bool accumulate, Tensor statistics);
void SortChoices(const ExpertRows& sorted, Tensor experts);
void PermuteRows(Tensor to, Tensor rows, const RowSource& from);
void CombineRows(Tensor out, Tensor from, Tensor rows, Tensor addend);
void WeightedGlu(Tensor out, Tensor gate_up, const RowWeights& weights, GateActivation activation);
void WeightedGluBackward(Tensor gate_up, Tensor dweights, Tensor dout, const RowWeights& weights,
                         GateActivation activation);

void Gelu(Tensor out, Tensor x);
void GeluBackward(Tensor x, Tensor dout);
void SumSquares(Tensor sum, Tensor x);
void Summarize(const std::vector<SummaryTask>& tasks, float zero_below);
void AttentionEntropy(Tensor out, const AttentionHead& head);
void SoftmaxEntropy(Tensor out, Tensor logits, int64_t columns);
void MatVecs(const std::vector<MatVecTask>& tasks);
void AdamW(const AdamTensors& tensors, const AdamStep& step);
void Add(Tensor to, Tensor from);
void Scale(Tensor to, Tensor from, float factor);
void SpreadBlocks(Tensor full, Tensor compact, const BlockDiagonal& layout);
void GatherBlocks(Tensor compact, Tensor full, const BlockDiagonal& layout, bool accumulate);
void Convert(Tensor to, Tensor from);
void FillNormal(Tensor out, uint64_t seed, float mean, float stddev, Numbering numbering);

}  // namespace eagerpipe::cpu
