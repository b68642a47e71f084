#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/device/device.h"
#include "kernels/kernel_choices.h"
#include "kernels/op_arguments.h"

namespace eagerpipe {

// The arithmetic of training. Each call enqueues work on the one stream that the object is bound to, and
// returns at once. Activations and weights are all FP32 or all BF16, and sums run in FP32 or better. No
// operation uses floating-point atomics, except attention's backward pass when it need not be deterministic.
// The gradient of a frozen norm or bias is absent, and backward passes leave it out.
class Ops {
 public:
  virtual ~Ops() = default;

  // While on, the first matmul of each shape times its candidate algorithms, which corrupts outputs that it
  // adds to.
  virtual void SetTuning(bool /*on*/) {}

  // Whether the operations run so far may go into a `Stream::Capture`.
  virtual bool CanCapture() const { return true; }

  // out = scale op(a) op(b) + addend + bias. `out` has the type of the plain inputs, or FP32.
  virtual void Matmul(Tensor out, const Operand& a, const Operand& b, const MatmulOptions& options) = 0;

  // Fills an FP8 operand's two copies from `plain`, rounding to nearest and saturating, and notes the largest
  // magnitude in its scale. It does nothing to other operands. An operation that writes an `Operand` does
  // this too, and may then leave `plain` unwritten.
  virtual void Quantize(const Operand& operand) = 0;

  // `UpdateScales` on each row of `scales`, which is a `LinearScales`.
  virtual void UpdateScales(Tensor scales, bool keep, float loss_scale) = 0;

  // Sums the rows of `x`, times `scale`, into FP32 `sums`: a bias's gradient.
  virtual void SumRows(Tensor sums, Tensor x, bool accumulate, float scale = 1) = 0;

  // Writes `norm.statistics`, and into `y` the norm's result plus `residual`, which only an RMSNorm may have.
  virtual void Norm(Tensor y, const NormTensors& norm, float epsilon, Tensor residual = {}) = 0;
  virtual void NormBackward(const NormTensors& norm, const NormGradients& gradients) = 0;

  // Copies the value heads. The backward pass overwrites `norm.qkv` with its gradient.
  virtual void HeadNorm(Tensor out, const HeadNormTensors& norm) = 0;
  virtual void HeadNormBackward(const HeadNormTensors& norm, Tensor dout, Tensor dweight,
                                bool accumulate) = 0;

  // Into FP32 `dots` [tokens, 2]: each token's sum of qkv * other * weight over its queries, and over its
  // keys. `weight` may be absent.
  virtual void QkDots(Tensor dots, Tensor qkv, Tensor other, Tensor weight, const AttentionShape& shape) = 0;

  // As `HeadNorm`. `dots` is like `norm.squares`, and holds every rank's `QkDots` of `dout` and the weight.
  virtual void QkNorm(Tensor out, const QkNormTensors& norm) = 0;
  virtual void QkNormBackward(const QkNormTensors& norm, Tensor dout, Tensor dots, Tensor dweight,
                              bool accumulate) = 0;

  // Rotates the first `table.cols` values of each query and key head of `qkv` into `out`, and copies the
  // rest; `out` may be `qkv`. A row of `table` (FP32, `seq` rows) is a position's cosines, then its sines.
  // `inverse` is the backward pass.
  virtual void Rope(Tensor out, Tensor qkv, Tensor table, const AttentionShape& shape, bool inverse) = 0;

  // Writes `out` and `log_sum_exp`. A slice first puts its keys and values into the cache. Its backward pass
  // adds to the gradients there, and `dqkv` gets the sums for its own rows.
  virtual void Attention(const AttentionTensors& tensors, const AttentionShape& shape) = 0;
  virtual void AttentionBackward(Tensor dqkv, Tensor dout, const AttentionTensors& tensors,
                                 const AttentionShape& shape) = 0;

  // activation(gate) * up. A row of `gate_up` is all gates, then all ups. The backward pass overwrites it
  // with its gradient.
  virtual void Glu(const Operand& out, Tensor gate_up, GateActivation activation) = 0;
  virtual void GluBackward(const Operand& gate_up, Tensor dout, GateActivation activation) = 0;

  // The backward pass overwrites `x` with its gradient, and sums the rows of that gradient into `dbias`.
  virtual void Gelu(const Operand& out, Tensor x) = 0;
  virtual void GeluBackward(const Operand& x, Tensor dout, Tensor dbias, bool accumulate) = 0;

  // Overwrites `routing.scores`, which hold the logits, and writes the rest. `bias` (FP32, or absent) counts
  // for the choice and not for the weights.
  virtual void Route(const Routing& routing, Tensor bias) = 0;
  virtual void RouteBackward(const Routing& routing, const RoutingGradients& gradients) = 0;

