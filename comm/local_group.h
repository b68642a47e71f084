#pragma once

#include <memory>
#include <vector>

#include "comm/group.h"

namespace eagerpipe {

// Ranks inside one process, each for a thread of its own: one for a run without MPI, several for tests.
// Nothing is buffered: a send finishes only once its receive is posted.
std::vector<std::unique_ptr<Group>> CreateLocalGroups(int size);

}  // namespace eagerpipe
