"""Molecules as graphs with the Open Graph Benchmark's features, from its records or SMILES."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from timetrial.common.errors import UsageError, require
from timetrial.datasets import cells, host, tables, tfrecords
from timetrial.datasets.graphs import batches
from timetrial.datasets.graphs.batches import Graph
from timetrial.datasets.ledger import Ledger, Spot

_CHIRALITIES = ("CHI_UNSPECIFIED", "CHI_TETRAHEDRAL_CW", "CHI_TETRAHEDRAL_CCW", "CHI_OTHER")
_HYBRIDISATIONS = ("SP", "SP2", "SP3", "SP3D", "SP3D2")
_BONDS = ("SINGLE", "DOUBLE", "TRIPLE", "AROMATIC")
_STEREO = ("STEREONONE", "STEREOZ", "STEREOE", "STEREOCIS", "STEREOTRANS")
_IDENTIFIERS = ("id", "mol_id", "name")

#: Each row's place, and its graph or else the text that RDKit can't read.
Molecules = Iterator[tuple[Spot, Graph | str]]


def as_arrays(molecules: Molecules, split: str, origin: Path) -> dict[str, np.ndarray]:
    """What `batches.Graphs` takes."""
    host.notify(f"Reading the molecules of {split!r} in {origin}.")
    ledger, unread, latest = Ledger("molecule"), 0, str(origin)

    def readable() -> Iterator[Graph]:
        nonlocal unread, latest
        for spot, graph in molecules:
            if isinstance(graph, str):
                ledger.leave_out("{} that RDKit can't read", spot, graph)
                unread += 1
            else:
                ledger.keep(spot)
                latest = str(spot)
                yield graph
        if unread > len(ledger):
            raise UsageError(f"most rows hold no SMILES. {ledger.arrays()['left_out'][0]}")

    try:
        return batches.as_arrays(readable()) | ledger.arrays()
    except ValueError as error:
        raise UsageError(f"can't read {latest}: {error}.") from None


def from_records(paths: Iterable[Path]) -> Molecules:
    for path in paths:
        with tfrecords.explained(path):
            for number, record in enumerate(tfrecords.read(path), 1):
                parts = tfrecords.features(record, "node_feat", "edge_feat", "edge_index", "labels")
                yield Spot(path, number, "record"), Graph(*parts)


def from_tables(found: Iterable[tables.Table], names: Sequence[str]) -> Molecules:
    """`names` are the column of the SMILES, and then those of the labels."""
    for spot, (smiles, *texts) in tables.records(found, names):
        labels = []
        for name, text in zip(names[1:], texts, strict=True):
            try:
                labels.append(cells.label(text))
            except ValueError as error:
                raise UsageError(f"{spot}: {name} is {text[:60]!r}. {error}, or empty.") from None
        yield spot, from_smiles(smiles, labels) or smiles


def label_names(table: tables.Table, smiles: str, keys: Mapping[str, Any]) -> list[str]:
    """Those that `keys` choose, or else every column but the SMILES and an identifier."""
    ignored, chosen = (tables.names_in(keys.get(key, ())) for key in ("ignore", "label"))
    for name in (*ignored, *chosen):
        table.column(name)
    others = ("", tables.name_of(smiles), *_IDENTIFIERS, *ignored)
    return [*dict.fromkeys(chosen)] or [name for name in table.names if name not in others]


def from_smiles(smiles: str, labels: Sequence[float]) -> Graph | None:
    chemistry = require("rdkit.Chem", "graphs")
    options = chemistry.SmilesParserParams()
    options.parseName = False  # Or `C C O` would be methane, with the name `C O`.
    with require("rdkit.rdBase", "graphs").BlockLogs():
        molecule = chemistry.MolFromSmiles(smiles, options) if smiles.isascii() else None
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
