#pragma once

#include <cstdint>

#include "kernels/op_arguments.h"

// Blocking versions of the operations in ops.h, which documents them.
namespace eagerpipe::cpu {

void Matmul(Tensor out, Tensor a, Tensor b, const MatmulOptions& options);

void Attention(const AttentionTensors& tensors, const AttentionShape& shape);
void AttentionBackward(Tensor dqkv, Tensor dout, const AttentionTensors& tensors,
                       const AttentionShape& shape);

void RmsNorm(Tensor y, const NormTensors& norm, float epsilon);
void RmsNormBackward(const NormTensors& norm, const NormGradients& gradients);
void Rope(Tensor out, Tensor qkv, Tensor table, const AttentionShape& shape, bool inverse);
void SwiGlu(Tensor out, Tensor gate_up);
void SwiGluBackward(Tensor gate_up, Tensor dout);
void Embed(Tensor out, Tensor table, Tensor tokens);
void EmbedBackward(Tensor dtable, Tensor dout, Tensor tokens);
void CrossEntropy(Tensor loss_sum, Tensor logits, Tensor targets, int64_t vocabulary, float scale);

void SumSquares(Tensor sum, Tensor x);
void AdamW(const AdamTensors& tensors, const AdamStep& step);
void Add(Tensor to, Tensor from);
void Convert(Tensor to, Tensor from);
void FillNormal(Tensor out, uint64_t seed, float mean, float stddev);

}  // namespace eagerpipe::cpu
