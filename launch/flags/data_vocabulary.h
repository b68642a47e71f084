#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "runtime/data/token_file.h"

namespace eagerpipe {

// How to call the script that makes token files.
std::string TokenizeCommand();

// The rows that the embedding needs for `files`: `rows`, or more if their tokenizer has added tokens. Files
// that record their tokenizer must have that in `model_folder`, perhaps with more tokens, or else each
// other's.
absl::StatusOr<int> VocabularyFor(std::vector<TokenFile> files,
                                  const std::optional<std::filesystem::path>& model_folder, int rows);

}  // namespace eagerpipe
