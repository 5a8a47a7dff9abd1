"""Predicting the next token: where the tokens are, whether they fit, and the perplexity."""

import dataclasses
import importlib.util
import os
import shlex
from collections.abc import Mapping
from typing import Any

import numpy as np

from timetrial.common import processes
from timetrial.common.errors import UsageError
from timetrial.common.metrics import perplexity
from timetrial.common.storage import Folder
from timetrial.datasets import conversions, host, survey
from timetrial.datasets.examples import Data
from timetrial.datasets.text import shards
from timetrial.datasets.text.windows import TokenWindows
from timetrial.workloads import family, settings
from timetrial.workloads.definition import Definition
from timetrial.workloads.lm.built_in import FINEWEBEDU_LM, SOTU_LM
from timetrial.workloads.lm.shape import ModelShape

MAX_LAYERS = 100_000
# An eval pass holds at most this many logits on a device: 2 GiB in fp32.
_MAX_EVAL_LOGITS = 2**29
# Their validation documents are in a random order, and the targets are set on the first of them.
_SHUFFLED_SOURCES = ("sotu", "finewebedu", "algoperf")
# Shorter windows of two unrelated texts may be equal.
_SHORTEST_TELLING_CONTEXT = 64
_SNAPSHOTS = "fineweb_edu_10B"


class Task(family.Task):
    built_in = (FINEWEBEDU_LM, SOTU_LM)
    official = (FINEWEBEDU_LM.name,)
    model_rules = {field.name: settings.COUNT for field in dataclasses.fields(ModelShape)} | {
        "layers": (
            f"a whole number from 1 to {MAX_LAYERS:,}",
            lambda v: settings.COUNT[1](v) and v <= MAX_LAYERS,
        )
    }
    unit = "tokens"
    figure_names = ("loss", "ppl")
    bench_rows = 16  # As in AlgoPerf: a batch of 64 on four GPUs.

    def __init__(self, definition: Definition) -> None:
        super().__init__(definition)
        self._shape: ModelShape = definition.model
        self.tokens_per_example = self._shape.context
        self.most_eval_rows = _MAX_EVAL_LOGITS // (self._shape.context * self._shape.vocab_size)

    @classmethod
    def model_from(cls, table: Mapping[str, Any]) -> ModelShape:
        model = ModelShape(**table)
        if model.width % (2 * model.heads):
            raise UsageError(
                f"`model.width` ({model.width}) must split into `model.heads` ({model.heads}) "
                "heads of an even size, because RoPE rotates pairs."
            )
        for key in ("context", "vocab_size"):
            if getattr(model, key) < 2:
                raise UsageError(f"`model.{key}` must be at least 2.")
        return model

    def locate(self, data_dir: str) -> str:
        """The `sotu` corpus is prepared on first use."""
        definition = self.definition
        choice = definition.data
        if choice.source is None:
            home, places = str(choice.dir), [str(choice.dir)]
        else:
            home = str(Folder.at(data_dir) / choice.source)
            places = [home, data_dir]
        for place in places:
            if shards.has_dataset(place):
                return place
        if choice.source == "sotu":
            from timetrial.datasets.text import prepare

            prepare.prepare_sotu(home)
            return home
        if choice.source == "finewebedu" and (converted := _from_algoperf(data_dir)):
            return converted
        raise UsageError(
            f"there is no prepared data for {definition.name} in {places[-1]}. Make it with:\n"
            f"timetrial prepare --source={choice.source or 'YOUR_FILES'} "
            f"--data_dir={shlex.quote(home)}"
        )

    def open(self, location: str) -> Data:
        dataset = shards.open_dataset(location)
        _check_fit(self.definition, dataset)
        context, fingerprint = self._shape.context, dataset.fingerprint
        other_data = (f"not the full data that {self.definition.name} is defined on",)
        data = Data(
            TokenWindows(dataset.train, context, fingerprint),
            TokenWindows(dataset.validation, context, fingerprint),
            fingerprint,
            dataset.source,
            dataset.tokenizer,
            departures=() if is_standard(self.definition, dataset) else other_data,
        )
        if dataset.source in _SHUFFLED_SOURCES:
            return data
        if overlap := dataset.overlap:
            departures = (*data.departures, overlap)
            data = dataclasses.replace(data, departures=departures, remarks=(f"{overlap}.",))
        elif context >= _SHORTEST_TELLING_CONTEXT:  # Token files have no documents to compare.
            data = survey.surveyed(data)
        return data.with_fair_parts(self.definition.num_validation_examples)

    def synthetic(self, examples: int) -> Data:
        size = examples * (self._shape.context + 1)
        tokens = np.random.RandomState(0).randint(0, self._shape.vocab_size, size, np.int32)
        windows = TokenWindows(shards.TokenStream([tokens]), self._shape.context)
        return Data(windows, windows, fingerprint="synthetic", source="synthetic", tokenizer="none")

    def figures(self, scores: Mapping[str, Any]) -> dict[str, float]:
        tokens = len(scores["loss"]) * self._shape.context
        loss = float(scores["loss"].sum(dtype=np.float64)) / tokens
        return {"loss": loss, "ppl": perplexity(loss)}

    def flops_per_token(self) -> int:
        """As the PaLM paper counts them. Padding and recomputation don't count."""
        model = self._shape
        dense = model.layers * model.width * (4 * model.width + 3 * model.mlp_width)
        head = model.vocab_size * model.width
        return 6 * (dense + head) + 12 * model.layers * model.context * model.width


