# shellcheck shell=bash
# Lets a run that saves finish its checkpoint. On SIGTERM, Open MPI's mpirun kills its ranks within
# two seconds, but it passes SIGUSR1 on and waits.
# shellcheck source=launch/shell/mpi.sh
source "$(dirname "${BASH_SOURCE[0]}")/mpi.sh"

may_save() { [[ " ${*,,} " =~ \ --?(save|flagfile)[\ =] ]]; }

relay_signal() {
  kill -s "$next_signal" "$launcher_pid" 2>/dev/null || true
  [[ $1 != INT ]] || next_signal=TERM # a second Ctrl-C does not wait
}

# Ctrl-C also ends the tee or less that reads our output, and mpirun gives up on a broken pipe.
outlive_readers() {
  if [[ -p /dev/stdout && /dev/stdout -ef /dev/stderr ]]; then
    exec > >(tee -p /dev/null) 2>&1
    return
  fi
  [[ ! -p /dev/stdout ]] || exec > >(tee -p /dev/null)
  [[ ! -p /dev/stderr ]] || exec 2> >(tee -p /dev/null >&2)
}

# supervise_mpirun N COMMAND...: returns mpirun's exit code once it has ended. It has a session of
# its own, so that signals to our process group reach it only through us, and it dies if we do.
supervise_mpirun() {
  next_signal=TERM
  ! may_save "$@" || next_signal=USR1
  # shellcheck disable=SC2016
  setsid setpriv --pdeathsig KILL bash -c 'source "$1" && outlive_readers && exec_mpirun "${@:2}"' \
    "$0" "$repository/launch/shell/signals.sh" "$@" <&0 &
  launcher_pid=$!
  trap 'relay_signal INT' INT
  trap 'relay_signal TERM' TERM HUP USR1
  while kill -0 "$launcher_pid" 2>/dev/null; do wait "$launcher_pid" || true; done
  wait "$launcher_pid"
}

# start_mpirun N COMMAND...: does not return.
start_mpirun() {
  may_save "$@" || exec_mpirun "$@"
  supervise_mpirun "$@"
  exit
}
