"""A graph network's settings, and the parameters that follow from them."""

import dataclasses
import itertools
from collections.abc import Iterator

from timetrial.datasets.graphs.batches import EDGE_FEATURES, NODE_FEATURES
from timetrial.workloads.param_spec import ParamSpec, lecun
from timetrial.workloads.settings import Depth, Rate, Size, Sizes
from timetrial.workloads.spec import ParameterType


@dataclasses.dataclass(frozen=True)
class GnnConfig:
    embed_width: Size
    #: The layers of each update.
    hidden_widths: Sizes
    steps: Depth
    #: The labels of a graph. Its global vector starts as so many zeros.
    outputs: Size
    dropout_rate: Rate

    def updates(self, step: int) -> Iterator[tuple[str, list[tuple[int, int]]]]:
        """What a step updates, in order, each with its layers' inputs and outputs."""
        new = self.hidden_widths[-1]
        old, shared = (new, new) if step else (self.embed_width, self.outputs)
        for part, inputs in (("edge", 3 * old), ("node", old + 2 * new), ("global", 2 * new)):
            yield part, list(itertools.pairwise((inputs + shared, *self.hidden_widths)))

    def param_spec(self) -> ParamSpec:
        last, numbers = f"Dense_{3 * self.steps * len(self.hidden_widths)}", itertools.count()
        spec = ParamSpec(max(self.hidden_widths), "decoder", last)
        for part, features in (("node", NODE_FEATURES), ("edge", EDGE_FEATURES)):
            shape, kind = (self.embed_width, features), ParameterType.EMBEDDING
            spec.layer(f"{part}_embedder", f"{part}_embedding", shape, lecun, kind=kind)
        for step in range(self.steps):
            for part, sizes in self.updates(step):
                for k, (inputs, outputs) in enumerate(sizes):
                    name, n = f"graph_network.{step}.update_{part}_fn", next(numbers)
                    spec.layer(f"{name}.dense_{k}", f"Dense_{n}", (outputs, inputs), lecun)
                    spec.layer_norm(f"{name}.norm_{k}", f"LayerNorm_{n}", outputs)
        spec.layer("decoder", last, (self.outputs, self.hidden_widths[-1]), lecun)
        return spec
