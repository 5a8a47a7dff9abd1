"""Predicting a molecule's properties: OGB's bioassays, B3DB's drugs, or a user's SMILES."""

import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from timetrial.common.errors import UsageError
from timetrial.datasets import conversions, host, split_files, tfrecords
from timetrial.datasets.examples import Reordered
from timetrial.datasets.graphs import batches, molecules
from timetrial.workloads import twinned
from timetrial.workloads.gnn.built_in import OFFICIAL, TWIN

_RECORDS = "ogbg_molpcba/0.1.3"
#: The mean size of AlgoPerf's graphs.
_NODES, _EDGES = 26, 56


class Task(twinned.Task):
    built_in = (OFFICIAL, TWIN)
    official_data = twinned.Official(
        folders=("ogbg",),
        expected=f"{_RECORDS}, which TFDS builds as ogbg_molpcba.",
        test_target=0.268729,
        test_examples=43_793,
    )
    twin_data = twinned.Twin("qc-b3db", "B3DB/B3DB_classification.tsv", fixes=("outputs",))
    libraries, extra = ("sklearn",), "graphs"
    figure_names = ("accuracy", "loss", "mean_average_precision")
    has_rows = False
    most_eval_rows = 2048

    def holds_official(self, folder: Path) -> bool:
        return (folder / _RECORDS).is_dir()

    def open_official(self, folder: Path) -> twinned.Splits:
        names = ("train", "validation", "test")
        found = {
            name: tfrecords.shards(folder / _RECORDS, f"ogbg_molpcba-{name}") for name in names
        }
        for name in (name for name in names[:2] if not found[name]):
            raise UsageError(f"{folder / _RECORDS} has no ogbg_molpcba-{name}.tfrecord-*.")

        def read(paths: list[Path]) -> Iterator[batches.Graph]:
            for path in paths:
                with tfrecords.explained(path):
                    yield from molecules.from_records(path)

        return self._splits({n: self._converted(n, f, read(f)) for n, f in found.items() if f})

    def open_own(self, folder: Path) -> twinned.Splits:
        if not (found := split_files.by_split(folder, "csv|tsv")):
            raise UsageError(
                f"{folder} needs train.csv and validation.csv, with a column `smiles`."
            )
        names = molecules.label_names(found["train"][0])
        self._check_outputs(found["train"][0], len(names))
        return self._splits(
            {
                n: self._converted(n, f, molecules.from_tables(f, names), names)
                for n, f in found.items()
            }
        )

    def open_twin(self, file: Path) -> twinned.Splits:
        names = ("train", "validation")
        return self._splits(
            {n: self._converted(n, [file], _drugs(file, n != "train"), n) for n in names}
        )

    def made_up(self, examples: int) -> twinned.Splits:
        draws = np.random.RandomState(0)

        def graph(nodes: int) -> batches.Graph:
            bonds = nodes + _EDGES // 2 - _NODES
            return batches.Graph(
                draws.randint(0, 8, (nodes, batches.NODE_FEATURES)),
                draws.randint(0, 4, (bonds, batches.EDGE_FEATURES)),
                draws.randint(0, nodes, (bonds, 2)),
                draws.randint(0, 2, self.shape.outputs),
            )

        graphs = batches.Graphs(batches.as_arrays(map(graph, range(_NODES - 11, _NODES + 12))))
        return twinned.Splits(graphs, graphs)

    def figures(self, scores: Mapping[str, Any]) -> dict[str, float]:
        counted, is_yes = scores["weights"] > 0, scores["targets"] > 0
        count = max(int(counted.sum()), 1)
        return {
            "accuracy": int(((scores["logits"] > 0) == is_yes)[counted].sum()) / count,
            "loss": float(scores["loss"].sum(dtype=np.float64)) / count,
            "mean_average_precision": _mean_average_precision(scores["logits"], is_yes, counted),
        }

    def flops_per_token(self) -> float:
        """For a graph of the mean size. The audit would count the padding too."""
        shape, each = self.shape, {"edge": _EDGES, "node": _NODES, "global": 1}
        updates = (update for step in range(shape.steps) for update in shape.updates(step))
        return 6 * sum(each[part] * math.prod(size) for part, sizes in updates for size in sizes)

    def _converted(
        self, split: str, paths: list[Path], graphs: Iterator[batches.Graph], settings: Any = ()
    ) -> batches.Graphs:
        def convert() -> dict[str, np.ndarray]:
            host.notify(f"Reading the molecules of {split!r} in {paths[0]}.")
            try:
                return batches.as_arrays(graphs)
            except ValueError as error:
                raise UsageError(f"can't read {paths[0]}: {error}.") from None

        arrays = conversions.arrays("graphs", paths, convert, settings)
        self._check_outputs(paths[0], arrays["labels"].shape[1])
        return batches.Graphs(arrays)

    def _check_outputs(self, path: Path, labels: int) -> None:
        if labels != self.shape.outputs:
            raise UsageError(
                f"{path} has {labels} labels for each molecule, and `model.outputs` is "
                f"{self.shape.outputs}."
            )

    def _splits(self, found: dict[str, Any]) -> twinned.Splits:
        if not found["validation"].has_positive():
            raise UsageError("no validation label is 1, so there is no average precision.")
        # In their own order, a batch's graphs may all be large, and so need a shape of their own.
        test = found.get("test")
        return twinned.Splits(
            found["train"], Reordered(found["validation"]), test and Reordered(test)
        )


def _mean_average_precision(logits: np.ndarray, is_yes: np.ndarray, counted: np.ndarray) -> float:
    """Over the tasks that have a positive, from fp32 probabilities, whose ties count."""
    from scipy.special import expit
    from sklearn.metrics import average_precision_score

    if np.isnan(logits).any():
        return math.nan
    tasks = zip(expit(logits).T, is_yes.T, counted.T, strict=True)
    each = [
        average_precision_score(yes[rows], p[rows]) for p, yes, rows in tasks if yes[rows].any()
    ]
    return float(np.mean(each)) if each else math.nan


def _drugs(file: Path, held_out: bool) -> Iterator[batches.Graph]:
    """Does it stay out of the brain? Stereoisomers share a split, by their formula."""
    import pandas

    table = pandas.read_csv(file, sep="\t")
    for smiles, inchi, label in zip(table.SMILES, table.Inchi, table["BBB+/BBB-"], strict=True):
        if split_files.is_held_out(inchi.split("/")[1], one_in=5) == held_out:
            graph = molecules.from_smiles(smiles, [label == "BBB-"])
            yield from [graph] if graph else []  # RDKit rejects a few valences.
