#include "runtime/data/llmc_shard.h"

#include <array>

#include "runtime/base/status.h"

namespace eagerpipe {
namespace {

struct ShardKind {
  int32_t magic, version;
  int token_bytes;
};

constexpr std::array<ShardKind, 2> kShardKinds = {{{20240520, 1, 2}, {20240801, 7, 4}}};  // GPT-2, Llama 3

const ShardKind* FindShardKind(Bytes file) {
  if (file.size() < sizeof(int32_t)) return nullptr;
  for (const ShardKind& kind : kShardKinds) {
    if (ReadAt<int32_t>(file, 0) == kind.magic) return &kind;
  }
  return nullptr;
}

}  // namespace

bool HasLlmcMagic(Bytes file) { return FindShardKind(file) != nullptr; }

absl::StatusOr<LlmcShard> ParseLlmcShard(Bytes file) {
  constexpr int64_t kHeaderBytes = 1024;
  const ShardKind* kind = FindShardKind(file);
  if (kind == nullptr) {
    return Invalid("not an llm.c shard: it starts with neither %d nor %d; check --data-format",
                   kShardKinds[0].magic, kShardKinds[1].magic);
  }
  if (std::ssize(file) < kHeaderBytes) {
    return Invalid("it is cut short: an llm.c header has %d bytes, and it has %d", kHeaderBytes, file.size());
  }
  if (const auto version = ReadAt<int32_t>(file, 4); version != kind->version) {
    return Invalid("llm.c shard version %d is not supported, only %d", version, kind->version);
  }
  const Bytes tokens = file.subspan(kHeaderBytes);
  if (const int64_t count = ReadAt<int32_t>(file, 8); count * kind->token_bytes != std::ssize(tokens)) {
    return Invalid("its header counts %d tokens of %d bytes, but %d bytes follow: it is cut short or damaged",
                   count, kind->token_bytes, tokens.size());
  }
  return LlmcShard{tokens, kind->token_bytes};
}

}  // namespace eagerpipe
