#include "runtime/checkpoint/hf_export.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <nlohmann/json.hpp>

#include "models/params/parameter_spec.h"
#include "runtime/base/files.h"
#include "runtime/base/json_file.h"
#include "runtime/base/status.h"
#include "runtime/checkpoint/export_shards.h"
#include "runtime/checkpoint/hf_import.h"
#include "runtime/checkpoint/peft_adapter.h"
#include "runtime/checkpoint/regions.h"
#include "runtime/checkpoint/safetensors.h"
#include "runtime/checkpoint/shared_folder.h"

namespace eagerpipe {
namespace {

constexpr const char* kOriginFile = "eagerpipe.json";
constexpr const char* kStagingFolder = ".export.partial";

const char* ConfigName(bool is_adapter) { return is_adapter ? kAdapterConfigFile : kHfConfigFile; }

// transformers loads a model in the dtype that its config names. A mere copy keeps the source's word.
absl::Status NameDtypeInConfig(const HfExport& target, HfFiles& files) {
  if (!files.dtypes.empty() && target.precision.empty() && !target.dtype) return absl::OkStatus();
  const TensorHeading embedding = ListExportedTensors(target)[0].heading;
  return files.EditJson(kHfConfigFile, [&](nlohmann::json& config) {
    config["dtype"] = config["torch_dtype"] = embedding.dtype == "F32"   ? "float32"
                                              : embedding.dtype == "F16" ? "float16"
                                                                         : "bfloat16";
  });
}

// The first launch to reach `step` is the one that took it.
std::string LaunchOf(const Launches& launches, int64_t step) {
  std::pair<int64_t, std::string> first(std::numeric_limits<int64_t>::max(), "");
  for (const auto& [name, last] : launches) {
    if (last >= step) first = std::min(first, {last, name});
  }
  return first.second;
}

absl::Status StageAllButWeights(const HfExport& target, const std::vector<ExportShard>& shards,
                                int64_t step) {
  const std::filesystem::path staging = target.folder / kStagingFolder;
  HfFiles files = target.files;
  if (target.is_adapter) {
    files.texts.erase(kHfConfigFile);  // transformers would take the folder for a whole model
    files.texts[kAdapterConfigFile] = PeftConfigText(target.model, target.base->name);
  } else {
    EP_RETURN_IF_ERROR(NameDtypeInConfig(target, files));
  }
  const nlohmann::json origin = {{"run", LaunchOf(target.launches, step)},
                                 {"step", step},
                                 {"dtype", ListExportedTensors(target)[0].heading.dtype}};
  files.texts[kOriginFile] = origin.dump() + "\n";
  if (shards.size() > 1) files.texts[kHfIndexFile] = IndexText(shards);
  for (const ExportShard& shard : shards) files.texts[shard.file] = shard.header;
  EP_RETURN_IF_ERROR(RemoveAll(staging));
  return WriteAllDurably(staging, files.texts);
}

// `values` are `source`'s. `offset` is where the tensor starts in the file.
absl::Status WriteOverlap(OutputFile& file, int64_t offset, const ExportedTensor& tensor,
                          const Region& source, std::span<const float> values) {
  const auto flipped = [](const Region& region) {
    return Region{region.first_col, region.cols, region.first_row, region.rows};
  };
  Region both = Overlap(source, tensor.region), stored = tensor.region;
  std::vector<float> transposed;  // a source is never wider than the tensor, so its rows are whole
  values = values.subspan(source.IndexOf(both.first_row, both.first_col), both.size());
  if (tensor.transposed) {
    values = transposed = Transposed(values, both.rows);
    both = flipped(both);
    stored = flipped(stored);
  }
  const int64_t run =
      both.cols == stored.cols ? both.size() : both.cols;  // elements that are adjacent in the file
  const std::string& dtype = tensor.heading.dtype;
  const auto overflows = [](float value) { return std::abs(value) >= 65520 && std::isfinite(value); };
  if (dtype == "F16" && std::ranges::any_of(values, overflows))
    return Invalid("%s has values past the range of fp16; give --export-dtype bf16 or fp32",
                   tensor.heading.name);
  for (int64_t done = 0; done < both.size(); done += run) {
    const int64_t index = stored.IndexOf(both.first_row + done / both.cols, both.first_col);
    EP_RETURN_IF_ERROR(file.WriteAt(offset + index * FloatBytes(dtype),
                                    BytesOf(EncodeFloats(values.subspan(done, run), dtype))));
  }
  return absl::OkStatus();
}

absl::Status StageWeights(const HfExport& target, const ExportShard& shard, const HfExport::Weights& mine,
                          bool writes_passed) {
  EP_ASSIGN_OR_RETURN(OutputFile file, OutputFile::Open(target.folder / kStagingFolder / shard.file));
  const HfExport::WeightRegion* held = nullptr;  // in `values`
  std::vector<float> values;
  int64_t end = std::ssize(shard.header);
  for (const ExportedTensor& tensor : shard.tensors) {
    const int64_t offset = std::exchange(end, end + tensor.heading.bytes());
    if (tensor.passed != nullptr && writes_passed)
      EP_RETURN_IF_ERROR(file.WriteAt(offset, tensor.passed->data));
    for (auto [at, last] = mine.equal_range(tensor.parameter); at != last; ++at) {
      const HfExport::WeightRegion& source = at->second;
      if (Overlap(source.region, tensor.region).size() == 0) continue;
      if (std::exchange(held, &source) != &source) {
        EP_ASSIGN_OR_RETURN(values, source.read());
      }
      EP_RETURN_IF_ERROR(WriteOverlap(file, offset, tensor, source.region, values));
    }
  }
  return file.Sync();
}

bool IsWeightsFile(const std::string& name) { return name.ends_with(".safetensors") || name == kHfIndexFile; }

// A kill in here leaves a folder that does not load, and that this run may write to again.
absl::Status PublishStaged(const std::filesystem::path& folder, const std::string& config) {
  const std::filesystem::path staging = folder / kStagingFolder;
  EP_RETURN_IF_ERROR(RemoveAll(folder / config));
  EP_ASSIGN_OR_RETURN(const std::vector<std::string> earlier, ListFolder(folder));
  for (const std::string& name : earlier) {  // another dtype has other shards
    if (name.starts_with("model") && IsWeightsFile(name)) EP_RETURN_IF_ERROR(RemoveAll(folder / name));
  }
  EP_ASSIGN_OR_RETURN(std::vector<std::string> names, ListFolder(staging));
  std::ranges::sort(names, {},
                    [&](const std::string& name) { return (name == config) - (name == kOriginFile); });
  for (const std::string& name : names) {
    if (std::error_code ignored; std::filesystem::is_directory(staging / name, ignored))
      EP_RETURN_IF_ERROR(RemoveAll(folder / name));
    EP_RETURN_IF_ERROR(RenameDurably(staging / name, folder / name));
  }
  return RemoveAll(staging);
}

// What the folder says of the export in it.
struct EarlierExport {
  std::string launch, dtype;
  int64_t step = -1;

