"""Predicting a molecule's properties: OGB's bioassays, B3DB's drugs, or a user's SMILES."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from timetrial.common.errors import UsageError
from timetrial.datasets import conversions, host, ledger, split_files, tables, tfrecords
from timetrial.datasets.examples import LAST_SAMPLED_REVISION, Reordered
from timetrial.datasets.graphs import batches, molecules
from timetrial.workloads import settings, twinned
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
    column_rules: ClassVar[Mapping[str, settings.Rule]] = {
        "smiles": settings.TEXT,
        **dict.fromkeys(("label", "ignore"), settings.COLUMNS),
    }

    def holds_official(self, folder: Path) -> bool:
        return (folder / _RECORDS).is_dir()

    def open_official(self, folder: Path) -> twinned.Splits:
        names = ("train", "validation", "test")
        found = {
            name: tfrecords.shards(folder / _RECORDS, f"ogbg_molpcba-{name}") for name in names
        }
        for name in (name for name in names[:2] if not found[name]):
            raise UsageError(f"{folder / _RECORDS} has no ogbg_molpcba-{name}.tfrecord-*.")
        files = {name: paths for name, paths in found.items() if paths}
        return self._splits(files, lambda split: molecules.from_records(files[split]))

    def open_own(self, folder: Path) -> twinned.Splits:
        keys, found = self.definition.data.columns or {}, tables.find(folder, "a column `smiles`")
        smiles = keys.get("smiles", "smiles")
        read = {
            name: tables.with_columns(each, smiles=smiles) for name, each in found.splits.items()
        }
        labels = molecules.label_names(read["train"][0], smiles, keys)
        advice = f" They are {tables.listed(labels)}. `data.label` or `data.ignore` chooses others."
        self._check_outputs(read["train"][0].path, len(labels), advice)
        names = [smiles, *labels]
        splits = self._splits(found.splits, lambda n: molecules.from_tables(read[n], names), names)
        unused = tables.left_out((table for each in read.values() for table in each), names)
        return dataclasses.replace(splits, left_out=found.left_out + unused + splits.left_out)

    def open_twin(self, file: Path) -> twinned.Splits:
        files = {name: [file] for name in ("train", "validation")}
        return self._splits(files, lambda split: _drugs(file, split != "train"))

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
        ranked = counted
        is_own = not (self.is_official or self.is_twin)
        if is_own and self.data and self.data.revision > LAST_SAMPLED_REVISION:
            # Any model has an average precision of 1 on a label that is never 0.
            ranked = counted & (counted & ~is_yes).any(axis=0)
        return {
            "accuracy": int(((scores["logits"] > 0) == is_yes)[counted].sum()) / count,
            "loss": float(scores["loss"].sum(dtype=np.float64)) / count,
            "mean_average_precision": _mean_average_precision(scores["logits"], is_yes, ranked),
        }

    def flops_per_token(self) -> float:
        """For a graph of the mean size. The audit would count the padding too."""
        shape, each = self.shape, {"edge": _EDGES, "node": _NODES, "global": 1}
        updates = (update for step in range(shape.steps) for update in shape.updates(step))
        return 6 * sum(each[part] * math.prod(size) for part, sizes in updates for size in sizes)

    def _check_outputs(self, path: Path, labels: int, advice: str = "") -> None:
        if labels != self.shape.outputs:
            raise UsageError(
                f"{path} has {labels} labels for each molecule, and `model.outputs` is "
                f"{self.shape.outputs}.{advice}"
            )

    def _splits(
        self,
        files: Mapping[str, list[Path]],
        read: Callable[[str], molecules.Molecules],
        columns: Sequence[str] = (),
    ) -> twinned.Splits:
        """`columns` are those of a user's tables: the SMILES, and then the labels."""
        found, contents = {}, {}
        for split, paths in files.items():

            def convert(split: str = split, first: Path = paths[0]) -> dict[str, np.ndarray]:
                host.notify(f"Reading the molecules of {split!r} in {first}.")
                return molecules.as_arrays(read(split), first)

            found[split] = conversions.arrays("molecules", paths, convert, (split, columns))
            labels = found[split]["labels"]
            self._check_outputs(paths[0], labels.shape[1])
            ones, zeros = (int((labels == value).sum()) for value in (1, 0))
            contents[split] = (
                f"{ledger.contents(len(labels), 'molecule', paths)}, with {ones:,} positive, "
                f"{zeros:,} negative and {labels.size - ones - zeros:,} missing labels"
            )
            if not ones + zeros:
                raise UsageError(f"{paths[0]} has no labels, which the split {split!r} needs.")
        has_one, has_zero = ((found["validation"]["labels"] == n).any(axis=0) for n in (1, 0))
        is_ranked = has_one & has_zero if columns else has_one
        if not is_ranked.any():
            raise UsageError(
                f"no label has both a 1 and a 0 in {files['validation'][0]}, so there is no "
                "average precision."
            )
        if columns:
            contents["train"] += f". The labels are {tables.listed(columns[1:])}"
        if unranked := [name for name, ok in zip(columns[1:], is_ranked, strict=False) if not ok]:
            contents["validation"] += (
                f". The mean average precision is without {tables.listed(unranked)}, for lack of a "
                "1 or a 0"
            )
        graphs = {split: batches.Graphs(arrays) for split, arrays in found.items()}
        # In their own order, a batch's graphs may all be large, and so need a shape of their own.
        return twinned.Splits(
            graphs["train"],
            Reordered(graphs["validation"]),
            Reordered(graphs["test"]) if "test" in graphs else None,
            scores_as_before=bool((is_ranked == has_one).all()),
            contents=contents,
            left_out=ledger.left_out(found),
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


def _drugs(file: Path, held_out: bool) -> molecules.Molecules:
    """Does it stay out of the brain? Stereoisomers share a split, by their formula."""
    import pandas

    table = pandas.read_csv(file, sep="\t")
    rows = zip(table.SMILES, table.Inchi, table["BBB+/BBB-"], strict=True)
    for line, (smiles, inchi, label) in enumerate(rows, 2):
        if split_files.is_held_out(inchi.split("/")[1], one_in=5) == held_out:
            graph = molecules.from_smiles(smiles, [label == "BBB-"])
            yield from [(ledger.Spot(file, line), graph)] if graph else []  # A few bad valences.
