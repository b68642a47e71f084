#pragma once

#include <cstdint>
#include <filesystem>
#include <fstream>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace eagerpipe {

// Equal bins between `low` and `high`.
struct Histogram {
  double low = 0;
  double high = 0;
  std::vector<double> counts;
};

// Writes what TensorBoard reads. A folder is one of its runs, and has one writer at a time.
class EventFile {
 public:
  // Makes the folder, and a new file in it. Readers drop what its earlier files hold from `first_step` on.
  static absl::StatusOr<EventFile> Create(const std::filesystem::path& folder, int64_t first_step);

  // The format keeps `value` in FP32.
  void AddScalar(const std::string& tag, int64_t step, double value);
  void AddHistogram(const std::string& tag, int64_t step, const Histogram& histogram);

  // Reports any write that has failed since Create.
  absl::Status Flush();

 private:
  std::filesystem::path path_;
  std::ofstream file_;
};

// The bytes of one record of such a file.
std::string ScalarRecord(double wall_time_s, const std::string& tag, int64_t step, double value);
std::string VersionRecord(double wall_time_s);

}  // namespace eagerpipe
