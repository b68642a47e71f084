#include "runtime/data/mapped_file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>

#include "absl/cleanup/cleanup.h"
#include "kernels/device/status.h"

namespace eagerpipe {

absl::StatusOr<MappedFile> MappedFile::Open(const std::filesystem::path& path) {
  const auto failure = [&] { return Invalid("cannot read %s: %s", path.string(), std::strerror(errno)); };
  const int descriptor = open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (descriptor < 0) return failure();
  const absl::Cleanup closer = [descriptor] { close(descriptor); };
  struct stat status{};
  if (fstat(descriptor, &status) != 0) return failure();
  if (!S_ISREG(status.st_mode)) return Invalid("cannot read %s: it is not a regular file", path.string());

  MappedFile file;
  file.size_ = status.st_size;
  if (file.size_ == 0) return file;
  void* data = mmap(nullptr, file.size_, PROT_READ, MAP_SHARED, descriptor, 0);
  if (data == MAP_FAILED) return failure();
  file.data_.reset(static_cast<std::byte*>(data),
                   [size = file.size_](std::byte* mapped) { munmap(mapped, size); });
  return file;
}

}  // namespace eagerpipe
