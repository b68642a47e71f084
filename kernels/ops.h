#pragma once

#include <cstdint>
#include <memory>

#include "absl/status/statusor.h"
#include "kernels/device/device.h"
#include "kernels/op_arguments.h"

namespace eagerpipe {

// The arithmetic of training. Each call enqueues work on the one stream that the object is bound to, and
// returns at once. Activations and weights are all FP32 or all BF16, and sums run in FP32 or better. No
// operation uses floating-point atomics, except attention's backward pass when it need not be deterministic.
class Ops {
 public:
  virtual ~Ops() = default;

  // While on, the first product of each shape times its candidate algorithms, which garbles accumulations.
  virtual void SetTuning(bool /*on*/) {}

  // out = op(a) op(b) + addend. `out` has the type of the inputs, or FP32.
  virtual void Matmul(Tensor out, Tensor a, Tensor b, const MatmulOptions& options) = 0;

  // Writes `y` and `norm.inv_rms`.
  virtual void RmsNorm(Tensor y, const NormTensors& norm, float epsilon) = 0;
  virtual void RmsNormBackward(const NormTensors& norm, const NormGradients& gradients) = 0;

  // Rotates the query and key heads of `qkv` into `out`, and copies the value heads; `out` may be `qkv`. A
  // row of `table` (FP32 [seq, head_dim]) is a position's cosines, then its sines. `inverse` is the backward
  // pass.
  virtual void Rope(Tensor out, Tensor qkv, Tensor table, const AttentionShape& shape, bool inverse) = 0;

  // Writes `out` and `log_sum_exp`.
  virtual void Attention(const AttentionTensors& tensors, const AttentionShape& shape) = 0;
  virtual void AttentionBackward(Tensor dqkv, Tensor dout, const AttentionTensors& tensors,
                                 const AttentionShape& shape) = 0;

  // A row of `gate_up` is all gates, then all ups. The backward pass overwrites it with its gradient.
  virtual void SwiGlu(Tensor out, Tensor gate_up) = 0;
  virtual void SwiGluBackward(Tensor gate_up, Tensor dout) = 0;

  // `tokens` is I32 [tokens, 1]. The backward pass adds to FP32 `dtable` in token order.
  virtual void Embed(Tensor out, Tensor table, Tensor tokens) = 0;
  virtual void EmbedBackward(Tensor dtable, Tensor dout, Tensor tokens) = 0;

  // Adds the rows' losses to `loss_sum` (one F64) and overwrites `logits` with the gradient of their sum
  // times `scale`. Columns from `vocabulary` on are padding. A negative target masks its row.
  virtual void CrossEntropy(Tensor loss_sum, Tensor logits, Tensor targets, int64_t vocabulary,
                            float scale) = 0;

  // `sum` is one F64 and `x` is FP32.
  virtual void SumSquares(Tensor sum, Tensor x) = 0;

  virtual void AdamW(const AdamTensors& tensors, const AdamStep& step) = 0;

  // to += from, in FP32.
  virtual void Add(Tensor to, Tensor from) = 0;

  // From FP32 to FP32 or BF16.
  virtual void Convert(Tensor to, Tensor from) = 0;

  // Element i becomes mean + stddev * StandardNormal(seed, i).
  virtual void FillNormal(Tensor out, uint64_t seed, float mean, float stddev) = 0;
};

struct OpsOptions {
  bool deterministic = false;  // no result depends on timing or on the number of multiprocessors
  Tensor workspace;            // device memory of `WorkspaceBytes`; it must outlive the Ops
};

// What the operations of one micro-batch need as temporary memory, by formula.
int64_t WorkspaceBytes(DeviceKind kind, const AttentionShape& shape, int64_t hidden, bool deterministic);

// `stream` belongs to `device`; both outlive the result.
absl::StatusOr<std::unique_ptr<Ops>> CreateOps(Device& device, Stream& stream, const OpsOptions& options);

}  // namespace eagerpipe
