// The only file that includes cudnn_frontend.h, which is slow to compile and needs <cstring> before it.
#include "kernels/cuda/cudnn_attention.h"

#include <cstring>

// clang-format off
#include <cudnn_frontend.h>
// clang-format on
#include <glog/logging.h>

#include <algorithm>
#include <unordered_map>

#include "kernels/cuda/workspace_limits.h"
#include "kernels/device/cuda_stream.h"
#include "kernels/device/status.h"

namespace eagerpipe::cuda {
namespace {

namespace frontend = cudnn_frontend;
using eagerpipe::ToStatus;
using GraphTensor = std::shared_ptr<frontend::graph::Tensor_attributes>;

enum Uid : int8_t { kQ = 1, kK, kV, kOut, kStats, kDOut, kDQ, kDK, kDV, kMask };

absl::Status ToStatus(cudnnStatus_t status, const char* call) {
  if (status == CUDNN_STATUS_SUCCESS) return absl::OkStatus();
  return absl::InternalError(absl::StrFormat("%s failed: %s", call, cudnnGetErrorString(status)));
}

absl::Status ToStatus(frontend::error_t error, const char* call) {
  if (error.is_good()) return absl::OkStatus();
  return absl::InternalError(absl::StrFormat("%s failed: %s", call, error.get_message()));
}

class FrontendAttention final : public CudnnAttention {
 public:
  FrontendAttention(const Context& context, const AttentionShape& shape, bool separate_documents)
      : context_(context), shape_(shape), mask_bytes_(separate_documents ? DocumentMaskBytes(shape) : 0) {}

  ~FrontendAttention() override {
    cudaFree(own_workspace_);
    if (handle_ != nullptr) cudnnDestroy(handle_);
  }

  absl::Status Build(bool deterministic) {
    EP_OR_DIE(cudnnCreate(&handle_));
    EP_OR_DIE(cudnnSetStream(handle_, context_.stream));
    DescribeForward();
    DescribeBackward(deterministic);
    int64_t needed = 0;
    for (frontend::graph::Graph* graph : {&forward_, &backward_}) {
      EP_RETURN_IF_ERROR(ToStatus(Plan(*graph, deterministic), "planning attention"));
      needed = std::max(needed, graph->get_workspace_size());
    }
    VLOG(1) << "cuDNN needs " << needed << " bytes of workspace, and " << context_.workspace.bytes()
            << " are reserved";
    // The formula in WorkspaceBytes cannot know every version of cuDNN.
    if (mask_bytes_ + needed > context_.workspace.bytes()) {
      DieIfError(ToStatus(cudaMalloc(&own_workspace_, needed), "allocating cuDNN's workspace"));
    }
    return absl::OkStatus();
  }

  void Forward(const AttentionTensors& tensors) override { Execute(forward_, tensors, {}); }

  void Backward(Tensor dqkv, Tensor dout, const AttentionTensors& tensors) override {
    Execute(backward_, tensors,
            {{kDOut, dout.data}, {kDQ, dqkv.data}, {kDK, Keys(dqkv)}, {kDV, Values(dqkv)}});
  }

 private:
  // Asking for the deterministic algorithm binds only some GPUs' engines, so the others are struck out.
  frontend::error_t Plan(frontend::graph::Graph& graph, bool deterministic) const {
    frontend::error_t result = graph.validate();
    if (result.is_good()) result = graph.build_operation_graph(handle_);
    if (result.is_good()) result = graph.create_execution_plans({frontend::HeurMode_t::A});
    if (result.is_good() && deterministic)
      graph.deselect_numeric_notes({frontend::NumericalNote_t::NONDETERMINISTIC});
    if (result.is_good()) result = graph.check_support(handle_);
    return result.is_good() ? graph.build_plans(handle_) : result;
  }

  void* Keys(const Tensor& qkv) const { return qkv.As<BFloat16>() + shape_.query_width(); }
  void* Values(const Tensor& qkv) const {
    return qkv.As<BFloat16>() + shape_.query_width() + shape_.kv_width();
  }

