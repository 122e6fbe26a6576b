"""What an output folder holds, and jobs that end before their time."""

import signal

from support.jobs import DEADLINE, wait_for


def contents(folder):
    """Every file below the folder, hidden ones too."""
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def saved_steps(job):
    return sorted(int(path.name.removeprefix("checkpoint-")) for path in job.output.glob("checkpoint-*"))


def interrupt(job, steps, how=signal.SIGTERM, env=None):
    """Signals the job once its console has shown that many steps. Returns its exit code."""
    console = job.folder / "console.txt"
    # The job waits for the signal soon after, so it cannot finish first.
    held = max(saved_steps(job), default=0) + steps + 1
    hold = {"SHARDRUN_INJECT": f"slow:rank=0,step={held},phase=optimizer,seconds=0,after=stop"}
    with job.start("--logging_steps=1", env=hold | (env or {})) as process:
        try:
            wait_for(
                lambda: process.poll() is not None or console.read_text().count("\nstep ") >= steps, "steps"
            )
            process.send_signal(how)
            code = process.wait(DEADLINE)
        finally:
            process.kill()
    job.console = console.read_text()
    return code


def slurm_variables(restarts):
    """Those of a batch script on one node."""
    return {
        "SLURM_JOB_ID": "7",
        "SLURM_JOB_NODELIST": "localhost",
        "SLURMD_NODENAME": "localhost",
        "SLURM_JOB_CPUS_PER_NODE": "2",
        "SLURM_RESTART_COUNT": str(restarts),
    }
