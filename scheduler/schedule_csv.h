#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "scheduler/schedule.h"

// PyTorch's format: a row for each rank, and a job such as 2F0 in each cell. Slices, as in 2F0.3, are
// our addition.
namespace eagerpipe {

// Empty cells and rows are skipped, and so are PyTorch's communication cells, since transfers are derived.
// Cells may be parted by commas, semicolons or tabs, and case is ignored. It does not check coverage.
absl::StatusOr<Schedule> ParseScheduleCsv(absl::string_view text);

std::string ScheduleCsv(const Schedule& schedule);

// `status` followed by the schedule's grid, with the jobs that it names marked.
absl::Status WithGrid(const absl::Status& status, const Schedule& schedule);

}  // namespace eagerpipe
