"""Makes one rank's files from a checkpoint that another number of devices or processes wrote.

The old ranks are read one at a time, so that memory never holds a sharded state whole. What they
hold alike is copied, and what they have split is split anew. Anything else is refused by name.
"""

import abc
import base64
import dataclasses
import hashlib
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from timetrial.runners.checkpoints.codec import Node

Files = dict[str, bytes]
STATE_FILE, RUNNER_FILE = "state.json", "runner.json"

_GENERATORS = re.compile(r"python_rng|numpy_rng|framework\['[cg]pu_rng'\]")
#: A node's members that hold other nodes, or that say nothing of its value.
_NO_VALUES = ("items", "parts", "attributes", "captured", "state_dict", "origin", "left_out", "id")


class Unmovable(Exception):
    """State that is of no use to another number of devices. The message names it, and says why."""

    @classmethod
    def differing(cls, path: str) -> "Unmovable":
        return cls(f"{path} differs between the devices")


class Layout(NamedTuple):
    devices: int
    processes: int

    def __str__(self) -> str:
        text = f"{self.devices} device{'s' * (self.devices > 1)}"
        return text + f" on {self.processes} hosts" * (1 < self.processes < self.devices)


@dataclasses.dataclass(frozen=True)
class Move:
    old: Layout
    new: Layout
    #: The new rank whose files are made.
    rank: int
    batch_size: int
    #: Whether the plug-in's arrays have a leading axis of devices, as under `jax.pmap`.
    has_device_axis: bool


class Part(NamedTuple):
    path: str
    node: Node
    #: Whether it is within a dict that has a batch's keys.
    is_in_batch: bool


class Regrouper(abc.ABC):
    """A framework's share of the work. The first rank that it opens gives all that isn't split."""

    def check(self, tree: Mapping[str, Node]) -> None:  # noqa: B027
        """Refuses objects that were made for the old devices."""

    @abc.abstractmethod
    def open(self, old_rank: int, files: Files) -> dict[str, str]:
        """Takes the weights. Returns a digest, by name, of what all ranks must have alike."""

    @abc.abstractmethod
    def take(self, part: Part) -> str:
        """Takes one of the open rank's arrays, and returns such a digest."""

    @abc.abstractmethod
    def stored_bytes(self, node: Node) -> bytes:
        """As `Codec.get_bytes`, of the open rank."""

    @abc.abstractmethod
    def finish(self, files: Files) -> Files:
        """The first rank's files, regrouped. It edits that rank's array nodes to match."""


class Regrouped(NamedTuple):
    files: Files
    #: Whether the old ranks' global random generators were in different states.
    had_own_generators: bool


def regroup(read: Callable[[int], Files], move: Move, regrouper: Regrouper) -> Regrouped:
    """`read` gives an old rank's files. Raises Unmovable."""
    count = move.old.processes
    first = move.rank % count
    files, runners, had_own_generators = read(first), {}, False
    tree = json.loads(files[STATE_FILE])
    expected = regrouper.open(first, files) | _digests(tree, regrouper)
    runners[first] = json.loads(files[RUNNER_FILE])
    regrouper.check(tree)
    for rank in (rank for rank in range(count) if rank != first):
        other = read(rank)
        found = regrouper.open(rank, other) | _digests(json.loads(other[STATE_FILE]), regrouper)
        runners[rank] = json.loads(other[RUNNER_FILE])
        for path in (path for path in expected | found if expected.get(path) != found.get(path)):
            if not _GENERATORS.match(path):
                raise Unmovable.differing(path)
            had_own_generators = True
    files = regrouper.finish(files)
    documents = {STATE_FILE: tree, RUNNER_FILE: _runner_state(runners, first)}
    files |= {name: json.dumps(document).encode() for name, document in documents.items()}
    return Regrouped(files, had_own_generators)


def _runner_state(runners: Mapping[int, Any], first: int) -> dict[str, Any]:
    """Rank 0's, which has the clock and the log. Its checksums were of that rank's shards.

    So `is_current` names those that were of the saved weights, to be taken again once restored.
    """
    keys = ("prepared_weights", "evaluated_weights")
    current = [
        key
        for key in keys
        if all(
            (checksum := each["progress"].get(key)) and checksum == each.get("weights", checksum)
            for each in runners.values()
        )
    ]
    own = {key: runners[first][key] for key in ("outline", "initial") if key in runners[first]}
    lost = [part for each in runners.values() for part in each.get("lost", ())]
    return runners[0] | own | {"weights": None, "is_current": current, "lost": lost}


def _digests(tree: Mapping[str, Node], regrouper: Regrouper) -> dict[str, str]:
    found, paths = {}, dict[Any, str]()
    for part in parts(tree):
        node = part.node
        if isinstance(node, dict) and "id" in node and node["kind"] != "same":
            paths[node["id"]] = part.path  # Each rank numbers its objects in its own way.
        if node == {"kind": "same", "id": "metrics_logger"}:  # The other ranks' is None.
            found[part.path] = json.dumps(None)
        elif not isinstance(node, dict):
            found[part.path] = json.dumps(node)
        elif node["kind"] in ("same", "address"):
            found[part.path] = str([paths.get(value, value) for value in node.values()])
        elif node["kind"] == "array":
            found[part.path] = regrouper.take(part._replace(node=node["array"]))
        else:
            values = {key: value for key, value in node.items() if key not in _NO_VALUES}
            if isinstance(content := values.get("bytes"), dict):
                values["bytes"] = digest(regrouper.stored_bytes(content["stored"]))
            found[part.path] = json.dumps(values)
    return found


def parts(tree: Mapping[str, Node]) -> Iterator[Part]:
    """Every node of a saved state, under the path that a plug-in's author would know it by."""
    for name, node in tree.items():
        yield from _walk(Part(name, node, False))


def _walk(part: Part) -> Iterator[Part]:
    yield part
    path, node, is_in_batch = part
    if not isinstance(node, dict):
        return
    members = node.get("attributes", {}) | node.get("captured", {})
    steps = [(".state_dict()", node["state_dict"])] if "state_dict" in node else []
    steps += [(f".{name}", member) for name, member in members.items()]
    items = node.get("items") or node.get("parts", [])
    if node["kind"] == "dict":
        is_in_batch |= all(any(key == name for key, _ in items) for name in ("targets", "weights"))
        for number, (key, item) in enumerate(items):
            if isinstance(key, dict):
                steps += [(f"[key {number}].key", key), (f"[key {number}]", item)]
            else:
                steps += [(f"[{key!r}]", item)]
    else:
        if node.get("type", "").endswith((":set", ":frozenset")):  # Each process has its order.
            items = sorted(items, key=json.dumps)
        steps += [(f"[{number}]", item) for number, item in enumerate(items)]
    for step, member in steps:
        yield from _walk(Part(path + step, member, is_in_batch))


def digest(content: Any) -> str:
    """Of bytes, or of an array of them."""
    return base64.b64encode(hashlib.sha256(content).digest()).decode()


def copy_overlap(
    target: Any, target_start: Sequence[int], source: Any, source_start: Sequence[int]
) -> None:
    """Both are boxes within one array, of NumPy or PyTorch, each with its corner's index."""
    into, out_of = [], []
    for to, to_size, at, size in zip(
        target_start, target.shape, source_start, source.shape, strict=True
    ):
        low, high = max(to, at), min(to + to_size, at + size)
        if low >= high:
            return
        into.append(slice(low - to, high - to))
        out_of.append(slice(low - at, high - at))
    target[tuple(into)] = source[tuple(out_of)]
