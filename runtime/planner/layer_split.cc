#include "runtime/planner/layer_split.h"

#include <cmath>
#include <numeric>

#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "runtime/base/status.h"

namespace eagerpipe {

absl::StatusOr<std::vector<double>> ParseLayerSplit(const std::string& text) {
  std::vector<double> split;
  for (const absl::string_view part : absl::StrSplit(text, ',')) {
    double blocks = 0;
    if (!absl::SimpleAtod(part, &blocks) || blocks < 0 || std::fmod(blocks, 0.5) != 0) {
      return Invalid("--layer-split %s: '%s' is not a whole or half number of blocks, as in 5,5,4.5,1.5",
                     text, part);
    }
    split.push_back(blocks);
  }
  return split;
}

absl::StatusOr<Cuts> CutsOfSplit(const std::vector<double>& split, const ModelConfig& model, int stages) {
  const std::string text = absl::StrJoin(split, ",");
  if (std::ssize(split) != stages) {
    return Invalid("--layer-split %s has %d entries, but the pipeline has %d stages", text, split.size(),
                   stages);
  }
  const double total = std::accumulate(split.begin(), split.end(), 0.0);
  if (total != model.blocks()) {
    return Invalid("--layer-split %s adds up to %g blocks, but the model has %d", text, total,
                   model.blocks());
  }
  Cuts cuts = {0};
  int layer = 1;
  for (const double blocks : split) cuts.push_back(layer += static_cast<int>(2 * blocks));
  cuts.back() = model.layers();
  return cuts;
}

std::vector<double> SplitOfCuts(const Cuts& cuts) {
  std::vector<double> split;
  for (size_t stage = 0; stage + 1 < cuts.size(); ++stage)
    split.push_back((cuts[stage + 1] - cuts[stage]) / 2.0);
  split.front() -= 0.5;
  split.back() -= 0.5;
  return split;
}

}  // namespace eagerpipe
