"""Two hosts on one machine: network namespaces with their own names, joined by one veth pair."""

import contextlib
import os
import shlex
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

SUBNET = "192.0.2.0/24"  # set aside for examples; it exists only inside the namespaces
ADDRESSES = {"alpha": "192.0.2.1", "beta": "192.0.2.2"}
WIRE = "wire"
UNSHARE = ("unshare", "--net", "--uts")


def skip_unless_it_runs(*command):
    if not shutil.which(command[0]):
        pytest.skip(f"{command[0]} is not installed")
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode != 0:
        pytest.skip(f"namespaces cannot be made here: {done.stderr.strip()}")


class Host:
    """Its namespaces have no name on the machine, and go with their last process."""

    def __init__(self, name):
        self.name, self.address = name, ADDRESSES[name]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.holder = subprocess.Popen([*UNSHARE, "sh", "-c", "echo; exec cat"], **pipes)
        assert self.holder.stdout.readline()
        self.network = Path(f"/proc/{self.holder.pid}/ns/net").readlink()
        assert self.network != Path("/proc/self/ns/net").readlink()
        self.enter = ["nsenter", f"--target={self.holder.pid}", "--net", "--uts"]

    def run(self, *command):
        return subprocess.check_output([*self.enter, *command], text=True)

    def processes(self):
        """Their names, by id."""
        names = {}
        for process in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if (process / "ns" / "net").readlink() == self.network:
                    names[int(process.name)] = (process / "comm").read_text().strip()
        return names

    def close(self):
        for pid in self.processes():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        self.holder.communicate(timeout=60)


class Hosts:
    def __init__(self, alpha, beta, folder):
        self.alpha, self.beta = alpha, beta
        pair = ["type", "veth", "peer", "name", WIRE, "netns", str(beta.holder.pid)]
        skip_unless_it_runs(*alpha.enter, "ip", "link", "add", "name", WIRE, *pair)
        for host in (alpha, beta):
            host.run("hostname", host.name)
            host.run("ip", "address", "add", f"{host.address}/24", "dev", WIRE)
            for device in ("lo", WIRE):
                host.run("ip", "link", "set", device, "up")
        self.remote_shell = folder / "remote-shell"
        self.remote_shell.write_text(
            f'#!/bin/sh\nshift\nexec {shlex.join(beta.enter)} sh -c "$*"\n'
        )
        self.remote_shell.chmod(0o755)

    def mpirun(self, slots, *options):
        """The start of a command line, with that many ranks on each host."""
        settings = {
            "plm": "rsh",
            "plm_rsh_agent": self.remote_shell,
            "pml": "ob1",
            "btl": "self,tcp",
            "btl_tcp_if_include": SUBNET,
            "oob_tcp_if_include": SUBNET,
        }
        line = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", *options]
        for name, value in settings.items():
            line += ["--mca", name, value]
        hosts = f"{self.alpha.address}:{slots[0]},{self.beta.address}:{slots[1]}"
        return [*self.alpha.enter, *line, "--host", hosts, "-n", sum(slots)]

    def bytes_on_the_wire(self):
        lines = Path(f"/proc/{self.beta.holder.pid}/net/dev").read_text().splitlines()
        (counters,) = (line.split(":")[1].split() for line in lines if f"{WIRE}:" in line)
        return int(counters[0]) + int(counters[8])

    def runs(self, program):
        return any(program.name in host.processes().values() for host in (self.alpha, self.beta))

    def set_wire(self, state):
        self.beta.run("ip", "link", "set", WIRE, state)


@contextlib.contextmanager
def two_hosts(folder):
    skip_unless_it_runs(*UNSHARE, "ip", "link")
    if b"Open MPI" not in subprocess.check_output(["mpirun", "--version"]):
        pytest.skip("only Open MPI is set up to reach the namespaces")
    with contextlib.closing(Host("alpha")) as alpha, contextlib.closing(Host("beta")) as beta:
        yield Hosts(alpha, beta, folder)
