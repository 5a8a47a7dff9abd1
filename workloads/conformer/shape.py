"""A Conformer's settings, and the parameters that follow from them."""

import dataclasses

from timetrial.workloads import twinned
from timetrial.workloads.layout import ZERO, Layout, Tensor, xavier
from timetrial.workloads.spec import ParameterType
from timetrial.workloads.speech import shape

EXPANSION, WINDOW = 4, 5


@dataclasses.dataclass(frozen=True)
class Shape(shape.Shape):
    heads: int
    layers: int

    def __post_init__(self) -> None:
        super().__post_init__()
        twinned.check_multiple(self, "width", self.heads, "`model.heads`")
        twinned.check_multiple(self, "width", 2, "2")

    def layout(self) -> Layout:
        layout = self.subsampling("linear")
        for n in range(self.layers):
            name, path = f"conformers.{n}", f"ConformerBlock_{n}"
            self._add_feed_forward(layout, f"{name}.ff1", f"{path}/FeedForwardModule_0")
            self._add_attention(layout, f"{name}.mhsa", f"{path}/MultiHeadedSelfAttention_0")
            self._add_convolution(layout, f"{name}.conv", f"{path}/ConvolutionBlock_0")
            self._add_feed_forward(layout, f"{name}.ff2", f"{path}/FeedForwardModule_1")
            self._add_norm(layout, name, path)
        return self.add_head(layout)

    def _add_norm(self, layout: Layout, name: str, path: str) -> None:
        layout.layer_norm(f"{name}.ln", f"{path}/LayerNorm_0", self.width, gain=0, weight="scale")

    def _add_feed_forward(self, layout: Layout, name: str, path: str) -> None:
        self._add_norm(layout, name, path)
        hidden = EXPANSION * self.width
        layout.layer(f"{name}.linear1", f"{path}/Dense_0", (hidden, self.width), xavier)
        layout.layer(f"{name}.linear2", f"{path}/Dense_1", (self.width, hidden), xavier)

    def _add_attention(self, layout: Layout, name: str, path: str) -> None:
        self._add_norm(layout, name, path)
        name, path = f"{name}.self_attention", f"{path}/MultiHeadDotProductAttention_0"
        layout.to_heads(f"{name}.in_proj", path, ("query", "key", "value"), self.heads, True)
        layout.from_heads(f"{name}.out_proj", path, self.heads, has_bias=True)
        scale = Tensor((self.width // self.heads,), ParameterType.WEIGHT, ZERO)
        layout.add(f"{name}.qs.scale", f"{path}/QueryScaler_0/scale", scale)

    def _add_convolution(self, layout: Layout, name: str, path: str) -> None:
        def add_dense(n: int) -> None:
            square, kind = (self.width, self.width), ParameterType.CONV_WEIGHT
            layout.layer(f"{name}.lin{n + 1}", f"{path}/Dense_{n}", square, xavier, kind=kind)

        self._add_norm(layout, name, path)
        add_dense(0)
        add_dense(1)
        layout.layer(f"{name}.conv1", f"{path}/Conv_0", (self.width, 1, WINDOW), xavier, bias=None)
        layout.batch_norm(f"{name}.bn", f"{path}/BatchNorm_0", self.width, gain=0, weight="scale")
        add_dense(2)
