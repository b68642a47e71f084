#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "comm/peers.h"
#include "models/params/sharding.h"
#include "runtime/checkpoint/hf_files.h"
#include "runtime/checkpoint/manifest.h"

namespace eagerpipe {

// A Hugging Face folder to be written. Its files depend on the model and the weights, never on the layout.
struct HfExport {
  std::filesystem::path folder;
  ModelConfig model;
  HfFiles files;
  std::optional<std::string> dtype;  // as --export-dtype names it
  std::string precision;             // see `Manifest`
  Launches launches;                 // an export of one of their steps may be replaced; no other model is
  std::optional<BaseModel> base;     // see `Manifest`
  bool is_adapter = false;           // PEFT's folder, with only the adapters
  int64_t shard_bytes = 5'000'000'000;

  const char* flag() const { return is_adapter ? "--export-adapter" : "--export"; }

  // Regions of the master weights, by their name in the parameter table. Each is on exactly one rank.
  struct WeightRegion {
    Region region;
    std::function<absl::StatusOr<std::vector<float>>()> read;
  };
  using Weights = std::multimap<std::string, WeightRegion>;

  // Collective. Refuses a folder that the ranks do not share, or in which something would be overwritten.
  absl::Status CheckFolder(Peers& peers) const;

  // Collective. Whether the folder holds the whole export of `step` already. It is an error if that is in
  // another `dtype`.
  absl::StatusOr<bool> IsDone(int64_t step, Peers& peers) const;

  // Collective. Ranks write in turn, a parameter at a time, and the folder gets its config last. For a model
  // with frozen weights, see `WriteExport`.
  absl::Status Write(const Weights& mine, int64_t step, Peers& peers) const;
};

// `target` for each of the two folders that is given. The adapter, which is small, comes first.
std::vector<HfExport> ExportsTo(const std::optional<std::string>& model_folder,
                                const std::optional<std::string>& adapter_folder, HfExport target);

}  // namespace eagerpipe
