#pragma once

#include <string>
#include <vector>

#include "runtime/checkpoint/hf_export.h"

namespace eagerpipe {

// Which tensors an export has, and in which files.

struct ExportedTensor {
  TensorHeading heading;
  std::string parameter;
  Region region;  // of the parameter
  bool transposed = false;
  const StoredTensor* passed = nullptr;  // the source's bytes, in place of a parameter
};

struct ExportShard {
  std::string file, header;
  std::vector<ExportedTensor> tensors;
};

// By default a trained model holds the weights that it computed with. A source in FP32 stays so.
std::string ExportedDtype(const HfExport& target, const std::string& source);

// Under the source's names. A tied head is listed only if the source stored it.
std::vector<ExportedTensor> ListExportedTensors(const HfExport& target);

std::vector<ExportShard> PlanShards(const HfExport& target);

// Of model.safetensors.index.json.
std::string IndexText(const std::vector<ExportShard>& shards);

}  // namespace eagerpipe
