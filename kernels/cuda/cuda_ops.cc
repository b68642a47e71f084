#include <glog/logging.h>

#include <algorithm>
#include <utility>
#include <vector>

#include "kernels/cuda/create_cuda_ops.h"
#include "kernels/cuda/cublas_matmul.h"
#include "kernels/cuda/cuda_kernels.h"
#include "kernels/cuda/cudnn_attention.h"
#include "kernels/cuda/workspace_limits.h"
#include "kernels/device/cuda_stream.h"
#include "kernels/device/status.h"

namespace eagerpipe {
namespace {

class CudaOps final : public Ops {
 public:
  CudaOps(const cuda::Context& context, bool deterministic, std::unique_ptr<cuda::CublasMatmul> matmul)
      : context_(context), deterministic_(deterministic), matmul_(std::move(matmul)) {}

  void SetTuning(bool on) override { matmul_->SetTuning(on); }

  void Matmul(Tensor out, Tensor a, Tensor b, const MatmulOptions& options) override {
    matmul_->Run(out, a, b, options);
  }

  void Attention(const AttentionTensors& tensors, const AttentionShape& shape) override {
    if (cuda::CudnnAttention* cudnn = FindCudnn(tensors, shape)) {
      cudnn->Forward(tensors);
    } else {
      Launch(cuda::PlainAttention, tensors, shape);
    }
  }

  void AttentionBackward(Tensor dqkv, Tensor dout, const AttentionTensors& tensors,
                         const AttentionShape& shape) override {
    if (cuda::CudnnAttention* cudnn = FindCudnn(tensors, shape)) {
      cudnn->Backward(dqkv, dout, tensors);
    } else {
      Launch(cuda::PlainAttentionBackward, dqkv, dout, tensors, shape);
    }
  }

  void RmsNorm(Tensor y, const NormTensors& norm, float epsilon) override {
    Launch(cuda::RmsNorm, y, norm, epsilon);
  }
  void RmsNormBackward(const NormTensors& norm, const NormGradients& gradients) override {
    Launch(cuda::RmsNormBackward, norm, gradients);
  }
  void Rope(Tensor out, Tensor qkv, Tensor table, const AttentionShape& shape, bool inverse) override {
    Launch(cuda::Rope, out, qkv, table, shape, inverse);
  }
  void SwiGlu(Tensor out, Tensor gate_up) override { Launch(cuda::SwiGlu, out, gate_up); }
  void SwiGluBackward(Tensor gate_up, Tensor dout) override { Launch(cuda::SwiGluBackward, gate_up, dout); }
  void Embed(Tensor out, Tensor table, Tensor tokens) override { Launch(cuda::Embed, out, table, tokens); }
  void EmbedBackward(Tensor dtable, Tensor dout, Tensor tokens) override {
    Launch(cuda::EmbedBackward, dtable, dout, tokens);
  }
  void CrossEntropy(Tensor loss_sum, Tensor logits, Tensor targets, int64_t vocabulary,
                    float scale) override {
    CHECK_LE(logits.rows * SizeOf(DType::kF64), context_.workspace.bytes());
    Launch(cuda::CrossEntropy, loss_sum, logits, targets, vocabulary, scale);
  }
  void SumSquares(Tensor sum, Tensor x) override { Launch(cuda::SumSquares, sum, x); }
  void AdamW(const AdamTensors& tensors, const AdamStep& step) override {
    Launch(cuda::AdamW, tensors, step);
  }
  void Add(Tensor to, Tensor from) override { Launch(cuda::Add, to, from); }
  void Convert(Tensor to, Tensor from) override { Launch(cuda::Convert, to, from); }
  void FillNormal(Tensor out, uint64_t seed, float mean, float stddev) override {
    Launch(cuda::FillNormal, out, seed, mean, stddev);
  }

 private:
  template <typename Launcher, typename... Args>
  void Launch(Launcher launcher, const Args&... args) {
    launcher(context_, args...);
    DieIfError(ToStatus(cudaGetLastError(), "launching a kernel"));
  }

  // Null if cuDNN does not take this attention. Plans are built on first use, which is in the warm-up.
  cuda::CudnnAttention* FindCudnn(const AttentionTensors& tensors, const AttentionShape& shape) {
    if (tensors.qkv.dtype != DType::kBF16) return nullptr;
    const auto found = std::ranges::find(attentions_, shape, &ShapeAndPlan::first);
    if (found != attentions_.end()) return found->second.get();
    auto created = cuda::CudnnAttention::Create(context_, shape, deterministic_);
    LOG_IF(WARNING, !created.ok()) << "attention will be slow, without cuDNN: " << created.status().message();
    return attentions_.emplace_back(shape, created.ok() ? *std::move(created) : nullptr).second.get();
  }

  using ShapeAndPlan = std::pair<AttentionShape, std::unique_ptr<cuda::CudnnAttention>>;

  cuda::Context context_;
  bool deterministic_;
  std::unique_ptr<cuda::CublasMatmul> matmul_;
  std::vector<ShapeAndPlan> attentions_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Ops>> CreateCudaOps(Stream& stream, const OpsOptions& options) {
  CHECK_GE(options.workspace.bytes(), kMatmulWorkspaceBytes);
  const cuda::Context context{NativeStream(stream), options.workspace};
  EP_ASSIGN_OR_RETURN(auto matmul, cuda::CublasMatmul::Create(context, options.deterministic));
  return std::make_unique<CudaOps>(context, options.deterministic, std::move(matmul));
}

}  // namespace eagerpipe
