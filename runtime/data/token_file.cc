#include "runtime/data/token_file.h"

#include <algorithm>
#include <filesystem>

#include "absl/strings/match.h"
#include "runtime/base/files.h"
#include "runtime/base/status.h"
#include "runtime/data/data_paths.h"
#include "runtime/data/llmc_shard.h"
#include "runtime/data/shrink_guard.h"

namespace eagerpipe {

absl::StatusOr<TokenFile> TokenFile::Open(const std::string& path, DataFormat format) {
  TokenFile file;
  file.path_ = path;
  EP_ASSIGN_OR_RETURN(file.file_, MappedFile::Open(path));
  file.tokens_ = file.file_.bytes();
  EP_ASSIGN_OR_RETURN(file.format_, format == DataFormat::kAuto ? file.GuessFormat() : format);
  if (file.format_ == DataFormat::kLlmc) EP_RETURN_IF_ERROR(file.OpenLlmc());
  if (file.format_ == DataFormat::kNanoGpt) EP_RETURN_IF_ERROR(file.OpenNanoGpt());
  if (file.format_ == DataFormat::kMegatron) {
    EP_RETURN_IF_ERROR(file.OpenIndex());
    EP_RETURN_IF_ERROR(file.OpenRecord());
  }
  return file;
}

std::string TokenFile::Beside(const char* suffix) const {
  return std::filesystem::path(path_).replace_extension(suffix);
}

absl::StatusOr<DataFormat> TokenFile::GuessFormat() const {
  const bool is_bin = absl::EndsWithIgnoreCase(path_, kTokensSuffix);
  if (is_bin && PathExists(Beside(kIndexSuffix))) return DataFormat::kMegatron;
  if (HasLlmcMagic(tokens_)) return DataFormat::kLlmc;
  if (is_bin) {
    return Invalid(
        "%s has no llm.c header, and no Megatron index %s beside it. If it holds bare 16-bit ids, as "
        "nanoGPT's files do, pass --data-format nanogpt",
        path_, Beside(kIndexSuffix));
  }
  if (absl::EndsWithIgnoreCase(path_, ".jsonl") || absl::EndsWithIgnoreCase(path_, ".ndjson")) {
    return Invalid(
        "%s is JSON Lines: turn it into tokens with launch/tokenize (installed: eagerpipe-tokenize), or pass "
        "--data-format text to train on its bytes",
        path_);
  }
  if (std::ranges::count(tokens_.first(std::min<size_t>(tokens_.size(), 4096)), std::byte{0}) > 0) {
    return Invalid("%s has zero bytes, so it is not UTF-8 text. Save it as UTF-8, or pass --data-format",
                   path_);
  }
  return DataFormat::kText;
}

absl::Status TokenFile::OpenLlmc() {
  const absl::StatusOr<LlmcShard> shard = ParseLlmcShard(tokens_);
  EP_RETURN_IF_ERROR(WithContext(path_, shard.status()));
  tokens_ = shard->tokens;
  token_bytes_ = shard->token_bytes;
  return absl::OkStatus();
}

absl::Status TokenFile::OpenNanoGpt() {
  token_bytes_ = 2;
  if (HasLlmcMagic(tokens_) || PathExists(Beside(kIndexSuffix))) {
    return Invalid("%s has %s, so it is not nanoGPT's; leave out --data-format", path_,
                   HasLlmcMagic(tokens_) ? "an llm.c header" : "a Megatron index");
  }
  if (tokens_.size() % token_bytes_ == 0) return absl::OkStatus();
  return Invalid("%s has %d bytes, an odd number: it is cut short, or does not hold nanoGPT's 16-bit ids",
                 path_, tokens_.size());
}

absl::Status TokenFile::OpenIndex() {
  EP_ASSIGN_OR_RETURN(index_file_, MappedFile::Open(Beside(kIndexSuffix)));
  const absl::StatusOr<MegatronIndex> index = MegatronIndex::Parse(index_file_.bytes(), std::ssize(tokens_));
  EP_RETURN_IF_ERROR(WithContext(Beside(kIndexSuffix), index.status()));
  index_ = *index;
  token_bytes_ = index_.token_bytes();
  return absl::OkStatus();
}

absl::Status TokenFile::OpenRecord() {
  const std::string record_path = Beside(kRecordSuffix), mask_path = Beside(kMaskSuffix);
  if (!PathExists(record_path) && !PathExists(mask_path)) return absl::OkStatus();
  EP_ASSIGN_OR_RETURN(const MappedFile text, MappedFile::Open(record_path));
  const absl::StatusOr<TokenRecord> record =
      ParseTokenRecord({reinterpret_cast<const char*>(text.bytes().data()), text.bytes().size()});
  EP_RETURN_IF_ERROR(WithContext(record_path, record.status()));
  if (record->tokens != size() || record->documents != documents()) {
    return Invalid(
        "%s describes %d tokens in %d documents, but %s has %d in %d: it is from another data set. Delete "
        "it, or tokenise the data again",
        record_path, record->tokens, record->documents, path_, size(), documents());
  }
  record_ = *record;
  if (!is_chat()) return absl::OkStatus();
  EP_ASSIGN_OR_RETURN(mask_, MappedFile::Open(mask_path));
  if (std::ssize(mask_.bytes()) == size()) return absl::OkStatus();
  return Invalid("%s marks %d tokens, but %s has %d: it is cut short or from another data set", mask_path,
                 mask_.bytes().size(), path_, size());
}

absl::Status TokenFile::CheckUnchanged() const {
  const auto changed = [](const std::string& path) {
    return Invalid("%s was cut short or written over during the run, or its disk failed; put it back", path);
  };
  if (!index_file_.EndsAsItDid()) return changed(Beside(kIndexSuffix));
  if (!mask_.EndsAsItDid()) return changed(Beside(kMaskSuffix));
  return file_.EndsAsItDid() && !ShrinkGuard::Tripped() ? absl::OkStatus() : changed(path_);
}

int64_t TokenFile::IdAt(int64_t position) const {
  const int64_t offset = position * token_bytes_;
  if (token_bytes_ == 1) return ReadAt<uint8_t>(tokens_, offset);
  if (token_bytes_ == 2) return ReadAt<uint16_t>(tokens_, offset);
  return token_bytes_ == 4 ? ReadAt<int32_t>(tokens_, offset) : ReadAt<int64_t>(tokens_, offset);
}

absl::Status TokenFile::Read(int64_t first, std::span<int32_t> out, int vocabulary) const {
  for (int64_t i = 0; i < std::ssize(out); ++i) {
    const int64_t id = IdAt(first + i);
    if (id < 0 || id >= vocabulary) {
      return Invalid(
          "%s has token id %d at position %d, but the model's vocabulary is %d; use this model's tokenizer",
          path_, id, first + i, vocabulary);
    }
    out[i] = static_cast<int32_t>(id);
  }
  return absl::OkStatus();
}

absl::StatusOr<Range> TokenFile::Document(int64_t document) const {
  absl::StatusOr<Range> found = index_.Document(document);
  if (!found.ok()) return WithContext(Beside(kIndexSuffix), found.status());
  return found;
}

absl::StatusOr<std::vector<int64_t>> TokenFile::DocumentStartsInside(Range tokens) const {
  absl::StatusOr<std::vector<int64_t>> starts = index_.DocumentStartsInside(tokens);
  if (!starts.ok()) return WithContext(Beside(kIndexSuffix), starts.status());
  return starts;
}

}  // namespace eagerpipe
