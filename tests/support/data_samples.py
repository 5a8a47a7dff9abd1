"""Small corpora for the tests of `datasets`, and what preparing them must give."""

import hashlib
import itertools
import json
import random

import numpy as np
import pytest

from timetrial.common.errors import UsageError
from timetrial.datasets.text import draft, tokenization
from timetrial.datasets.text.prepare_command import open_source
from timetrial.datasets.text.shards import open_dataset
from timetrial.datasets.text.sources import files
from timetrial.runners.commands import prepare as prepare_command

_WORDS = ["the", "clock", "runs", "while", "a", "naïve", "model", "learns", "字", "slowly,", "42"]


def texts(count=60, seed=0):
    choose = random.Random(seed)
    return [
        f"Note {seed}.{index}: " + " ".join(choose.choices(_WORDS, k=choose.randint(3, 30)))
        for index in range(count)
    ]


def json_lines(documents, field="text"):
    return "".join(json.dumps({field: text}, ensure_ascii=False) + "\n" for text in documents)


def write_json_lines(path, documents, field="text"):
    return write(path, json_lines(documents, field))


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def read(*patterns, field=None, **options):
    """The documents that `prepare` would take from these sources, in the order of reading."""
    source = open_source(list(map(str, patterns)), field, None, files.Options(**options))
    return [document for part in source.parts for document in part.read() if document]


def fail_at(patch, owner, method, call, error):
    calls, original = itertools.count(1), getattr(owner, method)

    def failing(*arguments):
        if next(calls) == call:
            raise error
        return original(*arguments)

    patch.setattr(owner, method, failing)


def interrupt(source, data_dir, *flags, checkpoint=10, tokenizer="bytes"):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        fail_at(patch, draft.Draft, "checkpoint", checkpoint, KeyboardInterrupt())
        run_prepare(source, data_dir, *flags, tokenizer=tokenizer)


def run_prepare(source, data_dir, *flags, tokenizer="bytes"):
    flags = [f"--source={source}", f"--data_dir={data_dir}", *flags]
    assert prepare_command.main(flags + ([f"--tokenizer={tokenizer}"] if tokenizer else [])) == 0
    return open_dataset(str(data_dir))


def expected_split(documents):
    """The rule in docs/data.md, written out independently."""
    hashes = {text: int(hashlib.sha256(text.encode()).hexdigest(), 16) for text in documents}
    held_out = {text for text, value in hashes.items() if value < 2**256 // 10}
    train = [text for text in documents if text not in held_out]
    return train, sorted((text for text in documents if text in held_out), key=hashes.get)


def all_tokens(stream):
    return stream.windows(np.array([0]), stream.num_tokens - 1)[0].tolist()


def stored_split(data):
    """The training and validation documents of a data set of bytes."""
    return tuple(
        [text.decode() for text in bytes(all_tokens(stream)).split(b"\xff")[:-1]]
        for stream in (data.train, data.validation)
    )


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def gpt2_file():
    try:
        return tokenization.locate("gpt2")[1]
    except UsageError as error:
        pytest.skip(f"needs GPT-2's tokenizer: {error}")
