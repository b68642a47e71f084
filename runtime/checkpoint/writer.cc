#include "runtime/checkpoint/writer.h"

#include <algorithm>
#include <cstring>
#include <limits>
#include <nlohmann/json.hpp>
#include <thread>

#include "runtime/base/status.h"
#include "runtime/base/stopwatch.h"
#include "runtime/checkpoint/regions.h"
#include "runtime/checkpoint/safetensors.h"

namespace eagerpipe {

CheckpointWriter::CheckpointWriter(const SaveFolder& folder, int keep, const HfFiles& hf_files,
                                   Trainer& trainer, Peers& peers)
    : folder_(folder),
      keep_(keep),
      hf_files_(hf_files),
      trainer_(trainer),
      peers_(peers),
      state_(trainer.State()) {
  std::erase_if(state_, [](const StateTensor& part) { return part.is_duplicate; });
  for (StateTensor& part : state_) {
    if (part.region != part.whole) part.name = RegionName(part.name, part.region);
  }
}

absl::StatusOr<std::unique_ptr<CheckpointWriter>> CheckpointWriter::Create(const SaveFolder& folder, int keep,
                                                                           const HfFiles& hf_files,
                                                                           Trainer& trainer, Device& device,
                                                                           Peers& peers) {
  std::unique_ptr<CheckpointWriter> writer(new CheckpointWriter(folder, keep, hf_files, trainer, peers));
  int64_t bytes = 0;
  for (const StateTensor& part : writer->state_) bytes += part.tensor.bytes();
  absl::StatusOr<Memory> snapshot = device.Allocate(std::max<int64_t>(bytes, 1), MemoryKind::kPinnedHost);
  if (snapshot.ok()) std::memset(snapshot->get(), 0, bytes);  // so that no save pays for the pages
  EP_RETURN_IF_ERROR(
      peers.Agree(WithContext("--save needs a copy of the state on the host", snapshot.status())));
  writer->snapshot_ = *std::move(snapshot);
  return writer;
}

absl::Status CheckpointWriter::Start(Manifest manifest, std::filesystem::path metrics_file) {
  Stopwatch stopwatch;
  EP_RETURN_IF_ERROR(Wait());
  step_ = manifest.progress.step;
  manifest_ = std::move(manifest);
  metrics_file_ = std::move(metrics_file);
  report_ = {.step = step_, .waited_ms = stopwatch.LapMilliseconds()};
  CopyToHost();
  report_.copy_ms = stopwatch.LapMilliseconds();
  phase_ = Phase::kWritingState;
  thread_ = std::async(std::launch::async, [this] { return WriteState(); });
  return absl::OkStatus();
}

void CheckpointWriter::CopyToHost() {
  peers_.watchdog().Report(When() + ", copying to the host");
  std::byte* next = snapshot_.get();
  for (const StateTensor& part : state_) {
    trainer_.stream().Copy({next, DType::kF32, part.tensor.rows, part.tensor.cols}, part.tensor);
    next += part.tensor.bytes();
  }
  trainer_.stream().Synchronize();
}

absl::Status CheckpointWriter::WriteState() {
  Stopwatch stopwatch;
  std::vector<TensorHeading> headings;
  for (const StateTensor& part : state_)
    headings.push_back({part.name, "F32", ShapeInFile(part.region, part.is_vector)});
  const std::string name = absl::StrFormat("state-%05d.safetensors", peers_.rank());
  const std::string header = SafetensorsHeader(headings);
  manifest_.headers[name] = Checksum(BytesOf(header));

  EP_RETURN_IF_ERROR(MakeFolder(folder_.Partial(step_)));
  EP_ASSIGN_OR_RETURN(OutputFile file, OutputFile::Open(folder_.Partial(step_) / name));
  EP_RETURN_IF_ERROR(file.WriteAt(0, BytesOf(header)));
  int64_t offset = 0;
  for (const StateTensor& part : state_) {
    const Bytes bytes(snapshot_.get() + offset, part.tensor.bytes());
    EP_RETURN_IF_ERROR(file.WriteAt(std::ssize(header) + offset, bytes));
    manifest_.tensors[part.name] = Checksum(bytes);
    offset += part.tensor.bytes();
  }
  EP_RETURN_IF_ERROR(file.Sync());
  report_.write_ms = stopwatch.LapMilliseconds();
  return absl::OkStatus();
}

// Each checkpoint has its own copy, so that it exports without the folder that the run began from.
absl::Status CheckpointWriter::WritePassedThrough() {
  const auto& tensors = hf_files_.passed_through.tensors;
  if (tensors.empty() || manifest_.base) return absl::OkStatus();  // which has them
  std::vector<TensorHeading> headings;
  for (const auto& [name, tensor] : tensors) headings.push_back({name, tensor.dtype, tensor.shape});
  const std::string header = SafetensorsHeader(headings);
  EP_ASSIGN_OR_RETURN(OutputFile file, OutputFile::Open(folder_.Partial(step_) / kPassedThroughFile));
  EP_RETURN_IF_ERROR(file.WriteAt(0, BytesOf(header)));
  int64_t offset = std::ssize(header);
  for (const auto& [name, tensor] : tensors) {
    EP_RETURN_IF_ERROR(file.WriteAt(std::exchange(offset, offset + std::ssize(tensor.data)), tensor.data));
    manifest_.passed_through[name] = StoredChecksum(tensor);
  }
  return file.Sync();
}

absl::Status CheckpointWriter::FinishFolder(int keep) {
  const std::filesystem::path partial = folder_.Partial(step_);
  EP_RETURN_IF_ERROR(WriteAllDurably(partial / kModelFolder, hf_files_.texts));
  for (const auto& [name, text] : hf_files_.texts) manifest_.model_files[name] = Checksum(BytesOf(text));
  EP_RETURN_IF_ERROR(WritePassedThrough());
  manifest_.source_dtypes = hf_files_.dtypes;
  EP_RETURN_IF_ERROR(WriteDurably(partial / kManifestFile, ManifestText(manifest_)));
  // A resumed run never repeats these steps, so their lines must last too. Without them it still saves.
  SyncPath(metrics_file_).IgnoreError();
  return folder_.Finish(step_, keep);
}

void CheckpointWriter::GatherChecksums(TextByName& checksums) {
  for (const std::string& text : peers_.Gather(nlohmann::json(checksums).dump(), When()))
    checksums.merge(nlohmann::json::parse(text).get<TextByName>());
}

absl::Status CheckpointWriter::Poll() {
  if (phase_ == Phase::kIdle) return absl::OkStatus();
  double busy = thread_.valid() && thread_.wait_for(Seconds(0)) != std::future_status::ready ? 1 : 0;
  peers_.Sum({&busy, 1}, When());
  if (busy > 0) return absl::OkStatus();

  const Phase ended = std::exchange(phase_, Phase::kIdle);
  EP_RETURN_IF_ERROR(WithContext(absl::StrCat("saving step ", step_, " failed"),
                                 peers_.Agree(thread_.valid() ? thread_.get() : absl::OkStatus(), When())));
  if (ended == Phase::kFinishing) {
    reports_.push_back(report_);
    return absl::OkStatus();
  }
  GatherChecksums(manifest_.headers);
  GatherChecksums(manifest_.tensors);
  phase_ = Phase::kFinishing;
  // If the step after this one was skipped, these may be the weights that broke the run.
  const int keep = trainer_.skipped_last_step() ? std::numeric_limits<int>::max() : keep_;
  if (peers_.rank() == 0)
    thread_ = std::async(std::launch::async, [this, keep] { return FinishFolder(keep); });
  return absl::OkStatus();
}

absl::Status CheckpointWriter::Wait() {
  while (phase_ != Phase::kIdle) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
    EP_RETURN_IF_ERROR(Poll());
  }
  return absl::OkStatus();
}

std::string CheckpointWriter::When() const { return absl::StrCat("after step ", step_, ", while saving it"); }

}  // namespace eagerpipe
