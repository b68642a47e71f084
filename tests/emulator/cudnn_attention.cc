// In place of kernels/cuda/vendor/cudnn_attention.cc: the CPU's attention, on whatever the pointers, the
// tables and the bias describe. It checks our side of the call. What cuDNN makes of it shows only on a GPU.
#include "kernels/cuda/vendor/cudnn_attention.h"

#include <omp.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <vector>

#include "kernels/cpu/cpu_kernels.h"
#include "tests/emulator/memory.h"
#include "tests/emulator/rules.h"
#include "tests/emulator/streams.h"

extern "C" size_t cudnnGetVersion() { return 0; }

namespace eagerpipe::cuda {
namespace {

using emulator::IsSet;
using emulator::Require;

// Ways to be wrong, for the start-up test to catch; and one to be right, as coarsely as BF16 allows.
struct Faults {
  bool forward = false, dq = false, dk = false, dv = false, unwritten_row = false, ignores_documents = false;
  bool ignores_window = false, coarse_rounding = false;
};

Faults FaultsOf(const CudnnProblem& problem) {
  if (IsSet("only-ragged") && problem.documents != Documents::kRagged) return {};
  return {IsSet("wrong-forward"),  IsSet("wrong-dq"),       IsSet("wrong-dk"),
          IsSet("wrong-dv"),       IsSet("unwritten-row"),  IsSet("ignores-documents"),
          IsSet("ignores-window"), IsSet("coarse-rounding")};
}

// One entry of cuDNN's batch, in host memory, as the CPU's kernels want it.
class Entry {
 public:
  Entry(const CudnnProblem& problem, const CudnnTensors& tensors, const Faults& faults, int index)
      : problem_(problem), tensors_(tensors), faults_(faults), index_(index), shape_(problem.shape) {
    shape_.batch = 1;
    if (problem.documents == Documents::kBias || faults.ignores_window) shape_.window = 0;
    if (ragged()) shape_.seq = tensors.tables.lengths[index];
    Require(shape_.seq >= 0 && shape_.seq <= problem.shape.seq, "a length is within the plan's");
    qkv_.resize(shape_.seq * shape_.qkv_width());
    out_.resize(shape_.seq * shape_.query_width());
    statistics_.resize(int64_t{shape_.seq} * shape_.heads);
    if (shape_.seq == 0) return;
    ForEachQkvValue(tensors.qkv, [&](int /*part*/, int64_t i, BFloat16& value) { qkv_[i] = float(value); });
    if (problem.documents == Documents::kBias && !faults.ignores_documents) ReadBias();
    cpu::Attention(OnHost(), shape_);
  }

  void WriteForward() {
    ForEachValue(tensors_.out, tensors_.tables.out_offsets, shape_.query_width(), shape_.query_width(),
                 [&](int64_t row, int64_t column, BFloat16& value) {
                   if (faults_.unwritten_row && row == problem_.shape.seq / 2 + 9) return;
                   value = Spoilt(out_[row * shape_.query_width() + column], faults_.forward);
                 });
    ForEachStatistic([](float ours, float& theirs) { theirs = ours; });
  }

  void WriteBackward(void* dout, const QkvPointers& gradients) {
    if (shape_.seq == 0) return;
    ForEachStatistic([](float ours, float theirs) {
      Require(!(std::abs(ours - theirs) > 1e-3F * (1 + std::abs(ours))),
              "the backward pass gets the forward pass's statistics");
    });
    std::vector<float> host_dout(out_.size()), dqkv(qkv_.size());
    ForEachValue(dout, tensors_.tables.out_offsets, shape_.query_width(), shape_.query_width(),
                 [&](int64_t row, int64_t column, BFloat16& value) {
                   host_dout[row * shape_.query_width() + column] = float(value);
                 });
    cpu::AttentionBackward(Rows(dqkv), Rows(host_dout), OnHost(), shape_);
    ForEachQkvValue(gradients, [&](int part, int64_t i, BFloat16& value) {
      value = Spoilt(dqkv[i], part == 0 ? faults_.dq : part == 1 ? faults_.dk : faults_.dv);
    });
  }

 private:
  bool ragged() const { return problem_.documents == Documents::kRagged; }

  Tensor Rows(std::vector<float>& values) const {
    return {reinterpret_cast<std::byte*>(values.data()), DType::kF32, shape_.seq,
            std::ssize(values) / shape_.seq};
  }

  AttentionTensors OnHost() {
    return {Rows(qkv_),
            Rows(out_),
            Rows(statistics_),
            {reinterpret_cast<std::byte*>(positions_.data()), DType::kI32, std::ssize(positions_), 1}};
  }

  // Garbage has the right size, so only its values can give it away.
  BFloat16 Spoilt(float value, bool is_garbage) {
    const float noise = StandardNormal(index_, spoilt_++);
    return BFloat16(value * (is_garbage ? noise : faults_.coarse_rounding ? 1 + noise / 64 : 1));
  }

  int64_t Offset(const int64_t* offsets, int64_t stride) const {
    if (!ragged()) return index_ * shape_.seq * stride;
    Require(offsets[index_] + shape_.seq * stride <= offsets[index_ + 1] &&
                offsets[index_ + 1] <= RaggedTokens(problem_.shape) * stride,
            "ragged offsets rise, leave room for each length, and end within the planned total");
    return offsets[index_];
  }

