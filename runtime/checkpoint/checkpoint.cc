#include "runtime/checkpoint/checkpoint.h"

#include <xxhash.h>

#include <algorithm>
#include <fstream>

#include "kernels/device/status.h"
#include "models/json_file.h"
#include "runtime/checkpoint/files.h"
#include "runtime/checkpoint/safetensors.h"

namespace eagerpipe {
namespace {

absl::Status AsDamage(const absl::Status& status) {
  return status.ok() ? status : absl::DataLossError(status.message());
}

absl::Status CompareChecksums(const std::string& what, const std::string& found, const std::string& saved) {
  return found == saved ? absl::OkStatus() : absl::DataLossError(what + " does not match its checksum");
}

}  // namespace

absl::StatusOr<Checkpoint> Checkpoint::Open(const std::filesystem::path& folder) {
  const absl::StatusOr<std::string> text = ReadTextFile(folder / kManifestFile);
  EP_RETURN_IF_ERROR(AsDamage(text.status()));
  absl::StatusOr<Manifest> manifest = ParseManifest(*text);
  EP_RETURN_IF_ERROR(WithContext((folder / kManifestFile).string(), manifest.status()));

  Checkpoint checkpoint;
  checkpoint.folder_ = folder;
  checkpoint.manifest_ = *manifest;
  checkpoint.hf_files_.dtypes = manifest->source_dtypes;
  for (const auto& [name, checksum] : manifest->model_files)
    EP_RETURN_IF_ERROR(AsDamage(checkpoint.AddModelFile(name, checksum)));
  for (const auto& [name, checksum] : manifest->headers)
    EP_RETURN_IF_ERROR(AsDamage(checkpoint.AddStateFile(name, checksum)));
  return checkpoint;
}

absl::Status Checkpoint::AddModelFile(const std::string& name, const std::string& checksum) {
  const std::filesystem::path path = folder_ / kModelFolder / name;
  EP_ASSIGN_OR_RETURN(hf_files_.texts[name], ReadTextFile(path));
  return CompareChecksums(path, Checksum(BytesOf(hf_files_.texts[name])), checksum);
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
  for (const auto& [key, tensor] : *tensors) {
    if (tensor.dtype != "F32") return Invalid("tensor %s of %s is not F32", key, path);
    tensors_[key] = {absl::StrCat("tensor ", key, " of ", path), file, tensor.data.data() - bytes.data(),
                     tensor.shape, manifest_.tensors[key]};
  }
  return absl::OkStatus();
}

bool Checkpoint::HasScales() const {
  return manifest_.progress.step > 0 &&
         std::ranges::any_of(tensors_, [](const auto& entry) { return entry.first.ends_with(".scales"); });
}

absl::Status Checkpoint::ReadChecked(const std::string& name, int64_t rows, int64_t cols,
                                     const std::function<void(const ReadNext&)>& take_all) const {
  const auto found = tensors_.find(name);
  if (found == tensors_.end() || found->second.shape != std::vector{rows, cols})
    return Invalid("%s has no tensor %s of shape [%d, %d]", folder_.string(), name, rows, cols);
  const Entry& entry = found->second;
  const std::unique_ptr<XXH3_state_t, decltype(&XXH3_freeState)> hash(XXH3_createState(), XXH3_freeState);
  XXH3_64bits_reset(hash.get());
  entry.file->seekg(entry.offset);
  take_all([&](std::span<float> values) {
    entry.file->read(reinterpret_cast<char*>(values.data()),
                     static_cast<std::streamsize>(values.size_bytes()));
    XXH3_64bits_update(hash.get(), values.data(), values.size_bytes());
  });
  if (!*entry.file) return absl::DataLossError(entry.title + " cannot be read");
  return CompareChecksums(entry.title, ChecksumText(XXH3_64bits_digest(hash.get())), entry.checksum);
}

absl::Status Checkpoint::Upload(const std::string& name, Tensor to, HostCopier& copier) const {
  return ReadChecked(name, to.rows, to.cols, [&](const ReadNext& read) {
    copier.Upload(to, [&](int64_t /*first*/, std::span<float> values) { read(values); });
  });
}

absl::StatusOr<std::vector<float>> Checkpoint::Read(const std::string& name, int64_t rows,
                                                    int64_t cols) const {
  std::vector<float> values;
  EP_RETURN_IF_ERROR(ReadChecked(name, rows, cols, [&](const ReadNext& read) {
    values.resize(rows * cols);
    read(values);
  }));
  return values;
}

}  // namespace eagerpipe
