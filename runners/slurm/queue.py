"""Slurm's own commands. Job states come from `squeue`, since not every cluster has `sacct`."""

import dataclasses
import os
import re
import subprocess
from collections.abc import Collection, Mapping, Sequence

from timetrial.common.errors import CommandError, UsageError
from timetrial.runners.records.plans import Plan

#: The cluster ended the job, through no fault of the trial's.
LOST = ("TIMEOUT", "PREEMPTED", "NODE_FAIL", "BOOT_FAIL")
_ENDED = (*LOST, "COMPLETED", "FAILED", "CANCELLED", "OUT_OF_MEMORY", "DEADLINE", "REVOKED")
_TIMEOUT_SEC, _ARGUMENTS_AT_ONCE = 120, 500


class Unanswered(CommandError):
    """One of Slurm's commands has failed, as it does while the controller restarts."""


@dataclasses.dataclass(frozen=True)
class Entry:
    job_id: str
    state: str
    #: Why it waits.
    reason: str

    @property
    def is_active(self) -> bool:
        return self.state not in _ENDED


def entries(plans: Collection[Plan]) -> dict[tuple[str, int], Entry]:
    """By a plan's name and a trial's index. Slurm forgets a job some minutes after its end."""
    names, found = [plan.name for plan in plans if plan.logs], {}
    for start in range(0, len(names), _ARGUMENTS_AT_ONCE):
        chosen = f"--name={','.join(names[start : start + _ARGUMENTS_AT_ONCE])}"
        every = ("--all", "--array", "--states=all", "--noheader", "--format=%j|%K|%i|%T|%r")
        for line in _run("squeue", *every, chosen).splitlines():
            name, index, *rest = line.split("|", 4)
            found[name, int(index) if index.isdigit() else 0] = Entry(*rest)
    return found


def describe(job_id: str, fields: str) -> str:
    """Of the job that this process is in, in the form of squeue's --format."""
    return _run("squeue", "--all", "--noheader", f"--jobs={job_id}", f"--format={fields}").strip()


def address_of(node: str) -> str:
    return _setting(_run("scontrol", "show", "node", node), "NodeAddr") or node


def largest_array() -> int:
    config = _run("scontrol", "show", "config")
    limits = (_setting(config, name) for name in ("MaxArraySize", "max_array_tasks"))
    return max(min((int(limit) for limit in limits if limit), default=1), 1)


def check_request(options: Mapping[str, str | bool]) -> None:
    """Refuses what the cluster would, such as an unknown partition. It queues nothing."""
    words = (
        f"--{name}" if value is True else f"--{name}={value}" for name, value in options.items()
    )
    try:
        _run("sbatch", "--test-only", "--output=/dev/null", *words, "--wrap=true")
    except Unanswered as error:
        if not is_full(str(error)):
            raise UsageError(f"the cluster refuses such a job. {error}") from None


def is_full(message: str) -> bool:
    """Whether sbatch has refused a job only because so many are queued."""
    return bool(re.search("MaxSubmit|GrpSubmit|temporarily una|job queue full", message, re.I))


def requeue(job_id: str) -> None:
    _run("scontrol", "requeue", job_id)


def cancel(job_ids: Sequence[str]) -> None:
    for start in range(0, len(job_ids), _ARGUMENTS_AT_ONCE):
        _run("scancel", "--quiet", *job_ids[start : start + _ARGUMENTS_AT_ONCE])


def _setting(text: str, name: str) -> str | None:
    match = re.search(rf"\b{name} *= *([^\s,]+)", text)
    return match and match[1]


def _run(*command: str) -> str:
    # A user's defaults for these commands could hide jobs, or ask questions.
    env = {k: v for k, v in os.environ.items() if not k.startswith(("SQUEUE_", "SCANCEL_"))}
    try:
        done = subprocess.run(
            command,
            env=env,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=_TIMEOUT_SEC,
            start_new_session=True,  # Out of reach of the signals that stop a trial.
        )
    except FileNotFoundError:
        raise UsageError(f"there is no {command[0]} here. Run this on the cluster.") from None
    except subprocess.TimeoutExpired:
        raise Unanswered(f"{command[0]} didn't answer in {_TIMEOUT_SEC} s.") from None
    if done.returncode:
        raise Unanswered(f"{command[0]} failed: {' '.join(done.stderr.split())}")
    return done.stdout
