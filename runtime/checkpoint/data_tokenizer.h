#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "runtime/checkpoint/hf_files.h"
#include "runtime/data/token_file.h"

namespace eagerpipe {

// Makes `files` those of a model that was trained on `data`: it gets the tokenizer, the chat template and the
// end tokens that the data was made with. Gives a line for each thing that an export will still lack.
absl::StatusOr<std::vector<std::string>> TakeTokenizerOfData(std::vector<TokenFile> data, HfFiles& files);

}  // namespace eagerpipe
