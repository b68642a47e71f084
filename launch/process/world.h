#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "comm/group.h"

namespace eagerpipe {

// Whether mpirun, srun or the like started this process.
bool StartedByLauncher();

// All ranks of the run: MPI's, or this process alone if no launcher started it.
class World {
 public:
  World();
  ~World();

  Group& group() { return *group_; }

  // Fails if the launcher started more ranks than MPI sees, so that each would train alone.
  absl::Status CheckLauncherMatches() const;

  // The one process that prints what all have to say, even if MPI does not join them.
  bool IsFirstProcess() const;

 private:
  std::unique_ptr<Group> group_;
};

}  // namespace eagerpipe
