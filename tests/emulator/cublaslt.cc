// cuBLASLt from its descriptors alone, in its column-major terms, through OpenBLAS.
#include <cblas.h>
#include <cublasLt.h>
#include <cuda_bf16.h>
#include <cuda_fp8.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <vector>

#include "tests/emulator/memory.h"
#include "tests/emulator/rules.h"
#include "tests/emulator/streams.h"

namespace eagerpipe::emulator {
namespace {

// What cuBLASLt's opaque structures hold here.
struct Layout {
  cudaDataType type;
  uint64_t rows, cols, stride;

  uint64_t element_bytes() const { return type == CUDA_R_32F ? 4 : type == CUDA_R_16BF ? 2 : 1; }
  uint64_t bytes() const { return ((cols - 1) * stride + rows) * element_bytes(); }
  bool is_fp8() const { return element_bytes() == 1; }
};

struct Description {
  int32_t transpose_a = 0, transpose_b = 0;
  uint32_t epilogue = CUBLASLT_EPILOGUE_DEFAULT;
  const void* bias = nullptr;
  const float *scale_a = nullptr, *scale_b = nullptr;
};

struct Preference {
  std::array<uint32_t, 4> alignments = {256, 256, 256, 256};  // of A, B, C and D
};

struct Algorithm {
  Preference promised;
  bool skips_a_column;
};

template <typename Ours, typename Opaque>
Ours& As(const Opaque* opaque) {
  static_assert(sizeof(Ours) <= sizeof(Opaque));
  return *reinterpret_cast<Ours*>(const_cast<Opaque*>(opaque));
}

template <typename Value>
void Take(Value& to, const void* from, size_t bytes) {
  Require(bytes == sizeof(Value), "an attribute has its documented size");
  std::memcpy(&to, from, bytes);
}

// Calls `body.template operator()<T>()`.
template <typename Body>
void WithType(cudaDataType type, Body body) {
  if (type == CUDA_R_32F) body.template operator()<float>();
  if (type == CUDA_R_16BF) body.template operator()<__nv_bfloat16>();
  if (type == CUDA_R_8F_E4M3) body.template operator()<__nv_fp8_e4m3>();
  if (type == CUDA_R_8F_E5M2) body.template operator()<__nv_fp8_e5m2>();
}

struct Matrix {
  const void* data;
  Layout layout;

  // Dense, and in FP32.
  std::vector<float> Read() const {
    std::vector<float> values(layout.rows * layout.cols);
    WithType(layout.type, [&]<typename T>() {
      for (uint64_t col = 0; col < layout.cols; ++col) {
        const T* from = static_cast<const T*>(data) + col * layout.stride;
        std::transform(from, from + layout.rows, &values[col * layout.rows], [](T x) { return float(x); });
      }
    });
    return values;
  }

  void Write(const std::vector<float>& values, uint64_t cols) const {
    const auto canonical_nan = std::bit_cast<float>(0x7FFFFFFFU);  // a GPU's; x86 would keep the payload
    WithType(layout.type, [&]<typename T>() {
      for (uint64_t col = 0; col < cols; ++col) {
        const float* from = &values[col * layout.rows];
        std::transform(from, from + layout.rows,
                       static_cast<T*>(const_cast<void*>(data)) + col * layout.stride,
                       [&](float x) { return T(std::isnan(x) ? canonical_nan : x); });
      }
    });
  }
};

// D = alpha op(A) op(B) + beta C + bias.
struct Matmul {
  Description description;
  Matrix a, b, c, d;
  float alpha, beta;

  Matrix Bias() const {
    return {description.bias, {a.layout.is_fp8() ? CUDA_R_16BF : d.layout.type, d.layout.rows, 1, 0}};
  }

