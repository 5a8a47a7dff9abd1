"""Predicting a molecule's properties: OGB's bioassays, B3DB's drugs, or a user's SMILES."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np

from timetrial.common.errors import UsageError
from timetrial.common.metrics import Metric
from timetrial.datasets import conversions, ledger, split_files, tables, tfrecords
from timetrial.datasets.examples import SPLITS, Data, Reordered
from timetrial.datasets.graphs import batches, molecules
from timetrial.workloads import data_sources, settings
from timetrial.workloads.families import algoperf_task, proxy_task
from timetrial.workloads.families.gnn import metrics
from timetrial.workloads.families.gnn.config import GnnConfig
from timetrial.workloads.family import DataFlags, Family, SmallCase
from timetrial.workloads.task import DataChoice, Task

_RECORDS = "ogbg_molpcba/0.1.3"
#: The mean size of AlgoPerf's graphs.
_NODES, _EDGES = 26, 56


def _has_official(folder: Path) -> bool:
    return (folder / _RECORDS).is_dir()


def _read_official(task: Task[GnnConfig], folder: Path, flags: DataFlags) -> Data:
    home, files = folder / _RECORDS, {}
    for split in SPLITS:
        if shards := tfrecords.shards(home, f"ogbg_molpcba-{split}", optional=split == "test"):
            files[split] = shards
    return _splits(task.config, files, lambda split: molecules.from_records(files[split]))


def _read_own(task: Task[GnnConfig], folder: Path) -> Data:
    config, keys = task.config, task.data.columns or {}
    found, smiles = tables.find(folder, "a column `smiles`"), keys.get("smiles", "smiles")
    read = tables.with_columns(found.splits, smiles=smiles)
    labels = molecules.label_names(read["train"][0], smiles, keys)
    advice = f" They are {tables.listed(labels)}. `data.label` or `data.ignore` chooses others."
    _check_outputs(config, read["train"][0].path, len(labels), advice)
    names = [smiles, *labels]
    splits = _splits(config, found.splits, lambda n: molecules.from_tables(read[n], names), names)
    unused = tables.left_out(read, names)
    return dataclasses.replace(splits, left_out=found.left_out + unused + splits.left_out)


def _read_twin(task: Task[GnnConfig], file: Path) -> Data:
    files = {name: [file] for name in ("train", "validation")}
    return _splits(task.config, files, lambda split: _drugs(file, split != "train"))


def _synthetic(config: GnnConfig, count: int) -> Data:
    draws = np.random.RandomState(0)

    def graph(nodes: int) -> batches.Graph:
        bonds = nodes + _EDGES // 2 - _NODES
        return batches.Graph(
            draws.randint(0, 8, (nodes, batches.NODE_FEATURES)),
            draws.randint(0, 4, (bonds, batches.EDGE_FEATURES)),
            draws.randint(0, nodes, (bonds, 2)),
            draws.randint(0, 2, config.outputs),
        )

    graphs = batches.Graphs(batches.as_arrays(map(graph, range(_NODES - 11, _NODES + 12))))
    return Data(graphs, graphs)


def _flops_per_graph(config: GnnConfig) -> float:
    """For a graph of the mean size. The audit would count the padding too."""
    each = {"edge": _EDGES, "node": _NODES, "global": 1}
    updates = (update for step in range(config.steps) for update in config.updates(step))
    return 6 * sum(each[part] * math.prod(size) for part, sizes in updates for size in sizes)


def _check_outputs(config: GnnConfig, path: Path, labels: int, advice: str = "") -> None:
    if labels != config.outputs:
        raise UsageError(
            f"{path} has {labels} labels for each molecule, and `model.outputs` is "
            f"{config.outputs}.{advice}"
        )


def _splits(
    config: GnnConfig,
    files: Mapping[str, list[Path]],
    read: Callable[[str], molecules.Molecules],
    columns: Sequence[str] = (),
) -> Data:
    """`columns` are those of a user's tables: the SMILES, and then the labels."""
    found, contents = {}, {}
    for split, paths in files.items():
        convert = functools.partial(molecules.as_arrays, read(split), split, paths[0])
        found[split] = conversions.arrays("molecules", paths, convert, (split, columns))
        labels = found[split]["labels"]
        _check_outputs(config, paths[0], labels.shape[1])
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
    return Data(
        graphs["train"],
        Reordered(graphs["validation"]),
        Reordered(graphs["test"]) if "test" in graphs else None,
        scores_as_before=bool((is_ranked == has_one).all()),
        contents=contents,
        left_out=ledger.left_out(found),
    )