  // Writes or adds to the sums in `load`. To `statistics` (F64, experts + 1 values, or absent) it adds the
  // counts, and then Megatron's auxiliary loss: experts x the sum over experts of their share of the choices
  // times their mean probability.
  virtual void CountLoad(const ExpertLoad& load, const Routing& routing, bool accumulate,
                         Tensor statistics) = 0;

  // `experts` is `Routing::experts`, of one micro-batch or of several.
  virtual void SortChoices(const ExpertRows& sorted, Tensor experts) = 0;

  // Copies each choice's row of `from` to its place in `to`, by `ExpertRows::rows`.
  virtual void PermuteRows(Tensor to, Tensor rows, const RowSource& from) = 0;

  // The reverse: each token gets the sum of its choices' rows, and any `addend`, which may be `out`.
  virtual void CombineRows(Tensor out, Tensor from, Tensor rows, Tensor addend) = 0;

  virtual void GroupedMatmul(const GroupedOperands& operands) = 0;

  // `Glu` times each row's weight. The backward pass also writes the weights' gradient.
  virtual void WeightedGlu(Tensor out, Tensor gate_up, const RowWeights& weights,
                           GateActivation activation) = 0;
  virtual void WeightedGluBackward(Tensor gate_up, Tensor dweights, Tensor dout, const RowWeights& weights,
                                   GateActivation activation) = 0;

  // Each token's row, times `scale`. The backward pass adds to FP32 `dtable` in a fixed order.
  virtual void Embed(Tensor out, Tensor table, const TokenIds& tokens, bool accumulate, float scale = 1) = 0;
  virtual void EmbedBackward(Tensor dtable, Tensor dout, const TokenIds& tokens, float scale = 1) = 0;

  // Of each row's first `vocabulary` columns, into FP32 `out`.
  virtual void LogSumExp(Tensor out, Tensor logits, int64_t vocabulary) = 0;

  // Overwrites `logits` with the gradient of the summed loss.
  virtual void CrossEntropy(const Operand& logits, const LossArguments& loss) = 0;

  // `sum` is one F64 and `x` is FP32.
  virtual void SumSquares(Tensor sum, Tensor x) = 0;

  // Reads each task's tensors once, and writes only its `out`. Magnitudes under `zero_below` count as zeros.
  virtual void Summarize(const std::vector<SummaryTask>& tasks, float zero_below) = 0;

  // Into FP32 `out` [2, queries]: the entropy of each query's attention, and its largest probability.
  virtual void AttentionEntropy(Tensor out, const AttentionHead& head) = 0;

  // Of the softmax of each row's first `columns`. Both tensors are FP32.
  virtual void SoftmaxEntropy(Tensor out, Tensor logits, int64_t columns) = 0;

  // No task reads what another writes.
  virtual void MatVecs(const std::vector<MatVecTask>& tasks) = 0;

  virtual void AdamW(const AdamTensors& tensors, const AdamStep& step) = 0;

  // to += from, both of one type.
  virtual void Add(Tensor to, Tensor from) = 0;

  // to = factor * from, both of one type.
  virtual void Scale(Tensor to, Tensor from, float factor) = 0;

  // Writes all of `full`, from a `compact` of its type. The second goes the other way, in FP32.
  virtual void SpreadBlocks(Tensor full, Tensor compact, const BlockDiagonal& layout) = 0;
  virtual void GatherBlocks(Tensor compact, Tensor full, const BlockDiagonal& layout, bool accumulate) = 0;

  // From FP32 to FP32 or BF16.
  virtual void Convert(Tensor to, Tensor from) = 0;

  // Element i becomes mean + stddev * StandardNormal(seed, its number).
  virtual void FillNormal(Tensor out, uint64_t seed, float mean, float stddev, Numbering numbering = {}) = 0;
};

struct OpsOptions {
  bool deterministic = false;  // no result depends on timing or on the number of multiprocessors
  bool fp8 = false;            // refuse a device that cannot do it
  Tensor workspace;            // device memory of `WorkspaceBytes`; it must outlive the Ops
  KernelChoices kernels;       // the path for any other problem is chosen on first use
};

// What the operations of one micro-batch need as temporary memory, by formula. The attention path that a GPU
// takes may need more: see `AttentionChoice`.
int64_t WorkspaceBytes(DeviceKind kind, const AttentionProblem& attention, int64_t widest_row);

// `stream` belongs to `device`; both outlive the result.
absl::StatusOr<std::unique_ptr<Ops>> CreateOps(Device& device, Stream& stream, const OpsOptions& options);

}  // namespace eagerpipe
