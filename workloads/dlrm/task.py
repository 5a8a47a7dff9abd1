"""Predicting a yes or no from numbers and categories: clicks, late flights, or a user's rows."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from timetrial.common.errors import UsageError
from timetrial.datasets import split_files
from timetrial.datasets.arrays import Arrays
from timetrial.datasets.clicks import parsing, rows
from timetrial.workloads import twinned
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

    def holds_official(self, folder: Path) -> bool:
        return any(_PIECE.fullmatch(path.name) for path in folder.glob("day_*"))

    def open_official(self, folder: Path) -> twinned.Splits:
        columns = parsing.Columns(self.shape.dense_features, self.shape.categorical_features, True)
        if (columns.numbers, columns.categories) != (13, len(parsing.CRITEO_RANGES)):
            raise UsageError("Criteo's rows have 13 dense and 26 categorical features.")
        matches = ((_PIECE.fullmatch(path.name), path) for path in folder.glob("day_*"))
        splits: dict[str, list[Path]] = {}
        for day, piece, path in sorted((int(m[1]), int(m[2]), path) for m, path in matches if m):
            held_out = "test" if piece < _TEST_PIECES else "validation"
            splits.setdefault("train" if day < _HELD_OUT_DAY else held_out, []).append(path)
        for split, files in (("train", "days 0 to 22"), ("validation", "day_23_19 to day_23_35")):
            if split not in splits:
                raise UsageError(f"{folder} has none of {files}, which are the split {split!r}.")
        return self._converted(splits, columns)

    def open_own(self, folder: Path) -> twinned.Splits:
        if not (splits := split_files.by_split(folder, "csv|tsv")):
            raise UsageError(f"{folder} needs train.csv and validation.csv, or .tsv files.")
        return self._converted(splits)

    def open_twin(self, file: Path) -> twinned.Splits:
        return self._converted(flights.as_tables(file))

    def made_up(self, examples: int) -> twinned.Splits:
        draws, count = np.random.RandomState(0), min(examples, _MOST_MADE_UP)
        dense = np.log1p(draws.randint(0, 100, (count, self.shape.dense_features)))
        ids = draws.randint(0, parsing.EXACT_RANGE, (count, self.shape.categorical_features))
        inputs, labels = np.hstack((dense, ids)), draws.randint(0, 2, count)
        made = Arrays(inputs=inputs.astype(np.float32), targets=labels.astype(np.float32))
        return twinned.Splits(made, made)

    def figures(self, scores: Mapping[str, Any]) -> dict[str, float]:
        return {"loss": float(scores["loss"].mean(dtype=np.float64))}

    def _converted(
        self, splits: dict[str, list[Path]], columns: parsing.Columns | None = None
    ) -> twinned.Splits:
        own = parsing.Columns(self.shape.dense_features, self.shape.categorical_features)
        converted: dict[str, Any] = rows.converted(splits, columns or own)
        return twinned.Splits(**converted)
