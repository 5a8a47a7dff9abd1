"""From a source to a finished data set. Run again after an interruption, it continues."""

import bisect
import contextlib
import dataclasses
import functools
import itertools
import math
import sqlite3
import sys
import time
from pathlib import Path

from tqdm import tqdm

from timetrial.common.errors import CommandError, UsageError
from timetrial.datasets import host
from timetrial.datasets.text import shards, tokenization
from timetrial.datasets.text.destination import Destination
from timetrial.datasets.text.draft import Draft, Progress
from timetrial.datasets.text.manifest import SHARED, Manifest, Split, digest, token_dtype
from timetrial.datasets.text.sources import algoperf, sotu
from timetrial.datasets.text.sources.source import Source
from timetrial.datasets.text.tokenization import Tokenizer

_SPACE_FACTOR = 1.15  # Validation tokens, a tenth of all, are on disk twice while being sorted.
_CHECKPOINT_PERIOD_SEC = 5.0


@dataclasses.dataclass(frozen=True)
class Recipe:
    """Everything that decides a data set's tokens, and estimates of the room that they need."""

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
    def estimated_download_bytes(self) -> int:
        """A subset downloads only the parts that it reaches."""
        wanted_bytes = (self.max_tokens or math.inf) * self.tokenizer.bytes_per_token
        total = 0
        for part in self.source.parts:
            if wanted_bytes > 0:
                total += part.download_bytes
                wanted_bytes -= part.text_bytes
        return total


def prepare_sotu(location: str) -> None:
    """Makes the default corpus, as bytes, unless it is already there."""
    prepare(Recipe(sotu.open_source(), tokenization.BYTES), location, show_progress=False)


def prepare_snapshots(folder: Path, location: str) -> None:
    """As `timetrial prepare --source=algoperf:FOLDER`, which can finish what this began."""
    prepare(Recipe(algoperf.open_source(folder, None), tokenization.GPT2_IDS), location)


def prepare(recipe: Recipe, location: str, show_progress: bool = True) -> Manifest:
    """Writes the data set into `location`, or returns the one that this recipe made there."""
    destination = Destination(location)
    with host.storage_errors(destination.folder, "can't prepare data in"):
        manifest = _finished(recipe, destination, destination.folder.names())
        if manifest is not None and destination.is_tidy():
            return manifest  # Without a write: the folder may be read-only.
        with destination.locked():
            names = destination.folder.names()
            manifest = _finished(recipe, destination, names)
            if manifest is None:
                _check_free_space(recipe, destination)
                destination.claim(recipe.flags, names, recipe.source.origin.get("revision"))
                manifest = _build(recipe, destination, show_progress)
            destination.tidy(manifest)
            return manifest


def _finished(recipe: Recipe, destination: Destination, names: list[str]) -> Manifest | None:
    manifest = destination.finished(names)
    if manifest is None:
        return None
    if manifest.recipe != recipe.inputs[-1] and not _is_same_corpus(manifest, recipe):
        destination.refuse_if_pooled(manifest.origin.get("flags", ""), recipe.flags)
        raise UsageError(
            f"{destination.folder} already holds a data set ({manifest.source}, "
            f"{manifest.tokenizer} tokens) made from other inputs or options. Delete it, or "
            "choose another --data_dir."
        )
    shards.check_in_place(destination.folder, manifest)
    return manifest


def _is_same_corpus(manifest: Manifest, recipe: Recipe) -> bool:
    """The default corpus has one possible result, whichever release prepared it."""
    wanted = (recipe.source.kind, recipe.tokenizer.name, recipe.max_tokens is None)
    found = (manifest.source, manifest.tokenizer, manifest.complete)
    return wanted == found == ("sotu", "bytes", True)


def _check_free_space(recipe: Recipe, destination: Destination) -> None:
    written = sum(path.stat().st_size for path in destination.work_files())
    total = int(recipe.estimated_tokens * recipe.itemsize * _SPACE_FACTOR)
    needs = {destination.work: max(0, total - written)}
    advice = "Free some space, or make a subset with --max_tokens."
    if not destination.folder.is_disk:
        advice = host.CACHE_ADVICE
    if recipe.source.download_dir is not None:
        needs[recipe.source.download_dir] = recipe.estimated_download_bytes
        advice += " HF_HUB_CACHE moves the downloads."
    host.check_free_space(needs, advice)


