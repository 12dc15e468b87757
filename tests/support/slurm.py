"""A real Slurm of one node, on loopback, with all its files in one folder."""

import getpass
import os
import socket
import subprocess
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

from support.programs import require_program
from support.spreading import until

CONFIG = """\
ClusterName=optlab
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
AuthInfo=socket={root}/munge.socket,cred_expire=5
SlurmUser={user}
SlurmdUser={user}
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=1,sched_min_interval=0
SlurmdParameters=config_overrides
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
MailProg=/bin/true
StateSaveLocation={root}/state
SlurmdSpoolDir={root}/spool
SlurmctldPidFile={root}/slurmctld.pid
SlurmdPidFile={root}/slurmd.pid
NodeName={host} NodeAddr=127.0.0.1 CPUs=2
PartitionName=main Nodes={host} Default=YES PriorityTier=1
PartitionName=urgent Nodes={host} PriorityTier=2
"""


def ask(*command):
    assert "SLURM_CONF" in os.environ, "this would reach the machine's own cluster"
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def jobs(states="pending,running,completing,configuring"):
    """Each job's state, by its id."""
    lines = ask("squeue", "--noheader", "--array", f"--states={states}", "--format=%i %T")
    return dict(line.split() for line in lines.splitlines())


def cancel_all():
    def none_left():
        if left := jobs():
            subprocess.run(["scancel", *left], capture_output=True)
        return not left

    until(none_left)


@contextmanager
def running_slurm(monkeypatch):
    for name in [name for name in os.environ if name.startswith(("SLURM_", "SBATCH_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("PATH", os.environ["PATH"] + os.pathsep + "/usr/sbin")
    for name in ("mungekey", "munged", "slurmctld", "slurmd", "sbatch"):
        require_program(name)
    with ExitStack() as stack:
        # Not under pytest's folder, whose name can be too long for a socket.
        root = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="slurm-")))
        host = socket.gethostname().partition(".")[0]
        config = CONFIG.format(host=host, ports=_free_ports(), root=root, user=getpass.getuser())
        (root / "slurm.conf").write_text(config)
        (root / "state").mkdir()
        (root / "spool").mkdir()
        monkeypatch.setenv("SLURM_CONF", str(root / "slurm.conf"))

        def start(*command):
            log = stack.enter_context((root / f"{command[0]}.out").open("w"))
            daemon = subprocess.Popen(command, stdout=log, stderr=log, stdin=subprocess.DEVNULL)
            stack.callback(_stop, daemon)

        ask("mungekey", "--create", f"--keyfile={root}/key")
        files = [f"--{kind}-file={root}/{kind}" for kind in ("key", "pid", "seed", "log")]
        start("munged", "--foreground", "--force", f"--socket={root}/munge.socket", *files)
        until((root / "munge.socket").exists)
        start("slurmctld", "-D")
        time.sleep(0.3)  # a node that finds no controller waits a second before it tries again
        start("slurmd", "-D", "-N", host)
        try:
            until(lambda: ask("sinfo", "--noheader", "--format=%T").split()[:1] == ["idle"], 30)
        except (AssertionError, subprocess.CalledProcessError) as error:
            logs = "\n".join(path.read_text() for path in root.glob("*.out"))
            raise RuntimeError(f"Slurm did not start:\n{logs}") from error
        stack.callback(cancel_all)
        yield


def _free_ports():
    with socket.socket() as first, socket.socket() as second:
        first.bind(("127.0.0.1", 0))
        second.bind(("127.0.0.1", 0))
        return first.getsockname()[1], second.getsockname()[1]


def _stop(daemon):
    daemon.terminate()
    try:
        daemon.wait(10)
    except subprocess.TimeoutExpired:
        daemon.kill()
        daemon.wait()