  void Execute(const frontend::graph::Graph& graph, const AttentionTensors& tensors,
               std::unordered_map<int64_t, void*> addresses) {
    addresses.insert({{kQ, tensors.qkv.data},
                      {kK, Keys(tensors.qkv)},
                      {kV, Values(tensors.qkv)},
                      {kOut, tensors.out.data},
                      {kStats, tensors.log_sum_exp.data}});
    if (mask_bytes_ > 0) {
      MakeDocumentMask(context_, tensors.positions, shape_);
      addresses[kMask] = context_.workspace.data;
    }
    void* workspace = own_workspace_ != nullptr ? own_workspace_ : context_.workspace.data + mask_bytes_;
    EP_OR_DIE(graph.execute(handle_, addresses, workspace));
  }

  // cuDNN's dimensions are always (batch, heads, sequence, head size); strides give our layout.
  void Describe(frontend::graph::Tensor_attributes& tensor, Uid uid) const {
    const int64_t batch = shape_.batch, seq = shape_.seq, dim = shape_.head_dim;
    const int64_t heads = uid == kK || uid == kV || uid == kDK || uid == kDV ? shape_.kv_heads : shape_.heads;
    tensor.set_uid(uid);
    if (uid == kStats) {
      tensor.set_data_type(frontend::DataType_t::FLOAT);
      tensor.set_dim({batch, heads, seq, 1}).set_stride({heads * seq, seq, 1, 1});
    } else if (uid == kMask) {
      tensor.set_dim({batch, 1, seq, seq}).set_stride({seq * seq, seq * seq, seq, 1});
    } else {
      const int64_t row = uid == kOut || uid == kDOut ? shape_.query_width() : shape_.qkv_width();
      tensor.set_dim({batch, heads, seq, dim}).set_stride({seq * row, dim, row, 1});
    }
  }

  GraphTensor Input(frontend::graph::Graph& graph, Uid uid) const {
    frontend::graph::Tensor_attributes tensor;
    Describe(tensor, uid);
    return graph.tensor(tensor);
  }

  static void SetTypes(frontend::graph::Graph& graph) {
    graph.set_io_data_type(frontend::DataType_t::BFLOAT16)
        .set_intermediate_data_type(frontend::DataType_t::FLOAT)
        .set_compute_data_type(frontend::DataType_t::FLOAT);
  }

  void DescribeForward() {
    SetTypes(forward_);
    auto attributes = frontend::graph::SDPA_attributes();
    attributes.set_generate_stats(true).set_causal_mask(true).set_attn_scale(shape_.scale());
    if (mask_bytes_ > 0) attributes.set_bias(Input(forward_, kMask));
    const auto [out, stats] =
        forward_.sdpa(Input(forward_, kQ), Input(forward_, kK), Input(forward_, kV), attributes);
    Describe(out->set_output(true), kOut);
    Describe(stats->set_output(true), kStats);
  }

  void DescribeBackward(bool deterministic) {
    SetTypes(backward_);
    auto attributes = frontend::graph::SDPA_backward_attributes();
    attributes.set_causal_mask(true)
        .set_attn_scale(shape_.scale())
        .set_deterministic_algorithm(deterministic);
    const auto input = [&](Uid uid) { return Input(backward_, uid); };
    if (mask_bytes_ > 0) attributes.set_bias(input(kMask));
    const auto [dq, dk, dv] = backward_.sdpa_backward(input(kQ), input(kK), input(kV), input(kOut),
                                                      input(kDOut), input(kStats), attributes);
    Describe(dq->set_output(true), kDQ);
    Describe(dk->set_output(true), kDK);
    Describe(dv->set_output(true), kDV);
  }

  Context context_;
  AttentionShape shape_;
  int64_t mask_bytes_;  // at the start of the workspace; 0 without separate documents
  cudnnHandle_t handle_ = nullptr;
  void* own_workspace_ = nullptr;
  frontend::graph::Graph forward_, backward_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<CudnnAttention>> CudnnAttention::Create(const Context& context,
                                                                       const AttentionShape& shape,
                                                                       bool separate_documents,
                                                                       bool deterministic) {
  auto attention = std::make_unique<FrontendAttention>(context, shape, separate_documents);
  EP_RETURN_IF_ERROR(attention->Build(deterministic));
  return attention;
}

}  // namespace eagerpipe::cuda