def _drugs(file: Path, held_out: bool) -> molecules.Molecules:
    """Does it stay out of the brain? Stereoisomers share a split, by their formula."""
    import pandas

    table = pandas.read_csv(file, sep="\t")
    rows = zip(table.SMILES, table.Inchi, table["BBB+/BBB-"], strict=True)
    for line, (smiles, inchi, label) in enumerate(rows, 2):
        if split_files.is_held_out(inchi.split("/")[1], one_in=5) == held_out:
            graph = molecules.from_smiles(smiles, [label == "BBB-"])
            yield from [(ledger.Spot(file, line), graph)] if graph else []  # A few bad valences.


FAMILY = Family(
    package=__package__,
    config=GnnConfig,
    data={
        "ogbg": data_sources.algoperf(
            _read_official,
            is_in=_has_official,
            folders=("ogbg",),
            expected=f"{_RECORDS}, which TFDS builds as ogbg_molpcba.",
            test_target=0.268729,
            test_examples=43_793,
        ),
        "b3db": data_sources.packaged(
            _read_twin, "qc-b3db", "B3DB/B3DB_classification.tsv", fixes=("outputs",)
        ),
        None: data_sources.own_folder(_read_own),
    },
    synthetic=_synthetic,
    compute_metrics=metrics.compute_metrics,
    metric_names=("accuracy", "loss", "mean_average_precision"),
    data_columns={"smiles": settings.TEXT, **dict.fromkeys(("label", "ignore"), settings.COLUMNS)},
    libraries=("sklearn",),
    extra="graphs",
    flops_per_token=_flops_per_graph,
    max_eval_rows=lambda config: 2048,
    has_rows=False,
    small_case=SmallCase(
        config={"embed_width": 64, "hidden_widths": (64,), "steps": 1, "outputs": 16},
        random_settings=("dropout_rate",),
    ),
)
OFFICIAL = algoperf_task(
    name="ogbg",
    family=FAMILY,
    config=GnnConfig(embed_width=256, hidden_widths=(256,), steps=5, outputs=128, dropout_rate=0.1),
    data=DataChoice("ogbg"),
    metric=Metric("mean_average_precision", higher_is_better=True),
    target=0.28098,
    budget_sec=11_303,
    eval_period_sec=452,
    step_hint=52_000,
    batch_size=512,
    eval_batch_size=32_768,
    num_train_examples=350_343,
    num_validation_examples=43_793,
    num_eval_train_examples=43_793,
)
TWIN = Task(
    name="b3db_gnn",
    family=FAMILY,
    metric=OFFICIAL.metric,
    config=GnnConfig(embed_width=32, hidden_widths=(48,), steps=2, outputs=1, dropout_rate=0.0),
    data=DataChoice(
        "b3db", fingerprint="660b488724422cb6f6f086233e85b2505f38c1b0c2047cc62bb7980bab4c51bc"
    ),
    target=0.789,
    budget_sec=180,
    eval_period_sec=2,
    step_hint=800,
    batch_size=64,
    eval_batch_size=256,
    num_eval_train_examples=256,
    group="laptop",
)
# With AlgoPerf's dropout, and a target that is reached well before the end.
PROXY = proxy_task(
    TWIN,
    name="ogbg_proxy",
    config=dataclasses.replace(TWIN.config, hidden_widths=(32,), dropout_rate=0.1),
    target=0.8,
    steps=4000,
    batch_size=32,
)
BUILT_IN = (OFFICIAL, TWIN, PROXY)
