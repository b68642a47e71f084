# shellcheck shell=bash
# Gets Debian packages: installs them with privileges, and unpacks them under .deps without.
# shellcheck source=launch/shell/common.sh
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

# These work only where the package manager puts them.
system_only_packages=" g++ python3 openmpi-bin libopenmpi-dev libmpich-dev "
missing_packages=()

have_package() {
  [[ -e $unpacked/.packages/$1 ]] ||
    dpkg-query --show --showformat '${db:Status-Status}\n' "$1" 2>/dev/null | grep -qx installed
}

# need_package PACKAGE...: notes those that are missing, for install_missing_packages.
need_package() {
  local package
  for package; do have_package "$package" || missing_packages+=("$package"); done
}

# need_program PROGRAM [PACKAGE]: any copy on the PATH will do.
need_program() { have "$1" || missing_packages+=("${2:-$1}"); }

can_be_root() {
  ((EUID == 0)) || { have sudo && { sudo -n true 2>/dev/null || { [[ -t 0 ]] && sudo -v; }; }; }
}

system_apt_get() {
  local command=(env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=300 "$@")
  if ((EUID == 0)); then "${command[@]}"; else sudo "${command[@]}"; fi
}

private_apt_get() {
  mkdir -p "$deps/apt/lists/partial" "$deps/apt/cache/archives/partial"
  apt-get -q -o "Dir::State::Lists=$deps/apt/lists" -o "Dir::Cache=$deps/apt/cache" \
    -o Debug::NoLocking=true "$@"
}

# update_lists APT_GET, once a run. A dead source must not stop us if the others have the packages.
update_lists() {
  [[ -v lists_updated ]] || "$1" update >/dev/null || say "some package lists are out of date"
  lists_updated=true
}

# Whether this user can install the package system-wide.
can_install() {
  have apt-get && can_be_root && update_lists system_apt_get &&
    apt-get install --simulate "$1" &>/dev/null
}

# Prints what the downloaded packages need at exactly their own version: a -dev package's links and
# CMake files expect its library beside it, even if the system has that library too.
exact_dependencies() {
  local archive
  for archive in ./*.deb; do dpkg-deb --field "$archive" Depends; done |
    tr , '\n' | sed -n 's/^ *\([^ ]*\) (= [^|]*$/\1/p' | sort -u
}

# Does what the packages' install scripts would, and points their paths at the unpacked tree.
relocate_unpacked() {
  local link file
  while IFS= read -r link; do
    file=$unpacked$(readlink "$link")
    [[ ! -e $file ]] || ln -sfn "$file" "$link"
  done < <(find "$unpacked" -type l -lname '/*')
  for file in "$unpacked_libraries"/openblas-pthread/{libopenblas.*,*/openblas.pc,cmake/*/*}; do
    link=${file/openblas-pthread\//}
    [[ ! -e $file ]] || { mkdir -p "${link%/*}" && ln -sfn "$file" "$link"; }
  done
  find "$unpacked" -type f \( -name '*.pc' -o -name OpenBLASConfig.cmake \) \
    -exec sed -Ei "s#(=|-I|-L| )/usr(/|\$)#\\1$unpacked/usr\\2#g" {} +
}

unpack_packages() (
  local archive packages
  update_lists private_apt_get
  mapfile -t packages < <(
    private_apt_get install --simulate --no-install-recommends "$@" | awk '/^Inst /{print $2}'
  )
  rm -rf "$deps/apt/downloads" && mkdir -p "$deps/apt/downloads" "$unpacked/.packages"
  cd "$deps/apt/downloads"
  private_apt_get -q download "$@" "${packages[@]}" || die "could not download $*"
  exact_dependencies | while read -r archive; do private_apt_get -q download "$archive"; done
  for archive in ./*.deb; do dpkg-deb --extract "$archive" "$unpacked"; done
  relocate_unpacked
  cd "$unpacked/.packages" && touch "$@" && rm -r "$deps/apt/downloads"
)

install_missing_packages() {
  ((${#missing_packages[@]})) || return 0
  local package packages=("${missing_packages[@]}")
  missing_packages=()
  if ! have apt-get; then
    say "this is not Debian or Ubuntu; make sure that you have the equivalents of: ${packages[*]}"
  elif can_be_root; then
    say "installing ${packages[*]}"
    update_lists system_apt_get
    system_apt_get install --yes --no-install-recommends "${packages[@]}" >/dev/null ||
      die "apt-get could not install ${packages[*]}"
  else
    for package in "${packages[@]}"; do
      [[ $system_only_packages != *" $package "* ]] ||
        die "installing $package takes root. Ask an administrator to run:
  apt-get update && apt-get install --no-install-recommends ${packages[*]}"
    done
    say "without root, unpacking ${packages[*]} under $unpacked"
    unpack_packages "${packages[@]}"
    use_local_dependencies
  fi
}
