# shellcheck shell=bash
# Sourced by the scripts that run tests.
# shellcheck source=launch/shell/python.sh
source "$(dirname "${BASH_SOURCE[0]}")/../launch/shell/python.sh"

cd "$repository" || exit
results=$repository/build/results # JUnit files, which tests/check_skips.py reads

# run_pytest NAME MARKERS
run_pytest() {
  local workers=2
  if have nvidia-smi; then workers=0; fi # a fault on a GPU should have one possible cause
  "$venv/bin/python" -B -m pytest -n "$workers" --dist loadfile --no-loadscope-reorder -m "$2" \
    -o "cache_dir=$deps/cache/pytest" --junitxml "$results/$1.xml" tests/cli
}

# run_gtest NAME PROGRAM FILTER: without address randomisation, which the sanitizers of g++ 12 cannot
# always live with.
run_gtest() {
  setarch -R "$2" --gtest_brief=1 --gtest_output="xml:$results/$1.xml" --gtest_filter="$3"
}

has_emulator() { [[ -x build/tests/emulated_test ]]; }
