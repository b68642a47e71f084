#include "comm/collectives.h"

#include <algorithm>
#include <chrono>
#include <cstdlib>

#include "absl/strings/str_format.h"
#include "runtime/base/status.h"

namespace eagerpipe {

const char* NameOf(CollectiveKind kind) {
  switch (kind) {
    case CollectiveKind::kAllGather:
      return "all-gather";
    case CollectiveKind::kReduceScatter:
      return "reduce-scatter";
    case CollectiveKind::kAllReduce:
      return "all-reduce";
  }
  std::abort();
}

absl::StatusOr<Seconds> ProveCollectives(const CollectiveEnd& end, Collectives& collectives, int64_t bytes) {
  const Share mine{end.members.IndexOf(end.peers.rank()), end.members.count};
  const int64_t count = RoundUp(std::max<int64_t>(bytes / 4, 1), mine.count);
  EP_ASSIGN_OR_RETURN(const Memory host_memory, end.device.Allocate(count * 4, MemoryKind::kPinnedHost));
  EP_ASSIGN_OR_RETURN(const Memory device_memory, end.device.Allocate(count * 4, MemoryKind::kDevice));
  const Tensor host{host_memory.get(), DType::kF32, count, 1},
      data{device_memory.get(), DType::kF32, count, 1};
  // Small whole numbers, so that every order of summing gives the same.
  const auto pattern = [](int64_t i) { return static_cast<float>(i % 7); };
  for (int64_t i = 0; i < count; ++i)
    host.As<float>()[i] = pattern(i) * static_cast<float>(mine.index % 2 + 1);
  const auto stream = end.device.CreateStream(StreamPriority::kNormal);
  stream->Copy(data, host);
  const auto run = [&](CollectiveKind kind) {
    const SharedTensor tensor{data, data.Part(mine)};
    const auto start = std::chrono::steady_clock::now();
    end.peers.PollUntil([&] { return collectives.TryEnqueue(*stream, kind, {&tensor, 1}); });
    end.peers.PollUntil([&] {
      collectives.CheckHealth();
      return stream->Idle();
    });
    return Seconds(std::chrono::steady_clock::now() - start);
  };
  for (const auto kind :
       {CollectiveKind::kReduceScatter, CollectiveKind::kAllGather, CollectiveKind::kAllReduce})
    run(kind);
  const Seconds taken = run(CollectiveKind::kAllGather);
  stream->Copy(host, data);
  stream->Synchronize();
  const int factor = (mine.count + mine.count / 2) * mine.count;
  for (int64_t i = 0; i < count; ++i) {
    if (host.As<float>()[i] != pattern(i) * static_cast<float>(factor))
      return absl::DataLossError(absl::StrFormat("a test reduction is wrong at byte %d", i * 4));
  }
  return taken / static_cast<double>(data.bytes());
}

std::string Describe(const Members& members) {
  if (members.count == 2) return absl::StrFormat("ranks %d and %d", members.first, members.RankAt(1));
  return absl::StrFormat("ranks %d, %d, ... %d", members.first, members.RankAt(1),
                         members.RankAt(members.count - 1));
}

}  // namespace eagerpipe
