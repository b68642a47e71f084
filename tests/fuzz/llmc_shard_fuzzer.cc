// Sources: runtime/data/llmc_shard.cc
// Seeds: tests/fuzz/seeds/llmc_shard
#include <cstdlib>

#include "runtime/data/llmc_shard.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace eagerpipe;
  const Bytes file = std::as_bytes(std::span(data, size));
  const absl::StatusOr<LlmcShard> shard = ParseLlmcShard(file);
  if (!shard.ok()) return 0;
  const bool is_the_files_tail = shard->tokens.data() + shard->tokens.size() == file.data() + size;
  if (!HasLlmcMagic(file) || !is_the_files_tail || shard->tokens.size() % shard->token_bytes != 0)
    std::abort();
  return 0;
}
