// NCCL between the processes of one host, at its least forgiving. A communicator is one queue, whatever the
// streams. A send ends only when its receive has run, unless buffers were asked for. The first call of each
// kind blocks the host until all ranks make it, and takes device memory. Ranks must agree on each call.
#include <cuda_bf16.h>
#include <nccl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "tests/emulator/gpus.h"
#include "tests/emulator/memory.h"
#include "tests/emulator/rules.h"
#include "tests/emulator/streams.h"

namespace eagerpipe::emulator {
namespace {

enum class Call : uint8_t { kSendReceive, kAllGather, kReduceScatter, kAllReduce };

// What NCCL connects separately: sends; then a ring for large collectives, and a tree for small ones.
enum Connection : uint8_t { kPointToPoint, kRing, kTree, kConnections };

constexpr size_t kMostRanks = 64, kSmallestRingBytes = 1 << 20, kUsualMailboxBytes = 256 << 10;

// The start of a communicator's shared file. A mailbox for each ordered pair of ranks follows.
struct Board {
  std::array<std::atomic<size_t>, kMostRanks> gpu_keys;  // 0 until the rank has joined
  std::array<std::atomic<int>, kConnections> connected;
};

struct alignas(64) Mailbox {
  std::atomic<size_t> held;  // bytes, which follow this header
  size_t message_bytes;
  Call call;

  std::byte* data() { return reinterpret_cast<std::byte*>(this + 1); }
};

// One direction between this rank and one other.
struct Move {
  bool sends;
  int peer;
  std::byte* data;
  size_t bytes, moved = 0;
};

void WaitUntil(const std::function<bool()>& done) {
  while (!done()) usleep(200);
}

std::byte* OnDevice(const void* data, size_t bytes) {
  RequireOnDevice(data, bytes, "NCCL takes device memory");
  return static_cast<std::byte*>(const_cast<void*>(data));
}

size_t SizeOf(ncclDataType_t type) { return type == ncclFloat32 ? 4 : type == ncclBfloat16 ? 2 : 1; }

// What a send may leave behind: over sockets, eight chunks for each channel.
size_t BufferedBytes([[maybe_unused]] const ncclConfig_t& config) {
#if NCCL_VERSION_CODE >= NCCL_VERSION(2, 28, 0)
  const char* chunk = std::getenv("NCCL_P2P_NET_CHUNKSIZE");
  if (chunk != nullptr && config.nChannelsPerNetPeer > 0)
    return std::stoul(chunk) * 8 * config.nChannelsPerNetPeer;
#endif
  return 0;
}

}  // namespace
}  // namespace eagerpipe::emulator

using namespace eagerpipe::emulator;

struct ncclComm {  // NOLINT(readability-identifier-naming)
 public:
  ncclComm(const SharedFile& file, int ranks, int rank, size_t buffered_bytes)
      : ranks_(ranks),
        rank_(rank),
        buffers_(buffered_bytes > 0),
        capacity_(buffers_ ? buffered_bytes : kUsualMailboxBytes),
        file_(file),
        shared_(file.Map(OffsetOf(ranks, 0))) {}
  ncclComm(const ncclComm&) = delete;

  ~ncclComm() {
    cudaDeviceSynchronize();
    for (void* memory : connections_) cudaFree(memory);
    munmap(shared_, OffsetOf(ranks_, 0));
    if (file_.process == getpid()) close(file_.descriptor);
  }

  int ranks() const { return ranks_; }

  // Fails if two ranks of one host have the same GPU.
  ncclResult_t Join() {
    const char* host = std::getenv("NCCL_HOSTID");
    board().gpu_keys.at(rank_) = std::hash<std::string>()(absl::StrCat(host ? host : "", CurrentGpu())) | 1;
    std::set<size_t> keys;
    for (int rank = 0; rank < ranks_; ++rank) {
      WaitUntil([&] { return board().gpu_keys[rank] != 0; });
      keys.insert(board().gpu_keys[rank]);
    }
    return std::ssize(keys) == ranks_ ? ncclSuccess : ncclInvalidUsage;
  }

