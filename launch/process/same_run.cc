#include "launch/process/same_run.h"

#include <sys/stat.h>
#include <xxhash.h>

#include <algorithm>
#include <filesystem>
#include <set>

#include "absl/strings/str_split.h"
#include "launch/flags/flag_parser.h"
#include "launch/flags/resolve.h"
#include "launch/process/version.h"
#include "runtime/base/json_file.h"
#include "runtime/base/mapped_file.h"
#include "runtime/base/status.h"
#include "runtime/checkpoint/hf_files.h"
#include "scheduler/schedule_csv.h"

namespace eagerpipe {
namespace {

// The first line in which some rank's text differs from rank 0's.
struct RankDifference {
  int rank = 0;
  std::string ours, theirs;
};

std::optional<RankDifference> CompareLines(const std::string& mine, Peers& peers) {
  const std::vector<std::string> texts = peers.Gather(mine, "while starting");
  const auto other = std::ranges::find_if(texts, [&](const std::string& text) { return text != texts[0]; });
  if (other == texts.end()) return std::nullopt;
  const std::vector<std::string> first = absl::StrSplit(texts[0], '\n'),
                                 second = absl::StrSplit(*other, '\n');
  const auto [ours, theirs] = std::ranges::mismatch(first, second);
  return RankDifference{static_cast<int>(other - texts.begin()), ours == first.end() ? "" : *ours,
                        theirs == second.end() ? "" : *theirs};
}

absl::Status CheckSameCopy(const std::string& what, const std::string& content, Peers& peers) {
  const auto difference = CompareLines(content, peers);
  if (!difference) return absl::OkStatus();
  return Invalid("ranks 0 and %d see different %s; give every host the same files", difference->rank, what);
}

std::set<std::filesystem::path> WeightFilesIn(const std::optional<std::filesystem::path>& folder) {
  std::set<std::filesystem::path> files;
  std::error_code ignored;  // loading says what is wrong
  for (const auto& entry : std::filesystem::directory_iterator(folder.value_or(""), ignored)) {
    if (entry.path().extension() == ".safetensors") files.insert(entry.path());
  }
  return files;
}

// The inode, size and ctime. They are equal on ranks that see one file, also through a network file system,
// and copying a file cannot keep its ctime.
std::string IdentityOfFile(const std::filesystem::path& path) {
  struct stat file{};
  stat(path.c_str(), &file);
  return absl::StrCat(file.st_ino, " ", file.st_size, " ", file.st_ctim.tv_sec, ".", file.st_ctim.tv_nsec);
}

// Hashes the chunks of the file that fall to `reader`. The hashes of all readers add up to that of the file.
absl::StatusOr<uint64_t> HashShareOfFile(const std::filesystem::path& path, Share reader) {
  constexpr size_t kChunk = 16 << 20;
  EP_ASSIGN_OR_RETURN(const MappedFile file, MappedFile::Open(path));
  uint64_t sum = 0;
  for (size_t at = reader.index * kChunk; at < file.bytes().size(); at += reader.count * kChunk)
    sum += XXH3_64bits_withSeed(&file.bytes()[at], std::min(kChunk, file.bytes().size() - at), at);
  return sum;
}

// The ranks that see one copy share the reading of it.
absl::Status CheckSameWeightFile(const std::filesystem::path& path, Peers& peers) {
  const std::string when = "while comparing " + path.string();
  const std::vector<std::string> copies = peers.Gather(IdentityOfFile(path), when);
  const std::string& mine = copies[peers.rank()];
  const Share reader{static_cast<int>(std::count(copies.begin(), copies.begin() + peers.rank(), mine)),
                     static_cast<int>(std::ranges::count(copies, mine))};
  if (reader.count == peers.size()) return absl::OkStatus();

  const Watchdog::Pause for_the_disk(peers.watchdog());
  const absl::StatusOr<uint64_t> share = HashShareOfFile(path, reader);
  EP_RETURN_IF_ERROR(peers.Agree(share.status(), when));
  const std::vector<std::string> shares = peers.Gather(absl::StrCat(*share), when);
  uint64_t hash = 0;
  for (int rank = 0; rank < peers.size(); ++rank)
    hash += copies[rank] == mine ? std::stoull(shares[rank]) : 0;
  return CheckSameCopy("weights in " + path.string(), absl::StrCat(hash), peers);
}

absl::Status CheckSameWeights(const std::string& flag, const std::optional<std::filesystem::path>& folder,
                              Peers& peers) {
  const std::set<std::filesystem::path> files = WeightFilesIn(folder);
  std::string names;
  for (const std::filesystem::path& file : files) names += file.filename().string() + "\n";
  EP_RETURN_IF_ERROR(CheckSameCopy("lists of .safetensors files at " + flag, names, peers));
  for (const std::filesystem::path& file : files) EP_RETURN_IF_ERROR(CheckSameWeightFile(file, peers));
  return absl::OkStatus();
}

absl::Status CheckSameModel(const Settings& settings, Peers& peers) {
  const std::string& name = *settings.model;
  const absl::StatusOr<ModelSource> model = ResolveModel(settings);
  EP_RETURN_IF_ERROR(peers.Agree(model.status()));
  EP_RETURN_IF_ERROR(CheckSameCopy("configs at --model " + name, Serialize(model->config), peers));
  return CheckSameWeights("--model " + name, model->folder, peers);
}

absl::Status CheckSameAdapter(const std::filesystem::path& folder, Peers& peers) {
  const std::string flag = "--lora-adapter " + folder.string();
  EP_RETURN_IF_ERROR(
      CheckSameCopy("configs at " + flag, ReadTextFile(folder / kAdapterConfigFile).value_or(""), peers));
  return CheckSameWeights(flag, folder, peers);
}

}  // namespace

absl::Status CheckSameBuild(Peers& peers) {
  const auto difference = CompareLines(BuildName(), peers);
  if (!difference) return absl::OkStatus();
  return Invalid(
      "all ranks need the same build, but rank 0 runs %s and rank %d runs %s; install one package, or copy "
      "one build, to every host",
      difference->ours, difference->rank, difference->theirs);
}

absl::Status CheckSameSettings(Command command, const Settings& settings, Peers& peers) {
  const auto difference = CompareLines(FlagFileText(command, settings), peers);
  if (!difference) return absl::OkStatus();
  return Invalid("all ranks need the same flags, but rank 0 has '%s' where rank %d has '%s'",
                 difference->ours, difference->rank, difference->theirs);
}

absl::Status CheckSameFiles(Command command, const Settings& settings, Peers& peers) {
  if (peers.size() == 1) return absl::OkStatus();
  const absl::StatusOr<std::vector<ScheduleChoice>> choices = ResolveSchedules(command, settings);
  EP_RETURN_IF_ERROR(peers.Agree(choices.status()));
  for (const ScheduleChoice& choice : *choices) {
    if (choice.given)
      EP_RETURN_IF_ERROR(CheckSameCopy("schedules in " + choice.name, ScheduleCsv(*choice.given), peers));
  }
  if (settings.lora_adapter) EP_RETURN_IF_ERROR(CheckSameAdapter(*settings.lora_adapter, peers));
  return settings.model ? CheckSameModel(settings, peers) : absl::OkStatus();
}

}  // namespace eagerpipe
