#include "launch/process/world.h"

#include <mpi.h>

#include "comm/launcher.h"
#include "comm/local_group.h"
#include "comm/mpi_group.h"
#include "runtime/base/status.h"
#include "runtime/engine/cluster.h"

namespace eagerpipe {

bool StartedByLauncher() { return ReadLauncher().has_value(); }

World::World() {
  if (!StartedByLauncher()) {
    group_ = std::move(CreateLocalGroups(1)[0]);
    return;
  }
  AskForHardwareQueues();
  int provided = 0;
  MPI_Init_thread(nullptr, nullptr, MPI_THREAD_FUNNELED, &provided);
  group_ = CreateMpiGroup(MPI_COMM_WORLD);
}

World::~World() {
  group_.reset();
  if (StartedByLauncher()) MPI_Finalize();
}

absl::Status World::CheckLauncherMatches() const {
  const int started = ReadLauncher().value_or(Launcher()).size.value_or(group_->size());
  if (started == group_->size()) return absl::OkStatus();
  return Invalid(
      "the launcher started %d ranks, but MPI sees %d: they belong to different MPIs. Start eagerpipe with "
      "the mpirun of %s, give srun the --mpi that suits it (srun --mpi=list), or rebuild eagerpipe against "
      "the launcher's MPI",
      started, group_->size(), MpiVersion());
}

bool World::IsFirstProcess() const {
  return group_->rank() == 0 && ReadLauncher().value_or(Launcher()).rank == 0;
}

}  // namespace eagerpipe
