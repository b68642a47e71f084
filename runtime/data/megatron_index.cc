#include "runtime/data/megatron_index.h"

#include <array>
#include <numeric>

#include "runtime/base/status.h"

namespace eagerpipe {

absl::StatusOr<MegatronIndex> MegatronIndex::Parse(Bytes index, int64_t bin_bytes) {
  constexpr std::array<char, 9> kMagic = {'M', 'M', 'I', 'D', 'I', 'D', 'X', 0, 0};
  if (index.size() < kHeaderBytes || ReadAt<std::array<char, 9>>(index, 0) != kMagic) {
    return Invalid("not a Megatron index: it does not start with a whole MMIDIDX header");
  }
  if (const auto version = ReadAt<uint64_t>(index, 9); version != 1) {
    return Invalid("Megatron index version %d is not supported, only 1", version);
  }
  // By type code: u8, i8, i16, i32, i64, f64, f32, u16. Zero marks those that cannot hold token ids.
  constexpr std::array kTokenBytes = {0, 1, 0, 2, 4, 8, 0, 0, 2};
  const auto type = ReadAt<uint8_t>(index, 17);
  const int token_bytes = type < kTokenBytes.size() ? kTokenBytes[type] : 0;
  if (token_bytes == 0) return Invalid("type code %d is not an integer type for token ids", type);

  // Then an i32 length and an i64 start for each sequence, and an i64 for each document boundary.
  const auto sequences = ReadAt<uint64_t>(index, 18), boundaries = ReadAt<uint64_t>(index, 26);
  if (sequences > index.size() || boundaries > index.size() ||
      index.size() != kHeaderBytes + 12 * sequences + 8 * boundaries) {
    return Invalid("its %d bytes do not match its header's %d sequences and %d document boundaries",
                   index.size(), sequences, boundaries);
  }
  int64_t last_start = 0, last_length = 0;
  if (sequences > 0) {
    last_length = ReadAt<int32_t>(index, kHeaderBytes + 4 * (sequences - 1));
    last_start = ReadAt<int64_t>(index, kHeaderBytes + 4 * sequences + 8 * (sequences - 1));
  }
  if (last_start < 0 || last_length < 0 || last_start != bin_bytes - last_length * token_bytes) {
    return Invalid(
        "its last sequence has %d tokens from byte %d, but the .bin has %d bytes: one of the two files is "
        "cut short or from another data set",
        last_length, last_start, bin_bytes);
  }
  MegatronIndex result;
  result.token_bytes_ = token_bytes;
  result.bin_bytes_ = bin_bytes;
  result.starts_ = index.subspan(kHeaderBytes + 4 * sequences, 8 * sequences);
  result.boundaries_ = index.last(8 * boundaries);
  return result;
}

absl::StatusOr<int64_t> MegatronIndex::DocumentStart(int64_t document) const {
  if (documents() == 0) return Invalid("it lists no documents");
  const int64_t sequences = std::ssize(starts_) / 8, sequence = ReadAt<int64_t>(boundaries_, 8 * document);
  if (sequence < 0 || sequence > sequences || (document == 0 && sequence != 0) ||
      (document == documents() && sequence != sequences)) {
    return Invalid("it is damaged: document boundary %d is at sequence %d of %d", document, sequence,
                   sequences);
  }
  const int64_t start = sequence == sequences ? bin_bytes_ : ReadAt<int64_t>(starts_, 8 * sequence);
  if (start < 0 || start > bin_bytes_ || start % token_bytes_ != 0) {
    return Invalid("it is damaged: sequence %d starts at byte %d of %d", sequence, start, bin_bytes_);
  }
  return start / token_bytes_;
}

absl::StatusOr<Range> MegatronIndex::Document(int64_t document) const {
  EP_ASSIGN_OR_RETURN(const int64_t begin, DocumentStart(document));
  EP_ASSIGN_OR_RETURN(const int64_t end, DocumentStart(document + 1));
  if (end < begin) {
    return Invalid("it is damaged: document %d runs from token %d back to %d", document, begin, end);
  }
  return Range{begin, end};
}

absl::StatusOr<std::vector<int64_t>> MegatronIndex::DocumentStartsInside(Range tokens) const {
  int64_t document = 0;  // the last that starts at or before the range
  for (int64_t past = documents(); past - document > 1;) {
    const int64_t middle = std::midpoint(document, past);
    EP_ASSIGN_OR_RETURN(const int64_t start, DocumentStart(middle));
    (start <= tokens.begin ? document : past) = middle;
  }
  std::vector<int64_t> starts;
  for (; document < documents(); ++document) {
    EP_ASSIGN_OR_RETURN(const Range found, Document(document));
    if (found.end >= tokens.end) break;
    if (found.size() > 0) starts.push_back(found.end);
  }
  return starts;
}

}  // namespace eagerpipe