  // Calls `body(row, column, value)`.
  template <typename Body>
  void ForEachValue(void* data, const int64_t* offsets, int64_t stride, int64_t width, Body body) const {
    if (shape_.seq == 0) return;
    BFloat16* start = static_cast<BFloat16*>(data) + Offset(offsets, stride);
    Require(reinterpret_cast<uintptr_t>(start) % 16 == 0, "cuDNN's tensors are aligned to 16 bytes");
    emulator::RequireOnDevice(start, ((shape_.seq - 1) * stride + width) * 2, "cuDNN takes device memory");
    for (int64_t row = 0; row < shape_.seq; ++row) {
      for (int64_t column = 0; column < width; ++column) body(row, column, start[row * stride + column]);
    }
  }

  // Calls `body(0 to 2 for queries to values, index in the fused rows, value)`.
  template <typename Body>
  void ForEachQkvValue(const QkvPointers& pointers, Body body) const {
    const DocumentTables& tables = tensors_.tables;
    const auto part = [&](int which, int64_t first_column) {
      return [&body, which, first_column, this](int64_t row, int64_t column, BFloat16& value) {
        body(which, row * shape_.qkv_width() + first_column + column, value);
      };
    };
    const int64_t queries = shape_.query_width(), keys = shape_.kv_width();
    ForEachValue(pointers.queries, tables.query_offsets, shape_.qkv_width(), queries, part(0, 0));
    ForEachValue(pointers.keys, tables.kv_offsets, problem_.kv_stride(), keys, part(1, queries));
    ForEachValue(pointers.values, tables.kv_offsets, problem_.kv_stride(), keys, part(2, queries + keys));
  }

  // Calls `body(ours, the caller's)`.
  template <typename Body>
  void ForEachStatistic(Body body) const {
    float* start =
        static_cast<float*>(tensors_.statistics) + Offset(tensors_.tables.statistics_offsets, shape_.heads);
    emulator::RequireOnDevice(start, statistics_.size() * 4, "cuDNN takes device memory");
    for (int64_t head = 0; head < shape_.heads; ++head) {
      for (int64_t row = 0; row < shape_.seq; ++row) {
        const int64_t ours = head * shape_.seq + row;
        body(statistics_[ours], start[ragged() ? row * shape_.heads + head : ours]);
      }
    }
  }

  void ReadBias() {
    const auto is_unseen = [](BFloat16 bias) { return float(bias) < -1e8F; };
    for (int64_t row = 0; row < shape_.seq; ++row) {
      const BFloat16* biases =
          static_cast<BFloat16*>(tensors_.bias) + (index_ * shape_.seq + row) * shape_.seq;
      const BFloat16 *end = biases + row + 1, *first_seen = std::find_if_not(biases, end, is_unseen);
      Require(first_seen != end && std::all_of(first_seen, end, [](BFloat16 bias) { return bias.bits == 0; }),
              "a bias hides the keys before a document, and no others");
      positions_.push_back(static_cast<int32_t>(end - 1 - first_seen));
    }
  }

  const CudnnProblem& problem_;
  const CudnnTensors& tensors_;
  const Faults& faults_;
  int64_t index_, spoilt_ = 0;
  AttentionShape shape_;  // of this entry alone
  std::vector<float> qkv_, out_, statistics_;
  std::vector<int32_t> positions_;
};

class StandIn final : public CudnnAttention {
 public:
  explicit StandIn(const CudnnProblem& problem) : problem_(problem), faults_(FaultsOf(problem)) {}

  int64_t workspace_bytes() const override {
    return problem_.shape.tokens() * problem_.shape.query_width() * 4 +
           (int64_t{emulator::NumberOr("cudnn-mib", 0)} << 20);
  }

  absl::Status Forward(const Context& context, const CudnnTensors& tensors) override {
    return ForEachEntry(context, tensors, [](Entry& entry) { entry.WriteForward(); });
  }

  absl::Status Backward(const Context& context, const CudnnTensors& tensors, void* dout,
                        const QkvPointers& gradients) override {
    return ForEachEntry(context, tensors, [=](Entry& entry) { entry.WriteBackward(dout, gradients); });
  }

 private:
  template <typename Body>
  absl::Status ForEachEntry(const Context& context, const CudnnTensors& tensors, Body body) const {
    const int64_t bytes = workspace_bytes();
    Require(bytes <= context.workspace.bytes(), "cuDNN gets the workspace that it asked for");
    emulator::RequireOnDevice(context.workspace.data, bytes, "cuDNN takes device memory");
    emulator::Enqueue(context.stream, [=, problem = problem_, faults = faults_] {
      std::memset(context.workspace.data, 0xFF,
                  std::min<int64_t>(bytes, 1 << 20));  // nothing may be kept there
      omp_set_num_threads(1);                          // idle ones would spin
      const bool ragged = problem.documents == Documents::kRagged;
      for (int index = 0; index < (ragged ? RaggedEntries(problem.shape) : problem.shape.batch); ++index) {
        Entry entry(problem, tensors, faults, index);
        body(entry);
      }
    });
    return absl::OkStatus();
  }

  CudnnProblem problem_;
  Faults faults_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<CudnnAttention>> CudnnAttention::Create(const CudnnProblem& problem) {
  if (problem.shape.head_dim % 8 != 0) return absl::UnimplementedError("hidden_dim should be multiple of 8");
  if (problem.shape.head_dim > 128 && problem.has_backward && IsSet("not-hopper"))
    return absl::UnimplementedError("hidden_dim should be less than or equal to 128");
  if (IsSet("no-cudnn") || (IsSet("no-ragged") && problem.documents == Documents::kRagged))
    return absl::UnimplementedError("the emulator was told so");
  return std::make_unique<StandIn>(problem);
}

}  // namespace eagerpipe::cuda