  // `then` runs on the device once all `moves` are done.
  ncclResult_t Run(cudaStream_t stream, Call call, std::vector<Move> moves, std::function<void()> then = {}) {
    const bool is_large = moves[0].bytes * ranks_ >= kSmallestRingBytes;
    const ncclResult_t connected = Connect(call == Call::kSendReceive ? kPointToPoint
                                           : is_large                 ? kRing
                                                                      : kTree);
    if (connected != ncclSuccess) return connected;
    EnqueueWaiting(
        stream, [this, call, moves = std::move(moves), then = std::move(then), turn = issued_++]() mutable {
          if (turn != finished_) return false;
          bool done = true;
          for (Move& move : moves) done &= Advance(move, call);
          if (!done) return false;
          if (then) then();
          ++finished_;
          return true;
        });
    return ncclSuccess;
  }

  // A part lies outside its whole, or at this rank's place in it.
  void CheckOverlap(const std::byte* whole, const std::byte* part, size_t part_bytes) const {
    Require(part == whole + rank_ * part_bytes || part + part_bytes <= whole ||
                part >= whole + ranks_ * part_bytes,
            "a collective in place has its part at the rank's own offset");
  }

 private:
  Board& board() const { return *reinterpret_cast<Board*>(shared_); }

  size_t OffsetOf(int from, int to) const {
    constexpr size_t kBoardBytes = 4096;
    static_assert(sizeof(Board) <= kBoardBytes);
    return kBoardBytes + (from * ranks_ + to) * (sizeof(Mailbox) + capacity_);
  }

  ncclResult_t Connect(Connection connection) {
    if (connections_[connection] != nullptr) return ncclSuccess;
    if (IsSet("nccl-system-error")) return ncclSystemError;
    ++board().connected[connection];
    WaitUntil([&] { return board().connected[connection] == ranks_; });
    const size_t bytes = static_cast<size_t>(NumberOr("nccl-mib", 1)) << 20;
    return cudaMalloc(&connections_[connection], bytes) == cudaSuccess ? ncclSuccess : ncclUnhandledCudaError;
  }

  // Whether the move is done.
  bool Advance(Move& move, Call call) const {
    auto& box = *reinterpret_cast<Mailbox*>(
        shared_ + (move.sends ? OffsetOf(rank_, move.peer) : OffsetOf(move.peer, rank_)));
    const size_t bytes = std::min(move.bytes - move.moved, capacity_);
    if (bytes > 0 && move.sends && box.held == 0) {
      std::memcpy(box.data(), move.data + move.moved, bytes);
      box.message_bytes = move.bytes;
      box.call = call;
      box.held = bytes;
      move.moved += bytes;
    } else if (bytes > 0 && !move.sends && box.held != 0) {
      Require(box.message_bytes == move.bytes && box.call == call, "all ranks make the same NCCL call");
      std::memcpy(move.data + move.moved, box.data(), bytes);
      box.held = 0;
      move.moved += bytes;
    }
    return move.moved == move.bytes && (!move.sends || buffers_ || box.held == 0);
  }

  int ranks_, rank_;
  bool buffers_;
  size_t capacity_;  // of a mailbox
  SharedFile file_;
  std::byte* shared_;
  std::array<void*, kConnections> connections_{};
  uint64_t issued_ = 0, finished_ = 0;
};

