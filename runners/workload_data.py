"""Finds a workload's prepared data, and checks that it fits."""

import shlex

from timetrial.common.errors import UsageError
from timetrial.common.storage import Folder
from timetrial.datasets import shards
from timetrial.workloads.lm.definition import Definition


def locate(definition: Definition, data_dir: str) -> str:
    """The data set's folder. The `sotu` corpus is prepared on first use."""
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
        from timetrial.datasets import prepare

        prepare.prepare_sotu(home)
        return home
    raise UsageError(
        f"there is no prepared data for {definition.name} in {places[-1]}. Make it with:\n"
        f"timetrial prepare --source={choice.source or 'YOUR_FILES'} --data_dir={shlex.quote(home)}"
    )


def open_for(definition: Definition, location: str) -> shards.Dataset:
    dataset = shards.open_dataset(location)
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
    return dataset


def departures(definition: Definition, dataset: shards.Dataset) -> list[str]:
    """Why a run on this data is non-standard."""
    choice = definition.data
    if choice.fingerprint is not None:
        standard = dataset.fingerprint == choice.fingerprint
    elif choice.source == "finewebedu":
        standard = dataset.complete and dataset.source in ("finewebedu", "algoperf")
    else:
        standard = True
    return [] if standard else [f"not the full data that {definition.name} is defined on"]
