#include "comm/mpi_group.h"

#include <glog/logging.h>

#include <array>
#include <limits>

#include "kernels/device/status.h"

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

class MpiGroup final : public Group {
 public:
  explicit MpiGroup(MPI_Comm communicator) {
    CheckMpi(MPI_Comm_dup(communicator, &communicator_), "MPI_Comm_dup");
    MPI_Comm_set_errhandler(communicator_, MPI_ERRORS_RETURN);
    MPI_Comm_rank(communicator_, &rank_);
    MPI_Comm_size(communicator_, &size_);
  }
  ~MpiGroup() override { MPI_Comm_free(&communicator_); }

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

std::unique_ptr<Group> CreateMpiGroup(MPI_Comm communicator) {
  return std::make_unique<MpiGroup>(communicator);
}

}  // namespace eagerpipe
