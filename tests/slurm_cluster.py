"""A real Slurm of one node, in a network namespace that has only loopback. Its two GPUs are empty files."""

import contextlib
import os
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

from tests.helpers import wait_for

CLIENTS = ("sbatch", "squeue", "sinfo", "scontrol", "scancel", "sacct", "srun")
CONFIG = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
AuthInfo=socket={folder}/munge.socket
SlurmUser=root
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SlurmdParameters=config_overrides
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=1
MaxArraySize=10
GresTypes=gpu
NodeName={host} NodeAddr=127.0.0.1 CPUs=8 RealMemory=8000 Gres=gpu:fake:2 Features=red,round
PartitionName=gpu Nodes={host} Default=YES
PartitionName=short Nodes={host} MaxTime=15
PartitionName=closed Nodes={host} State=DOWN
"""


def obstacle():
    """Why no cluster can start here, if none can."""
    programs = ("slurmctld", "slurmd", "munged", "ip", "unshare", "nsenter", *CLIENTS)
    if missing := [name for name in programs if not shutil.which(name)]:
        return f"needs Slurm, and {missing[0]} is missing: apt install slurmctld slurmd slurm-client munge iproute2"
    if os.geteuid() != 0 or subprocess.run(["unshare", "--net", "true"], capture_output=True).returncode:
        return "needs root, to start Slurm in a network namespace"
    return None


def slurm(*command):
    return subprocess.run(list(map(str, command)), check=True, capture_output=True, text=True).stdout.strip()


def drain():
    wait_for(lambda: not slurm("squeue", "--noheader"), 180)


@contextlib.contextmanager
def running(monkeypatch):
    """Slurm's commands on the PATH reach this cluster, and no other."""
    with contextlib.ExitStack() as stack:
        # Short, for the sockets in it, and open to all, as munged demands.
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="slurm", dir="/tmp")))
        folder.chmod(0o755)
        _configure(folder)
        for name in [name for name in os.environ if name.startswith(("SLURM_", "SBATCH_"))]:
            monkeypatch.delenv(name)
        monkeypatch.setenv("SLURM_CONF", str(folder / "slurm.conf"))
        log = stack.enter_context((folder / "daemons.log").open("w"))

        def start(*command):
            process = stack.enter_context(subprocess.Popen(command, stdout=log, stderr=log, cwd=folder))
            stack.callback(process.terminate)
            return process

        # Without a second address, getaddrinfo takes the host to have no IPv4.
        network = "ip link set lo up && ip addr add 127.0.0.2/8 dev lo && touch ready && exec sleep infinity"
        inside = ["nsenter", f"--net=/proc/{start('unshare', '--net', 'sh', '-c', network).pid}/ns/net"]
        wait_for((folder / "ready").exists, 20)
        for name in CLIENTS:
            (folder / "bin" / name).write_text(f'#!/bin/sh\nexec {" ".join(inside)} {shutil.which(name)} "$@"\n')
            (folder / "bin" / name).chmod(0o755)
        monkeypatch.setenv("PATH", str(folder / "bin"), prepend=os.pathsep)

        files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed")]
        start(*inside, "munged", "--foreground", f"--socket={folder}/munge.socket", *files)
        wait_for((folder / "munge.socket").exists, 20)
        start(*inside, "slurmctld", "-D")
        start(*inside, "slurmd", "-D")
        try:
            wait_for(lambda: b"idle\n" in subprocess.run(["sinfo", "-ho%t"], capture_output=True).stdout, 60)
        except AssertionError:
            raise AssertionError(f"Slurm did not start:\n{(folder / 'daemons.log').read_text()}") from None
        yield


def _configure(folder):
    for name in ("state", "spool", "bin"):
        (folder / name).mkdir()
    for name in ("card0", "card1"):
        (folder / name).touch()
    (folder / "slurm.conf").write_text(CONFIG.format(folder=folder, host=socket.gethostname().partition(".")[0]))
    (folder / "gres.conf").write_text(f"Name=gpu Type=fake File={folder}/card[0-1]\n")
    (folder / "munge.key").touch(0o600)
    (folder / "munge.key").write_bytes(os.urandom(128))
