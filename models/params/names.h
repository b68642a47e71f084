#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace eagerpipe {

// How users name parts of a model: by our names or Hugging Face's, in any case, with * ? and [] as in a
// shell.
// [8-15] is a range of numbers.
class NamePattern {
 public:
  explicit NamePattern(std::string_view typed);

  // Whether it is one of `names`.
  bool Names(const std::vector<std::string>& names) const;
  // Whether it is one of them, or one lies under it, as "blocks.1.mlp.down" does under "blocks.1".
  bool Covers(const std::vector<std::string>& names) const;

 private:
  std::string pattern_;
};

// "model.norm" of "model.norm.weight".
inline std::string ParentOf(const std::string& name) { return name.substr(0, name.rfind('.')); }

// The few of `known` that are most like `typed`, between commas.
std::string NearestNames(const std::string& typed, std::vector<std::string> known);

}  // namespace eagerpipe
