"""`timetrial cancel`."""

from absl import flags

from timetrial.common import processes
from timetrial.common.errors import UsageError
from timetrial.common.flags import parse
from timetrial.common.storage import Folder
from timetrial.runners.base import console
from timetrial.runners.records import plans
from timetrial.runners.slurm import queue

_USAGE = """
Usage: timetrial cancel FOLDER

Cancels the Slurm jobs of the trials in the folder, and no others. It also stops a sweep on this
machine whose trials are all in the folder. Running trials save, and nothing is removed.
"""


def main(argv: list[str]) -> int:
    (location,) = parse(flags.FlagValues(), argv, _USAGE, positional=["the folder"])
    folder, job_ids, sweeps = Folder.at(location), list[str](), 0
    if not folder.names():
        raise UsageError(f"there is nothing in {folder}.")
    for top in plans.around(folder):
        known = plans.read(top)
        if any(plan.logs for plan in known):
            plans.note_cancellation(top, folder)
            known = plans.read(top)  # A command may have queued more until it saw the note.
        entries = queue.entries(known)
        for plan in known:
            inside = [plans.is_within(top.file(at), folder.path) for at in plan.trials]
            own = (entries.get((plan.name, n)) for n, is_in in enumerate(inside) if is_in)
            job_ids += [entry.job_id for entry in own if entry and entry.is_active]
            if all(inside) and (process := processes.find(plan.process or {})):
                process.terminate()
                sweeps += 1
    queue.cancel(job_ids)
    console.say(f"Jobs cancelled: {len(job_ids):,}. Sweeps stopped on this machine: {sweeps}.")
    return 0
