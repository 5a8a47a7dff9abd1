"""A graph network's settings, and the parameters that follow from them."""

import dataclasses
import itertools
from collections.abc import Iterator

from timetrial.datasets.graphs.batches import EDGE_FEATURES, NODE_FEATURES
from timetrial.workloads.layout import Layout, lecun
from timetrial.workloads.spec import ParameterType


@dataclasses.dataclass(frozen=True)
class Shape:
    embed_width: int
    #: The layers of each update.
    hidden_widths: tuple[int, ...]
    steps: int
    #: The labels of a graph. Its global vector starts as so many zeros.
    outputs: int
    dropout_rate: float

    def updates(self, step: int) -> Iterator[tuple[str, list[tuple[int, int]]]]:
        """What a step updates, in order, each with its layers' inputs and outputs."""
        new = self.hidden_widths[-1]
        old, shared = (new, new) if step else (self.embed_width, self.outputs)
        for part, inputs in (("edge", 3 * old), ("node", old + 2 * new), ("global", 2 * new)):
            yield part, list(itertools.pairwise((inputs + shared, *self.hidden_widths)))

    def layout(self) -> Layout:
        last, numbers = f"Dense_{3 * self.steps * len(self.hidden_widths)}", itertools.count()
        layout = Layout(max(self.hidden_widths), "decoder", last)
        for part, features in (("node", NODE_FEATURES), ("edge", EDGE_FEATURES)):
            shape, kind = (self.embed_width, features), ParameterType.EMBEDDING
            layout.layer(f"{part}_embedder", f"{part}_embedding", shape, lecun, kind=kind)
        for step in range(self.steps):
            for part, sizes in self.updates(step):
                for k, (inputs, outputs) in enumerate(sizes):
                    name, n = f"graph_network.{step}.update_{part}_fn", next(numbers)
                    layout.layer(f"{name}.dense_{k}", f"Dense_{n}", (outputs, inputs), lecun)
                    layout.layer_norm(f"{name}.norm_{k}", f"LayerNorm_{n}", outputs)
        layout.layer("decoder", last, (self.outputs, self.hidden_widths[-1]), lecun)
        return layout
