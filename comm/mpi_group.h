#pragma once

#include <mpi.h>

#include <memory>
#include <string>

#include "comm/group.h"

namespace eagerpipe {

// Between MPI_Init and MPI_Finalize.
bool MpiIsRunning();

// As in "Open MPI v4.1.4". MPI need not be running.
std::string MpiVersion();

// Collective. Works on a communicator of its own, with the ranks of `communicator` numbered host by host.
// Hosts, and the ranks of a host, keep their order, so rank 0 stays rank 0.
std::unique_ptr<Group> CreateMpiGroup(MPI_Comm communicator);

}  // namespace eagerpipe
