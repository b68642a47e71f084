#include "launch/process/version.h"

#include <cblas.h>
#include <dlfcn.h>
#include <link.h>
#include <xxhash.h>

#include <cstring>
#include <nlohmann/json.hpp>
#include <span>

#include "absl/strings/escaping.h"
#include "absl/strings/str_format.h"
#include "comm/mpi_group.h"
#include "kernels/device/tensor.h"

namespace eagerpipe {
namespace {

// From the notes that the loader has mapped, of the file that holds this function.
std::string LinkersBuildId() {
  Dl_info file{};
  link_map* loaded = nullptr;
  if (dladdr1(reinterpret_cast<void*>(&LinkersBuildId), &file, reinterpret_cast<void**>(&loaded),
              RTLD_DL_LINKMAP) == 0) {
    return "unknown";
  }
  const char* start = static_cast<const char*>(file.dli_fbase);
  const auto* header = reinterpret_cast<const ElfW(Ehdr)*>(start);
  const char* base = start - (reinterpret_cast<uintptr_t>(start) - loaded->l_addr);
  for (const auto& segment :
       std::span(reinterpret_cast<const ElfW(Phdr)*>(start + header->e_phoff), header->e_phnum)) {
    if (segment.p_type != PT_NOTE) continue;
    for (const char *at = base + segment.p_vaddr, *end = at + segment.p_memsz; at < end;) {
      const auto* note = reinterpret_cast<const ElfW(Nhdr)*>(at);
      const char *name = at + sizeof(*note), *value = name + RoundUp(note->n_namesz, 4);
      if (note->n_type == NT_GNU_BUILD_ID && std::strcmp(name, "GNU") == 0)
        return absl::BytesToHexString({value, note->n_descsz});
      at = value + RoundUp(note->n_descsz, 4);
    }
  }
  return "unknown";
}

}  // namespace

std::string BuildName() { return "eagerpipe " EAGERPIPE_VERSION " (build " + LinkersBuildId() + ")"; }

std::string VersionText() {
  const unsigned xxhash = XXH_versionNumber();
  return absl::StrFormat(
      "%s\nCPU back end: %s\n%sMPI: %s\nLibraries: Abseil %s, glog %s, nlohmann-json %d.%d.%d, xxHash "
      "%d.%d.%d\nCompiler: %s\n",
      BuildName(), openblas_get_config(), GpuVersionText(), MpiVersion(), EAGERPIPE_ABSEIL_VERSION,
      EAGERPIPE_GLOG_VERSION, NLOHMANN_JSON_VERSION_MAJOR, NLOHMANN_JSON_VERSION_MINOR,
      NLOHMANN_JSON_VERSION_PATCH, xxhash / 10000, xxhash / 100 % 100, xxhash % 100, EAGERPIPE_COMPILER);
}

}  // namespace eagerpipe
