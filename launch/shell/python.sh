# shellcheck shell=bash
# The Python environment in .deps/venv, and the versions pinned in it.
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

# install_python_packages REQUIREMENT...: installs those that this script has not installed before.
install_python_packages() {
  local requirement missing=() installed=$venv/installed.txt
  make_venv
  for requirement; do
    grep -qsxF "$requirement" "$installed" || missing+=("$requirement")
  done
  ((${#missing[@]})) || return 0
  say "installing ${missing[*]} into $venv"
  venv_pip install "${missing[@]}" || die "pip could not install ${missing[*]}"
  printf '%s\n' "${missing[@]}" >>"$installed"
}

install_tokenizer_packages() {
  install_python_packages tokenizers==0.23.3 huggingface_hub==2.9.0 tqdm==4.70.2 jinja2==3.1.6 \
    xxhash==4.1.0
}