def _from_algoperf(data_dir: str) -> str | None:
    """The shards of AlgoPerf's snapshots, if it finds those. They are converted on first use."""
    from timetrial.datasets.text import prepare
    from timetrial.datasets.text.sources import algoperf

    root = host.absolute(data_dir)
    found = [folder for folder in (root, root / _SNAPSHOTS) if algoperf.has_snapshots(folder)]
    if not found:
        return None
    beside, cached = found[0] / "finewebedu", conversions.place("finewebedu", found[0])
    for place in (str(place) for place in (beside, cached) if shards.has_dataset(str(place))):
        return place
    home = str(beside if os.access(found[0], os.W_OK) else cached)
    if importlib.util.find_spec("tensorflow") is None:
        raise UsageError(
            f"{found[0]} has AlgoPerf's snapshots, and converting them once needs TensorFlow. "
            "Install it and run this again, or where it is installed run:\ntimetrial prepare "
            f"--source={shlex.quote(f'algoperf:{found[0]}')} --data_dir={shlex.quote(home)}"
        )
    host.notify(f"Converting AlgoPerf's snapshots, once, into {home}.")
    # Apart, since TensorFlow would take the GPUs' memory.
    processes.call(prepare.prepare_snapshots, found[0], home, name="the conversion")
    return home


def is_standard(definition: Definition, dataset: shards.Dataset) -> bool:
    choice = definition.data
    if choice.fingerprint is not None:
        return dataset.fingerprint == choice.fingerprint
    is_whole = dataset.complete and dataset.source in ("finewebedu", "algoperf")
    return is_whole or choice.source != "finewebedu"


def _check_fit(definition: Definition, dataset: shards.Dataset) -> None:
    model, where = definition.model, f"the data in {dataset.location}"
    if definition.data.tokenizer not in (None, dataset.tokenizer):
        raise UsageError(
            f"{where} was made with the tokenizer {dataset.tokenizer}, and {definition.name} needs "
            f"{definition.data.tokenizer}. Prepare it again, or name it in a workload file."
        )
    if dataset.vocab_size > model.vocab_size:
        raise UsageError(
            f"{where} was made with the tokenizer {dataset.tokenizer}, of {dataset.vocab_size} "
            f"tokens, and the model has {model.vocab_size}. Raise `model.vocab_size`."
        )
    for split, stream, key in (
        ("validation", dataset.validation, "num_validation_examples"),
        ("training", dataset.train, "num_eval_train_examples"),
    ):
        held, needed = stream.num_windows(model.context), getattr(definition, key)
        if held < needed:
            raise UsageError(
                f"{where} is too small: {held:,} {split} windows, and {definition.name} evaluates "
                f"{needed:,}. Prepare more, or lower `{key}` in a workload file."
            )
