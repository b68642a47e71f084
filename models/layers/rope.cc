#include "models/layers/rope.h"

#include <xxhash.h>

#include <cmath>

#include "absl/strings/str_format.h"

namespace eagerpipe {

const RopeSpec* RopeOf(const LayerSpec& spec) {
  const auto* attention = std::get_if<AttentionSpec>(&spec);
  return attention != nullptr && attention->rope ? &*attention->rope : nullptr;
}

std::vector<float> RopeTable(const RopeSpec& rope, int seq) {
  const bool is_long = !rope.long_frequencies.empty() && seq > rope.longest_short;
  const std::vector<float>& frequencies = is_long ? rope.long_frequencies : rope.frequencies;
  const size_t pairs = frequencies.size();
  std::vector<float> table(2 * pairs * seq);
  for (int position = 0; position < seq; ++position) {
    float* row = &table[2 * pairs * position];
    for (size_t pair = 0; pair < pairs; ++pair) {
      // In FP32, as published models were trained.
      const float angle = static_cast<float>(position) * frequencies[pair];
      row[pair] = rope.amplitude * std::cos(angle);
      row[pairs + pair] = rope.amplitude * std::sin(angle);
    }
  }
  return table;
}

void AddRopeFields(const std::optional<RopeSpec>& rope, Fields& fields) {
  if (!rope) {
    fields.insert(fields.end(), {{"theta", "none"}, {"scaling", "none"}});
    return;
  }
  const auto& [theta, scaling, frequencies, long_frequencies, longest_short, amplitude] = *rope;
  std::vector<float> all = frequencies;
  all.insert(all.end(), long_frequencies.begin(), long_frequencies.end());
  all.insert(all.end(), {static_cast<float>(longest_short), amplitude});
  const uint32_t hash = XXH32(all.data(), all.size() * sizeof(float), 0);
  fields.emplace_back("theta", absl::StrFormat("%.17g", theta));
  fields.emplace_back("scaling", scaling == "default" ? "none" : absl::StrFormat("%s#%08x", scaling, hash));
  fields.emplace_back("rotary_dim", absl::StrCat(rope->width()));
}

}  // namespace eagerpipe
