"""AlgoPerf's two CSV files, and the write-once segments that they are assembled from."""

import csv
import io
from collections.abc import Callable, Iterable, Sequence
from typing import IO, Any

from timetrial.common.storage import Folder
from timetrial.runners.base import console
from timetrial.runners.records.ownership import Claim

Row = dict[str, Any]

_OF_EVERY_EVAL = (
    *("accumulated_eval_time", "accumulated_logging_time", "accumulated_submission_time"),
    *("global_step", "preemption_count", "score", "total_duration"),
)


class Measurements:
    """On a disk the CSVs grow with each write.

    A bucket can't append. There the short file of evals is replaced after each, so that a killed
    trial can be scored, and `close` writes the other.
    """

    def __init__(
        self,
        claim: Claim,
        metric_columns: Iterable[str],
        segments: dict[str, int],
        evals: Sequence[Row],
        sizes: dict[str, int] | None = None,
    ) -> None:
        """`segments`, `evals` and `sizes` come from a checkpoint. Later rows are dropped."""
        # AlgoPerf's order, then ours.
        columns = [*sorted({*_OF_EVERY_EVAL, *metric_columns}), "tokens"]
        self.segments = segments | {claim.tag: 0}
        self.sizes = dict(sizes or {})
        self._claim = claim
        self._log = claim.folder / "log"
        self._damaged: set[str] = set()
        self._evals = list(evals)
        self._all_csv = _Csv(claim.folder, "measurements.csv", columns, self._read_segments)
        self._eval_csv = _Csv(claim.folder, "eval_measurements.csv", columns, lambda: self._evals)

    def write(self, rows: Sequence[Row], is_eval: bool = False) -> None:
        name = _segment_name(self._claim.tag, self.segments[self._claim.tag])
        content = _to_csv(rows, _columns(rows, ()))
        self._log.write_bytes(name, content)
        self.sizes[name] = len(content)
        self.segments[self._claim.tag] += 1
        if is_eval:
            self._evals += rows
            self._eval_csv.add(rows)
        if self._claim.folder.is_disk:
            self._all_csv.add(rows)

    def close(self, assemble: bool) -> None:
        if assemble and not self._claim.folder.is_disk:
            self._all_csv.rewrite()
        self._all_csv.close()
        self._eval_csv.close()

    def rows_from(self, step: int) -> list[Row]:
        """The numbers in the rows of that step and later ones."""
        rows = (
            {k: float(v) for k, v in row.items() if _is_number(v)} for row in self._read_segments()
        )
        return [row for row in rows if row.get("global_step", 0) >= step]

    def _read_segments(self) -> Iterable[Row]:
        for tag, count in self.segments.items():
            for number in range(count):
                yield from self._read(_segment_name(tag, number))

    def _read(self, name: str) -> list[Row]:
        try:
            content = self._log.read_bytes(name)
        except FileNotFoundError:
            self._warn(name, "is gone: measurements.csv lacks its rows")
            return []
        whole_lines = content[: content.rfind(b"\n") + 1]
        rows = list(csv.DictReader(io.StringIO(whole_lines.decode(), "")))
        if not rows or len(whole_lines) < self.sizes.get(name, len(content)):
            self._warn(name, "is cut short: measurements.csv lacks some of its rows")
        return rows

    def _warn(self, name: str, problem: str) -> None:
        if name not in self._damaged:
            self._damaged.add(name)
            console.warn(f"{self._log}/{name} {problem}.")


class _Csv:
    def __init__(
        self, folder: Folder, name: str, columns: list[str], all_rows: Callable[[], Iterable[Row]]
    ) -> None:
        self._folder, self._name = folder, name
        self._columns, self._all_rows = columns, all_rows
        self._file: IO[bytes] | None = None
        self.rewrite()

    def add(self, rows: Sequence[Row]) -> None:
        """Rows that `all_rows` has gained. On a disk, only a new column rewrites the old ones."""
        if self._file and _columns(rows, self._columns) == self._columns:
            self._file.write(_to_csv(rows, self._columns, header=False))
            self._file.flush()
        else:
            self.rewrite()

    def rewrite(self) -> None:
        self.close()
        rows = list(self._all_rows())
        self._columns = _columns(rows, self._columns)
        self._folder.write_bytes(self._name, _to_csv(rows, self._columns))
        if self._folder.is_disk:
            # Kept open: a run that takes over replaces the file, and can't be written into.
            self._file = open(self._folder.file(self._name), "ab")  # noqa: SIM115

    def close(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            file.close()


def _is_number(text: str | None) -> bool:
    try:
        float(text or "")
    except ValueError:
        return False
    return True


def _segment_name(tag: str, number: int) -> str:
    return f"{tag}.{number:06}.csv"


def _columns(rows: Iterable[Row], first: Iterable[str]) -> list[str]:
    return list(dict.fromkeys([*first, *(key for row in rows for key in row)]))


def _to_csv(rows: Iterable[Row], columns: Sequence[str], header: bool = True) -> bytes:
    text = io.StringIO()
    writer = csv.DictWriter(text, columns, lineterminator="\n")
    if header:
        writer.writeheader()
    writer.writerows(rows)
    return text.getvalue().encode()
