#include "comm/mpi_group.h"

#include <glog/logging.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <limits>
#include <vector>

#include "runtime/base/status.h"

namespace eagerpipe {
namespace {

void CheckMpi(int code, const char* call) {
  if (code == MPI_SUCCESS) return;
  std::array<char, MPI_MAX_ERROR_STRING> text{};
  int length = 0;
  MPI_Error_string(code, text.data(), &length);
  Die(absl::StrFormat("%s failed: %s", call, text.data()));
}

int MpiCount(size_t count) {
  CHECK_LE(count, size_t{std::numeric_limits<int>::max()});
  return static_cast<int>(count);
}

class MpiRequest final : public Request {
 public:
  // `start` begins the operation on the MPI_Request* that it is given, and returns MPI's code.
  template <typename Start>
  MpiRequest(const char* call, Start start) : call_(call) {
    CheckMpi(start(&request_), call);
  }

  bool Done() override {
    int done = 0;
    CheckMpi(MPI_Test(&request_, &done, MPI_STATUS_IGNORE), call_);
    return done != 0;
  }

 private:
  const char* call_;
  MPI_Request request_ = MPI_REQUEST_NULL;
};

// The lowest rank on this rank's host.
int FirstRankOnHost(MPI_Comm communicator) {
  using Name = std::array<char, MPI_MAX_PROCESSOR_NAME>;
  Name mine{};
  int length = 0, size = 0;
  MPI_Get_processor_name(mine.data(), &length);
  MPI_Comm_size(communicator, &size);
  std::vector<Name> hosts(size);
  CheckMpi(
      MPI_Allgather(mine.data(), sizeof(Name), MPI_CHAR, hosts.data(), sizeof(Name), MPI_CHAR, communicator),
      "MPI_Allgather");
  return static_cast<int>(std::ranges::find(hosts, mine) - hosts.begin());
}

class MpiGroup final : public Group {
 public:
  explicit MpiGroup(MPI_Comm communicator) {
    CheckMpi(MPI_Comm_split(communicator, /*color=*/0, /*key=*/FirstRankOnHost(communicator), &communicator_),
             "MPI_Comm_split");
    MPI_Comm_set_errhandler(communicator_, MPI_ERRORS_RETURN);
    MPI_Comm_rank(communicator_, &rank_);
    MPI_Comm_size(communicator_, &size_);
  }
  ~MpiGroup() override {
    if (MpiIsRunning()) MPI_Comm_free(&communicator_);
  }

  int rank() const override { return rank_; }
  int size() const override { return size_; }

  std::unique_ptr<Request> Send(int peer, int tag, std::span<const std::byte> data) override {
    return std::make_unique<MpiRequest>("an MPI send", [&](MPI_Request* request) {
      return MPI_Isend(data.data(), MpiCount(data.size()), MPI_BYTE, peer, tag, communicator_, request);
    });
  }

  std::unique_ptr<Request> Receive(int peer, int tag, std::span<std::byte> data) override {
    return std::make_unique<MpiRequest>("an MPI receive", [&](MPI_Request* request) {
      return MPI_Irecv(data.data(), MpiCount(data.size()), MPI_BYTE, peer, tag, communicator_, request);
    });
  }

 private:
  MPI_Comm communicator_ = MPI_COMM_NULL;
  int rank_ = 0, size_ = 0;
};

}  // namespace

bool MpiIsRunning() {
  int initialized = 0, finalized = 0;
  MPI_Initialized(&initialized);
  MPI_Finalized(&finalized);
  return initialized != 0 && finalized == 0;
}

std::string MpiVersion() {
  std::array<char, MPI_MAX_LIBRARY_VERSION_STRING> version{};
  int length = 0;
  MPI_Get_library_version(version.data(), &length);
  return {version.data(), std::strcspn(version.data(), ",\n")};
}

std::unique_ptr<Group> CreateMpiGroup(MPI_Comm communicator) {
  return std::make_unique<MpiGroup>(communicator);
}

}  // namespace eagerpipe
