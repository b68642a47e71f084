#include "runtime/report/output_folder.h"

#include <array>
#include <cerrno>
#include <cstring>
#include <nlohmann/json.hpp>
#include <set>

#include "absl/time/clock.h"
#include "absl/time/time.h"
#include "runtime/base/files.h"
#include "runtime/base/json_file.h"
#include "runtime/base/status.h"
#include "runtime/report/trace_file.h"

namespace eagerpipe {
namespace {

constexpr const char *kOwnerFile = "run.id", *kUndoneFile = "undone.jsonl";
constexpr std::array kRecordFiles = {kMetricsFile, kUndoneFile,  "summary.json", "bench.json",
                                     "check.json", "costs.json", "run.flags",    "monitor",
                                     kTraceFile,   kProfileFile, kReportFile,    kOwnerFile};

bool HoldsRecordsOf(const std::filesystem::path& folder, const std::string& run) {
  const absl::StatusOr<std::string> owner = ReadTextFile(folder / kOwnerFile);
  return !run.empty() && owner.ok() && *owner == run;
}

bool IsMetricsLineUpTo(const std::string& line, int64_t step) {
  const auto json = nlohmann::json::parse(line, nullptr, /*allow_exceptions=*/false);
  return json.is_object() && json.contains("step") && json["step"] <= step;
}

// Makes the first of stem, stem-2, stem-3 and so on that does not exist.
absl::StatusOr<std::filesystem::path> CreateNewFolder(const std::filesystem::path& stem) {
  for (int attempt = 1;; ++attempt) {
    const std::filesystem::path path =
        attempt == 1 ? stem.string() : absl::StrCat(stem.string(), "-", attempt);
    std::error_code error;
    if (std::filesystem::create_directories(path, error)) return path;
    if (error) return CannotWriteOutput(path, error.message());
  }
}

}  // namespace

absl::StatusOr<OutputLock> LockOutputFolder(const std::filesystem::path& path, Seconds patience) {
  std::error_code error;
  std::filesystem::create_directories(path, error);
  if (error) return CannotWriteOutput(path, error.message());
  const std::filesystem::path name = std::filesystem::absolute(path, error) / ".records.lock";
  const absl::StatusOr<std::optional<OutputFile>> lock = LockFile(name, patience);
  if (lock.ok() && *lock) {
    return OutputLock(new OutputFile(**lock), [name](const OutputFile* held) {
      RemoveAll(name).IgnoreError();
      delete held;
    });
  }
  return Invalid("%s; choose another --output-dir",
                 lock.ok() ? "another run is writing to " + path.string() : lock.status().message());
}

bool HoldsTrainingRecords(const std::filesystem::path& path) {
  return PathExists(path / kMetricsFile) || PathExists(path / kOwnerFile);
}

absl::StatusOr<OutputFolder> OutputFolder::Create(const std::optional<std::string>& path,
                                                  const Lineage& lineage) {
  OutputFolder folder;
  folder.path_ = path.value_or(lineage.records);
  if (!path && !HoldsRecordsOf(lineage.records, lineage.run)) {
    const std::string now = absl::FormatTime("%Y%m%d-%H%M%S", absl::Now(), absl::LocalTimeZone());
    EP_ASSIGN_OR_RETURN(folder.path_, CreateNewFolder("runs/" + now));
  }
  std::error_code error;
  std::filesystem::create_directories(folder.path_, error);
  if (error) return CannotWriteOutput(folder.path_, error.message());
  EP_RETURN_IF_ERROR(folder.TakeOver(lineage));
  return folder;
}

absl::Status OutputFolder::TakeOver(const Lineage& lineage) {
  if (HoldsRecordsOf(path_, lineage.run)) return CutMetricsAfter(lineage.step, /*keep_rest=*/true);
  const bool is_parents = HoldsRecordsOf(path_, lineage.parent);
  EP_RETURN_IF_ERROR(MoveEarlierRunAside());
  if (std::error_code ignored;
      is_parents && std::filesystem::copy_file(*earlier_run_ / kMetricsFile, path_ / kMetricsFile, ignored)) {
    EP_RETURN_IF_ERROR(CutMetricsAfter(lineage.step, /*keep_rest=*/false));
  }
  return lineage.run.empty() ? absl::OkStatus() : Write(kOwnerFile, lineage.run);
}

absl::Status OutputFolder::CutMetricsAfter(int64_t step, bool keep_rest) {
  std::ifstream metrics(path_ / kMetricsFile, std::ios::binary);
  if (!metrics) return absl::OkStatus();
  size_t kept = 0;
  std::string line;
  while (std::getline(metrics, line) && !metrics.eof() && IsMetricsLineUpTo(line, step))
    kept += line.size() + 1;
  if (metrics && keep_rest) {
    std::ofstream undone(path_ / kUndoneFile, std::ios::app);
    do undone << line << '\n';
    while (std::getline(metrics, line));
    if (!undone.flush()) return CannotWriteOutput(path_ / kUndoneFile, std::strerror(errno));
  }
  std::error_code error;
  std::filesystem::resize_file(path_ / kMetricsFile, kept, error);
  return error ? CannotWriteOutput(path_ / kMetricsFile, error.message()) : absl::OkStatus();
}

absl::Status OutputFolder::MoveEarlierRunAside() {
  std::error_code error;
  std::vector<std::string> names;
  for (const auto& entry : std::filesystem::directory_iterator(path_, error)) {
    if (const std::string name = entry.path().filename(); name.starts_with("events.out.tfevents."))
      names.push_back(name);
  }
  names.insert(names.end(), kRecordFiles.begin(), kRecordFiles.end());
  for (const std::string& name : names) {
    if (!std::filesystem::exists(path_ / name, error)) continue;
    if (!earlier_run_) {
      EP_ASSIGN_OR_RETURN(earlier_run_, CreateNewFolder(path_ / "earlier"));
    }
    std::filesystem::rename(path_ / name, *earlier_run_ / name, error);
    if (error) return CannotWriteOutput(*earlier_run_ / name, error.message());
  }
  return absl::OkStatus();
}

absl::Status OutputFolder::Write(const std::string& name, const std::string& text) const {
  std::ofstream file(path_ / name, std::ios::binary);
  if (!(file << text).flush()) return CannotWriteOutput(path_ / name, std::strerror(errno));
  return absl::OkStatus();
}

absl::Status OutputFolder::AppendMetrics(const nlohmann::ordered_json& line) {
  if (!metrics_.is_open()) metrics_.open(path_ / kMetricsFile, std::ios::app);
  if (!(metrics_ << JsonText(line, -1)).flush())
    return CannotWriteOutput(path_ / kMetricsFile, std::strerror(errno));
  return absl::OkStatus();
}

std::vector<std::string> NamesOfRuns(const std::vector<std::filesystem::path>& folders) {
  std::vector<std::string> names;
  for (const std::filesystem::path& folder : folders) {
    std::error_code ignored;
    names.push_back(std::filesystem::weakly_canonical(folder, ignored).filename());
  }
  if (std::set(names.begin(), names.end()).size() == names.size()) return names;
  return {folders.begin(), folders.end()};
}

}  // namespace eagerpipe
