"""Predicting a yes or no from numbers and categories: clicks, late flights, or a user's rows."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from timetrial.common.errors import UsageError
from timetrial.datasets import ledger, tables
from timetrial.datasets.arrays import Arrays
from timetrial.datasets.clicks import cache, columns, parsing
from timetrial.workloads import settings, twinned
from timetrial.workloads.dlrm import flights
from timetrial.workloads.dlrm.built_in import OFFICIAL, TWIN

_PIECE = re.compile(r"day_(\d+)_(\d\d)")
_HELD_OUT_DAY, _TEST_PIECES = 23, 19
_MOST_MADE_UP = 2**18


class Task(twinned.Task):
    built_in = (OFFICIAL, TWIN)
    official_data = twinned.Official(
        folders=("criteo1tb",),
        expected=(
            "the text files day_0_00 to day_23_35: Criteo's 1 TB click logs, from "
            "ailab.criteo.com, with each day cut into pieces of 5,000,000 lines."
        ),
        test_target=0.126041,
        test_examples=95_000_000,
    )
    twin_data = twinned.Twin(
        "nycflights13",
        "nycflights13/data/flights.csv.zip",
        fixes=("dense_features", "categorical_features"),
    )
    libraries, extra = ("pyarrow", "farmhash"), "clicks"
    figure_names = ("loss",)
    most_eval_rows = 32_768
    column_rules: ClassVar[Mapping[str, settings.Rule]] = {
        "label": settings.TEXT,
        **dict.fromkeys(("numbers", "categories", "ignore"), settings.COLUMNS),
        "decimal": ('"." or ","', lambda v: v in (".", ",")),
    }

    def holds_official(self, folder: Path) -> bool:
        return any(_PIECE.fullmatch(path.name) for path in folder.glob("day_*"))

    def open_official(self, folder: Path) -> twinned.Splits:
        if self._columns() != parsing.Criteo.columns:
            raise UsageError("Criteo's rows have 13 dense and 26 categorical features.")
        matches = ((_PIECE.fullmatch(path.name), path) for path in folder.glob("day_*"))
        splits: dict[str, list[Path]] = {}
        for day, piece, path in sorted((int(m[1]), int(m[2]), path) for m, path in matches if m):
            held_out = "test" if piece < _TEST_PIECES else "validation"
            splits.setdefault("train" if day < _HELD_OUT_DAY else held_out, []).append(path)
        for split, files in (("train", "days 0 to 22"), ("validation", "day_23_19 to day_23_35")):
            if split not in splits:
                raise UsageError(f"{folder} has none of {files}, which are the split {split!r}.")
        return _splits({name: [*map(parsing.Criteo, paths)] for name, paths in splits.items()})

    def open_own(self, folder: Path) -> twinned.Splits:
        found = tables.find(folder, "a label, numbers and categories")
        splits, unused = self._own(found.splits)
        return dataclasses.replace(splits, left_out=found.left_out + unused)

    def open_twin(self, file: Path) -> twinned.Splits:
        use = flights.as_tables(file)
        files = {name: [use.folder / f"{name}.tsv"] for name in ("train", "validation")}
        return self._own(files)[0]

    def made_up(self, examples: int) -> twinned.Splits:
        draws, count = np.random.RandomState(0), min(examples, _MOST_MADE_UP)
        dense = np.log1p(draws.randint(0, 100, (count, self.shape.dense_features)))
        ids = draws.randint(0, parsing.EXACT_RANGE, (count, self.shape.categorical_features))
        inputs, labels = np.hstack((dense, ids)), draws.randint(0, 2, count)
        made = Arrays(inputs=inputs.astype(np.float32), targets=labels.astype(np.float32))
        return twinned.Splits(made, made)

    def figures(self, scores: Mapping[str, Any]) -> dict[str, float]:
        return {"loss": float(scores["loss"].mean(dtype=np.float64))}

    def _columns(self) -> parsing.Columns:
        return parsing.Columns(self.shape.dense_features, self.shape.categorical_features)

    def _own(self, files: Mapping[str, list[Path]]) -> tuple[twinned.Splits, tuple[str, ...]]:
        """The splits, and what their tables have beside them."""
        paths = [path for each in files.values() for path in each]
        chosen = columns.choose(paths, self._columns(), self.definition.data.columns or {})
        splits = _splits({name: [chosen[path] for path in each] for name, each in files.items()})
        label, *features = names = chosen[paths[0]].names
        contents, count = dict(splits.contents), self.shape.dense_features
        if any(each.table.has_header for each in chosen.values()):
            contents["train"] += (
                f". The label is {label!r}, the numbers are {tables.listed(features[:count])}, and "
                f"the categories are {tables.listed(features[count:])}"
            )
        unused = tables.left_out((each.table for each in chosen.values()), names)
        return dataclasses.replace(splits, contents=contents), unused


def _splits(sources: Mapping[str, Sequence[cache.Source]]) -> twinned.Splits:
    found: dict[str, Any] = cache.converted(sources)
    contents = {}
    for name, rows in found.items():
        files = ledger.contents(len(rows), "row", [source.path for source in rows.sources])
        contents[name] = f"{files}, {rows.total('positives'):,} with the label 1"
        if missing := rows.total("missing"):
            contents[name] += f", and {ledger.counted(missing, 'missing number')} taken as 0"
    is_respelled = any(rows.total("respelled") for rows in found.values())
    return twinned.Splits(**found, contents=contents, scores_as_before=not is_respelled)
