// In place of kernels/cuda/vendor/cudnn_attention.cc: the CPU's attention, on whatever the pointers, the
// tables and the bias describe. It checks our side of the call. What cuDNN makes of it shows only on a GPU.
#include "kernels/cuda/vendor/cudnn_attention.h"

#include <omp.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>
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
  bool ignores_window = false, coarse_rounding = false, ignores_earlier_keys = false, earlier_dk = false;
};

Faults FaultsOf(const CudnnProblem& problem) {
  if (IsSet("only-ragged") && problem.documents != Documents::kRagged) return {};
  return {IsSet("wrong-forward"),   IsSet("wrong-dq"),        IsSet("wrong-dk"),
          IsSet("wrong-dv"),        IsSet("unwritten-row"),   IsSet("ignores-documents"),
          IsSet("ignores-window"),  IsSet("coarse-rounding"), IsSet("ignores-earlier-keys"),
          IsSet("wrong-earlier-dk")};
}

// One entry of cuDNN's batch, in host memory, as the CPU's kernels want it: a whole sequence with a row for
// each key. A slice's queries are its last rows, and the others' are zeros.
class Entry {
 public:
  Entry(const CudnnProblem& problem, const CudnnTensors& tensors, const Faults& faults, int index)
      : problem_(problem), tensors_(tensors), faults_(faults), index_(index), shape_(problem.shape) {
    const bool has_bias = problem.documents == Documents::kBias;
    shape_.batch = shape_.slices = 1;
    if (has_bias || faults.ignores_window) shape_.window = 0;
    queries_ = problem.has_lengths() ? tensors.tables.lengths[index] : problem.shape.seq;
    shape_.seq = problem.has_lengths() ? tensors.tables.key_lengths[index] : PlannedKeys(problem.shape);
    if (has_bias && problem.shape.slices > 1)
      shape_.seq = static_cast<int>(EndOfSeen(queries_ - 1) - BiasRow(queries_ - 1));
    Require(queries_ >= 0 && queries_ <= problem.shape.seq && queries_ <= shape_.seq &&
                shape_.seq <= PlannedKeys(problem.shape),
            "a length is within the plan's, and no query lacks its key");
    earlier_ = shape_.seq - queries_;
    qkv_.resize(shape_.seq * shape_.qkv_width());
    out_.resize(shape_.seq * shape_.query_width());
    statistics_.resize(int64_t{shape_.seq} * shape_.heads);
    if (shape_.seq == 0) return;
    ForEachQkvValue(tensors.qkv, [&](int /*part*/, int64_t i, BFloat16& value) { qkv_[i] = float(value); });
    RequireFiniteKeysAfter();
    if (has_bias && !faults.ignores_documents) ReadBias();
    if (faults.ignores_earlier_keys) {
      positions_.resize(shape_.seq);
      std::iota(positions_.begin() + earlier_, positions_.end(), 0);
    }
    cpu::Attention(OnHost(), shape_);
  }

