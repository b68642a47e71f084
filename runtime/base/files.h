#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <iosfwd>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "runtime/base/mapped_file.h"
#include "runtime/base/stopwatch.h"

// Files and folders. What is written "durably" survives a crash of the machine. Errors name the path and the
// cause.
namespace eagerpipe {

class OutputFile {
 public:
  // Makes the file if it is missing, and keeps what it holds.
  static absl::StatusOr<OutputFile> Open(const std::filesystem::path& path);

  absl::Status WriteAt(int64_t offset, Bytes bytes);

  // Returns once all that was written is on the disk.
  absl::Status Sync();

  // False if another process has the lock, or has removed the file. It lasts until this is destroyed or the
  // process ends.
  bool TryLock();

 private:
  std::filesystem::path path_;
  std::shared_ptr<int> descriptor_;
};

inline Bytes BytesOf(const std::string& text) { return std::as_bytes(std::span(text)); }

// `path` is new.
absl::Status WriteDurably(const std::filesystem::path& path, const std::string& text);

// By their path inside `folder`, which is made with its subfolders.
absl::Status WriteAllDurably(const std::filesystem::path& folder,
                             const std::map<std::string, std::string>& texts);

// Holds the lock on `path` while it lives. Waits up to `patience` for another run's ranks to end, and then
// gives nothing.
absl::StatusOr<std::optional<OutputFile>> LockFile(const std::filesystem::path& path, Seconds patience);

// Of a file's bytes, or a folder's list of names.
absl::Status SyncPath(const std::filesystem::path& path);

absl::Status RenameDurably(const std::filesystem::path& from, const std::filesystem::path& to);
absl::Status MakeFolder(const std::filesystem::path& path);
absl::Status RemoveAll(const std::filesystem::path& path);

// The names in a folder, sorted; none if it is missing.
absl::StatusOr<std::vector<std::string>> ListFolder(const std::filesystem::path& path);

bool PathExists(const std::string& path);

// Absolute, without links, and with a separator at its end, so that two names of one folder are equal.
std::filesystem::path CanonicalPath(const std::filesystem::path& path);

// The error for a file of a run's output folder that cannot be written.
absl::Status CannotWriteOutput(const std::filesystem::path& path, const std::string& cause);

// Replaces such a file with what `write` gives, or on any error leaves it as it was.
absl::Status WriteWhole(const std::filesystem::path& path,
                        const std::function<absl::Status(std::ostream&)>& write);

}  // namespace eagerpipe
