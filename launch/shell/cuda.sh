# shellcheck shell=bash
# Adds what a CUDA toolkit lacks, from NVIDIA's wheels, to .deps/include and .deps/lib.
# shellcheck source=launch/shell/python.sh
source "$(dirname "${BASH_SOURCE[0]}")/python.sh"

cudnn_frontend_version=1.23.0
cudnn_version=9.19.0.56
cutlass_version=4.2.0 # its wheel has a fourth number, which is 0
nccl_version=2.28.9

# unpack_wheel REQUIREMENT FOLDER: takes include/ and lib/ from that folder of the wheel.
unpack_wheel() {
  local scratch=$deps/wheel library
  make_venv
  say "unpacking $1 into $deps"
  rm -rf "$scratch"
  # None of the wheel's Python is used, so ask for a version that NVIDIA builds for.
  venv_pip install --no-deps --no-compile --only-binary :all: --python-version 3.12 \
    --target "$scratch" "$1" || die "pip could not fetch $1"
  mkdir -p "$deps/include" "$deps/lib"
  for library in "$scratch/$2"/lib/*.so.*; do
    [[ -e $library ]] || continue
    mv "$library" "$deps/lib"
    library=${library##*/}
    ln -sf "$library" "$deps/lib/${library%.so.*}.so"
  done
  cp -r "$scratch/$2/include/." "$deps/include" # last, as the headers mark it as installed
  rm -r "$scratch"
}

# installed_version HEADER: from its MAJOR, MINOR and PATCH macros.
installed_version() {
  awk '/^#define [A-Z_]+_(MAJOR|MINOR|PATCH)(_VERSION)? / {print $3}' "$deps/include/$1" 2>/dev/null |
    paste -sd .
}

nvcc_finds_header() {
  local found
  found=$(printf '#if __has_include(<%s>)\nfound\n#endif\n' "$1" |
    nvcc -E -x c++ -I "$deps/include" -) || die "nvcc does not work; its message is above"
  grep -qx found <<<"$found"
}

install_cuda_libraries() {
  local major
  major=$(nvcc --version | sed -n 's/.*release \([0-9]*\)\..*/\1/p')
  if ((major < 12)); then
    say "$(command -v nvcc) is from CUDA $major; the GPU back end needs 12.4 or newer"
    return
  fi
  [[ $(installed_version cudnn_frontend_version.h) == "$cudnn_frontend_version" ]] ||
    unpack_wheel "nvidia-cudnn-frontend==$cudnn_frontend_version" .
  [[ $(installed_version cutlass/version.h) == "$cutlass_version" ]] ||
    unpack_wheel "nvidia-cutlass==$cutlass_version.0" cutlass_library/source
  nvcc_finds_header cudnn.h || unpack_wheel "nvidia-cudnn-cu$major==$cudnn_version" nvidia/cudnn
  nvcc_finds_header nccl.h || unpack_wheel "nvidia-nccl-cu$major==$nccl_version" nvidia/nccl
}