  void WriteForward() {
    ForEachOutputValue(tensors_.out, [&](int64_t row, int64_t column, BFloat16& value) {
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
    ForEachOutputValue(dout, [&](int64_t row, int64_t column, BFloat16& value) {
      host_dout[row * shape_.query_width() + column] = float(value);
    });
    cpu::AttentionBackward(Rows(dqkv), Rows(host_dout), OnHost(), shape_);
    ForEachQkvValue(gradients, [&](int part, int64_t i, BFloat16& value) {
      const bool wrong_dk = faults_.dk || (faults_.earlier_dk && i < earlier_ * shape_.qkv_width());
      value = Spoilt(dqkv[i], part == 0 ? faults_.dq : part == 1 ? wrong_dk : faults_.dv);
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

  int64_t Offset(const int64_t* offsets, int64_t stride, bool of_keys) const {
    const AttentionShape& planned = problem_.shape;
    if (!ragged()) return index_ * (of_keys ? planned.sample_length() : planned.seq) * stride;
    Require(offsets[index_] + (of_keys ? shape_.seq : queries_) * stride <= offsets[index_ + 1] &&
                offsets[index_ + 1] <= (of_keys ? planned.cache_rows() : RaggedTokens(planned)) * stride,
            "ragged offsets rise, leave room for each length, and end within the planned total");
    return offsets[index_];
  }

  // Calls `body(row, column, value)`.
  template <typename Body>
  void ForEachValue(void* data, const int64_t* offsets, int64_t stride, int64_t width, bool of_keys,
                    Body body) const {
    if (shape_.seq == 0) return;
    BFloat16* start = static_cast<BFloat16*>(data) + Offset(offsets, stride, of_keys);
    const int64_t first = of_keys ? 0 : earlier_, rows = shape_.seq - first;
    Require(reinterpret_cast<uintptr_t>(start) % 16 == 0, "cuDNN's tensors are aligned to 16 bytes");
    emulator::RequireOnDevice(start, ((rows - 1) * stride + width) * 2, "cuDNN takes device memory");
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t column = 0; column < width; ++column)
        body(first + row, column, start[row * stride + column]);
    }
  }

  template <typename Body>
  void ForEachOutputValue(void* data, Body body) const {
    ForEachValue(data, tensors_.tables.out_offsets, shape_.query_width(), shape_.query_width(), false, body);
  }

  // cuDNN's last tile reads keys past the length, and multiplies them by zero.
  void RequireFiniteKeysAfter() const {
    if (ragged() || shape_.seq == PlannedKeys(problem_.shape)) return;
    for (void* data : {tensors_.qkv.keys, tensors_.qkv.values}) {
      const int64_t width = shape_.kv_width();
      const BFloat16* next = static_cast<BFloat16*>(data) + Offset(nullptr, width, true) + shape_.seq * width;
      const BFloat16* own = next - width;
      Require(std::isfinite(float(*next)) || !std::isfinite(float(*own)), "keys past a slice are finite");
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
    ForEachValue(pointers.queries, tables.query_offsets, shape_.qkv_width(), queries, false, part(0, 0));
    ForEachValue(pointers.keys, tables.kv_offsets, problem_.kv_stride(), keys, true, part(1, queries));
    ForEachValue(pointers.values, tables.kv_offsets, problem_.kv_stride(), keys, true,
                 part(2, queries + keys));
  }

  // Calls `body(ours, the caller's)`.
  template <typename Body>
  void ForEachStatistic(Body body) const {
    float* start = static_cast<float*>(tensors_.statistics) +
                   Offset(tensors_.tables.statistics_offsets, shape_.heads, false);
    emulator::RequireOnDevice(start, int64_t{queries_} * shape_.heads * 4, "cuDNN takes device memory");
    for (int64_t head = 0; head < shape_.heads; ++head) {
      for (int64_t row = 0; row < queries_; ++row)
        body(statistics_[head * shape_.seq + earlier_ + row],
             start[ragged() ? row * shape_.heads + head : head * queries_ + row]);
    }
  }

  static bool IsUnseen(BFloat16 bias) { return float(bias) < -1e8F; }

  const BFloat16* BiasRow(int64_t query) const {
    return static_cast<BFloat16*>(tensors_.bias) + (index_ * queries_ + query) * PlannedKeys(problem_.shape);
  }

  // A slice's bias is its only mask.
  const BFloat16* EndOfSeen(int64_t query) const {
    if (problem_.shape.slices == 1) return BiasRow(query) + query + 1;
    const BFloat16* end = BiasRow(query + 1);
    while (end != BiasRow(query) && IsUnseen(end[-1])) --end;
    return end;
  }

  void ReadBias() {
    positions_.resize(earlier_);
    for (int64_t query = 0; query < queries_; ++query) {
      const BFloat16 *end = EndOfSeen(query), *first_seen = std::find_if_not(BiasRow(query), end, IsUnseen);
      Require(end == BiasRow(query) + earlier_ + query + 1 && first_seen != end &&
                  std::all_of(first_seen, end, [](BFloat16 bias) { return bias.bits == 0; }),
              "a bias hides the keys before a document and after a slice's query, and no others");
      positions_.push_back(static_cast<int32_t>(end - 1 - first_seen));
    }
  }

  const CudnnProblem& problem_;
  const CudnnTensors& tensors_;
  const Faults& faults_;
  int64_t index_, spoilt_ = 0;
  AttentionShape shape_;           // of this entry alone
  int queries_ = 0, earlier_ = 0;  // its last rows, and the others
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