  void Run(uint64_t cols_written) const {
    const auto [transpose_a, transpose_b, epilogue, bias, scale_a, scale_b] = description;
    const auto rows = static_cast<int>(d.layout.rows), cols = static_cast<int>(d.layout.cols);
    std::vector<float> sums = beta == 0 ? std::vector<float>(d.layout.rows * d.layout.cols) : c.Read();
    cblas_sgemm(CblasColMajor, transpose_a ? CblasTrans : CblasNoTrans,
                transpose_b ? CblasTrans : CblasNoTrans, rows, cols,
                static_cast<int>(transpose_a ? a.layout.rows : a.layout.cols),
                alpha * (scale_a ? *scale_a : 1) * (scale_b ? *scale_b : 1), a.Read().data(),
                static_cast<int>(a.layout.rows), b.Read().data(), static_cast<int>(b.layout.rows), beta,
                sums.data(), rows);
    if (epilogue == CUBLASLT_EPILOGUE_BIAS) {
      const std::vector<float> addends = Bias().Read();
      for (size_t i = 0; i < sums.size(); ++i) sums[i] += addends[i % rows];
    }
    d.Write(sums, cols_written);
  }
};

// The manual's rules for cublasLtMatmul. FP8 is "TN" only, never E5M2 twice, and aligned to 16 bytes.
bool IsSupported(const Description& description, const Layout& a, const Layout& b, const Layout& d) {
  const bool transpose_a = description.transpose_a != 0, transpose_b = description.transpose_b != 0;
  Require((transpose_a ? a.cols : a.rows) == d.rows && (transpose_b ? b.rows : b.cols) == d.cols &&
              (transpose_a ? a.rows : a.cols) == (transpose_b ? b.cols : b.rows),
          "a matmul's dimensions agree");
  if (!a.is_fp8()) return a.type == b.type && (d.type == a.type || d.type == CUDA_R_32F);
  return transpose_a && !transpose_b && b.is_fp8() &&
         (a.type == CUDA_R_8F_E4M3 || b.type == CUDA_R_8F_E4M3) && a.rows % 16 == 0 && a.stride % 16 == 0 &&
         b.stride % 16 == 0 && d.stride * d.element_bytes() % 16 == 0;
}

bool IsAligned(const void* data, uint64_t bytes) { return reinterpret_cast<uintptr_t>(data) % bytes == 0; }

void CheckMemory(const Matmul& matmul, const Preference& promised) {
  const uint32_t* alignment = promised.alignments.data();
  for (const Matrix& matrix : {matmul.a, matmul.b, matmul.c, matmul.d}) {
    RequireOnDevice(matrix.data, matrix.layout.bytes(), "a matrix is device memory");
    Require(IsAligned(matrix.data, *alignment) &&
                matrix.layout.stride * matrix.layout.element_bytes() % *alignment == 0,
            "a matrix is aligned as the heuristic was promised");
    ++alignment;
  }
  if (matmul.description.epilogue == CUBLASLT_EPILOGUE_BIAS)
    RequireOnDevice(matmul.description.bias, matmul.Bias().layout.bytes(), "a bias is device memory");
  Require(IsAligned(matmul.description.scale_a, 16) && IsAligned(matmul.description.scale_b, 16),
          "scales are aligned to 16 bytes");
}

}  // namespace
}  // namespace eagerpipe::emulator

using namespace eagerpipe::emulator;

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
size_t cublasLtGetVersion() { return 0; }
const char* cublasLtGetStatusString(cublasStatus_t /*status*/) { return "not supported"; }
cublasStatus_t cublasLtDestroy(cublasLtHandle_t /*handle*/) { return CUBLAS_STATUS_SUCCESS; }

