#include "launch/world.h"

#include <mpi.h>

#include <array>
#include <cstdlib>
#include <initializer_list>
#include <optional>

#include "absl/strings/str_split.h"
#include "comm/local_group.h"
#include "comm/mpi_group.h"
#include "kernels/device/status.h"

namespace eagerpipe {
namespace {

std::optional<int> FirstSetVariable(std::initializer_list<const char*> names) {
  for (const char* name : names) {
    if (const char* value = std::getenv(name)) return static_cast<int>(std::strtol(value, nullptr, 10));
  }
  return std::nullopt;
}

std::optional<int> LauncherSize() {
  return FirstSetVariable(
      {"OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "MV2_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS"});
}

std::optional<int> LauncherRank() {
  return FirstSetVariable({"OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK", "MV2_COMM_WORLD_RANK"});
}

}  // namespace

bool StartedByLauncher() { return LauncherRank() || LauncherSize().value_or(1) > 1; }

World::World() {
  if (!StartedByLauncher()) {
    group_ = std::move(CreateLocalGroups(1)[0]);
    return;
  }
  int provided = 0;
  MPI_Init_thread(nullptr, nullptr, MPI_THREAD_FUNNELED, &provided);
  group_ = CreateMpiGroup(MPI_COMM_WORLD);
}

World::~World() {
  group_.reset();
  if (StartedByLauncher()) MPI_Finalize();
}

absl::Status World::CheckLauncherMatches() const {
  const int started = LauncherSize().value_or(group_->size());
  if (started == group_->size()) return absl::OkStatus();
  std::array<char, MPI_MAX_LIBRARY_VERSION_STRING> version{};
  int length = 0;
  MPI_Get_library_version(version.data(), &length);
  return Invalid(
      "the launcher started %d ranks, but MPI sees %d: they belong to different MPIs. Start eagerpipe with "
      "the "
      "mpirun of %s, or rebuild it against the launcher's MPI",
      started, group_->size(), *absl::StrSplit(version.data(), absl::ByAnyChar(",\n")).begin());
}

bool World::IsFirstProcess() const { return group_->rank() == 0 && LauncherRank().value_or(0) == 0; }

}  // namespace eagerpipe
