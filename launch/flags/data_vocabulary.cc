#include "launch/flags/data_vocabulary.h"

#include <algorithm>
#include <limits>
#include <map>

#include "runtime/base/files.h"
#include "runtime/base/shell_quote.h"
#include "runtime/base/status.h"
#include "runtime/checkpoint/hf_files.h"
#include "runtime/data/vocabulary.h"

namespace eagerpipe {
namespace {

absl::StatusOr<std::optional<Vocabulary>> VocabularyIn(const std::optional<std::filesystem::path>& folder) {
  if (!folder || !PathExists(*folder / kHfTokenizerFile)) return std::nullopt;
  return Vocabulary::Read(*folder / kHfTokenizerFile);
}

// The first of `files` whose ids mean other tokens than in `vocabulary` or, without one, than in the first.
const TokenFile* FindOtherTokenizer(const std::vector<TokenFile>& files,
                                    const std::optional<Vocabulary>& vocabulary) {
  std::map<int64_t, std::string> hash_of_size;
  for (const TokenFile& file : files) {
    const int64_t size = file.record()->vocabulary_size;
    std::string& hash = hash_of_size[size];
    if (hash.empty()) hash = vocabulary ? vocabulary->Hash(size) : files[0].record()->vocabulary_hash;
    if (hash != file.record()->vocabulary_hash) return &file;
  }
  return nullptr;
}

}  // namespace

// An installed program has the script beside it.
std::string TokenizeCommand() {
  std::error_code ignored;
  const std::filesystem::path script =
      std::filesystem::read_symlink("/proc/self/exe", ignored).replace_filename("eagerpipe-tokenize");
  return PathExists(script) ? ShellQuoted(script) : "launch/tokenize";
}

absl::StatusOr<int> VocabularyFor(std::vector<TokenFile> files,
                                  const std::optional<std::filesystem::path>& model_folder, int rows) {
  std::erase_if(files, [](const TokenFile& file) { return !file.record(); });
  if (files.empty()) return rows;
  const auto size_of = [](const TokenFile& file) { return file.record()->vocabulary_size; };
  std::ranges::stable_sort(files, std::greater(), size_of);
  const int64_t largest = size_of(files[0]);

  EP_ASSIGN_OR_RETURN(const std::optional<Vocabulary> own, VocabularyIn(model_folder));
  std::optional<Vocabulary> extended;
  if (own ? largest > own->size() : largest > std::min<int64_t>(rows, size_of(files.back()))) {
    EP_ASSIGN_OR_RETURN(extended, VocabularyIn(files[0].TokenizerFolder()));
  }
  if (own && extended && extended->Hash(own->size()) != own->Hash(own->size())) extended.reset();

  if (const TokenFile* other = FindOtherTokenizer(files, extended ? extended : own)) {
    if (own && !extended) {
      return Invalid(
          "%s was made with the tokenizer of %s, whose ids mean other tokens than this model's. Tokenise the "
          "data again, with %s --model %s",
          other->path(), other->record()->model, TokenizeCommand(), ShellQuoted(*model_folder));
    }
    return Invalid("%s was made with the tokenizer of %s, but %s with that of %s; tokenise both with one",
                   files[0].path(), files[0].record()->model, other->path(), other->record()->model);
  }
  // Ids past the rows that are not of added tokens show another model's tokenizer, and are refused when read.
  const bool grows = own || (extended && extended->size_before_adding() <= rows);
  return grows ? static_cast<int>(std::clamp<int64_t>(largest, rows, std::numeric_limits<int>::max())) : rows;
}

}  // namespace eagerpipe
