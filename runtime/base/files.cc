#include "runtime/base/files.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <fstream>
#include <set>
#include <thread>

#include "absl/cleanup/cleanup.h"
#include "runtime/base/status.h"

namespace eagerpipe {
namespace {

std::error_code LastError() { return {errno, std::generic_category()}; }

absl::Status FileStatus(const char* action, const std::filesystem::path& path, std::error_code error) {
  return error ? Invalid("cannot %s %s: %s", action, path.string(), error.message()) : absl::OkStatus();
}

}  // namespace

absl::StatusOr<OutputFile> OutputFile::Open(const std::filesystem::path& path) {
  const int descriptor = open(path.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, 0666);
  if (descriptor < 0) return FileStatus("write", path, LastError());
  OutputFile file;
  file.path_ = path;
  file.descriptor_.reset(new int(descriptor), [](const int* opened) {
    close(*opened);
    delete opened;
  });
  return file;
}

absl::Status OutputFile::WriteAt(int64_t offset, Bytes bytes) {
  constexpr size_t kChunkBytes = 16 << 20;
  while (!bytes.empty()) {
    const ssize_t count = pwrite(*descriptor_, bytes.data(), std::min(bytes.size(), kChunkBytes), offset);
    if (count < 0) return FileStatus("write", path_, LastError());
    // A hint that lets the disk start now, not at `Sync`.
    sync_file_range(*descriptor_, offset, count, SYNC_FILE_RANGE_WRITE);
    offset += count;
    bytes = bytes.subspan(count);
  }
  return absl::OkStatus();
}

absl::Status OutputFile::Sync() {
  return fsync(*descriptor_) == 0 ? absl::OkStatus() : FileStatus("write", path_, LastError());
}

// Some cluster file systems have no locks, and give another error.
bool OutputFile::TryLock() {
  if (flock(*descriptor_, LOCK_EX | LOCK_NB) != 0) return errno != EWOULDBLOCK;
  struct stat file{};
  return fstat(*descriptor_, &file) == 0 && file.st_nlink > 0;
}

absl::Status WriteDurably(const std::filesystem::path& path, const std::string& text) {
  EP_ASSIGN_OR_RETURN(OutputFile file, OutputFile::Open(path));
  EP_RETURN_IF_ERROR(file.WriteAt(0, BytesOf(text)));
  return file.Sync();
}

absl::Status WriteAllDurably(const std::filesystem::path& folder,
                             const std::map<std::string, std::string>& texts) {
  std::set<std::filesystem::path> folders;
  for (const auto& [name, text] : texts) {
    EP_RETURN_IF_ERROR(MakeFolder(*folders.insert((folder / name).parent_path()).first));
    EP_RETURN_IF_ERROR(WriteDurably(folder / name, text));
  }
  for (const std::filesystem::path& written : folders) EP_RETURN_IF_ERROR(SyncPath(written));
  return absl::OkStatus();
}

absl::StatusOr<std::optional<OutputFile>> LockFile(const std::filesystem::path& path, Seconds patience) {
  constexpr Seconds kPause(0.05);
  for (Seconds waited(0);; waited += kPause) {
    EP_ASSIGN_OR_RETURN(OutputFile file, OutputFile::Open(path));
    if (file.TryLock()) return file;
    if (waited >= patience) return std::nullopt;
    std::this_thread::sleep_for(kPause);
  }
}

absl::Status SyncPath(const std::filesystem::path& path) {
  const int descriptor = open(path.c_str(), O_RDONLY | O_CLOEXEC);
  if (descriptor < 0) return FileStatus("open", path, LastError());
  const absl::Cleanup closer = [descriptor] { close(descriptor); };
  // EINVAL: this file system has nothing to flush for a folder.
  return fsync(descriptor) == 0 || errno == EINVAL ? absl::OkStatus()
                                                   : FileStatus("write", path, LastError());
}

absl::Status RenameDurably(const std::filesystem::path& from, const std::filesystem::path& to) {
  std::error_code error;
  std::filesystem::rename(from, to, error);
  EP_RETURN_IF_ERROR(FileStatus("rename", from, error));
  return SyncPath(to.parent_path());
}

absl::Status MakeFolder(const std::filesystem::path& path) {
  std::error_code error;
  std::filesystem::create_directories(path, error);
  return FileStatus("make", path, error);
}

absl::Status RemoveAll(const std::filesystem::path& path) {
  std::error_code error;
  std::filesystem::remove_all(path, error);
  return FileStatus("remove", path, error);
}

absl::StatusOr<std::vector<std::string>> ListFolder(const std::filesystem::path& path) {
  std::vector<std::string> names;
  std::error_code error;
  for (std::filesystem::directory_iterator entry(path, error), end; entry != end; entry.increment(error)) {
    names.push_back(entry->path().filename());
  }
  if (error != std::errc::no_such_file_or_directory) EP_RETURN_IF_ERROR(FileStatus("read", path, error));
  std::ranges::sort(names);
  return names;
}

std::filesystem::path CanonicalPath(const std::filesystem::path& path) {
  std::error_code ignored;
  return std::filesystem::weakly_canonical(std::filesystem::absolute(path, ignored), ignored) / "";
}

bool PathExists(const std::string& path) {
  std::error_code ignored;
  return std::filesystem::exists(path, ignored);
}

absl::Status CannotWriteOutput(const std::filesystem::path& path, const std::string& cause) {
  return Invalid("cannot write %s: %s; choose another --output-dir", path.string(), cause);
}

absl::Status WriteWhole(const std::filesystem::path& path,
                        const std::function<absl::Status(std::ostream&)>& write) {
  const std::filesystem::path partial = path.string() + ".partial";
  std::ofstream file(partial, std::ios::binary);
  absl::Status status = file ? absl::OkStatus() : CannotWriteOutput(path, std::strerror(errno));
  status.Update(write(file));  // whatever the file's state, since other ranks may be sending to it
  if (file.close(); !file) status.Update(CannotWriteOutput(path, std::strerror(errno)));
  std::error_code error;
  if (status.ok()) std::filesystem::rename(partial, path, error);
  if (error) status = CannotWriteOutput(path, error.message());
  if (!status.ok()) std::filesystem::remove(partial, error);
  return status;
}

}  // namespace eagerpipe
