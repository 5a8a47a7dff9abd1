"""The sizes of a language model."""

import dataclasses

# The head's matmul is padded to this multiple, since an odd size such as 50,257 misses an
# accelerator's fast kernels.
HEAD_MULTIPLE = 128


@dataclasses.dataclass(frozen=True)
class ModelShape:
    vocab_size: int
    width: int
    heads: int
    layers: int
    mlp_width: int
    context: int

    @property
    def head_size(self) -> int:
        return self.width // self.heads
