"""How a measuring process ended: each rank notes it in a file, and the launcher reads those."""

import contextlib
import json
import os
import signal
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from timetrial.common import processes
from timetrial.common.errors import OUT_OF_MEMORY, CommandError
from timetrial.common.storage import Folder

_LONGEST_REASON = 200


@contextlib.contextmanager
def noted(folder: Path) -> Iterator[None]:
    """Notes the error that ends the block, with those behind it, or that there was none."""
    errors = []
    try:
        yield
    except BaseException as error:
        errors = _chain(error)
        raise
    finally:
        name = f"ending_{os.environ.get('RANK', 0)}.json"
        with contextlib.suppress(OSError):  # A full disk must not hide the error itself.
            Folder.at(folder).write_json(name, {"time": time.time(), "errors": errors})


def diagnose(exit_code: int | None, folder: Path, log: Path) -> tuple[str, str | None]:
    """The status and its reason. An exit code of None means that the time limit came first."""
    if exit_code == 0:
        return "ok", None
    if exit_code is None:
        return "out_of_time", "the time limit came first"
    if exit_code == -signal.SIGKILL:
        return "out_of_memory", "killed, as the system does when it runs out of memory"
    errors = _errors(folder, log)
    if any(map(OUT_OF_MEMORY.search, errors)):
        return "out_of_memory", "out of memory: try a smaller --batch_size"
    reason = errors[0] if errors else f"it {processes.describe(exit_code)}"
    return "failed", reason[:_LONGEST_REASON]


def _errors(folder: Path, log: Path) -> Sequence[str]:
    """The most telling first: one rank's failure makes the others fail after it."""
    notes = [json.loads(file.read_text()) for file in folder.glob("ending_*.json")]
    if not notes:  # A worker that fails to import writes none.
        return processes.tail(log)[0][::-1]
    return [line for note in sorted(notes, key=lambda n: n["time"]) for line in note["errors"]]


def _chain(error: BaseException | None) -> list[str]:
    if error is None:
        return []
    kind = "" if isinstance(error, CommandError) else f"{type(error).__name__}: "
    return [kind + str(error).strip().partition("\n")[0], *_chain(error.__context__)]