namespace {

// Rank r is sent `count` elements from `from + r * step` bytes, and sums what it gets into `to`.
ncclResult_t Sum(Call call, const void* from, size_t step, void* to, size_t count, ncclDataType_t type,
                 ncclRedOp_t operation, ncclComm_t comm, cudaStream_t stream) {
  Require(operation == ncclSum && SizeOf(type) > 1, "the emulator knows the reduction");
  const size_t bytes = count * SizeOf(type);
  const int ranks = comm->ranks();
  const auto parts = std::make_shared<std::vector<std::byte>>(bytes * ranks);
  std::vector<Move> moves;
  for (int rank = 0; rank < ranks; ++rank) {
    moves.push_back({true, rank, OnDevice(static_cast<const std::byte*>(from) + rank * step, bytes), bytes});
    moves.push_back({false, rank, parts->data() + rank * bytes, bytes});
  }
  // As in a ring, each partial sum is rounded to the type.
  const auto add = [=]<typename T>(T* sums) {
    const T* terms = reinterpret_cast<const T*>(parts->data());
    std::copy_n(terms, count, sums);
    for (int rank = 1; rank < ranks; ++rank) {
      for (size_t i = 0; i < count; ++i) sums[i] = T(float(sums[i]) + float(terms[rank * count + i]));
    }
  };
  OnDevice(to, bytes);
  return comm->Run(stream, call, std::move(moves), [=] {
    type == ncclFloat32 ? add(static_cast<float*>(to)) : add(static_cast<__nv_bfloat16*>(to));
  });
}

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
ncclResult_t ncclGetVersion(int* version) {
  *version = NCCL_VERSION_CODE;
  return ncclSuccess;
}

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  const SharedFile file = SharedFile::Create();
  std::memcpy(id->internal, &file, sizeof(file));
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int ranks, ncclUniqueId id, int rank,
                                    ncclConfig_t* config) {
  SharedFile file;
  std::memcpy(&file, id.internal, sizeof(file));
  *comm = new ncclComm(file, ranks, rank, BufferedBytes(*config));
  return (*comm)->Join();
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  delete comm;
  return ncclSuccess;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t /*comm*/, ncclResult_t* state) { return *state = ncclSuccess; }

const char* ncclGetErrorString(ncclResult_t result) {
  return result == ncclSystemError          ? "unhandled system error"
         : result == ncclUnhandledCudaError ? "unhandled cuda error"
                                            : "invalid usage";
}

const char* ncclGetLastError(ncclComm_t /*comm*/) { return ""; }

// Our groups hold only collectives of one communicator, which run in order anyway.
ncclResult_t ncclGroupStart() { return ncclSuccess; }
ncclResult_t ncclGroupEnd() { return ncclSuccess; }

ncclResult_t ncclSend(const void* data, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  const size_t bytes = count * SizeOf(type);
  return comm->Run(stream, Call::kSendReceive, {{true, peer, OnDevice(data, bytes), bytes}});
}

ncclResult_t ncclRecv(void* data, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  const size_t bytes = count * SizeOf(type);
  return comm->Run(stream, Call::kSendReceive, {{false, peer, OnDevice(data, bytes), bytes}});
}

ncclResult_t ncclAllGather(const void* from, void* to, size_t count, ncclDataType_t type, ncclComm_t comm,
                           cudaStream_t stream) {
  const size_t bytes = count * SizeOf(type);
  std::byte *part = OnDevice(from, bytes), *whole = OnDevice(to, bytes * comm->ranks());
  comm->CheckOverlap(whole, part, bytes);
  std::vector<Move> moves;
  for (int rank = 0; rank < comm->ranks(); ++rank) {
    moves.push_back({true, rank, part, bytes});
    moves.push_back({false, rank, whole + rank * bytes, bytes});
  }
  return comm->Run(stream, Call::kAllGather, std::move(moves));
}

ncclResult_t ncclReduceScatter(const void* from, void* to, size_t count, ncclDataType_t type,
                               ncclRedOp_t operation, ncclComm_t comm, cudaStream_t stream) {
  const size_t bytes = count * SizeOf(type);
  comm->CheckOverlap(static_cast<const std::byte*>(from), static_cast<std::byte*>(to), bytes);
  return Sum(Call::kReduceScatter, from, bytes, to, count, type, operation, comm, stream);
}

ncclResult_t ncclAllReduce(const void* from, void* to, size_t count, ncclDataType_t type,
                           ncclRedOp_t operation, ncclComm_t comm, cudaStream_t stream) {
  return Sum(Call::kAllReduce, from, 0, to, count, type, operation, comm, stream);
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
