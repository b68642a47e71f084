#include "launch/describe.h"

#include <map>
#include <vector>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "launch/console.h"
#include "runtime/layer_split.h"

namespace eagerpipe {

std::string PrecisionName(const RunSpec& spec) {
  if (spec.fp8) return "fp8";
  return spec.dtype == DType::kF32 ? "fp32" : "bf16";
}

std::string DescribeRun(const std::string& model_name, const char* weights, const RunSpec& spec) {
  const ModelConfig& model = spec.model;
  std::string text = absl::StrFormat("Model     %s: %s parameters in %d blocks, %s weights%s\n", model_name,
                                     WithCommas(static_cast<double>(CountParameters(model))), model.blocks,
                                     weights, model.tied_embeddings ? ", tied embeddings" : "");
  if (model.has_dropout) text += "          The config's dropout is not applied.\n";
  if (spec.seq > model.max_positions) {
    absl::StrAppendFormat(&text, "          --seq-length is past the config's %d positions.\n",
                          model.max_positions);
  }
  absl::StrAppendFormat(&text, "Step      %d micro-batches x %d x %d tokens, in %s%s%s\n", spec.micro_batches,
                        spec.micro_batch_size, spec.seq, PrecisionName(spec),
                        spec.recompute ? ", recomputed" : "", spec.deterministic ? ", deterministic" : "");
  if (const Grid grid = spec.grid(); grid.size() > grid.pipeline) {
    absl::StrAppendFormat(&text, "Grid      %d data x %d pipeline x %d tensor; %s samples a step\n",
                          grid.replicas, grid.pipeline, grid.tensor,
                          WithCommas(static_cast<double>(spec.samples_per_step())));
  }
  if (spec.variants.size() == 1) {
    absl::StrAppendFormat(&text, "Schedule  %s, overlap %s\n", spec.variants[0].schedule,
                          spec.variants[0].overlap ? "on" : "off");
  }
  return text;
}

std::string DescribeByRank(const std::vector<std::string>& values) {
  std::map<std::string, std::vector<int>> others;
  for (int rank = 0; rank < std::ssize(values); ++rank) {
    if (values[rank] != values[0]) others[values[rank]].push_back(rank);
  }
  std::string text = values[0];
  for (const auto& [value, ranks] : others)
    absl::StrAppend(&text, "; ", value, " on rank", ranks.size() > 1 ? "s " : " ",
                    absl::StrJoin(ranks, ", "));
  return text;
}

std::string DescribeLayers(const RunSpec& spec, const Layout& layout, int rank) {
  const std::vector<double> split = SplitOfCuts(layout.staging.cuts);
  std::vector<std::string> parts;
  for (int stage = 0; stage < std::ssize(split); ++stage) {
    if (layout.plans[0].stage_rank[stage] != rank) continue;
    if (layout.staging.cuts[stage] == 0) parts.emplace_back("embedding");
    if (split[stage] > 0)
      parts.push_back(absl::StrFormat("%g block%s", split[stage], split[stage] == 1 ? "" : "s"));
    if (layout.staging.cuts[stage + 1] == spec.model.layers()) parts.emplace_back("head");
    if (layout.staging.recompute[stage] && !spec.recompute && !parts.empty()) parts.back() += " (recomputed)";
  }
  return parts.empty() ? "none" : absl::StrJoin(parts, " + ");
}

}  // namespace eagerpipe
