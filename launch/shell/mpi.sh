# shellcheck shell=bash
# Starts MPI ranks on this host alone, under Open MPI 4, Open MPI 5 or MPICH.
# shellcheck source=launch/shell/common.sh
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

# export_defaults NAME=VALUE...: the user's own settings win.
export_defaults() {
  local setting
  for setting; do [[ -v ${setting%%=*} ]] || export "${setting?}"; done
}

check_ranks_and_command() {
  [[ $# -ge 2 && $1 =~ ^[1-9][0-9]*$ ]] ||
    die "usage: $0 N COMMAND..., where N is the number of ranks, from 1"
}

# exec_mpirun N COMMAND...: each MPI ignores the others' variables.
exec_mpirun() {
  local launcher
  launcher=$(command -v mpirun || command -v mpiexec) ||
    die "mpirun was not found; run launch/setup, or put your MPI on the PATH"
  # As root, with more ranks than cores, and unbound, since every rank runs several threads.
  export_defaults OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1 \
    OMPI_MCA_rmaps_base_oversubscribe=1 PRTE_MCA_rmaps_default_mapping_policy=:oversubscribe \
    OMPI_MCA_hwloc_base_binding_policy=none PRTE_MCA_hwloc_default_binding_policy=none
  # Shared memory, without the reads of another process's memory that containers forbid.
  export_defaults OMPI_MCA_pml=ob1 OMPI_MCA_btl=self,vader \
    OMPI_MCA_btl_vader_single_copy_mechanism=none OMPI_MCA_smsc=^cma
  # All other traffic on loopback.
  export_defaults OMPI_MCA_oob_tcp_if_include=lo HYDRA_IFACE=lo \
    FI_TCP_IFACE=lo FI_SOCKETS_IFACE=lo UCX_NET_DEVICES=lo \
    NCCL_SOCKET_IFNAME=lo NCCL_IB_DISABLE=1 GLOO_SOCKET_IFNAME=lo
  exec "$launcher" -n "$@"
}
