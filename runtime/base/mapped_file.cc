#include "runtime/base/mapped_file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>
#include <xxhash.h>

#include <algorithm>

#include "absl/cleanup/cleanup.h"
#include "runtime/base/json_file.h"
#include "runtime/base/status.h"

namespace eagerpipe {

absl::StatusOr<MappedFile> MappedFile::Open(const std::filesystem::path& path) {
  const int descriptor = open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (descriptor < 0) return CannotRead(path);
  const absl::Cleanup closer = [descriptor] { close(descriptor); };
  struct stat status{};
  if (fstat(descriptor, &status) != 0) return CannotRead(path);
  if (!S_ISREG(status.st_mode)) return Invalid("cannot read %s: it is not a regular file", path.string());

  MappedFile file;
  file.size_ = status.st_size;
  if (file.size_ == 0) return file;
  void* data = mmap(nullptr, file.size_, PROT_READ, MAP_SHARED, descriptor, 0);
  if (data == MAP_FAILED) return CannotRead(path);
  file.data_.reset(static_cast<std::byte*>(data),
                   [size = file.size_](std::byte* mapped) { munmap(mapped, size); });
  file.end_hash_ = file.HashEnd();
  return file;
}

uint64_t MappedFile::HashEnd() const {
  const Bytes end = bytes().last(std::min<size_t>(size_, 4096));
  return end.empty() ? 0 : XXH3_64bits(end.data(), end.size());
}

}  // namespace eagerpipe
