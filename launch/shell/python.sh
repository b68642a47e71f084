# shellcheck shell=bash
# The Python environment in .deps/venv, with the versions pinned in launch/requirements.
# shellcheck source=launch/shell/apt.sh
source "$(dirname "${BASH_SOURCE[0]}")/apt.sh"

venv=$deps/venv

need_python() {
  need_program python3
  python3 -c 'import ensurepip' 2>/dev/null || need_package python3-venv
}

venv_pip() { "$venv/bin/python" -m pip --quiet --disable-pip-version-check "$@"; }

make_venv() {
  "$venv/bin/python" -c 'import pip' 2>/dev/null && return
  need_python
  install_missing_packages
  python3 -c 'import sys; sys.exit(sys.version_info < (3, 10))' ||
    die "Python 3.10 or newer is needed, and python3 is $(python3 --version)"
  say "making a Python environment in $venv"
  if python3 -c 'import ensurepip' 2>/dev/null; then
    python3 -m venv --clear "$venv"
  else # python3-venv is only unpacked: its pip installs itself
    local wheels=("$unpacked"/usr/share/python-wheels/pip-*.whl /usr/share/python-wheels/pip-*.whl)
    [[ -e ${wheels[0]} ]] || wheels=("${wheels[-1]}")
    python3 -m venv --clear --without-pip "$venv"
    "$venv/bin/python" "${wheels[0]}/pip" install --quiet --no-index "${wheels[0]}"
  fi
}

# install_python_packages NAME: installs launch/requirements/NAME.txt, unless that was done before.
install_python_packages() {
  local requirements=$repository/launch/requirements/$1.txt installed=$venv/installed-$1.txt
  make_venv
  [[ -e $installed && $(<"$installed") == "$(<"$requirements")" ]] && return
  say "installing the packages of $requirements into $venv"
  venv_pip install --requirement "$requirements" || die "pip could not install $requirements"
  cat "$requirements" >"$installed"
}