def _build(recipe: Recipe, destination: Destination, show_progress: bool) -> Manifest:
    try:
        with contextlib.closing(Draft(destination.work, recipe.itemsize, recipe.inputs)) as draft:
            try:
                _fill(draft, recipe, show_progress)
            except UsageError:
                if draft.position == tokenization.Position():  # No work to keep: free the folder.
                    draft.close()
                    destination.tidy(None)
                raise
            train, validation = draft.finish()
        uncut = not draft.progress.is_cut
        if not train.num_tokens or not validation.num_tokens:
            destination.tidy(None)
            raise UsageError(
                f"too little text: {train.num_documents:,} training and "
                f"{validation.num_documents:,} validation documents. {_remedy(recipe, uncut)}"
            )
        manifest = _manifest(recipe, train, validation, draft.progress)
        destination.publish(manifest)
    except (OSError, sqlite3.OperationalError) as error:
        raise CommandError(
            f"preparing {destination.folder} stopped: {error}. The same command will continue it."
        ) from None
    return manifest


def _remedy(recipe: Recipe, uncut: bool) -> str:
    if any(part.split for part in recipe.source.parts):
        return "Add text." if recipe.max_tokens is None else "Raise --max_tokens."
    remedy = "add text" if uncut else "raise --max_tokens"
    return f"About one document in ten goes to validation, so {remedy}."


def _fill(draft: Draft, recipe: Recipe, show_progress: bool) -> None:
    """Adds the remaining documents."""
    if draft.num_tokens and show_progress:
        host.notify(f"Continuing after {draft.num_tokens:,} tokens.")
    source, start = recipe.source, draft.position
    with _progress_bar(draft, recipe, show_progress) as bar:
        if source.max_validation_tokens is not None:
            held_out = [part for part in source.parts if part.split == "validation"]
            batches = tokenization.encoded_batches(held_out, recipe.tokenizer, start)
            _add(draft, batches, source.max_validation_tokens, recipe.itemsize, bar)
            start = max(start, tokenization.Position(len(held_out)))
        batches = tokenization.encoded_batches(source.parts, recipe.tokenizer, start)
        _add(draft, batches, recipe.max_tokens, recipe.itemsize, bar)
        bar.total = draft.num_tokens


def _add(
    draft: Draft, batches: tokenization.Batches, max_tokens: int | None, itemsize: int, bar: tqdm
) -> None:
    """Stops before the first document that would take the draft over `max_tokens`."""
    saved_at = time.monotonic()
    with contextlib.closing(batches):
        for batch, documents in batches:
            fitting = len(documents)
            if max_tokens is not None:
                room = (max_tokens - draft.num_tokens) * itemsize
                fitting = bisect.bisect(list(itertools.accumulate(map(len, documents))), room)
            draft.add(documents[:fitting], batch.keys[:fitting])
            bar.total = max(bar.total, draft.num_tokens)
            bar.update(draft.num_tokens - bar.n)
            if fitting < len(documents):
                draft.progress.is_cut = True
                return
            if time.monotonic() - saved_at >= _CHECKPOINT_PERIOD_SEC:
                draft.checkpoint(batch.end)
                saved_at = time.monotonic()


def _progress_bar(draft: Draft, recipe: Recipe, visible: bool) -> tqdm:
    return tqdm(
        desc="Tokenizing (total estimated)",
        initial=draft.num_tokens,
        total=recipe.estimated_tokens,
        unit=" tokens",
        unit_scale=True,
        mininterval=0.2 if sys.stderr.isatty() else 30,
        delay=0.5,
        disable=not visible,
    )


def _manifest(recipe: Recipe, train: Split, validation: Split, progress: Progress) -> Manifest:
    uncut, shared = not progress.is_cut, progress.shared_documents
    origin = {"flags": recipe.flags, **recipe.source.origin}
    return Manifest(
        source=recipe.source.kind,
        origin=origin | ({SHARED: shared} if shared else {}),
        recipe=recipe.inputs[-1],
        complete=uncut and recipe.source.is_whole(train.num_tokens, validation.num_tokens),
        tokenizer=recipe.tokenizer.name,
        vocab_size=recipe.tokenizer.vocab_size,
        separator=recipe.tokenizer.separator,
        train=train,
        validation=validation,
    )
