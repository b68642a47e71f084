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
  static absl::StatusOr<Vocabulary> Parse(const std::string& text);

  // One more than the highest id, with and without the added tokens.
  int64_t size() const { return tokens_.empty() ? 0 : tokens_.rbegin()->first + 1; }
  int64_t size_before_adding() const { return size_before_adding_; }

  // XXH64 of "ID TOKEN\n" for each id below `size`, in hex. Tokens added after those make no difference.
  std::string Hash(int64_t size) const;

 private:
  std::map<int64_t, std::string> tokens_;
  int64_t size_before_adding_ = 0;
};

}  // namespace eagerpipe
