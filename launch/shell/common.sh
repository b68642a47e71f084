# shellcheck shell=bash
# Sourced by every script in launch/: strict mode, messages, and paths to what setup installed.
set -euo pipefail

repository=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
deps=$repository/.deps
# An installed copy may be read-only, and is shared between users.
[[ -e $repository/CMakeLists.txt ]] || deps=${XDG_CACHE_HOME:-${HOME:-}/.cache}/eagerpipe
unpacked=$deps/root # Debian packages, for a user who cannot install them
unpacked_libraries=$unpacked/usr/lib/$(uname -m)-linux-gnu

say() { echo "${0##*/}: $*" >&2; }
die() { say "$@" && exit 1; }
have() { command -v "$1" >/dev/null; }

# prepend VARIABLE FOLDER: puts FOLDER, if it exists, at the front of a search path.
prepend() {
  [[ ! -d $2 || :${!1:-}: == *":$2:"* ]] || export "$1=$2${!1:+:${!1}}"
}

use_local_dependencies() {
  prepend PATH "$unpacked/usr/bin"
  prepend LD_LIBRARY_PATH "$unpacked_libraries"
  prepend PKG_CONFIG_PATH "$unpacked_libraries/pkgconfig"
  prepend PKG_CONFIG_PATH "$unpacked/usr/share/pkgconfig"
  have nvcc || prepend PATH /usr/local/cuda/bin
}

use_local_dependencies
