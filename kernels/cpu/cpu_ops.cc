#include "kernels/cpu/cpu_ops.h"

#include <cblas.h>
#include <omp.h>

#include <functional>
#include <mutex>

#include "kernels/cpu/cpu_kernels.h"

namespace eagerpipe {
namespace {

class CpuOps final : public Ops {
 public:
  CpuOps(CpuStream& stream, int threads) : stream_(stream) {
    // Work is cut into fixed tiles here, because OpenBLAS's own cuts depend on its thread count.
    static std::once_flag once;
    std::call_once(once, openblas_set_num_threads, 1);
    Run(omp_set_num_threads, threads);
  }

  void Matmul(Tensor out, const Operand& a, const Operand& b, const MatmulOptions& options) override {
    Run(cpu::Matmul, out, a, b, options);
  }
  void Norm(Tensor y, const NormTensors& norm, float epsilon, Tensor residual) override {
    Run(cpu::Norm, y, norm, epsilon, residual);
  }
  void NormBackward(const NormTensors& norm, const NormGradients& gradients) override {
    Run(cpu::NormBackward, norm, gradients);
  }
  void Rope(Tensor out, Tensor qkv, Tensor table, const AttentionShape& shape, bool inverse) override {
    Run(cpu::Rope, out, qkv, table, shape, inverse);
  }
  void Attention(const AttentionTensors& tensors, const AttentionShape& shape) override {
    Run(cpu::Attention, tensors, shape);
  }
  void AttentionBackward(Tensor dqkv, Tensor dout, const AttentionTensors& tensors,
                         const AttentionShape& shape) override {
    Run(cpu::AttentionBackward, dqkv, dout, tensors, shape);
  }
  void Quantize(const Operand& operand) override {
    if (operand.is_fp8()) Run(cpu::Quantize, operand);
  }
  void UpdateScales(Tensor scales, bool keep, float loss_scale) override {
    Run(cpu::UpdateAllScales, scales, keep, loss_scale);
  }
  void SumRows(Tensor sums, Tensor x, bool accumulate, float scale) override {
    Run(cpu::SumRows, sums, x, accumulate, scale);
  }
  void HeadNorm(Tensor out, const HeadNormTensors& norm) override { Run(cpu::HeadNorm, out, norm); }
  void HeadNormBackward(const HeadNormTensors& norm, Tensor dout, Tensor dweight, bool accumulate) override {
    Run(cpu::HeadNormBackward, norm, dout, dweight, accumulate);
  }
  void QkDots(Tensor dots, Tensor qkv, Tensor other, Tensor weight, const AttentionShape& shape) override {
    Run(cpu::QkDots, dots, qkv, other, weight, shape);
  }
  void QkNorm(Tensor out, const QkNormTensors& norm) override { Run(cpu::QkNorm, out, norm); }
  void QkNormBackward(const QkNormTensors& norm, Tensor dout, Tensor dots, Tensor dweight,
                      bool accumulate) override {
    Run(cpu::QkNormBackward, norm, dout, dots, dweight, accumulate);
  }
  void Glu(const Operand& out, Tensor gate_up, GateActivation activation) override {
    Produce(cpu::Glu, out, gate_up, activation);
  }
  void GluBackward(const Operand& gate_up, Tensor dout, GateActivation activation) override {
    Produce(cpu::GluBackward, gate_up, dout, activation);
  }
  void Gelu(const Operand& out, Tensor x) override { Produce(cpu::Gelu, out, x); }
  void GeluBackward(const Operand& x, Tensor dout, Tensor dbias, bool accumulate) override {
    Produce(cpu::GeluBackward, x, dout);
    SumRows(dbias, x.plain, accumulate, 1);
  }
  void Route(const Routing& routing, Tensor bias) override { Run(cpu::Route, routing, bias); }
  void RouteBackward(const Routing& routing, const RoutingGradients& gradients) override {
    Run(cpu::RouteBackward, routing, gradients);
  }
  void CountLoad(const ExpertLoad& load, const Routing& routing, bool accumulate,
                 Tensor statistics) override {
    Run(cpu::CountLoad, load, routing, accumulate, statistics);
  }
  void SortChoices(const ExpertRows& sorted, Tensor experts) override {
    Run(cpu::SortChoices, sorted, experts);
  }
  void PermuteRows(Tensor to, Tensor rows, const RowSource& from) override {
    Run(cpu::PermuteRows, to, rows, from);
  }
  void CombineRows(Tensor out, Tensor from, Tensor rows, Tensor addend) override {
    Run(cpu::CombineRows, out, from, rows, addend);
  }
  void WeightedGlu(Tensor out, Tensor gate_up, const RowWeights& weights,
                   GateActivation activation) override {
    Run(cpu::WeightedGlu, out, gate_up, weights, activation);
  }
  void WeightedGluBackward(Tensor gate_up, Tensor dweights, Tensor dout, const RowWeights& weights,
                           GateActivation activation) override {
    Run(cpu::WeightedGluBackward, gate_up, dweights, dout, weights, activation);
  }
  void GroupedMatmul(const GroupedOperands& operands) override { Run(cpu::GroupedMatmul, operands); }
  void Embed(Tensor out, Tensor table, const TokenIds& tokens, bool accumulate, float scale) override {
    Run(cpu::Embed, out, table, tokens, accumulate, scale);
  }
  void EmbedBackward(Tensor dtable, Tensor dout, const TokenIds& tokens, float scale) override {
    Run(cpu::EmbedBackward, dtable, dout, tokens, scale);
  }
  void LogSumExp(Tensor out, Tensor logits, int64_t vocabulary) override {
    Run(cpu::LogSumExp, out, logits, vocabulary);
  }
  void CrossEntropy(const Operand& logits, const LossArguments& loss) override {
    Produce(cpu::CrossEntropy, logits, loss);
  }
  void SumSquares(Tensor sum, Tensor x) override { Run(cpu::SumSquares, sum, x); }
  void Summarize(const std::vector<SummaryTask>& tasks, float zero_below) override {
    Run(cpu::Summarize, tasks, zero_below);
  }
  void AttentionEntropy(Tensor out, const AttentionHead& head) override {
    Run(cpu::AttentionEntropy, out, head);
  }
  void SoftmaxEntropy(Tensor out, Tensor logits, int64_t columns) override {
    Run(cpu::SoftmaxEntropy, out, logits, columns);
  }
  void MatVecs(const std::vector<MatVecTask>& tasks) override { Run(cpu::MatVecs, tasks); }
  void AdamW(const AdamTensors& tensors, const AdamStep& step) override { Run(cpu::AdamW, tensors, step); }
  void Add(Tensor to, Tensor from) override { Run(cpu::Add, to, from); }
  void Scale(Tensor to, Tensor from, float factor) override { Run(cpu::Scale, to, from, factor); }
  void SpreadBlocks(Tensor full, Tensor compact, const BlockDiagonal& layout) override {
    Run(cpu::SpreadBlocks, full, compact, layout);
  }
  void GatherBlocks(Tensor compact, Tensor full, const BlockDiagonal& layout, bool accumulate) override {
    Run(cpu::GatherBlocks, compact, full, layout, accumulate);
  }
  void Convert(Tensor to, Tensor from) override { Run(cpu::Convert, to, from); }
  void FillNormal(Tensor out, uint64_t seed, float mean, float stddev, Numbering numbering) override {
    Run(cpu::FillNormal, out, seed, mean, stddev, numbering);
  }

 private:
  // Copies the arguments: the caller's are gone by the time the stream gets here.
  template <typename Kernel, typename... Args>
  void Run(Kernel kernel, const Args&... args) {
    stream_.Enqueue(std::bind_front(kernel, args...));
  }

  template <typename Kernel, typename... Args>
  void Produce(Kernel kernel, const Operand& out, const Args&... args) {
    Run(kernel, out.plain, args...);
    Quantize(out);
  }

  CpuStream& stream_;
};

}  // namespace

std::unique_ptr<Ops> CreateCpuOps(CpuStream& stream, int threads) {
  return std::make_unique<CpuOps>(stream, threads);
}

}  // namespace eagerpipe
