#include "runtime/data/token_file.h"

#include <algorithm>
#include <filesystem>

#include "absl/strings/match.h"
#include "kernels/device/status.h"
#include "runtime/data/megatron_index.h"

namespace eagerpipe {
namespace {

bool Exists(const std::string& path) {
  std::error_code ignored;
  return std::filesystem::exists(path, ignored);
}

bool HasTokenExtension(const std::string& path) {
  return absl::EndsWithIgnoreCase(path, ".bin") || absl::EndsWithIgnoreCase(path, ".idx");
}

std::string MegatronPrefix(const std::string& path) {
  return HasTokenExtension(path) && !Exists(path + ".idx") ? path.substr(0, path.size() - 4) : path;
}

DataFormat GuessFormat(const std::string& path) {
  if (HasTokenExtension(path)) return DataFormat::kMegatron;
  const bool is_prefix = !Exists(path) && (Exists(path + ".idx") || Exists(path + ".bin"));
  return is_prefix ? DataFormat::kMegatron : DataFormat::kText;
}

// Copies ids of type Stored, and returns how many came before the first bad one.
template <typename Stored>
size_t WidenTokens(Bytes stored, std::span<int32_t> out, int vocabulary, int64_t& bad_id) {
  for (size_t i = 0; i < out.size(); ++i) {
    bad_id = ReadAt<Stored>(stored, i * sizeof(Stored));
    if (bad_id < 0 || bad_id >= vocabulary) return i;
    out[i] = static_cast<int32_t>(bad_id);
  }
  return out.size();
}

}  // namespace

absl::StatusOr<TokenFile> TokenFile::Open(const std::string& path, DataFormat format) {
  TokenFile result;
  result.format_ = format == DataFormat::kAuto ? GuessFormat(path) : format;
  result.path_ = result.format_ == DataFormat::kMegatron ? MegatronPrefix(path) + ".bin" : path;
  EP_ASSIGN_OR_RETURN(result.file_, MappedFile::Open(result.path_));
  result.tokens_ = result.file_.bytes();
  if (result.format_ == DataFormat::kMegatron) {
    const std::string index_path = MegatronPrefix(path) + ".idx";
    EP_ASSIGN_OR_RETURN(const MappedFile index_file, MappedFile::Open(index_path));
    const absl::StatusOr<MegatronIndex> index =
        ParseMegatronIndex(index_file.bytes(), std::ssize(result.tokens_));
    EP_RETURN_IF_ERROR(WithContext(index_path, index.status()));
    result.token_bytes_ = index->token_bytes;
  } else if (format == DataFormat::kAuto) {
    const Bytes start = result.tokens_.first(std::min<size_t>(result.tokens_.size(), 4096));
    if (std::ranges::count(start, std::byte{0}) > 0) {
      return Invalid("%s has zero bytes, so it is not UTF-8 text. Save it as UTF-8, or pass --data-format",
                     path);
    }
  }
  return result;
}

absl::Status TokenFile::Read(int64_t first, std::span<int32_t> out, int vocabulary) const {
  const auto widen = token_bytes_ == 1   ? WidenTokens<uint8_t>
                     : token_bytes_ == 2 ? WidenTokens<uint16_t>
                     : token_bytes_ == 4 ? WidenTokens<int32_t>
                                         : WidenTokens<int64_t>;
  int64_t bad_id = 0;
  const size_t good = widen(tokens_.subspan(first * token_bytes_), out, vocabulary, bad_id);
  if (good == out.size()) return absl::OkStatus();
  return Invalid(
      "%s has token id %d at position %d, but the model's vocabulary is %d; use this model's tokenizer",
      path_, bad_id, first + good, vocabulary);
}

}  // namespace eagerpipe
