#include <glog/logging.h>

#include <algorithm>
#include <utility>
#include <vector>

#include "kernels/cuda/create_cuda_ops.h"
#include "kernels/cuda/cuda_kernels.h"
#include "kernels/cuda/vendor/attention_paths.h"
#include "kernels/cuda/vendor/cublas_matmul.h"
#include "kernels/cuda/vendor/grouped_paths.h"
#include "kernels/cuda/workspace_limits.h"
#include "kernels/device/cuda_stream.h"
#include "runtime/base/status.h"

namespace eagerpipe {
namespace {

class CudaOps final : public Ops {
 public:
  CudaOps(Device& gpu, const cuda::Context& context, const OpsOptions& options,
          std::unique_ptr<cuda::CublasMatmul> matmul)
      : gpu_(gpu),
        context_(context),
        deterministic_(options.deterministic),
        matmul_(std::move(matmul)),
        attentions_(options.kernels.attention),
        experts_(options.kernels.experts) {}

  void SetTuning(bool on) override { matmul_->SetTuning(on); }

  bool CanCapture() const override {
    return std::ranges::all_of(attentions_,
                               [](const AttentionChoice& one) { return one.path->CanCapture(); });
  }

  void Matmul(Tensor out, const Operand& a, const Operand& b, const MatmulOptions& options) override {
    matmul_->Run(out, a, b, options);
  }

  void Attention(const AttentionTensors& tensors, const AttentionShape& shape) override {
    DieIfError(PathFor(tensors, shape).Forward(context_, tensors));
    CheckLaunches();
  }

  void AttentionBackward(Tensor dqkv, Tensor dout, const AttentionTensors& tensors,
                         const AttentionShape& shape) override {
    DieIfError(PathFor(tensors, shape).Backward(context_, dqkv, dout, tensors));
    CheckLaunches();
  }

  void GroupedMatmul(const GroupedOperands& operands) override {
    DieIfError(PathFor(operands).Run(context_, operands));
    CheckLaunches();
  }

  void Norm(Tensor y, const NormTensors& norm, float epsilon, Tensor residual) override {
    Launch(cuda::Norm, y, norm, epsilon, residual);
  }
  void NormBackward(const NormTensors& norm, const NormGradients& gradients) override {
    Launch(cuda::NormBackward, norm, gradients);
  }
  void Rope(Tensor out, Tensor qkv, Tensor table, const AttentionShape& shape, bool inverse) override {
    Launch(cuda::Rope, out, qkv, table, shape, inverse);
  }
  void Quantize(const Operand& operand) override {
    if (operand.is_fp8()) Launch(cuda::Quantize, operand);
  }
  void UpdateScales(Tensor scales, bool keep, float loss_scale) override {
    Launch(cuda::UpdateAllScales, scales, keep, loss_scale);
  }
  void SumRows(Tensor sums, Tensor x, bool accumulate, float scale) override {
    Launch(cuda::SumRows, sums, x, accumulate, scale);
  }
  void HeadNorm(Tensor out, const HeadNormTensors& norm) override { Launch(cuda::HeadNorm, out, norm); }
  void HeadNormBackward(const HeadNormTensors& norm, Tensor dout, Tensor dweight, bool accumulate) override {
    Launch(cuda::HeadNormBackward, norm, dout, dweight, accumulate);
  }
  void QkDots(Tensor dots, Tensor qkv, Tensor other, Tensor weight, const AttentionShape& shape) override {
    Launch(cuda::QkDots, dots, qkv, other, weight, shape);
  }
  void QkNorm(Tensor out, const QkNormTensors& norm) override { Launch(cuda::QkNorm, out, norm); }
  void QkNormBackward(const QkNormTensors& norm, Tensor dout, Tensor dots, Tensor dweight,
                      bool accumulate) override {
    Launch(cuda::QkNormBackward, norm, dout, dots, dweight, accumulate);
  }
  void Glu(const Operand& out, Tensor gate_up, GateActivation activation) override {
    Launch(cuda::Glu, out, gate_up, activation);
  }
  void GluBackward(const Operand& gate_up, Tensor dout, GateActivation activation) override {
    Launch(cuda::GluBackward, gate_up, dout, activation);
  }
  void Gelu(const Operand& out, Tensor x) override {
    Launch(cuda::Gelu, out.plain, x);
    Quantize(out);
  }
  void GeluBackward(const Operand& x, Tensor dout, Tensor dbias, bool accumulate) override {
    Launch(cuda::GeluBackward, x.plain, dout, dbias, accumulate);
    Quantize(x);
  }
  void Route(const Routing& routing, Tensor bias) override { Launch(cuda::Route, routing, bias); }
  void RouteBackward(const Routing& routing, const RoutingGradients& gradients) override {
    Launch(cuda::RouteBackward, routing, gradients);
  }
  void CountLoad(const ExpertLoad& load, const Routing& routing, bool accumulate,
                 Tensor statistics) override {
    Launch(cuda::CountLoad, load, routing, accumulate, statistics);
  }
  void SortChoices(const ExpertRows& sorted, Tensor experts) override {
    Launch(cuda::SortChoices, sorted, experts);
  }
  void PermuteRows(Tensor to, Tensor rows, const RowSource& from) override {
    Launch(cuda::PermuteRows, to, rows, from);
  }
  void CombineRows(Tensor out, Tensor from, Tensor rows, Tensor addend) override {
    Launch(cuda::CombineRows, out, from, rows, addend);
  }
  void WeightedGlu(Tensor out, Tensor gate_up, const RowWeights& weights,
                   GateActivation activation) override {
    Launch(cuda::WeightedGlu, out, gate_up, weights, activation);
  }
  void WeightedGluBackward(Tensor gate_up, Tensor dweights, Tensor dout, const RowWeights& weights,
                           GateActivation activation) override {
    Launch(cuda::WeightedGluBackward, gate_up, dweights, dout, weights, activation);
  }
  void Embed(Tensor out, Tensor table, const TokenIds& tokens, bool accumulate, float scale) override {
    Launch(cuda::Embed, out, table, tokens, accumulate, scale);
  }
  void EmbedBackward(Tensor dtable, Tensor dout, const TokenIds& tokens, float scale) override {
    Launch(cuda::EmbedBackward, dtable, dout, tokens, scale);
  }
  void LogSumExp(Tensor out, Tensor logits, int64_t vocabulary) override {
    Launch(cuda::LogSumExp, out, logits, vocabulary);
  }
  void CrossEntropy(const Operand& logits, const LossArguments& loss) override {
    constexpr int64_t kBytesPerRow = 24;
    CHECK_LE(logits.plain.rows * kBytesPerRow, context_.workspace.bytes());
    Launch(cuda::CrossEntropy, logits, loss);
  }
  void SumSquares(Tensor sum, Tensor x) override { Launch(cuda::SumSquares, sum, x); }
  void Summarize(const std::vector<SummaryTask>& tasks, float zero_below) override {
    Launch(cuda::Summarize, tasks, zero_below);
  }
  void AttentionEntropy(Tensor out, const AttentionHead& head) override {
    Launch(cuda::AttentionEntropy, out, head);
  }
  void SoftmaxEntropy(Tensor out, Tensor logits, int64_t columns) override {
    Launch(cuda::SoftmaxEntropy, out, logits, columns);
  }
  void MatVecs(const std::vector<MatVecTask>& tasks) override { Launch(cuda::MatVecs, tasks); }
  void AdamW(const AdamTensors& tensors, const AdamStep& step) override {
    Launch(cuda::AdamW, tensors, step);
  }
  void Add(Tensor to, Tensor from) override { Launch(cuda::Add, to, from); }
  void Scale(Tensor to, Tensor from, float factor) override { Launch(cuda::Scale, to, from, factor); }
  void SpreadBlocks(Tensor full, Tensor compact, const BlockDiagonal& layout) override {
    Launch(cuda::SpreadBlocks, full, compact, layout);
  }
  void GatherBlocks(Tensor compact, Tensor full, const BlockDiagonal& layout, bool accumulate) override {
    Launch(cuda::GatherBlocks, compact, full, layout, accumulate);
  }
  void Convert(Tensor to, Tensor from) override { Launch(cuda::Convert, to, from); }
  void FillNormal(Tensor out, uint64_t seed, float mean, float stddev, Numbering numbering) override {
    Launch(cuda::FillNormal, out, seed, mean, stddev, numbering);
  }

