#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <string>

#include "absl/status/statusor.h"

namespace eagerpipe {

// What each id of a Hugging Face tokenizer stands for. Saving a tokenizer again does not change it.
class Vocabulary {
 public:
  static absl::StatusOr<Vocabulary> Read(const std::filesystem::path& tokenizer_json);

  // XXH64 of "ID TOKEN\n" for each id below `size`, in hex. Tokens added after those make no difference.
  std::string Hash(int64_t size) const;

 private:
  std::map<int64_t, std::string> tokens_;
};

}  // namespace eagerpipe
