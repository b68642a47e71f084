#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "runtime/base/mapped_file.h"
#include "runtime/data/megatron_index.h"
#include "runtime/data/token_record.h"

namespace eagerpipe {

enum class DataFormat : uint8_t { kAuto, kText, kMegatron, kLlmc, kNanoGpt };

// The files of a Megatron data set are its prefix and these.
inline constexpr char kTokensSuffix[] = ".bin", kIndexSuffix[] = ".idx", kMaskSuffix[] = ".mask",
                      kRecordSuffix[] = ".meta.json", kTokenizerSuffix[] = ".tokenizer";

// A flat run of token ids in a mapped file. Opening takes constant time, and copies share the mappings.
class TokenFile {
 public:
  // `path` holds the tokens: for Megatron it is the .bin.
  static absl::StatusOr<TokenFile> Open(const std::string& path, DataFormat format);

  const std::string& path() const { return path_; }
  DataFormat format() const { return format_; }
  int64_t size() const { return std::ssize(tokens_) / token_bytes_; }
  const std::optional<TokenRecord>& record() const { return record_; }
  bool is_chat() const { return record_ && record_->chat; }

  // Holds the files of the tokenizer that made the data, if the script left it there.
  std::string TokenizerFolder() const { return Beside(kTokenizerSuffix); }

  // An error if one of its files has been cut short or written over. It needs a `ShrinkGuard`.
  absl::Status CheckUnchanged() const;

  // As stored, unchecked.
  int64_t IdAt(int64_t position) const;

  // Tokens [first, first + out.size()). An id outside the vocabulary is reported with its position.
  absl::Status Read(int64_t first, std::span<int32_t> out, int vocabulary) const;

  // Whether the model learns to predict this token.
  bool IsTarget(int64_t position) const { return !is_chat() || mask_.bytes()[position] != std::byte{0}; }

  // Only Megatron data marks documents. See `MegatronIndex`.
  int64_t documents() const { return index_.documents(); }
  absl::StatusOr<Range> Document(int64_t document) const;
  absl::StatusOr<std::vector<int64_t>> DocumentStartsInside(Range tokens) const;

 private:
  absl::StatusOr<DataFormat> GuessFormat() const;
  absl::Status OpenIndex();
  absl::Status OpenRecord();
  absl::Status OpenLlmc();
  absl::Status OpenNanoGpt();

  // The file with this suffix in place of .bin.
  std::string Beside(const char* suffix) const;

  std::string path_;
  DataFormat format_ = DataFormat::kText;
  MappedFile file_, index_file_, mask_;
  Bytes tokens_;
  int token_bytes_ = 1;
  MegatronIndex index_;
  std::optional<TokenRecord> record_;
};

}  // namespace eagerpipe
