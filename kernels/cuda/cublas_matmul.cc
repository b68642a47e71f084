#include "kernels/cuda/cublas_matmul.h"

#include <glog/logging.h>

#include <algorithm>
#include <array>
#include <limits>
#include <numeric>
#include <vector>

#include "kernels/cuda/workspace_limits.h"
#include "kernels/device/cuda_stream.h"
#include "kernels/device/status.h"

namespace eagerpipe::cuda {
namespace {

using eagerpipe::ToStatus;

absl::Status ToStatus(cublasStatus_t status, const char* call) {
  if (status == CUBLAS_STATUS_SUCCESS) return absl::OkStatus();
  return absl::InternalError(absl::StrFormat("%s failed: %s", call, cublasLtGetStatusString(status)));
}

constexpr int kCandidates = 8;
constexpr int kTuningRounds = 3;
// Deterministic runs pick algorithms as if every GPU, or slice of one, had this many multiprocessors.
constexpr int32_t kDeterministicMultiprocessors = 8;

template <typename Value>
void Set(cublasLtMatmulDescOpaque_t& description, cublasLtMatmulDescAttributes_t attribute, Value value) {
  EP_OR_DIE(cublasLtMatmulDescSetAttribute(&description, attribute, &value, sizeof(Value)));
}

template <typename Value>
void Set(cublasLtMatmulPreferenceOpaque_t& preference, cublasLtMatmulPreferenceAttributes_t attribute,
         Value value) {
  EP_OR_DIE(cublasLtMatmulPreferenceSetAttribute(&preference, attribute, &value, sizeof(Value)));
}

// cuBLAS is column-major, so it sees each of our matrices transposed.
cublasLtMatrixLayoutOpaque_t LayoutOf(const Tensor& tensor) {
  cublasLtMatrixLayoutOpaque_t layout;
  EP_OR_DIE(cublasLtMatrixLayoutInit(&layout, tensor.dtype == DType::kBF16 ? CUDA_R_16BF : CUDA_R_32F,
                                     tensor.cols, tensor.rows, tensor.cols));
  return layout;
}

// What every row's start is aligned to, so that one algorithm serves every slot of a buffer.
uint32_t RowAlignment(const Tensor& tensor) { return std::gcd(tensor.cols * SizeOf(tensor.dtype), 256); }

// Milliseconds of GPU time that `enqueue` takes.
template <typename Enqueue>
float TimeOnStream(cudaStream_t stream, Enqueue enqueue) {
  std::array<cudaEvent_t, 2> events{};
  for (cudaEvent_t& event : events) EP_OR_DIE(cudaEventCreate(&event));
  enqueue();  // keeps the GPU busy while the timed launch is issued
  EP_OR_DIE(cudaEventRecord(events[0], stream));
  enqueue();
  EP_OR_DIE(cudaEventRecord(events[1], stream));
  EP_OR_DIE(cudaEventSynchronize(events[1]));
  float milliseconds = 0;
  EP_OR_DIE(cudaEventElapsedTime(&milliseconds, events[0], events[1]));
  for (cudaEvent_t event : events) EP_OR_DIE(cudaEventDestroy(event));
  return milliseconds;
}

}  // namespace

// Row-major out = a b is column-major out' = b' a', so our `b` is cuBLAS's A.
struct CublasMatmul::Product {
  cublasLtMatmulDescOpaque_t description;
  cublasLtMatrixLayoutOpaque_t a, b, out;
  cublasLtMatmulAlgo_t algorithm;
};

absl::StatusOr<std::unique_ptr<CublasMatmul>> CublasMatmul::Create(const Context& context,
                                                                   bool deterministic) {
  cublasLtHandle_t handle = nullptr;
  EP_RETURN_IF_ERROR(ToStatus(cublasLtCreate(&handle), "starting cuBLASLt"));
  return std::unique_ptr<CublasMatmul>(new CublasMatmul(context, deterministic, handle));
}

CublasMatmul::CublasMatmul(const Context& context, bool deterministic, cublasLtHandle_t handle)
    : context_(context), deterministic_(deterministic), handle_(handle) {}

CublasMatmul::~CublasMatmul() { cublasLtDestroy(handle_); }

void CublasMatmul::Run(Tensor out, Tensor a, Tensor b, const MatmulOptions& options) {
  std::unique_ptr<Product>& product =
      products_[{out.rows, out.cols, options.transpose_a ? a.rows : a.cols, a.dtype, out.dtype,
                 options.transpose_a, options.transpose_b, options.addend.empty()}];
  if (product == nullptr) {
    product = std::make_unique<Product>(Product{.a = LayoutOf(a), .b = LayoutOf(b), .out = LayoutOf(out)});
    EP_OR_DIE(cublasLtMatmulDescInit(&product->description, CUBLAS_COMPUTE_32F, CUDA_R_32F));
    Set<int32_t>(product->description, CUBLASLT_MATMUL_DESC_TRANSA,
                 options.transpose_b ? CUBLAS_OP_T : CUBLAS_OP_N);
    Set<int32_t>(product->description, CUBLASLT_MATMUL_DESC_TRANSB,
                 options.transpose_a ? CUBLAS_OP_T : CUBLAS_OP_N);
    ChooseAlgorithm(*product, out, a, b, options);
  }
  EP_OR_DIE(Launch(*product, out, a, b, options));
}

void CublasMatmul::ChooseAlgorithm(Product& product, Tensor out, Tensor a, Tensor b,
                                   const MatmulOptions& options) {
  cublasLtMatmulPreferenceOpaque_t preference;
  EP_OR_DIE(cublasLtMatmulPreferenceInit(&preference));
  Set<uint64_t>(preference, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, kMatmulWorkspaceBytes);
  Set(preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, RowAlignment(b));
  Set(preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, RowAlignment(a));
  Set(preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, RowAlignment(out));
  Set(preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, RowAlignment(out));
  // Partial sums of a split product stay in FP32, and a deterministic run does not split.
  Set<uint32_t>(preference, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
                deterministic_ ? CUBLASLT_REDUCTION_SCHEME_NONE : CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE);
  cublasLtMatmulDescOpaque_t query = product.description;
  if (deterministic_) Set(query, CUBLASLT_MATMUL_DESC_SM_COUNT_TARGET, kDeterministicMultiprocessors);

  std::array<cublasLtMatmulHeuristicResult_t, kCandidates> candidates{};
  int found = 0;
  EP_OR_DIE(cublasLtMatmulAlgoGetHeuristic(handle_, &query, &product.b, &product.a, &product.out,
                                           &product.out, &preference, tuning_ ? kCandidates : 1,
                                           candidates.data(), &found));
  CHECK_GT(found, 0) << "cuBLASLt has no algorithm for a " << out.rows << " x " << out.cols << " product";

  // Rounds are interleaved, so that a drifting clock treats every candidate alike.
  std::vector<float> milliseconds(found);
  for (int round = 0; found > 1 && round < kTuningRounds; ++round) {
    for (int i = 0; i < found; ++i) {
      product.algorithm = candidates[i].algo;
      bool failed = false;
      milliseconds[i] += TimeOnStream(
          context_.stream, [&] { failed |= Launch(product, out, a, b, options) != CUBLAS_STATUS_SUCCESS; });
      if (failed) milliseconds[i] = std::numeric_limits<float>::infinity();
    }
  }
  const auto best = std::ranges::min_element(milliseconds) - milliseconds.begin();
  product.algorithm = candidates[best].algo;
  VLOG(1) << "product " << out.rows << " x " << out.cols << " x " << (options.transpose_a ? a.rows : a.cols)
          << ": candidate " << best << " of " << found << ", " << milliseconds[best] / kTuningRounds << " ms";
}

cublasStatus_t CublasMatmul::Launch(Product& product, Tensor out, Tensor a, Tensor b,
                                    const MatmulOptions& options) {
  const float alpha = 1, beta = options.addend.empty() ? 0 : 1;
  return cublasLtMatmul(handle_, &product.description, &alpha, b.data, &product.b, a.data, &product.a, &beta,
                        options.addend.empty() ? out.data : options.addend.data, &product.out, out.data,
                        &product.out, &product.algorithm, context_.workspace.data, kMatmulWorkspaceBytes,
                        context_.stream);
}

}  // namespace eagerpipe::cuda
