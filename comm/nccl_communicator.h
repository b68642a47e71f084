#pragma once

#include <nccl.h>

#include <memory>

#include "absl/status/statusor.h"
#include "comm/collectives.h"
#include "comm/peers.h"
#include "runtime/base/status.h"

namespace eagerpipe {

absl::Status ToStatus(ncclResult_t result, const char* call);

class NcclCommunicator {
 public:
  // Collective over `members`, whose order is the communicator's.
  static absl::StatusOr<NcclCommunicator> Connect(Peers& peers, const Members& members, ncclConfig_t config);

  ncclComm_t get() const { return handle_.get(); }

  // Ends the process if NCCL has met an error, such as a broken connection.
  void CheckHealth() const;

 private:
  explicit NcclCommunicator(ncclComm_t handle) : handle_(handle, ncclCommDestroy) {}

  std::unique_ptr<ncclComm, decltype(&ncclCommDestroy)> handle_;
};

absl::StatusOr<std::unique_ptr<Collectives>> ConnectNcclCollectives(const CollectiveEnd& end,
                                                                    bool shares_gpu);

}  // namespace eagerpipe
