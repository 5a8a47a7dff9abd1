"""What is asked of the model: prompts from the validation split, and replies of one length."""

import dataclasses

import numpy as np

from timetrial.common.errors import UsageError
from timetrial.datasets.text.shards import TokenStream

# The pool is held in memory. MLPerf's own language pools are of this order.
_LARGEST_POOL = 16_384


@dataclasses.dataclass(frozen=True)
class Lengths:
    """In tokens. The longest prompt and its reply fill the context."""

    shortest_prompt: int
    longest_prompt: int
    reply: int

    @classmethod
    def of(cls, context: int) -> "Lengths":
        if context < 4:  # LoadGen takes a reply of one token for an error.
            raise UsageError(f"a context of {context} tokens is too short to serve. It takes 4.")
        return cls(max(1, context // 8), context - context // 2, context // 2)

    @property
    def padded_prompts(self) -> list[int]:
        """A prompt is padded to the first of these that holds it, which keeps the shapes few."""
        return sorted({-(-self.longest_prompt * quarters // 4) for quarters in (2, 3, 4)})


def pool(validation: TokenStream, context: int) -> list[np.ndarray]:
    """One prompt from the start of each validation window. The same data gives the same pool."""
    lengths = Lengths.of(context)
    count = min(validation.num_windows(context), _LARGEST_POOL)
    # NumPy guarantees RandomState's stream across releases, and not Generator's.
    sizes = np.random.RandomState(0).randint(
        lengths.shortest_prompt, lengths.longest_prompt + 1, count
    )
    windows = validation.windows(np.arange(count), context)
    return [window[:size].copy() for window, size in zip(windows, sizes, strict=True)]
