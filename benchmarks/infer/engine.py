"""The prompts, and continuous batching: a request takes a slot of the KV cache once one is free.

This knows no framework and no LoadGen. Shapes: B rows, T time, R reply length.
"""

import bisect
import collections
import dataclasses
from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np

from timetrial.common.errors import UsageError
from timetrial.datasets.text.shards import TokenStream

# The pool is held in memory. MLPerf's own language pools are of this order.
_LARGEST_POOL = 16_384
_PREFILL_ROWS = 8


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


def prompt_pool(validation: TokenStream, context: int) -> list[np.ndarray]:
    """One prompt from the start of each validation window. The same data gives the same pool."""
    lengths = Lengths.of(context)
    count = min(validation.num_windows(context), _LARGEST_POOL)
    # NumPy guarantees RandomState's stream across releases, and not Generator's.
    sizes = np.random.RandomState(0).randint(
        lengths.shortest_prompt, lengths.longest_prompt + 1, count
    )
    windows = validation.windows(np.arange(count), context)
    return [window[:size].copy() for window, size in zip(windows, sizes, strict=True)]


class Decoder(Protocol):
    """A model with a KV cache of some slots. Each call waits for the greedy tokens."""

    def prefill(
        self, slots_B: np.ndarray, tokens_BT: np.ndarray, lengths_B: np.ndarray
    ) -> np.ndarray:
        """Starts the slots afresh on prompts that are padded on the right."""

    def step(self, tokens_B: np.ndarray, positions_B: np.ndarray) -> np.ndarray:
        """Adds a token to each of the first B slots, which sees nothing past its position."""


#: Is given the ids of requests that have just started, and their first tokens.
OnStart = Callable[[list[int], np.ndarray], object]


@dataclasses.dataclass(frozen=True)
class Request:
    id: int
    prompt: np.ndarray


class Engine:
    """Calls the decoder in a few fixed shapes, so that all can be warmed up beforehand.

    `always_full` is for a queue that never runs dry, which needs no step of fewer rows. `on_call`
    hears of each call to the decoder that has returned.
    """

    def __init__(
        self,
        decoder: Decoder,
        lengths: Lengths,
        slots: int,
        always_full: bool = False,
        on_call: Callable[[], None] = lambda: None,
    ) -> None:
        self.lengths, self.slots = lengths, slots
        self.waiting: collections.deque[Request] = collections.deque()
        self._decoder, self._on_call = decoder, on_call
        fewer = [] if always_full else [2**n for n in range((slots - 1).bit_length())]
        self._step_rows = [*fewer, slots]
        self._prefill_rows = min(_PREFILL_ROWS, slots)
        self._prefill_widths = lengths.padded_prompts

        self._ids = np.zeros(slots, np.uint64)
        self._replies_BR = np.zeros((slots, lengths.reply), np.int32)
        # A free slot has produced nothing and stays at position 0, which a prefill overwrites.
        self._produced_B = np.zeros(slots, np.int32)
        self._positions_B = np.zeros(slots, np.int32)
        self._tokens_B = np.zeros(slots, np.int32)

    @property
    def is_idle(self) -> bool:
        return not self.waiting and not self._produced_B.any()

    def warm_up(self) -> None:
        """Runs every shape twice: first to compile, then for what a library sets up late."""
        for _ in range(2):
            for rows in sorted({1, self._prefill_rows}):
                for width in self._prefill_widths:
                    self._prefill(np.arange(rows), [np.zeros(width, np.int32)] * rows)
            for rows in self._step_rows:
                self._step(rows)

    def advance(self, on_start: OnStart = lambda ids, tokens: None) -> tuple[list[int], np.ndarray]:
        """Starts what fits and adds a token to each reply. Returns the finished ids and replies."""
        self._admit(on_start)
        busy = np.flatnonzero(self._produced_B)
        if not len(busy):
            return [], self._replies_BR[:0]
        rows = self._step_rows[bisect.bisect_right(self._step_rows, busy[-1])]
        tokens = self._step(rows)[busy]
        self._tokens_B[busy] = self._replies_BR[busy, self._produced_B[busy]] = tokens
        self._produced_B[busy] += 1
        self._positions_B[busy] += 1
        done = busy[self._produced_B[busy] == self.lengths.reply]
        self._produced_B[done] = self._positions_B[done] = 0
        return self._ids[done].tolist(), self._replies_BR[done]

    def generate(self, prompts: Sequence[np.ndarray]) -> np.ndarray:
        """The replies to `prompts`, in their order."""
        replies = np.zeros((len(prompts), self.lengths.reply), np.int32)
        self.waiting.extend(Request(number, prompt) for number, prompt in enumerate(prompts))
        while not self.is_idle:
            ids, finished = self.advance()
            replies[ids] = finished
        return replies

    def _admit(self, on_start: OnStart) -> None:
        # The lowest slots first, so that a light load needs few rows.
        free = np.flatnonzero(self._produced_B == 0)[: len(self.waiting)]
        # Prompts of like length are prefilled together, which wastes the least on padding.
        requests = sorted((self.waiting.popleft() for _ in free), key=lambda r: len(r.prompt))
        while requests:
            rows = self._prefill_rows if len(requests) >= self._prefill_rows else 1
            group, requests, slots, free = requests[:rows], requests[rows:], *np.split(free, [rows])
            ids = [request.id for request in group]
            first_tokens = self._prefill(slots, [request.prompt for request in group])
            on_start(ids, first_tokens)
            self._ids[slots] = ids
            self._tokens_B[slots] = self._replies_BR[slots, 0] = first_tokens
            self._produced_B[slots] = 1
            self._positions_B[slots] = [len(request.prompt) for request in group]

    def _prefill(self, slots_B: np.ndarray, prompts: list[np.ndarray]) -> np.ndarray:
        lengths_B = np.array([len(prompt) for prompt in prompts], np.int32)
        width = self._prefill_widths[bisect.bisect_left(self._prefill_widths, lengths_B.max())]
        tokens_BT = np.zeros((len(prompts), width), np.int32)
        for row, prompt in zip(tokens_BT, prompts, strict=True):
            row[: len(prompt)] = prompt
        first_tokens_B = self._decoder.prefill(slots_B.astype(np.int32), tokens_BT, lengths_B)
        self._on_call()
        return first_tokens_B

    def _step(self, rows: int) -> np.ndarray:
        tokens_B = self._decoder.step(self._tokens_B[:rows], self._positions_B[:rows])
        self._on_call()
        return tokens_B