cublasStatus_t cublasLtCreate(cublasLtHandle_t* /*handle*/) {
  openblas_set_num_threads(1);  // as the CPU back end does
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatrixLayoutInit_internal(cublasLtMatrixLayout_t layout, size_t /*size*/,
                                                 cudaDataType type, uint64_t rows, uint64_t cols,
                                                 int64_t stride) {
  Require(stride >= static_cast<int64_t>(rows), "a leading dimension covers a column");
  As<Layout>(layout) = {type, rows, cols, static_cast<uint64_t>(stride)};
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulDescInit_internal(cublasLtMatmulDesc_t description, size_t /*size*/,
                                               cublasComputeType_t compute_type, cudaDataType_t scale_type) {
  Require(compute_type == CUBLAS_COMPUTE_32F && scale_type == CUDA_R_32F, "sums are in FP32");
  As<Description>(description) = {};
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t description,
                                              cublasLtMatmulDescAttributes_t attribute, const void* value,
                                              size_t bytes) {
  Description& ours = As<Description>(description);
  if (attribute == CUBLASLT_MATMUL_DESC_TRANSA) Take(ours.transpose_a, value, bytes);
  if (attribute == CUBLASLT_MATMUL_DESC_TRANSB) Take(ours.transpose_b, value, bytes);
  if (attribute == CUBLASLT_MATMUL_DESC_EPILOGUE) Take(ours.epilogue, value, bytes);
  if (attribute == CUBLASLT_MATMUL_DESC_BIAS_POINTER) Take(ours.bias, value, bytes);
  if (attribute == CUBLASLT_MATMUL_DESC_A_SCALE_POINTER) Take(ours.scale_a, value, bytes);
  if (attribute == CUBLASLT_MATMUL_DESC_B_SCALE_POINTER) Take(ours.scale_b, value, bytes);
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulPreferenceInit_internal(cublasLtMatmulPreference_t preference, size_t /*size*/) {
  As<Preference>(preference) = {};
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulPreferenceSetAttribute(cublasLtMatmulPreference_t preference,
                                                    cublasLtMatmulPreferenceAttributes_t attribute,
                                                    const void* value, size_t bytes) {
  const unsigned matrix = attribute - CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES;
  if (matrix < 4) Take(As<Preference>(preference).alignments[matrix], value, bytes);
  return CUBLAS_STATUS_SUCCESS;
}

// It offers two algorithms, so that tuning has a choice.
cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t /*handle*/, cublasLtMatmulDesc_t description,
                                              cublasLtMatrixLayout_t a, cublasLtMatrixLayout_t b,
                                              cublasLtMatrixLayout_t /*c*/, cublasLtMatrixLayout_t d,
                                              cublasLtMatmulPreference_t preference, int most,
                                              cublasLtMatmulHeuristicResult_t* results, int* found) {
  if (!IsSupported(As<Description>(description), As<Layout>(a), As<Layout>(b), As<Layout>(d)))
    return CUBLAS_STATUS_NOT_SUPPORTED;
  const Preference& promised = As<Preference>(preference);
  *found = IsSet("cublas-loose") && std::ranges::max(promised.alignments) > 8 ? 0 : std::min(most, 2);
  for (int i = 0; i < *found; ++i)
    As<Algorithm>(&results[i].algo) = {promised, i == 0 && IsSet("cublas-skips")};
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t /*handle*/, cublasLtMatmulDesc_t description,
                              const void* alpha, const void* a, cublasLtMatrixLayout_t a_layout,
                              const void* b, cublasLtMatrixLayout_t b_layout, const void* beta, const void* c,
                              cublasLtMatrixLayout_t c_layout, void* d, cublasLtMatrixLayout_t d_layout,
                              const cublasLtMatmulAlgo_t* algorithm, void* workspace, size_t workspace_bytes,
                              cudaStream_t stream) {
  const Matmul matmul{As<Description>(description),    {a, As<Layout>(a_layout)},
                      {b, As<Layout>(b_layout)},       {c, As<Layout>(c_layout)},
                      {d, As<Layout>(d_layout)},       *static_cast<const float*>(alpha),
                      *static_cast<const float*>(beta)};
  const Algorithm chosen = As<Algorithm>(algorithm);
  CheckMemory(matmul, chosen.promised);
  RequireOnDevice(workspace, workspace_bytes, "the workspace is device memory");
  Require(IsAligned(workspace, 256), "the workspace is aligned to 256 bytes");
  Enqueue(stream, [=] {
    std::memset(workspace, 0xFF, std::min<size_t>(workspace_bytes, 1 << 16));  // nothing may be kept there
    matmul.Run(matmul.d.layout.cols - (chosen.skips_a_column ? 1 : 0));
  });
  return CUBLAS_STATUS_SUCCESS;
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
