#include "runtime/checkpoint/checkpoint.h"

#include <sys/resource.h>
#include <xxhash.h>

#include <algorithm>
#include <fstream>

#include "absl/strings/str_join.h"
#include "runtime/base/files.h"
#include "runtime/base/json_file.h"
#include "runtime/base/status.h"
#include "runtime/checkpoint/new_rows.h"
#include "runtime/checkpoint/regions.h"
#include "runtime/checkpoint/safetensors.h"

namespace eagerpipe {
namespace {

// A file that cannot be read now may be whole.
absl::Status AsDamage(const absl::Status& status) {
  return status.ok() || absl::IsUnavailable(status) ? status : absl::DataLossError(status.message());
}

absl::Status CompareChecksums(const std::string& what, const std::string& found, const std::string& saved) {
  return found == saved ? absl::OkStatus() : absl::DataLossError(what + " does not match its checksum");
}

// A checkpoint has a file for each rank that saved it, and the usual limit is 1,024.
void AllowManyOpenFiles() {
  rlimit limit{};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
  limit.rlim_cur = limit.rlim_max;
  setrlimit(RLIMIT_NOFILE, &limit);
}

}  // namespace

absl::StatusOr<Checkpoint> Checkpoint::Open(const std::filesystem::path& folder) {
  const absl::StatusOr<std::string> text = ReadTextFile(folder / kManifestFile);
  EP_RETURN_IF_ERROR(AsDamage(text.status()));
  absl::StatusOr<Manifest> manifest = ParseManifest(*text);
  EP_RETURN_IF_ERROR(WithContext((folder / kManifestFile).string(), manifest.status()));

  AllowManyOpenFiles();
  Checkpoint checkpoint;
  checkpoint.folder_ = folder;
  checkpoint.manifest_ = *manifest;
  checkpoint.hf_files_.dtypes = manifest->source_dtypes;
  for (const auto& [name, checksum] : manifest->model_files)
    EP_RETURN_IF_ERROR(AsDamage(checkpoint.AddModelFile(name, checksum)));
  for (const auto& [name, checksum] : manifest->headers)
    EP_RETURN_IF_ERROR(AsDamage(checkpoint.AddStateFile(name, checksum)));
  if (!manifest->passed_through.empty()) EP_RETURN_IF_ERROR(AsDamage(checkpoint.AddPassedThrough()));
  if (manifest->version < 4) EP_RETURN_IF_ERROR(checkpoint.MigrateWindows());
  return checkpoint;
}

absl::Status Checkpoint::AddModelFile(const std::string& name, const std::string& checksum) {
  const std::filesystem::path path = folder_ / kModelFolder / name;
  EP_ASSIGN_OR_RETURN(hf_files_.texts[name], ReadTextFile(path));
  return CompareChecksums(path, Checksum(BytesOf(hf_files_.texts[name])), checksum);
}

// The mapping keeps the bytes even if the checkpoint is removed meanwhile.
absl::Status Checkpoint::AddPassedThrough() {
  const std::filesystem::path path = folder_ / kPassedThroughFile;
  MappedTensors& passed = hf_files_.passed_through;
  EP_RETURN_IF_ERROR(passed.AddFile(path));
  TextByName found;
  for (const auto& [name, tensor] : passed.tensors) found[name] = StoredChecksum(tensor);
  return found == manifest_.passed_through
             ? absl::OkStatus()
             : absl::DataLossError(path.string() + " does not match its checksums");
}

// Before version 4, a manifest's model did not say which layers have a window. The model's own config does.
absl::Status Checkpoint::MigrateWindows() {
  const auto config =
      ParseJsonObject(hf_files_.texts.contains(kHfConfigFile) ? hf_files_.texts[kHfConfigFile] : "");
  if (!config.ok() || !HfConfigOf(manifest_.model).contains("max_window_layers")) return absl::OkStatus();
  nlohmann::json keys;
  for (const char* key : {"max_window_layers", "layer_types"})
    keys[key] = config->value(key, nlohmann::json());
  EP_ASSIGN_OR_RETURN(manifest_.model, WithKeys(manifest_.model, keys));
  return absl::OkStatus();
}

absl::Status Checkpoint::AddStateFile(const std::string& name, const std::string& header_checksum) {
  const std::string path = folder_ / name;
  EP_ASSIGN_OR_RETURN(const MappedFile mapped, MappedFile::Open(path));
  const Bytes bytes = mapped.bytes();
  const auto tensors = ParseSafetensors(bytes);
  EP_RETURN_IF_ERROR(WithContext(path, tensors.status()));
  const Bytes header = bytes.first(8 + ReadAt<uint64_t>(bytes, 0));
  EP_RETURN_IF_ERROR(CompareChecksums("the header of " + path, Checksum(header), header_checksum));
  const auto file = std::make_shared<std::ifstream>(path, std::ios::binary);
  if (!*file) return CannotRead(path);
  for (const auto& [key, tensor] : *tensors) {
    if (tensor.dtype != "F32") return Invalid("tensor %s of %s is not F32", key, path);
    const auto [whole_name, region] = ParseRegionName(key);
    tensors_.emplace(
        whole_name, Entry{absl::StrCat("tensor ", key, " of ", path), file, tensor.data.data() - bytes.data(),
                          tensor.shape, manifest_.tensors[key], region});
  }
  return absl::OkStatus();
}

bool Checkpoint::HasScales(const Grid& grid) const {
  return manifest_.progress.step > 0 && std::ranges::any_of(tensors_, [&](const auto& entry) {
           return entry.first.ends_with(ScalesSuffix(grid));
         });
}

absl::StatusOr<std::vector<Checkpoint::Source>> Checkpoint::SourcesOf(const StateTensor& part) const {
  std::vector<Source> sources;
  int64_t covered = 0;
  for (auto [at, end] = tensors_.equal_range(part.name); at != end; ++at) {
    const Region region = at->second.region.value_or(part.whole);
    if (at->second.shape != ShapeInFile(region, part.is_vector) || Overlap(region, part.region).size() == 0)
      continue;
    sources.emplace_back(&at->second, region);
    covered += Overlap(region, part.region).size();
  }
  if (covered == part.region.size()) return sources;
  return Invalid("%s has no tensor %s of shape [%s]", folder_.string(), part.name,
                 absl::StrJoin(ShapeInFile(part.whole, part.is_vector), ", "));
}

absl::Status Checkpoint::ReadChecked(const Entry& entry,
                                     const std::function<void(const ReadNext&)>& take_all) {
  const std::unique_ptr<XXH3_state_t, decltype(&XXH3_freeState)> hash(XXH3_createState(), XXH3_freeState);
  XXH3_64bits_reset(hash.get());
  entry.file->seekg(entry.offset);
  take_all([&](std::span<float> values) {
    entry.file->read(reinterpret_cast<char*>(values.data()),
                     static_cast<std::streamsize>(values.size_bytes()));
    XXH3_64bits_update(hash.get(), values.data(), values.size_bytes());
  });
  if (entry.file->eof()) return absl::DataLossError(entry.title + " is cut short");
  if (!*entry.file) return CannotRead(entry.title);
  return CompareChecksums(entry.title, ChecksumText(XXH3_64bits_digest(hash.get())), entry.checksum);
}

absl::StatusOr<std::vector<float>> Checkpoint::Assemble(const StateTensor& part) const {
  constexpr int64_t kBandElements = 1 << 20;
  EP_ASSIGN_OR_RETURN(const std::vector<Source> sources, SourcesOf(part));
  std::vector<float> values(part.region.size()), band;
  for (const Source& source : sources) {
    EP_RETURN_IF_ERROR(ReadChecked(*source.first, [&](const ReadNext& read) {
      const Region& saved = source.second;
      const int64_t most = CeilDiv(kBandElements, saved.cols);
      for (int64_t done = 0; done < saved.rows; done += most) {
        const Region rows{saved.first_row + done, std::min(most, saved.rows - done), saved.first_col,
                          saved.cols};
        band.resize(rows.size());
        read(band);
        CopyOverlap(values, part.region, band, rows);
      }
    }));
  }
  return values;
}

// Adam has seen no gradient for a new row.
absl::Status Checkpoint::UploadGrown(const StateTensor& part, HostCopier& copier) const {
  StateTensor old = part;
  old.whole.rows = manifest_.model.vocabulary;
  old.region = Overlap(part.region, old.whole);
  old.tensor = part.tensor.Rows(0, old.region.rows);
  if (old.region.size() > 0) EP_RETURN_IF_ERROR(Upload(old, copier));
  if (old.region == part.region) return absl::OkStatus();

  const int64_t cols = old.whole.cols;
  std::vector<float> start(cols);
  if (part.kind == StateTensor::Kind::kMaster) {
    old.region = old.whole;
    EP_ASSIGN_OR_RETURN(const std::vector<float> all, Assemble(old));
    start = MeanRow(old.whole.rows, cols, [&](int64_t row, std::span<float> values) {
      std::copy_n(&all[row * cols], cols, values.begin());
    });
  }
  FillNewRows(part.tensor, part.region, old.whole.rows, [&] { return start; }, copier);
  return absl::OkStatus();
}

absl::Status Checkpoint::Upload(const StateTensor& part, HostCopier& copier) const {
  if (part.has_token_rows && part.whole.rows > manifest_.model.vocabulary) return UploadGrown(part, copier);
  EP_ASSIGN_OR_RETURN(const std::vector<Source> sources, SourcesOf(part));
  if (sources[0].second == part.region) {  // the same grid needs no copy on the host
    return ReadChecked(*sources[0].first, [&](const ReadNext& read) {
      copier.Upload(part.tensor, [&](int64_t /*first*/, std::span<float> values) { read(values); });
    });
  }
  EP_ASSIGN_OR_RETURN(const std::vector<float> values, Assemble(part));
  copier.Upload(part.tensor, values);
  return absl::OkStatus();
}

absl::StatusOr<std::vector<float>> Checkpoint::ReadWeight(const ParameterSpec& spec) const {
  return Assemble({spec.name, StateTensor::Kind::kMaster, WholeOf(spec), WholeOf(spec), spec.is_vector});
}

}  // namespace eagerpipe
