"""A real SLURM of two nodes on this machine's loopback, kept wholly in one folder.

It needs root, and Debian's slurm-wlm. The nodes claim the resources that `recipes/slurm.sh` asks
for, and nothing confines a job to them. Jobs of the partition `urgent` pre-empt those of `all`.
"""

import os
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

NODES = ("127.0.0.1", "127.0.0.2")  # a node's name must resolve, as the ranks meet at the first
_CONFIG = """\
ClusterName=loopback
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
AuthInfo=socket={folder}/munge.socket,cred_expire=10
SlurmUser=root
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
JobAcctGatherType=jobacct_gather/none
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
SchedulerParameters=sched_interval=2,batch_sched_delay=0
GresTypes=gpu
MailProg=/bin/true
MinJobAge=3600
ReturnToService=2
NodeName=DEFAULT CPUs=32 RealMemory=262144 Gres=gpu:4
NodeName={nodes[0]} NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[1]}
NodeName={nodes[1]} NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[2]}
PartitionName=all Nodes=ALL Default=YES
PartitionName=urgent Nodes=ALL PriorityTier=2
"""
# slurmd does not start without an interface to cgroups, though nothing above uses one. The older
# interface asks nothing of systemd, and here it is shown an empty folder in place of the system's.
_NO_CGROUPS = "CgroupPlugin=cgroup/v1\nCgroupAutomount=no\nCgroupMountpoint={folder}/empty\n"


def wait_until(condition: Callable[[], object], what: str, seconds: float = 900) -> None:
    """Wait for `condition`, and exit with a message about `what` after `seconds`."""
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            sys.exit(f"Waited {seconds:g} s in vain for {what}.")
        time.sleep(0.5)


def run_command(*command: str) -> str:
    """Run `command`, and return its output."""
    return subprocess.check_output(command, text=True).strip()


def start(stack: ExitStack, folder: Path) -> None:
    """Start a cluster in `folder` for SLURM's commands. Closing `stack` ends jobs and daemons."""
    if os.geteuid() or not shutil.which("slurmd"):
        sys.exit("This needs root, and SLURM's daemons: apt-get install slurm-wlm.")
    host = socket.gethostname().partition(".")[0]
    if not socket.gethostbyname(host).startswith("127."):
        sys.exit(f"The daemons listen at the address of {host}, which must be on loopback.")
    (folder / "state").mkdir(parents=True)
    config = _CONFIG.format(host=host, folder=folder, nodes=NODES, ports=_free_ports(3))
    (folder / "slurm.conf").write_text(config)
    (folder / "empty").mkdir()
    (folder / "cgroup.conf").write_text(_NO_CGROUPS.format(folder=folder))
    (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu[0-3]\n")
    for number in range(4):
        (folder / f"gpu{number}").symlink_to(os.devnull)
    os.environ["SLURM_CONF"] = str(folder / "slurm.conf")

    def daemon(name: str, *command: str) -> None:
        with (folder / f"{name}.log").open("w") as log:
            process = subprocess.Popen(command, stdout=log, stderr=log, start_new_session=True)
        stack.callback(process.wait)
        stack.callback(process.terminate)

    run_command("mungekey", f"--keyfile={folder}/munge.key")
    files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed")]
    daemon("munged", "munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *files)
    wait_until((folder / "munge.socket").exists, f"munged: see {folder}", 60)
    daemon("slurmctld", "slurmctld", "-D")
    for node in NODES:
        daemon(f"slurmd-{node}", "slurmd", "-D", "-N", node)
    wait_until(lambda: run_command("sinfo", "-ho%D %t") == "2 idle", f"the nodes: see {folder}", 60)
    stack.callback(_end_jobs)


def _end_jobs() -> None:
    run_command("scancel", "--user=root")
    wait_until(lambda: not run_command("squeue", "-h"), "the jobs to end", 120)


def _free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        probes = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [probe.getsockname()[1] for probe in probes]