 private:
  static void CheckLaunches() { DieIfError(ToStatus(cudaGetLastError(), "launching a kernel")); }

  template <typename Launcher, typename... Args>
  void Launch(Launcher launcher, const Args&... args) {
    launcher(context_, args...);
    CheckLaunches();
  }

  cuda::AttentionPath& PathFor(const AttentionTensors& tensors, const AttentionShape& shape) {
    const AttentionProblem problem{shape, tensors.qkv.dtype, !tensors.positions.empty(), deterministic_};
    auto found = std::ranges::find_if(attentions_, [&](const AttentionChoice& choice) {
      AttentionProblem chosen = choice.problem;
      chosen.has_backward = true;  // a run that only evaluates chose without
      return chosen == problem;
    });
    if (found == attentions_.end()) found = attentions_.insert(found, ChooseAttention(gpu_, problem));
    CHECK_LE(found->workspace_bytes, context_.workspace.bytes());
    return *found->path;
  }

  cuda::GroupedPath& PathFor(const GroupedOperands& operands) {
    const auto covers = [&](const ExpertsChoice& choice) { return choice.problem.Covers(operands); };
    auto found = std::ranges::find_if(experts_, covers);
    if (found == experts_.end())
      found = experts_.insert(found, ChooseGroupedMatmuls(gpu_, ExpertsProblem::With(operands)));
    return *found->path;
  }

  Device& gpu_;
  cuda::Context context_;
  bool deterministic_;
  std::unique_ptr<cuda::CublasMatmul> matmul_;
  std::vector<AttentionChoice> attentions_;
  std::vector<ExpertsChoice> experts_;
};

absl::Status CheckGpuHasFp8() {
  const cudaDeviceProp properties = CurrentGpuProperties();
  if (std::pair(properties.major, properties.minor) >= std::pair(8, 9)) return absl::OkStatus();
  return Invalid("%s has no FP8 units, which came with compute capability 8.9; use --precision bf16",
                 properties.name);
}

}  // namespace

absl::StatusOr<std::unique_ptr<Ops>> CreateCudaOps(Device& gpu, Stream& stream, const OpsOptions& options) {
  CHECK_GE(options.workspace.bytes(), kMatmulWorkspaceBytes);
  if (options.fp8) EP_RETURN_IF_ERROR(CheckGpuHasFp8());
  const cuda::Context context{NativeStream(stream), options.workspace};
  EP_ASSIGN_OR_RETURN(auto matmul, cuda::CublasMatmul::Create(context, options.deterministic));
  return std::make_unique<CudaOps>(gpu, context, options, std::move(matmul));
}

}  // namespace eagerpipe
