"""A ResNet's settings, and the parameters that follow from them."""

import dataclasses
from collections.abc import Iterator

from timetrial.workloads.param_spec import ParamSpec, lecun, normal
from timetrial.workloads.settings import Depths, Flag, Size

EPSILON, DECAY = 1e-5, 0.9
EXPANSION = 4


@dataclasses.dataclass(frozen=True)
class Block:
    stage: int
    number: int
    inputs: int
    width: int

    @property
    def projects(self) -> bool:
        return self.number == 0

    @property
    def stride(self) -> int:
        return 2 if self.projects and self.stage > 1 else 1


@dataclasses.dataclass(frozen=True)
class ResNetConfig:
    #: How many each stage has.
    blocks: Depths
    classes: Size
    image_size: Size
    #: Of the stem and the first stage. Each later stage doubles it.
    width: Size
    augment: Flag

    @property
    def last_width(self) -> int:
        return self.width * 2 ** (len(self.blocks) - 1)

    def each_block(self) -> Iterator[Block]:
        inputs = self.width
        for stage, count in enumerate(self.blocks):
            for number in range(count):
                yield Block(stage + 1, number, inputs, self.width * 2**stage)
                inputs = EXPANSION * self.width * 2**stage

    @property
    def mixes(self) -> bool:
        return False

    def param_spec(self) -> ParamSpec:
        spec = ParamSpec(self.last_width, "fc", "Dense_0")
        spec.layer("conv1", "Conv_init", (self.width, 3, 7, 7), lecun, bias=None)
        spec.batch_norm("bn1", "BatchNorm_init", self.width)
        for index, block in enumerate(self.each_block()):
            name, path = f"layer{block.stage}.{block.number}", f"BottleneckResNetBlock_{index}"
            width, outputs = block.width, EXPANSION * block.width
            shapes = ((width, block.inputs, 1, 1), (width, width, 3, 3), (outputs, width, 1, 1))
            for n, shape in enumerate(shapes):
                spec.layer(f"{name}.conv{n + 1}", f"{path}/Conv_{n}", shape, lecun, bias=None)
                # A last gain of zero makes each block start as its shortcut.
                spec.batch_norm(f"{name}.bn{n + 1}", f"{path}/BatchNorm_{n}", shape[0], gain=n < 2)
            if block.projects:
                shape = (outputs, block.inputs, 1, 1)
                spec.layer(f"{name}.downsample.conv", f"{path}/Conv_proj", shape, lecun, bias=None)
                spec.batch_norm(f"{name}.downsample.bn", f"{path}/BatchNorm_proj", outputs)
        spec.layer("fc", "Dense_0", (self.classes, EXPANSION * self.last_width), normal(0.01))
        return spec
