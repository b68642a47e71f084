// In place of kernels/cuda/vendor/cutlass/instances: OpenBLAS, on the GEMMs that the device's arrays
// describe. It checks our side of the call. What CUTLASS makes of it shows only on a GPU.
#include <cblas.h>

#include <algorithm>
#include <cstring>
#include <vector>

#include "kernels/cuda/vendor/cutlass/grouped_gemm.h"
#include "kernels/formulas.h"
#include "tests/emulator/memory.h"
#include "tests/emulator/rules.h"
#include "tests/emulator/streams.h"

namespace eagerpipe::cuda {
namespace {

using emulator::Require;

// One GEMM's matrix of `rows` x `cols`, as it lies in memory.
template <typename T>
class GemmMatrix {
 public:
  GemmMatrix(const GemmMatrices& matrices, int gemm, int64_t rows, int64_t cols)
      : data_(static_cast<T*>(matrices.data[gemm])),
        stride_(matrices.strides[gemm]),
        rows_(rows),
        cols_(cols) {
    Require(stride_ >= cols, "a leading dimension covers a row");
    Require(
        (reinterpret_cast<uintptr_t>(data_) | stride_ * sizeof(T) | cols * sizeof(T)) % kGemmAlignmentBytes ==
            0,
        "CUTLASS's matrices have rows that start and end on 16 bytes");
    emulator::RequireOnDevice(data_, ((rows - 1) * stride_ + cols) * sizeof(T),
                              "CUTLASS takes device memory");
  }

  // Dense, row-major and in FP32.
  std::vector<float> Read(bool transpose) const {
    std::vector<float> values(rows_ * cols_);
    for (int64_t row = 0; row < rows_; ++row) {
      for (int64_t col = 0; col < cols_; ++col)
        values[transpose ? col * rows_ + row : row * cols_ + col] = float(data_[row * stride_ + col]);
    }
    return values;
  }

  void Write(const std::vector<float>& values) const {
    for (int64_t row = 0; row < rows_; ++row)
      std::transform(&values[row * cols_], &values[row * cols_] + cols_, data_ + row * stride_,
                     [](float x) { return T(x); });
  }

 private:
  T* data_;
  int64_t stride_, rows_, cols_;
};

// Row-major `rows` x `cols`.
std::vector<float> ReadGemmInput(const GemmMatrices& matrices, int gemm, int64_t rows, int64_t cols,
                                 bool is_column_major) {
  return is_column_major ? GemmMatrix<BFloat16>(matrices, gemm, cols, rows).Read(/*transpose=*/true)
                         : GemmMatrix<BFloat16>(matrices, gemm, rows, cols).Read(/*transpose=*/false);
}

template <typename Output>
void RunGemm(const GemmList& gemms, int gemm, bool is_garbage) {
  const auto [m, n, k] = gemms.shapes[gemm];
  Require(m >= 0 && n > 0 && k > 0, "only a GEMM's m may be 0");
  if (m == 0) return;
  const std::vector<float> a = ReadGemmInput(gemms.a, gemm, m, k, gemms.pass == GroupedPass::kWeightGrad);
  const std::vector<float> b = ReadGemmInput(gemms.b, gemm, k, n, gemms.pass == GroupedPass::kForward);
  const GemmMatrix<Output> d(gemms.d, gemm, m, n);
  std::vector<float> sums =
      gemms.accumulate ? d.Read(/*transpose=*/false) : std::vector<float>(int64_t{m} * n);
  cblas_sgemm(CblasRowMajor, CblasNoTrans, CblasNoTrans, m, n, k, 1, a.data(), k, b.data(), n, 1, sums.data(),
              n);
  if (is_garbage) {  // of the right size, so only its values can give it away
    for (size_t i = 0; i < sums.size(); ++i) sums[i] *= StandardNormal(gemm, i);
  }
  d.Write(sums);
}

absl::Status EnqueueGemms(bool has_wrong_weight_grad, const Context& context, const GemmList& gemms) {
  Require(!gemms.accumulate || gemms.pass == GroupedPass::kWeightGrad, "only W accumulates");
  emulator::RequireOnDevice(gemms.shapes, gemms.count * sizeof(GemmShape),
                            "a list of GEMMs is device memory");
  for (const GemmMatrices& matrices : {gemms.a, gemms.b, gemms.d}) {
    emulator::RequireOnDevice(matrices.data, gemms.count * sizeof(void*), "a list of GEMMs is device memory");
    emulator::RequireOnDevice(matrices.strides, gemms.count * sizeof(int64_t),
                              "a list of GEMMs is device memory");
  }
  const Tensor workspace = context.workspace;
  emulator::RequireOnDevice(workspace.data, workspace.bytes(), "the workspace is device memory");
  Require(reinterpret_cast<uintptr_t>(workspace.data) % 128 == 0, "TMA descriptors are aligned to 128 bytes");
  emulator::Enqueue(context.stream, [=] {
    std::memset(workspace.data, 0xFF, workspace.bytes());  // nothing may be kept there
    for (int gemm = 0; gemm < gemms.count; ++gemm) {
      if (gemms.pass == GroupedPass::kWeightGrad) {
        RunGemm<float>(gemms, gemm, has_wrong_weight_grad);
      } else {
        RunGemm<BFloat16>(gemms, gemm, /*is_garbage=*/false);
      }
    }
  });
  return absl::OkStatus();
}

absl::StatusOr<GroupedGemm> GemmStandIn(bool is_offered, bool has_wrong_weight_grad) {
  if (!is_offered || emulator::IsSet("no-cutlass"))
    return absl::UnimplementedError("the emulator was told so");
  openblas_set_num_threads(1);  // as the CPU back end does
  return std::bind_front(EnqueueGemms, has_wrong_weight_grad);
}

}  // namespace

absl::StatusOr<GroupedGemm> Sm90GroupedGemm() {
  return GemmStandIn(!emulator::IsSet("not-hopper"), emulator::IsSet("wrong-cutlass"));
}

absl::StatusOr<GroupedGemm> Sm80GroupedGemm() {
  return GemmStandIn(/*is_offered=*/true, /*has_wrong_weight_grad=*/false);
}

}  // namespace eagerpipe::cuda
