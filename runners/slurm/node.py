"""What a job runs on each of its nodes: it starts the ranks, and queues the job again if it is
stopped early. It stays outside any container, where Slurm's commands are."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import submitit

from timetrial.common import frozen_sources, machine, processes
from timetrial.common.errors import CommandError
from timetrial.common.storage import Folder
from timetrial.datasets import host
from timetrial.runners.base import console
from timetrial.runners.base.job import Job
from timetrial.runners.checkpoints import store
from timetrial.runners.slurm import allocation, queue
from timetrial.runners.slurm.batch import Batch

MOST_FRUITLESS_RUNS = 3
_STOPPED = 128 + signal.SIGTERM
_FIRST_PORT, _PORTS = 20_000, 10_000


def run(batch: Batch, index: int) -> None:
    """submitit calls this. The job fails unless the trial has its result, or will go on."""
    try:
        status = _run(batch, index)
    except CommandError as error:
        print(f"error: {error}", file=sys.stderr)
        status = error.exit_status
    if status not in (0, _STOPPED):
        batch.note_failure(index)
    if status:
        sys.exit(status)


def _run(batch: Batch, index: int) -> int:
    stop, children = processes.Stop(), list["subprocess.Popen[bytes]"]()

    def pass_on(number: int, frame: object) -> None:
        stop(number)
        for child in children:
            child.terminate()

    for number in (signal.SIGTERM, signal.SIGUSR2):  # In place of submitit's handlers.
        signal.signal(number, pass_on)
    env, (job, _) = submitit.JobEnvironment(), batch.read(index)
    saved_before, is_first = _saved_step(job), env.node == 0
    command = _command(job, batch, index, env)
    children.append(
        subprocess.Popen(command, env=_environment(job, batch), stdin=subprocess.DEVNULL)
    )
    if stop.signal:
        children[0].terminate()
    if (status := children[0].wait()) == 0:
        if is_first:
            batch.note_success(index, job.folder)
        return 0
    if not stop.signal:
        return 128 - status if status < 0 else status
    # Slurm has already settled the fate of a job that is being cancelled or preempted.
    if is_first and queue.describe(env.job_id, "%T") == "RUNNING":
        _check_progress(batch.path / f"fruitless_{index}", _saved_step(job) > saved_before)
        console.say("The job was stopped early, and is queued again.")
        queue.requeue(env.job_id)
    return _STOPPED


def _saved_step(job: Job) -> int:
    return next((checkpoint.step for checkpoint in store.committed(job.folder)), 0)


def _check_progress(tally: Path, has_progressed: bool) -> None:
    count = 0 if has_progressed else 1 + (int(tally.read_text()) if tally.exists() else 0)
    tally.write_text(str(count))
    if count >= MOST_FRUITLESS_RUNS:
        raise CommandError(
            f"the job was stopped {count} times in a row before it had saved a further step. "
            "Raise --slurm_time."
        )


def _command(job: Job, batch: Batch, index: int, env: submitit.JobEnvironment) -> list[str]:
    options, ranks = job.options, allocation.ranks_per_node(job.options)
    port = _FIRST_PORT + int(env.raw_job_id) % _PORTS
    address = queue.address_of(env.hostnames[0]) if env.num_nodes > 1 else ""
    flags = {"nnodes": env.num_nodes, "node-rank": env.node, "master-addr": address}
    rendezvous = [f"--{name}={value}" for name, value in (flags | {"master-port": port}).items()]
    command = processes.module_command(
        "python" if options.slurm_image else sys.executable,
        "timetrial.runners.slurm.rank",
        ranks if options.framework == "pytorch" and ranks * env.num_nodes > 1 else 0,
        rendezvous if address else (),
    )
    place = (f"{address}:{port}" if address else "", env.node, machine.cpu_kind(), _is_shared(env))
    command += map(str, (batch.path, index, *place))
    return [*_container(job, batch), *command] if options.slurm_image else command


def _is_shared(env: submitit.JobEnvironment) -> bool:
    """Whether the cluster may put another job on this node."""
    oversubscribed = queue.describe(env.job_id, "%h")
    has_all = int(os.environ.get("SLURM_CPUS_ON_NODE", 0)) >= (os.cpu_count() or 1)
    return oversubscribed == "YES" or not (oversubscribed == "NO" or has_all)


def _container(job: Job, batch: Batch) -> list[str]:
    """Each folder that the trial uses is at its own path inside."""
    options, file = job.options, job.task.file
    places: list[str | Path] = [os.getcwd(), batch.path, host.cache_dir(), job.plugin_path.parent]
    places += [options.experiment_dir, options.data_dir, job.data_location]
    places += [*options.data_paths.values(), *([Path(file.path).parent] if file else [])]
    folders = (Folder.at(place) for place in places if "://" not in str(place))
    paths = dict.fromkeys(f.path.replace('"', '""') for f in folders if os.path.exists(f.path))
    mounts = (f'--mount=type=bind,"src={path}","dst={path}"' for path in paths)  # A CSV line.
    gpus = ["--nv"] * bool(options.slurm_gpus)
    return ["apptainer", "exec", *gpus, *mounts, str(allocation.image(options))]


def _environment(job: Job, batch: Batch) -> dict[str, str]:
    env = dict(os.environ)
    env[frozen_sources.VARIABLE] = str(batch.sources)
    env.setdefault("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", str(max(allocation.save_sec(job.options), 30)))
    if job.options.slurm_image:
        env.pop("PYTHONPATH", None)
    return env
