"""Finding the trials under a folder, for every command that reads them."""

import dataclasses
import re
from collections.abc import Iterable, Iterator

from timetrial.common.errors import UsageError
from timetrial.common.storage import Folder

EVAL_LOG = "eval_measurements.csv"
RESULT = "result.json"
DIAGNOSTICS = "diagnostics.json"
#: In an --experiment_dir: what sweeps have queued, and the logs of their jobs.
PLANS = ".timetrial"
META_DATA = re.compile(r"meta_data_(\d+)\.json")
#: What a trial writes into its folder.
OWN_FILE = re.compile(
    r"(result|hparams|started|diagnostics|(flags|meta_data|owner)_\d+)\.json"
    r"|(eval_)?measurements\.csv|(checkpoint|source)_\d+|log|wandb|events\.out\.tfevents\..*"
    r"|trace_rank\d+\.json\.gz|\..*\.partial"
)
#: An experiment holds study_<k>/<workload>_<framework>/trial_<n>.
EXPERIMENT_LEVELS = 3

_MAX_DEPTH = 24
_TRIAL = re.compile(r"trial_(\d+)", re.IGNORECASE)


@dataclasses.dataclass(frozen=True)
class Found:
    folder: Folder
    names: tuple[str, ...]
    #: The n of trial_<n>. None for a trial that was copied or moved to another name.
    number: int | None

    @property
    def has_meta_data(self) -> bool:
        return any(map(META_DATA.fullmatch, self.names))


def under(folder: Folder, levels: int | None = None, depth: int = 0) -> Iterator[Found]:
    """The folders with a trial's files or a trial's name, at most `levels` below this one."""
    try:
        names = tuple(folder.names())
    except OSError as error:
        raise UsageError(f"can't list {folder}: {error.strerror or error!r}.") from None
    match = _TRIAL.fullmatch(folder.name)
    here = Found(folder, names, int(match[1]) if match else None)
    if here.has_meta_data or EVAL_LOG in names or RESULT in names:
        yield here
        if match:
            return
    if names and depth == _MAX_DEPTH:
        raise UsageError(f"{folder} is over {_MAX_DEPTH} folders deep. Is there a loop of links?")
    below = () if depth == levels else (name for name in names if name != PLANS)
    inside = [found for name in below for found in under(folder / name, levels, depth + 1)]
    yield from inside
    # A trial that was killed before it wrote anything counts. What --overwrite spared doesn't.
    is_spared = bool(names) and not any(map(OWN_FILE.fullmatch, names))
    if match and not (inside or is_spared) and folder.fs.isdir(folder.path):
        yield here


def numbered(names: Iterable[str], pattern: str | re.Pattern[str]) -> list[tuple[int, str]]:
    """The names that match, each after the number in the pattern's group, in numerical order."""
    matches = (re.fullmatch(pattern, name) for name in names)
    return sorted((int(match[1]), match[0]) for match in matches if match)
