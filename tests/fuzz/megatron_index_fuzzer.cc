// The input is the size of a .bin in four bytes, then its .idx.
// Sources: runtime/data/megatron_index.cc
// Seeds: tests/fuzz/seeds/megatron_index
#include <cstdlib>

#include "runtime/data/megatron_index.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace eagerpipe;
  const Bytes input = std::as_bytes(std::span(data, size));
  if (size < sizeof(uint32_t)) return 0;
  const int64_t bin_bytes = ReadAt<uint32_t>(input, 0);
  const absl::StatusOr<MegatronIndex> index =
      MegatronIndex::Parse(input.subspan(sizeof(uint32_t)), bin_bytes);
  if (!index.ok()) return 0;

  const int64_t tokens = bin_bytes / index->token_bytes();
  for (int64_t document = 0; document < index->documents(); ++document) {
    const Range found = index->Document(document).value_or(Range());
    if (found.begin < 0 || found.size() < 0 || found.end > tokens) std::abort();
  }
  for (const Range window : {Range{0, tokens}, Range{tokens / 3, tokens / 2}, Range{tokens - 1, tokens}}) {
    if (window.begin < 0 || window.size() == 0) continue;
    int64_t previous = window.begin;
    for (const int64_t start : index->DocumentStartsInside(window).value_or(std::vector<int64_t>())) {
      if (start <= previous || start >= window.end) std::abort();
      previous = start;
    }
  }
  return 0;
}
