"""Says how much disk a sweep will take, as soon as one trial shows it."""

import contextlib
import shutil

from timetrial.runners.base import console
from timetrial.runners.base.job import Job


def foretell(done: Job, left: int) -> None:
    folder, options = done.folder, done.options
    with contextlib.suppress(Exception):  # A forecast must not end the sweep.
        sizes = folder.fs.du(folder.path, total=False)
        each = sum(sizes.values())
        message = (
            f"At this trial's size, the {left + 1:,} trials will take {_size(each * (left + 1))} "
            f"of disk, in {len(sizes) * (left + 1):,} files."
        )
        if options.save_checkpoints and options.save_intermediate_checkpoints:
            message += " --nosave_intermediate_checkpoints keeps only each trial's last checkpoint."
        console.say(message)
        if folder.is_disk and each * left > (free := shutil.disk_usage(folder.path).free):
            console.warn(f"that is more than the {_size(free)} that are free.")


def _size(count: int) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:,.1f} MB"
