#include "runtime/checkpoint/shared_folder.h"

#include <random>

#include "runtime/base/files.h"
#include "runtime/base/status.h"

namespace eagerpipe {

std::string NewSharedName(Peers& peers) {
  std::random_device random;
  return peers.Gather(absl::StrFormat("%08x%08x", random(), random()), "while starting")[0];
}

absl::Status CheckSharedFolder(const std::filesystem::path& path, Peers& peers) {
  const std::filesystem::path probes = path / ".probe";
  const std::string name = NewSharedName(peers);
  const auto probe_of = [&](int rank) { return probes / absl::StrCat(name, "-", rank); };
  absl::Status status = MakeFolder(probes);
  if (status.ok()) status = WriteDurably(probe_of(peers.rank()), name);
  status = peers.Agree(status);
  // What rank 0 sees of the others is what counts: it finishes the folders that they write into.
  for (int rank = 1; status.ok() && peers.rank() == 0 && rank < peers.size(); ++rank) {
    if (std::error_code ignored; std::filesystem::exists(probe_of(rank), ignored)) continue;
    status = Invalid("rank %d wrote a file to %s that cannot be seen from here", rank, path.string());
  }
  status = peers.Agree(status);
  if (peers.rank() == 0 || !status.ok()) RemoveAll(probes).IgnoreError();  // what stays does no harm
  if (status.ok()) return status;
  return Invalid("%s; give a folder that all ranks share and can write to", status.message());
}

}  // namespace eagerpipe
