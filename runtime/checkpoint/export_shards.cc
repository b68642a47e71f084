#include "runtime/checkpoint/export_shards.h"

#include <algorithm>
#include <limits>
#include <nlohmann/json.hpp>

#include "absl/strings/str_format.h"
#include "runtime/checkpoint/hf_names.h"
#include "runtime/checkpoint/peft_adapter.h"
#include "runtime/checkpoint/regions.h"

namespace eagerpipe {

std::string ExportedDtype(const HfExport& target, const std::string& source) {
  const std::string name = target.dtype.value_or(target.precision);
  if (name.empty() || (!target.dtype && source == "F32")) return source;
  return name == "fp32" ? "F32" : name == "fp16" ? "F16" : "BF16";
}

std::vector<ExportedTensor> ListExportedTensors(const HfExport& target) {
  const std::vector<ParameterSpec> table = ParameterTable(target.model);
  std::vector<ExportedTensor> tensors;
  for (const ParameterSpec& spec : table) {
    if (spec.adapts.has_value() != target.is_adapter) continue;
    const std::vector<Region> regions = RegionsOfParts(spec);
    for (size_t i = 0; i < regions.size(); ++i) {
      const HfPart& part = spec.parts[i];
      TensorHeading heading{part.name, "BF16", HfShape(spec, part)};
      if (target.is_adapter) {
        heading.name = PeftTensorName(target.model.naming, part);
        heading.dtype = "F32";
      } else if (const auto source = FindHfTensor(target.model.naming, target.files.dtypes, part.name);
                 source != target.files.dtypes.end()) {
        std::tie(heading.name, heading.dtype) = *source;
      } else if (spec.alias_of) {
        continue;
      }
      // A router's bias moves in steps that BF16 would lose.
      heading.dtype = spec.is_router_bias && (!target.precision.empty() || target.files.dtypes.empty())
                          ? "F32"
                          : ExportedDtype(target, heading.dtype);
      tensors.push_back(
          {heading, spec.alias_of ? table[*spec.alias_of].name : spec.name, regions[i], part.transposed});
    }
  }
  if (target.is_adapter) return tensors;
  for (const auto& [name, stored] : target.files.passed_through.tensors)
    tensors.push_back({.heading = {name, stored.dtype, stored.shape}, .passed = &stored});
  return tensors;
}

std::vector<ExportShard> PlanShards(const HfExport& target) {
  std::vector<ExportShard> shards;
  int64_t room = 0;
  for (const ExportedTensor& tensor : ListExportedTensors(target)) {
    if (tensor.heading.bytes() > room) {
      shards.emplace_back();
      room = target.is_adapter ? std::numeric_limits<int64_t>::max() : target.shard_bytes;
    }
    shards.back().tensors.push_back(tensor);
    room -= tensor.heading.bytes();
  }
  int number = 0;
  for (ExportShard& shard : shards) {
    shard.file = target.is_adapter ? kAdapterWeightsFile
                 : shards.size() == 1
                     ? kHfWeightsFile
                     : absl::StrFormat("model-%05d-of-%05d.safetensors", ++number, shards.size());
    // Wider types go first, so that every tensor is aligned.
    std::ranges::stable_sort(shard.tensors, std::greater(),
                             [](const ExportedTensor& tensor) { return FloatBytes(tensor.heading.dtype); });
    std::vector<TensorHeading> headings;
    for (const ExportedTensor& tensor : shard.tensors) headings.push_back(tensor.heading);
    shard.header = SafetensorsHeader(headings);
  }
  return shards;
}

std::string IndexText(const std::vector<ExportShard>& shards) {
  nlohmann::json index;
  int64_t total = 0;
  for (const ExportShard& shard : shards) {
    for (const ExportedTensor& tensor : shard.tensors) {
      index["weight_map"][tensor.heading.name] = shard.file;
      total += tensor.heading.bytes();
    }
  }
  index["metadata"]["total_size"] = total;
  return index.dump(2) + "\n";
}

}  // namespace eagerpipe
