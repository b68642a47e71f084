#include <utility>

#include "comm/nccl_communicator.h"
#include "kernels/device/cuda_stream.h"

namespace eagerpipe {
namespace {

class NcclCollectives final : public Collectives {
 public:
  explicit NcclCollectives(NcclCommunicator communicator) : communicator_(std::move(communicator)) {}

  bool TryEnqueue(Stream& stream, CollectiveKind kind, std::span<const SharedTensor> tensors) override {
    EP_OR_DIE(ncclGroupStart());
    for (const SharedTensor& tensor : tensors)
      DieIfError(ToStatus(Launch(NativeStream(stream), kind, tensor), NameOf(kind)));
    EP_OR_DIE(ncclGroupEnd());
    return true;
  }

  void CheckHealth() override { communicator_.CheckHealth(); }
  bool BlocksDevice() const override { return true; }

 private:
  ncclResult_t Launch(cudaStream_t stream, CollectiveKind kind, const SharedTensor& tensor) const {
    const auto& [whole, part] = tensor;
    const ncclDataType_t type = whole.dtype == DType::kBF16 ? ncclBfloat16 : ncclFloat32;
    switch (kind) {
      case CollectiveKind::kAllGather:
        return ncclAllGather(part.data, whole.data, part.size(), type, communicator_.get(), stream);
      case CollectiveKind::kReduceScatter:
        return ncclReduceScatter(whole.data, part.data, part.size(), type, ncclSum, communicator_.get(),
                                 stream);
      case CollectiveKind::kAllReduce:
        return ncclAllReduce(whole.data, whole.data, whole.size(), type, ncclSum, communicator_.get(),
                             stream);
    }
    return ncclInvalidArgument;
  }

  NcclCommunicator communicator_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Collectives>> ConnectNcclCollectives(const CollectiveEnd& end,
                                                                    bool shares_gpu) {
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  if (shares_gpu || end.beside_compute) {
    constexpr int kMostBlocksBesideCompute = 16;
    config.minCTAs = 1;
    config.maxCTAs = shares_gpu ? 1 : kMostBlocksBesideCompute;
  }
  EP_ASSIGN_OR_RETURN(NcclCommunicator communicator,
                      NcclCommunicator::Connect(end.peers, end.members, config));
  return std::make_unique<NcclCollectives>(std::move(communicator));
}

}  // namespace eagerpipe
