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

// A row-major matrix as a product reads it.
struct Matrix {
  void* data;
  cudaDataType type;
  int64_t rows, cols, stride, element_bytes;
  bool transposed;
  const float* inverse_scale;
};

Matrix PlainMatrix(const Tensor& tensor, bool transposed) {
  return {tensor.data, tensor.dtype == DType::kBF16 ? CUDA_R_16BF : CUDA_R_32F,
          tensor.rows, tensor.cols,
          tensor.cols, SizeOf(tensor.dtype),
          transposed,  nullptr};
}

// FP8 products are always a b', so an FP8 operand gives whichever copy has the summed dimension contiguous.
Matrix MatrixOf(const Operand& operand, bool transposed, bool is_b) {
  if (!operand.is_fp8()) return PlainMatrix(operand.plain, transposed);
  const cudaDataType type = operand.format == Fp8Format::kE4M3 ? CUDA_R_8F_E4M3 : CUDA_R_8F_E5M2;
  const int64_t rows = operand.plain.rows, cols = operand.plain.cols;
  if (transposed == is_b) return {operand.by_rows, type, rows, cols, cols, 1, is_b, &operand.scale->inverse};
  return {operand.by_columns, type, cols, rows, operand.column_stride, 1, is_b, &operand.scale->inverse};
}

// cuBLAS is column-major, so it sees each of our matrices transposed.
cublasLtMatrixLayoutOpaque_t LayoutOf(const Matrix& matrix) {
  cublasLtMatrixLayoutOpaque_t layout;
  EP_OR_DIE(cublasLtMatrixLayoutInit(&layout, matrix.type, matrix.cols, matrix.rows, matrix.stride));
  return layout;
}

// What holds for every slot of a buffer, so that one algorithm serves them all.
uint32_t RowAlignment(const Matrix& matrix) {
  return std::gcd(std::gcd(matrix.cols, matrix.stride) * matrix.element_bytes, 256);
}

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

struct CublasMatmul::Call {
  Matrix out, a, b;
  const void *addend, *bias;
};

// Row-major out = a b is column-major out' = b' a', so our `b` is cuBLAS's A.
struct CublasMatmul::Product {
  cublasLtMatmulDescOpaque_t description;
  cublasLtMatrixLayoutOpaque_t a, b, out;
  cublasLtMatmulAlgo_t algorithm;

  void PointAt(const Call& call) {
    if (call.bias != nullptr) Set(description, CUBLASLT_MATMUL_DESC_BIAS_POINTER, call.bias);
    if (call.a.inverse_scale == nullptr) return;
    Set(description, CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, call.b.inverse_scale);
    Set(description, CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, call.a.inverse_scale);
  }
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

void CublasMatmul::Run(Tensor out, const Operand& a, const Operand& b, const MatmulOptions& options) {
  const Call call{PlainMatrix(out, false), MatrixOf(a, options.transpose_a, false),
                  MatrixOf(b, options.transpose_b, true), options.addend.data, options.bias.data};
  std::unique_ptr<Product>& product =
      products_[{call.out.type, call.a.type, call.a.rows, call.a.cols, call.a.stride, call.a.transposed,
                 call.b.type, call.b.rows, call.b.cols, call.b.stride, call.b.transposed,
                 call.addend != nullptr, call.bias != nullptr}];
  if (product == nullptr) {
    product = Describe(call);
    ChooseAlgorithm(*product, call);
  }
  EP_OR_DIE(Launch(*product, call));
}

std::unique_ptr<CublasMatmul::Product> CublasMatmul::Describe(const Call& call) {
  auto product = std::make_unique<Product>(
      Product{.a = LayoutOf(call.a), .b = LayoutOf(call.b), .out = LayoutOf(call.out)});
  cublasLtMatmulDescOpaque_t& description = product->description;
  EP_OR_DIE(cublasLtMatmulDescInit(&description, CUBLAS_COMPUTE_32F, CUDA_R_32F));
  Set<int32_t>(description, CUBLASLT_MATMUL_DESC_TRANSA, call.b.transposed ? CUBLAS_OP_T : CUBLAS_OP_N);
  Set<int32_t>(description, CUBLASLT_MATMUL_DESC_TRANSB, call.a.transposed ? CUBLAS_OP_T : CUBLAS_OP_N);
  if (call.bias != nullptr) Set<uint32_t>(description, CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS);
  // FP8 units keep fewer bits of a running sum than FP32, unless it is moved out now and then, which is
  // slower. That is worth its cost only where sums are long.
  constexpr int64_t kLongestFastSum = 16384;
  if (call.a.inverse_scale != nullptr && call.a.cols <= kLongestFastSum)
    Set<int8_t>(description, CUBLASLT_MATMUL_DESC_FAST_ACCUM, 1);
  product->PointAt(call);
  return product;
}

void CublasMatmul::ChooseAlgorithm(Product& product, const Call& call) {
  cublasLtMatmulPreferenceOpaque_t preference;
  EP_OR_DIE(cublasLtMatmulPreferenceInit(&preference));
  Set<uint64_t>(preference, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, kMatmulWorkspaceBytes);
  Set(preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, RowAlignment(call.b));
  Set(preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, RowAlignment(call.a));
  Set(preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, RowAlignment(call.out));
  Set(preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, RowAlignment(call.out));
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
  CHECK_GT(found, 0) << "cuBLASLt has no algorithm for a " << call.out.rows << " x " << call.out.cols
                     << " product";

  // Rounds are interleaved, so that a drifting clock treats every candidate alike.
  std::vector<float> milliseconds(found);
  for (int round = 0; found > 1 && round < kTuningRounds; ++round) {
    for (int i = 0; i < found; ++i) {
      product.algorithm = candidates[i].algo;
      bool failed = false;
      milliseconds[i] +=
          TimeOnStream(context_.stream, [&] { failed |= Launch(product, call) != CUBLAS_STATUS_SUCCESS; });
      if (failed) milliseconds[i] = std::numeric_limits<float>::infinity();
    }
  }
  const auto best = std::ranges::min_element(milliseconds) - milliseconds.begin();
  product.algorithm = candidates[best].algo;
  VLOG(1) << "product " << call.out.rows << " x " << call.out.cols << " x "
          << (call.a.transposed ? call.a.rows : call.a.cols) << ": candidate " << best << " of " << found
          << ", " << milliseconds[best] / kTuningRounds << " ms";
}

cublasStatus_t CublasMatmul::Launch(Product& product, const Call& call) {
  const float alpha = 1, beta = call.addend == nullptr ? 0 : 1;
  product.PointAt(call);
  return cublasLtMatmul(handle_, &product.description, &alpha, call.b.data, &product.b, call.a.data,
                        &product.a, &beta, call.addend == nullptr ? call.out.data : call.addend, &product.out,
                        call.out.data, &product.out, &product.algorithm, context_.workspace.data,
                        kMatmulWorkspaceBytes, context_.stream);
}

}  // namespace eagerpipe::cuda
