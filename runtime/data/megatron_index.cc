#include "runtime/data/megatron_index.h"

#include <array>

#include "kernels/device/status.h"

namespace eagerpipe {

absl::StatusOr<MegatronIndex> ParseMegatronIndex(Bytes index, int64_t bin_bytes) {
  constexpr uint64_t kHeaderBytes = 34;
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
  return MegatronIndex{token_bytes};
}

}  // namespace eagerpipe
