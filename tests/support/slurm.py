"""A real Slurm on the hosts of support.hosts: the controller on the login host, and slurmd on each node."""

import os
import time

from support.hosts import require
from support.jobs import DEADLINE, wait_for

# The spool holds each step's socket, whose path may have at most 107 bytes. Each host has its own /run.
SETTINGS = """
ClusterName=test
SlurmctldHost=login
SlurmUser=root
AuthInfo=socket={folder}/munge.socket,cred_expire=5
StateSaveLocation={folder}/state
SlurmdSpoolDir=/run/slurmd
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SlurmdParameters=config_overrides
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
MessageTimeout=60
KillWait=120
ReturnToService=2
NodeName={nodes} CPUs=8
PartitionName=main Nodes=ALL Default=YES PriorityTier=1
PartitionName=urgent Nodes=ALL PriorityTier=2 PreemptMode=OFF
"""
ENDED = ("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "NODE_FAIL")


class Slurm:
    def __init__(self, net):
        require("munged", "slurmctld", "slurmd", "srun", "sbatch")
        self.nodes = net.nodes
        self.login = net.login
        folder = net.folder / "slurm"
        folder.mkdir()
        (folder / "slurm.conf").write_text(SETTINGS.format(folder=folder, nodes=",".join(net.nodes)))
        for host in (net.login, *net.nodes.values()):
            host.environment["SLURM_CONF"] = str(folder / "slurm.conf")

        (folder / "munge.key").write_bytes(os.urandom(128))
        (folder / "munge.key").chmod(0o600)
        files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed")]
        socket = folder / "munge.socket"
        self.login.start("munged", "-F", "--force", f"--socket={socket}", *files, log=folder / "munged.log")
        wait_for(socket.exists, "munged")
        self.login.start("slurmctld", "-D", log=folder / "slurmctld.log")
        wait_for(lambda: self.login.listens(6817), "slurmctld")
        for node in net.nodes.values():
            node.start("slurmd", "-D", "-N", node.name, log=folder / f"{node.name}.log")
        self.poll(lambda: self.login.run("sinfo", "-h", "-p", "main", "-o", "%T") == "idle\n", "idle nodes")

    @staticmethod
    def poll(condition, what):
        """As wait_for, for a condition that costs a few processes."""
        deadline = time.monotonic() + DEADLINE
        while not (value := condition()):
            assert time.monotonic() < deadline, f"gave up waiting for {what}"
            time.sleep(0.3)
        return value

    def srun(self, *arguments, **options):
        return self.login.run("srun", "--quiet", *arguments, **options)

    def sbatch(self, *arguments, **options):
        """Returns the job's id."""
        return self.login.run("sbatch", "--parsable", *arguments, **options).strip()

    def describe(self, job):
        words = self.login.run("scontrol", "--oneliner", "show", "job", job).split()
        return dict(word.split("=", 1) for word in words if "=" in word)

    def hurry(self, job):
        """As describe. A requeued job is spared its wait."""
        fields = self.describe(job)
        if fields["JobState"] == "PENDING" and fields["Reason"] == "BeginTime":
            # Slurm refuses to launch a job in the second in which it revoked its last credential.
            time.sleep(2)
            self.login.run("scontrol", "update", f"JobId={job}", "StartTime=now", expect=None)
        return fields

    def wait_for_end(self, job):
        """Returns the job's description."""
        return self.poll(
            lambda: (fields := self.hurry(job))["JobState"] in ENDED and fields, f"the end of job {job}"
        )
