#include "runtime/monitor/line_files.h"

#include <cerrno>
#include <cstring>
#include <fstream>

#include "runtime/base/status.h"

namespace eagerpipe::monitor {
namespace {

absl::Status WriteFailure(const std::filesystem::path& path, const std::string& cause) {
  return Invalid("--monitor cannot write %s: %s; make room, or choose another --output-dir", path.string(),
                 cause);
}

}  // namespace

absl::Status WriteText(const std::filesystem::path& path, const std::string& text, std::ios::openmode mode) {
  std::error_code error;
  std::filesystem::create_directories(path.parent_path(), error);
  if (error) return WriteFailure(path, error.message());
  std::ofstream file(path, mode | std::ios::binary);
  return (file << text).flush() ? absl::OkStatus() : WriteFailure(path, std::strerror(errno));
}

std::string FirstLineOf(const std::filesystem::path& path) {
  std::string line;
  std::getline(std::ifstream(path, std::ios::binary), line);
  return line;
}

absl::Status CutLines(const std::filesystem::path& path, bool has_header,
                      const std::function<bool(const std::string& line)>& keeps) {
  std::ifstream file(path, std::ios::binary);
  if (!file) return absl::OkStatus();
  std::string header, line, rest;
  if (has_header && std::getline(file, header)) header += '\n';
  size_t kept = 0;
  while (std::getline(file, line) && !file.eof() && keeps(line)) kept += line.size() + 1;
  if (!file && kept > 0) return absl::OkStatus();
  for (; file && !file.eof(); std::getline(file, line)) rest += line + '\n';  // a torn last line is dropped

  const std::filesystem::path undone = path.parent_path() / "undone" / path.filename();
  if (!rest.empty())
    EP_RETURN_IF_ERROR(WriteText(undone, FirstLineOf(undone) + '\n' == header ? rest : header + rest));
  std::error_code error;
  if (kept > 0) {
    std::filesystem::resize_file(path, header.size() + kept, error);
  } else {
    std::filesystem::remove(path, error);
  }
  return error ? WriteFailure(path, error.message()) : absl::OkStatus();
}

}  // namespace eagerpipe::monitor
