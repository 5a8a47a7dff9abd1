"""Everything that decides a data set's tokens, and estimates of the room that they need."""

import dataclasses
import functools
import math

from timetrial.datasets.text.manifest import digest, token_dtype
from timetrial.datasets.text.sources.source import Source
from timetrial.datasets.text.tokenization import Tokenizer

_SPACE_FACTOR = 1.15  # Validation tokens, a tenth of all, are on disk twice while being sorted.


@dataclasses.dataclass(frozen=True)
class Recipe:
    source: Source
    tokenizer: Tokenizer
    max_tokens: int | None = None

    @property
    def flags(self) -> str:
        subset = "" if self.max_tokens is None else f" --max_tokens={self.max_tokens}"
        return f"{self.source.flags} --tokenizer={self.tokenizer.name}{subset}"

    @property
    def itemsize(self) -> int:
        return token_dtype(self.tokenizer.vocab_size).itemsize

    @functools.cached_property
    def inputs(self) -> list[str]:
        """For each part, a digest of the options and of the parts up to it."""
        chain = [digest([self.flags, self.tokenizer.identity])]
        if self.source.max_validation_tokens is not None:
            chain = [digest([chain[0], self.source.max_validation_tokens])]
        for part in self.source.parts:
            chain.append(digest([chain[-1], part.name, part.version]))
        return chain[1:]

    @property
    def estimated_tokens(self) -> int:
        text_bytes = sum(part.text_bytes for part in self.source.parts)
        return int(min(text_bytes / self.tokenizer.bytes_per_token, self.max_tokens or math.inf))

    @property
    def estimated_work_bytes(self) -> int:
        return int(self.estimated_tokens * self.itemsize * _SPACE_FACTOR)

    @property
    def estimated_download_bytes(self) -> int:
        """A subset downloads only the parts that it reaches."""
        wanted_bytes = (self.max_tokens or math.inf) * self.tokenizer.bytes_per_token
        total = 0
        for part in self.source.parts:
            if wanted_bytes > 0:
                total += part.download_bytes
                wanted_bytes -= part.text_bytes
        return total
