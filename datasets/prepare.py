"""From a source to a finished data set. Run again after an interruption, it continues."""

import bisect
import contextlib
import dataclasses
import functools
import itertools
import sqlite3
import time

from tqdm import tqdm

from timetrial.common.errors import CommandError, UsageError
from timetrial.datasets import encoding, host, tokenization
from timetrial.datasets.destination import Destination, is_own_file
from timetrial.datasets.draft import Draft
from timetrial.datasets.manifest import Manifest, digest, token_dtype
from timetrial.datasets.sources import sotu
from timetrial.datasets.sources.source import Source
from timetrial.datasets.tokenization import Tokenizer

_CHECKPOINT_PERIOD_SEC = 5.0
_SPACE_FACTOR = 1.15  # Validation tokens, a tenth of all, are on disk twice while being sorted.


@dataclasses.dataclass(frozen=True)
class Recipe:
    """Everything that decides a data set's tokens."""

    source: Source
    tokenizer: Tokenizer
    max_tokens: int | None = None

    def __str__(self) -> str:
        options = {"source": self.source.kind, **self.source.origin}
        options.update(tokenizer=self.tokenizer.name, max_tokens=self.max_tokens)
        return ", ".join(f"{name}={value}" for name, value in options.items() if value is not None)

    @property
    def itemsize(self) -> int:
        return token_dtype(self.tokenizer.vocab_size).itemsize

    @functools.cached_property
    def inputs(self) -> list[str]:
        """For each part, a digest of the options and of the parts up to it."""
        chain = [digest([str(self), self.tokenizer.identity])]
        for part in self.source.parts:
            chain.append(digest([chain[-1], part.name, part.version]))
        return chain[1:]


def prepare_sotu(location: str) -> None:
    """Makes the default corpus, as bytes, unless it is already there."""
    prepare(Recipe(sotu.open_source(), tokenization.BYTES), location, show_progress=False)


def prepare(recipe: Recipe, location: str, show_progress: bool = True) -> Manifest:
    """Writes the data set into `location`, or returns the one that this recipe made there."""
    destination = Destination(location)
    try:
        manifest = _finished(recipe, destination)
        if manifest is not None and destination.is_tidy():
            return manifest  # Without a write: the folder may be read-only.
        with destination.locked():
            manifest = _finished(recipe, destination)
            if manifest is None:
                _check_free_space(recipe, destination)
                destination.claim(str(recipe))
                manifest = _build(recipe, destination, show_progress)
            destination.tidy(manifest)
            return manifest
    except OSError as error:
        raise UsageError(f"can't prepare data in {destination.folder}: {error}") from None


def _finished(recipe: Recipe, destination: Destination) -> Manifest | None:
    manifest = destination.finished()
    if manifest is not None and manifest.recipe != recipe.inputs[-1]:
        raise UsageError(
            f"{destination.folder} already holds a data set ({manifest.source}, "
            f"{manifest.tokenizer} tokens) made from other inputs or options. Delete it, or "
            "choose another --data_dir."
        )
    return manifest


def _check_free_space(recipe: Recipe, destination: Destination) -> None:
    tokens = sum(part.text_bytes for part in recipe.source.parts) / recipe.tokenizer.bytes_per_token
    total = min(tokens, recipe.max_tokens or tokens) * recipe.itemsize * _SPACE_FACTOR
    written = sum(p.stat().st_size for p in destination.work.iterdir() if is_own_file(p.name))
    advice = "Free some space, or make a subset with --max_tokens."
    if not destination.folder.is_disk:
        advice = host.CACHE_ADVICE
    host.check_free_space(destination.work, int(total) - written, advice)


def _build(recipe: Recipe, destination: Destination, show_progress: bool) -> Manifest:
    try:
        with contextlib.closing(Draft(destination.work, recipe.itemsize, recipe.inputs)) as draft:
            if draft.num_tokens and show_progress:
                host.notify(f"Continuing after {draft.num_tokens:,} tokens.")
            try:
                whole = _fill(draft, recipe, show_progress)
            except UsageError:
                if draft.position == encoding.Position():  # No work to keep, so free the folder.
                    draft.close()
                    destination.tidy(None)
                raise
            train, validation = draft.finish()
        if not train.num_tokens or not validation.num_tokens:
            destination.tidy(None)
            raise UsageError(
                f"too little text: {train.num_documents:,} training and "
                f"{validation.num_documents:,} validation documents. About one document in ten "
                f"goes to validation, so {'add text' if whole else 'raise --max_tokens'}."
            )
        manifest = Manifest(
            source=recipe.source.kind,
            origin={**recipe.source.origin, "max_tokens": recipe.max_tokens},
            recipe=recipe.inputs[-1],
            complete=whole and recipe.source.complete,
            tokenizer=recipe.tokenizer.name,
            vocab_size=recipe.tokenizer.vocab_size,
            separator=recipe.tokenizer.separator,
            train=train,
            validation=validation,
        )
        destination.publish(manifest)
    except (OSError, sqlite3.OperationalError) as error:
        raise CommandError(
            f"preparing {destination.folder} stopped: {error}. The same command will continue it."
        ) from None
    return manifest


def _fill(draft: Draft, recipe: Recipe, show_progress: bool) -> bool:
    """Adds the remaining documents. False if `max_tokens` left some out."""
    batches = encoding.encoded_batches(recipe.source, recipe.tokenizer, draft.position)
    saved_at = time.monotonic()
    with tqdm(unit=" tokens", unit_scale=True, disable=None if show_progress else True) as bar:
        for batch, documents in batches:
            fitting = len(documents)
            if recipe.max_tokens is not None:
                room = (recipe.max_tokens - draft.num_tokens) * recipe.itemsize
                fitting = bisect.bisect(list(itertools.accumulate(map(len, documents))), room)
            draft.add(documents[:fitting], batch.keys[:fitting])
            if fitting < len(documents):
                return False
            if time.monotonic() - saved_at >= _CHECKPOINT_PERIOD_SEC:
                draft.checkpoint(batch.end)
                saved_at = time.monotonic()
            bar.update(draft.num_tokens - bar.n)
    return True
