"""A Conformer's settings, and the parameters that follow from them."""

import dataclasses

from timetrial.workloads.families.speech.config import SpeechConfig
from timetrial.workloads.param_spec import ZERO, ParamSpec, Tensor, xavier
from timetrial.workloads.settings import Depth, Size, check_multiple
from timetrial.workloads.spec import ParameterType

EXPANSION, WINDOW = 4, 5


@dataclasses.dataclass(frozen=True)
class ConformerConfig(SpeechConfig):
    heads: Size
    layers: Depth

    def __post_init__(self) -> None:
        super().__post_init__()
        check_multiple("width", self.width, self.heads, "heads")
        check_multiple("width", self.width, 2)

    def param_spec(self) -> ParamSpec:
        spec = self.subsampling("linear")
        for n in range(self.layers):
            name, path = f"conformers.{n}", f"ConformerBlock_{n}"
            self._add_feed_forward(spec, f"{name}.ff1", f"{path}/FeedForwardModule_0")
            self._add_attention(spec, f"{name}.mhsa", f"{path}/MultiHeadedSelfAttention_0")
            self._add_convolution(spec, f"{name}.conv", f"{path}/ConvolutionBlock_0")
            self._add_feed_forward(spec, f"{name}.ff2", f"{path}/FeedForwardModule_1")
            self._add_norm(spec, name, path)
        return self.add_head(spec)

    def _add_norm(self, spec: ParamSpec, name: str, path: str) -> None:
        spec.layer_norm(f"{name}.ln", f"{path}/LayerNorm_0", self.width, gain=0, weight="scale")

    def _add_feed_forward(self, spec: ParamSpec, name: str, path: str) -> None:
        self._add_norm(spec, name, path)
        hidden = EXPANSION * self.width
        spec.layer(f"{name}.linear1", f"{path}/Dense_0", (hidden, self.width), xavier)
        spec.layer(f"{name}.linear2", f"{path}/Dense_1", (self.width, hidden), xavier)

    def _add_attention(self, spec: ParamSpec, name: str, path: str) -> None:
        self._add_norm(spec, name, path)
        name, path = f"{name}.self_attention", f"{path}/MultiHeadDotProductAttention_0"
        spec.to_heads(f"{name}.in_proj", path, ("query", "key", "value"), self.heads, True)
        spec.from_heads(f"{name}.out_proj", path, self.heads, has_bias=True)
        scale = Tensor((self.width // self.heads,), ParameterType.WEIGHT, ZERO)
        spec.add(f"{name}.qs.scale", f"{path}/QueryScaler_0/scale", scale)

    def _add_convolution(self, spec: ParamSpec, name: str, path: str) -> None:
        def add_dense(n: int) -> None:
            square, kind = (self.width, self.width), ParameterType.CONV_WEIGHT
            spec.layer(f"{name}.lin{n + 1}", f"{path}/Dense_{n}", square, xavier, kind=kind)

        self._add_norm(spec, name, path)
        add_dense(0)
        add_dense(1)
        spec.layer(f"{name}.conv1", f"{path}/Conv_0", (self.width, 1, WINDOW), xavier, bias=None)
        spec.batch_norm(f"{name}.bn", f"{path}/BatchNorm_0", self.width, gain=0, weight="scale")
        add_dense(2)
