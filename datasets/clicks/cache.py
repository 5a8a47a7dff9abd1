"""Click logs in the cache, where each source file has its own checked folder."""

import concurrent.futures
import contextlib
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np
from tqdm import tqdm

from timetrial.common import machine, processes
from timetrial.datasets import conversions, examples, host, locks
from timetrial.datasets.clicks import parsing
from timetrial.datasets.clicks.rows import Rows

# Below this, starting a process for each file takes longer than converting it.
_PARALLEL_FROM_BYTES = 2**26
_SAMPLE_BYTES = 2**20
_HASHED_ROWS = 4096

Source = parsing.Criteo | parsing.Own


class Converted(Rows):
    """The files stay in the cache while this is referred to, whatever happens to the sources."""

    def __init__(self, sources: Sequence[Source], uses: Sequence[locks.Use]) -> None:
        super().__init__([use.folder / parsing.ROWS for use in uses], sources[0].columns.row)
        self.sources, self._uses, self._notes = sources, uses, []
        for use in uses:
            with np.load(use.folder / parsing.NOTES) as notes:
                self._notes.append(dict(notes))
        self._firsts = np.cumsum([0, *(notes["count"] for notes in self._notes[:-1])])

    def total(self, note: str) -> int:
        return sum(int(notes[note]) for notes in self._notes)

    @property
    def fingerprint(self) -> str:
        """It doesn't depend on how the rows are divided into files."""
        parts = zip(self._notes, self._firsts.tolist(), strict=True)
        checksum = sum(int(n["checksum"]) * pow(parsing.BASE, first, 2**64) for n, first in parts)
        return examples.joined(
            map(str, (len(self), self.sources[0].columns.numbers, checksum % 2**64))
        )

    @functools.cached_property
    def sampled_fingerprint(self) -> str:
        rows = self.of_revision(examples.LAST_SAMPLED_REVISION)
        return examples.digest(len(self), rows.read_fixed(examples.spread(len(self), _HASHED_ROWS)))

    def of_revision(self, revision: int) -> Rows:
        is_same = revision > examples.LAST_SAMPLED_REVISION or not self.total("respelled")
        return self if is_same else self._as_written

    def place(self, index: int) -> str:
        number = int(self._firsts.searchsorted(index, "right")) - 1
        row, jumps = index - self._firsts[number], self._notes[number]["jumps"]
        first, line = jumps[jumps[:, 0].searchsorted(row, "right") - 1]
        return f"{self.sources[number].path.name}, line {line + row - first}"

    @functools.cached_property
    def _as_written(self) -> Rows:
        """With a category for each spelling, as stored trials of revision 2 read them."""
        sources = [
            dataclasses.replace(source, respells=False)
            if isinstance(source, parsing.Own) and notes["respelled"]
            else source
            for source, notes in zip(self.sources, self._notes, strict=True)
        ]
        return converted({"": sources})[""]


def converted(splits: Mapping[str, Sequence[Source]]) -> dict[str, Converted]:
    """Converts the files that are new, changed or damaged. An interruption loses those at work."""
    sources = [source for each in splits.values() for source in each]
    with concurrent.futures.ThreadPoolExecutor(machine.usable_cores()) as pool:
        found = zip(sources, pool.map(_finished, sources), strict=True)
        uses = {source: use for source, use in found if use}
    if left := [source for source in sources if source not in uses]:
        needed = sum(_estimate_rows(each.path) * each.columns.row.itemsize for each in left)
        host.check_free_space({host.cache_dir() / "converted": needed}, host.CACHE_ADVICE)
        uses |= zip(left, _convert_all(left), strict=True)
    return {name: Converted(each, [uses[one] for one in each]) for name, each in splits.items()}


class _NotThereError(Exception):
    pass


def _finished(source: Source) -> locks.Use | None:
    def refuse(folder: Path) -> None:
        raise _NotThereError

    with contextlib.suppress(_NotThereError):
        return _made(source, refuse)
    return None


def _made(source: Source, write: Callable[[Path], object]) -> locks.Use:
    return conversions.made("clicks", [source.path], write, source.settings)


def _estimate_rows(path: Path) -> int:
    with path.open("rb") as file:
        sample = file.read(_SAMPLE_BYTES)
    return path.stat().st_size * sample.count(b"\n") // max(len(sample), 1)


def _convert_all(left: Sequence[Source]) -> list[locks.Use]:
    size = sum(source.path.stat().st_size for source in left)
    if size < _PARALLEL_FROM_BYTES:
        return [_made(source, functools.partial(parsing.convert, source)) for source in left]

    def convert(source: Source) -> locks.Use:
        name = f"the conversion of {source.path}"
        use = _made(source, lambda to: processes.call(parsing.convert, source, to, name=name))
        bar.update(source.path.stat().st_size)
        return use

    host.notify(f"Converting {len(left):,} files, once, into {host.cache_dir() / 'converted'}.")
    with (
        tqdm(total=size, unit="B", unit_scale=True, disable=None) as bar,
        concurrent.futures.ThreadPoolExecutor(machine.usable_cores()) as pool,
    ):
        return list(pool.map(convert, left))
