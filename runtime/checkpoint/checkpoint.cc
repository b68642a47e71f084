#include "runtime/checkpoint/checkpoint.h"

#include <xxhash.h>

#include <algorithm>
#include <memory>

#include "kernels/device/status.h"
#include "models/json_file.h"
#include "runtime/checkpoint/files.h"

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
  EP_ASSIGN_OR_RETURN(files_.emplace_back(), MappedFile::Open(path));
  const Bytes bytes = files_.back().bytes();
  const auto tensors = ParseSafetensors(bytes);
  EP_RETURN_IF_ERROR(WithContext(path, tensors.status()));
  const Bytes header = bytes.first(8 + ReadAt<uint64_t>(bytes, 0));
  EP_RETURN_IF_ERROR(CompareChecksums("the header of " + path, Checksum(header), header_checksum));
  for (const auto& [tensor_name, tensor] : *tensors)
    tensors_[tensor_name] = {tensor, path, manifest_.tensors[tensor_name]};
  return absl::OkStatus();
}

absl::StatusOr<const Checkpoint::Entry*> Checkpoint::Find(const std::string& name, int64_t rows,
                                                          int64_t cols) const {
  const auto found = tensors_.find(name);
  if (found != tensors_.end() && found->second.tensor.dtype == "F32" &&
      found->second.tensor.shape == std::vector{rows, cols}) {
    return &found->second;
  }
  return Invalid("%s has no tensor %s of shape [%d, %d]; leave out --model to take the checkpoint's",
                 folder_.string(), name, rows, cols);
}

bool Checkpoint::HasScales() const {
  return manifest_.progress.step > 0 &&
         std::ranges::any_of(tensors_, [](const auto& entry) { return entry.first.ends_with(".scales"); });
}

absl::Status Checkpoint::Upload(const std::string& name, Tensor to, HostCopier& copier) const {
  EP_ASSIGN_OR_RETURN(const Entry* entry, Find(name, to.rows, to.cols));
  const std::unique_ptr<XXH3_state_t, decltype(&XXH3_freeState)> hash(XXH3_createState(), XXH3_freeState);
  XXH3_64bits_reset(hash.get());
  copier.Upload(to, [&](int64_t first, std::span<float> values) {
    entry->tensor.Read(first, values);
    XXH3_64bits_update(hash.get(), values.data(), values.size_bytes());
  });
  return CompareChecksums(absl::StrCat("tensor ", name, " of ", entry->file),
                          ChecksumText(XXH3_64bits_digest(hash.get())), entry->checksum);
}

absl::StatusOr<std::vector<float>> Checkpoint::Read(const std::string& name, int64_t rows,
                                                    int64_t cols) const {
  EP_ASSIGN_OR_RETURN(const Entry* entry, Find(name, rows, cols));
  EP_RETURN_IF_ERROR(CompareChecksums(absl::StrCat("tensor ", name, " of ", entry->file),
                                      Checksum(entry->tensor.data), entry->checksum));
  std::vector<float> values(rows * cols);
  entry->tensor.Read(0, values);
  return values;
}

}  // namespace eagerpipe
