#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

#include "kernels/op_arguments.h"

// Launchers of our own kernels. ops.h documents the operations; the caller checks for launch errors.
namespace eagerpipe::cuda {

struct Context {
  cudaStream_t stream;
  Tensor workspace;  // free for any operation's use until it ends
};

void RmsNorm(const Context& context, Tensor y, const NormTensors& norm, float epsilon);
void RmsNormBackward(const Context& context, const NormTensors& norm, const NormGradients& gradients);

void Rope(const Context& context, Tensor out, Tensor qkv, Tensor table, const AttentionShape& shape,
          bool inverse);
void SwiGlu(const Context& context, Tensor out, Tensor gate_up);
void SwiGluBackward(const Context& context, Tensor gate_up, Tensor dout);

// For what cuDNN does not take, such as FP32. Right for every shape, and far slower.
void PlainAttention(const Context& context, const AttentionTensors& tensors, const AttentionShape& shape);
void PlainAttentionBackward(const Context& context, Tensor dqkv, Tensor dout, const AttentionTensors& tensors,
                            const AttentionShape& shape);

void Embed(const Context& context, Tensor out, Tensor table, Tensor tokens);
void EmbedBackward(const Context& context, Tensor dtable, Tensor dout, Tensor tokens);
void CrossEntropy(const Context& context, Tensor loss_sum, Tensor logits, Tensor targets, int64_t vocabulary,
                  float scale);

void SumSquares(const Context& context, Tensor sum, Tensor x);
void AdamW(const Context& context, const AdamTensors& tensors, const AdamStep& step);
void Add(const Context& context, Tensor to, Tensor from);
void Convert(const Context& context, Tensor to, Tensor from);
void FillNormal(const Context& context, Tensor out, uint64_t seed, float mean, float stddev);

// Sums `count` values in a fixed order into `sum` (one F64), on top of its old value if `accumulate`.
void SumInOrder(const Context& context, Tensor sum, const double* values, int64_t count, bool accumulate);

}  // namespace eagerpipe::cuda
