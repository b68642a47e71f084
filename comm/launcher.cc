#include "comm/launcher.h"

#include <algorithm>
#include <cstdlib>
#include <initializer_list>

namespace eagerpipe {
namespace {

std::optional<int> FirstSetVariable(std::initializer_list<const char*> names) {
  for (const char* name : names) {
    if (const char* value = std::getenv(name))
      return static_cast<int>(std::max(0L, std::strtol(value, nullptr, 10)));
  }
  return std::nullopt;
}

}  // namespace

// Slurm's variables come last: under an mpirun inside a job they describe its daemons. A batch script and an
// interactive shell have some of them too, so they count only in a step of several tasks.
std::optional<Launcher> ReadLauncher() {
  const std::optional<int> rank =
      FirstSetVariable({"OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK", "MV2_COMM_WORLD_RANK"});
  const std::optional<int> size =
      FirstSetVariable({"OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "MV2_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS"});
  if (!rank && size.value_or(1) == 1) return std::nullopt;
  return Launcher{.rank = rank.value_or(FirstSetVariable({"SLURM_PROCID"}).value_or(0)),
                  .size = size,
                  .local_rank = FirstSetVariable({"OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID",
                                                  "MV2_COMM_WORLD_LOCAL_RANK", "SLURM_LOCALID"})
                                    .value_or(0),
                  .local_size = FirstSetVariable({"OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS",
                                                  "MV2_COMM_WORLD_LOCAL_SIZE"})
                                    .value_or(1)};
}

}  // namespace eagerpipe
