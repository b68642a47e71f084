#pragma once

#include <mpi.h>

#include <memory>

#include "comm/group.h"

namespace eagerpipe {

// Collective. Works on its own duplicate of `communicator`, and must be destroyed before MPI_Finalize.
std::unique_ptr<Group> CreateMpiGroup(MPI_Comm communicator);

}  // namespace eagerpipe
