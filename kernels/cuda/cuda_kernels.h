#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>
#include <initializer_list>
#include <vector>

#include "kernels/cuda/workspace_limits.h"
#include "kernels/op_arguments.h"

// Launchers of our own kernels. ops.h documents the operations; the caller checks for launch errors.
namespace eagerpipe::cuda {

struct Context {
  cudaStream_t stream;
  Tensor workspace;  // free for any operation's use until it ends
};

void Norm(const Context& context, Tensor y, const NormTensors& norm, float epsilon, Tensor residual);
void NormBackward(const Context& context, const NormTensors& norm, const NormGradients& gradients);

void HeadNorm(const Context& context, Tensor out, const HeadNormTensors& norm);
void HeadNormBackward(const Context& context, const HeadNormTensors& norm, Tensor dout, Tensor dweight,
                      bool accumulate);
void QkDots(const Context& context, Tensor dots, Tensor qkv, Tensor other, Tensor weight,
            const AttentionShape& shape);
void QkNorm(const Context& context, Tensor out, const QkNormTensors& norm);
void QkNormBackward(const Context& context, const QkNormTensors& norm, Tensor dout, Tensor dots,
                    Tensor dweight, bool accumulate);
void SumRows(const Context& context, Tensor sums, Tensor x, bool accumulate, float scale = 1);

// Adds up `rows` FP32 rows of partial sums for each of up to three vectors of one width, in a fixed order.
// Each vector's rows follow the last one's. A vector that is absent is left out.
void SumPartialRows(const Context& context, std::initializer_list<Tensor> sums, const float* partial,
                    int rows, bool accumulate, float scale = 1);

// How many partial rows a kernel that sums over `rows` leaves. It depends on the shape alone, so the order
// of the sums is the same on every GPU.
int64_t PartialRowsFor(int64_t rows);

void Quantize(const Context& context, const Operand& operand);
void UpdateAllScales(const Context& context, Tensor scales, bool keep, float loss_scale);
void Rope(const Context& context, Tensor out, Tensor qkv, Tensor table, const AttentionShape& shape,
          bool inverse);
void Glu(const Context& context, const Operand& operand, Tensor gate_up, GateActivation activation);
void GluBackward(const Context& context, const Operand& operand, Tensor dout, GateActivation activation);
void Gelu(const Context& context, Tensor out, Tensor x);
void GeluBackward(const Context& context, Tensor x, Tensor dout, Tensor dbias, bool accumulate);

// Copies a slice's keys and values into its cache.
void StoreKeys(const Context& context, const AttentionTensors& tensors, const AttentionShape& shape);

// Adds a slice's gradients of the keys and values that it sees, which are laid out like the cache, to those
// in the cache. `dqkv` gets the sums for the slice's own.
void AddKeyGradients(const Context& context, Tensor dqkv, Tensor dkeys, Tensor dvalues,
                     const AttentionTensors& tensors, const AttentionShape& shape);

// Writes `DocumentMaskBytes` at the start of the workspace, from the positions and the window. A slice's is
// causal too.
void MakeDocumentMask(const Context& context, const AttentionTensors& tensors, const AttentionShape& shape);

// Gives each sequence of the batch its number of queries and of keys.
void FillLengths(const Context& context, const DocumentTables& tables, const AttentionShape& shape, int keys);

// Some of a micro-batch's tokens, in order, on the device: `tokens[range[0]]` up to `tokens[range[1]]`.
// Without `tokens`, all of them.
struct TokenList {
  int32_t* tokens = nullptr;
  int32_t* range = nullptr;
  bool are_whole_documents = false;  // so they see no key of an earlier slice
};

// Fills `tables` for `RaggedEntries`, and `left_over` with the tokens of the documents that get no entry.
void ListDocuments(const Context& context, const DocumentTables& tables, const TokenList& left_over,
                   const AttentionTensors& tensors, const AttentionShape& shape);

// Between BF16 `qkv` and two tensors of [tokens, kv_width], which is a multiple of 8.
void CopyKeysAndValues(const Context& context, Tensor qkv, Tensor keys, Tensor values, bool out_of_qkv);

// Between FP32 [batch, heads, seq] and [tokens, heads].
void ReorderStatistics(const Context& context, Tensor head_major, Tensor token_major,
                       const AttentionShape& shape, bool to_token_major);

// Only the rows of `tokens` are written. They see all their keys, and no other token's gradient is read. A
// slice's keys are in its cache already. It overwrites their gradients there, in their own type.
void PlainAttention(const Context& context, const AttentionTensors& tensors, const AttentionShape& shape,
                    const TokenList& tokens);
void PlainAttentionBackward(const Context& context, Tensor dqkv, Tensor dout, const AttentionTensors& tensors,
                            const AttentionShape& shape, const TokenList& tokens);

void Route(const Context& context, const Routing& routing, Tensor bias);
void RouteBackward(const Context& context, const Routing& routing, const RoutingGradients& gradients);
void CountLoad(const Context& context, const ExpertLoad& load, const Routing& routing, bool accumulate,
               Tensor statistics);
void SortChoices(const Context& context, const ExpertRows& sorted, Tensor experts);
void PermuteRows(const Context& context, Tensor to, Tensor rows, const RowSource& from);
void CombineRows(const Context& context, Tensor out, Tensor from, Tensor rows, Tensor addend);
void WeightedGlu(const Context& context, Tensor out, Tensor gate_up, const RowWeights& weights,
                 GateActivation activation);
void WeightedGluBackward(const Context& context, Tensor gate_up, Tensor dweights, Tensor dout,
                         const RowWeights& weights, GateActivation activation);

// Right for every shape and type, but without tensor cores.
void PlainGroupedMatmul(const Context& context, const GroupedOperands& operands);

void Embed(const Context& context, Tensor out, Tensor table, const TokenIds& tokens, bool accumulate,
           float scale);
void EmbedBackward(const Context& context, Tensor dtable, Tensor dout, const TokenIds& tokens, float scale);
void LogSumExp(const Context& context, Tensor out, Tensor logits, int64_t vocabulary);
void CrossEntropy(const Context& context, const Operand& operand, const LossArguments& loss);

void SumSquares(const Context& context, Tensor sum, Tensor x);
void Summarize(const Context& context, const std::vector<SummaryTask>& tasks, float zero_below);
void AttentionEntropy(const Context& context, Tensor out, const AttentionHead& head);
void SoftmaxEntropy(const Context& context, Tensor out, Tensor logits, int64_t columns);
void MatVecs(const Context& context, const std::vector<MatVecTask>& tasks);
void AdamW(const Context& context, const AdamTensors& tensors, const AdamStep& step);
void Add(const Context& context, Tensor to, Tensor from);
void Scale(const Context& context, Tensor to, Tensor from, float factor);
void SpreadBlocks(const Context& context, Tensor full, Tensor compact, const BlockDiagonal& layout);
void GatherBlocks(const Context& context, Tensor compact, Tensor full, const BlockDiagonal& layout,
                  bool accumulate);
void Convert(const Context& context, Tensor to, Tensor from);
void FillNormal(const Context& context, Tensor out, uint64_t seed, float mean, float stddev,
                Numbering numbering);

// Sets `*found`, on the device, if some element still has all its bits set.
void FindUnwritten(const Context& context, int* found, Tensor tensor);

// Sums `count` values in a fixed order into `sum` (one F64), on top of its old value if `accumulate`.
void SumInOrder(const Context& context, Tensor sum, const double* values, int64_t count, bool accumulate);

}  // namespace eagerpipe::cuda
