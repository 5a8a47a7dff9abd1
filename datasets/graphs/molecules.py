"""Molecules as graphs with the Open Graph Benchmark's features, from its records or SMILES."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from timetrial.common.errors import UsageError, require
from timetrial.datasets import split_files, tfrecords
from timetrial.datasets.graphs.batches import Graph

_CHIRALITIES = ("CHI_UNSPECIFIED", "CHI_TETRAHEDRAL_CW", "CHI_TETRAHEDRAL_CCW", "CHI_OTHER")
_HYBRIDISATIONS = ("SP", "SP2", "SP3", "SP3D", "SP3D2")
_BONDS = ("SINGLE", "DOUBLE", "TRIPLE", "AROMATIC")
_STEREO = ("STEREONONE", "STEREOZ", "STEREOE", "STEREOCIS", "STEREOTRANS")
_LABELS = {
    **dict.fromkeys(("0", "0.0", "false"), 0.0),
    **dict.fromkeys(("1", "1.0", "true"), 1.0),
    **dict.fromkeys(("", "na", "nan"), math.nan),
}


def from_records(path: Path) -> Iterator[Graph]:
    for record in tfrecords.read(path):
        yield Graph(*tfrecords.features(record, "node_feat", "edge_feat", "edge_index", "labels"))


def from_tables(paths: Sequence[Path], names: list[str]) -> Iterator[Graph]:
    """With a column `smiles`, and the labels in the columns `names`."""
    for place, row in (
        each for path in paths for each in split_files.records(path, "smiles", *names)
    ):
        for name in (name for name in names if row[name].lower() not in _LABELS):
            raise UsageError(f"{place}: {name} is {row[name]!r}. A label is 0, 1 or empty.")
        if (graph := from_smiles(row["smiles"], [_LABELS[row[n].lower()] for n in names])) is None:
            raise UsageError(f"{place}: RDKit can't read {row['smiles']!r} as a molecule.")
        yield graph


def label_names(path: Path) -> list[str]:
    """Every column of a table but `smiles` and an identifier."""
    _, first = next(split_files.records(path, "smiles"), ("", {}))
    return [name for name in first if name not in ("", "smiles", "id", "mol_id", "name")]


def from_smiles(smiles: str, labels: Sequence[float]) -> Graph | None:
    chemistry = require("rdkit.Chem", "graphs")
    with require("rdkit.rdBase", "graphs").BlockLogs():
        molecule = chemistry.MolFromSmiles(smiles)
    if molecule is None or not molecule.GetNumAtoms():
        return None
    bonds = list(molecule.GetBonds())
    return Graph(
        [_of_atom(atom) for atom in molecule.GetAtoms()],
        [_of_bond(bond) for bond in bonds],
        [(bond.GetBeginAtomIdx(), bond.GetEndAtomIdx()) for bond in bonds],
        labels,
    )


def _of_atom(atom: Any) -> list[int]:
    return [
        _place(atom.GetAtomicNum(), range(1, 119)),
        _place(atom.GetChiralTag().name, _CHIRALITIES),
        _place(atom.GetTotalDegree(), range(11)),
        _place(atom.GetFormalCharge(), range(-5, 6)),
        _place(atom.GetTotalNumHs(), range(9)),
        _place(atom.GetNumRadicalElectrons(), range(5)),
        _place(atom.GetHybridization().name, _HYBRIDISATIONS),
        atom.GetIsAromatic(),
        atom.IsInRing(),
    ]


def _of_bond(bond: Any) -> list[int]:
    kind, stereo = bond.GetBondType().name, bond.GetStereo().name
    return [_place(kind, _BONDS), _place(stereo, _STEREO), bond.GetIsConjugated()]


def _place(value: Any, known: Sequence[Any]) -> int:
    """Any other value comes after them."""
    return known.index(value) if value in known else len(known)