  bool IsOf(const Launches& launches) const {
    return launches.contains(launch) && step <= launches.at(launch);
  }
};

EarlierExport ReadEarlierExport(const std::filesystem::path& folder) {
  const nlohmann::json json = ReadJsonObject(folder / kOriginFile).value_or(nlohmann::json::object());
  try {
    return {json.at("run").get<std::string>(), json.value("dtype", ""), json.at("step").get<int64_t>()};
  } catch (const nlohmann::json::exception&) {
    return {};
  }
}

absl::Status CheckNothingIsOverwritten(const HfExport& target) {
  // transformers would add an adapter to the model beside it, which has it already.
  if (const char* other = ConfigName(!target.is_adapter); PathExists(target.folder / other))
    return Invalid("%s already holds %s; a model and an adapter each need a folder", target.folder.string(),
                   other);
  const EarlierExport earlier = ReadEarlierExport(target.folder);
  if (earlier.IsOf(target.launches)) return absl::OkStatus();
  EP_ASSIGN_OR_RETURN(const std::vector<std::string> names, ListFolder(target.folder));
  for (const std::string& name : names) {
    const auto is_in_it = [&](const auto& file) { return (file.first + "/").starts_with(name + "/"); };
    if (!IsWeightsFile(name) && std::ranges::none_of(target.files.texts, is_in_it)) continue;
    return Invalid(
        "%s already holds a model's %s%s; give a new folder", target.folder.string(), name,
        earlier.step < 0
            ? ""
            : absl::StrFormat(", from a step %d that is not behind this run in its --save", earlier.step));
  }
  return absl::OkStatus();
}

}  // namespace

std::vector<HfExport> ExportsTo(const std::optional<std::string>& model_folder,
                                const std::optional<std::string>& adapter_folder, HfExport target) {
  std::vector<HfExport> targets;
  for (const auto& [folder, is_adapter] : {std::pair(adapter_folder, true), {model_folder, false}}) {
    if (!folder) continue;
    target.folder = *folder;
    target.is_adapter = is_adapter;
    targets.push_back(target);
  }
  return targets;
}

absl::Status HfExport::CheckFolder(Peers& peers) const {
  const absl::Status status = peers.Agree(CheckNothingIsOverwritten(*this));
  return WithContext(flag(), status.ok() ? CheckSharedFolder(folder, peers) : status);
}

absl::StatusOr<bool> HfExport::IsDone(int64_t step, Peers& peers) const {
  const EarlierExport earlier = ReadEarlierExport(folder);
  std::error_code ignored;
  const bool is_done = earlier.step == step && earlier.IsOf(launches) &&
                       std::filesystem::exists(folder / ConfigName(is_adapter), ignored);
  const bool is_other_dtype = is_done && dtype && earlier.dtype != ExportedDtype(*this, "");
  const std::string when = "while exporting";
  EP_RETURN_IF_ERROR(peers.Agree(
      is_other_dtype ? Invalid("%s already holds step %d; for this --export-dtype, give a new folder",
                               folder.string(), step)
                     : absl::OkStatus(),
      when));
  return !peers.Gather(is_done ? "done" : "", when)[0].empty();
}

absl::Status HfExport::Write(const Weights& mine, int64_t step, Peers& peers) const {
  const Watchdog::Pause pause(peers.watchdog());
  const auto on_rank = [&](int rank, const std::function<absl::Status()>& work) {
    return peers.Agree(peers.rank() == rank ? work() : absl::OkStatus(), "while exporting");
  };
  const std::vector<ExportShard> shards = PlanShards(*this);
  absl::Status status = on_rank(0, [&] { return StageAllButWeights(*this, shards, step); });
  // In turn, because network file systems can lose writes that meet in one page of a file.
  for (int rank = 0; status.ok() && rank < peers.size(); ++rank) {
    status = on_rank(rank, [&] {
      for (const ExportShard& shard : shards)
        EP_RETURN_IF_ERROR(StageWeights(*this, shard, mine, /*writes_passed=*/rank == 0));
      return absl::OkStatus();
    });
  }
  if (!status.ok()) {
    on_rank(0, [&] { return RemoveAll(folder / kStagingFolder); }).IgnoreError();
    return status;
  }
  return on_rank(0, [&] {
    if (absl::Status taken = CheckNothingIsOverwritten(*this); !taken.ok()) {
      return Invalid("%s. This run's export is whole, in %s", taken.message(),
                     (folder / kStagingFolder).string());
    }
    return PublishStaged(folder, ConfigName(is_adapter));
  });
}

}  // namespace eagerpipe
