#pragma once

#include <optional>

namespace eagerpipe {

// What mpirun or srun has told this process through its environment.
struct Launcher {
  int rank = 0;
  std::optional<int> size;
  int local_rank = 0, local_size = 1;  // on this host
};

// Nothing if the process was started by hand.
std::optional<Launcher> ReadLauncher();

}  // namespace eagerpipe
