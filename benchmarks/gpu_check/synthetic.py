"""Synthetic text, for checks on a machine that has no corpus and no network."""

import random
import tempfile
from pathlib import Path

from timetrial.common.errors import CommandError
from timetrial.runners import dispatch

_DOCUMENTS, _WORDS_EACH = 200, 1000
_WORDS = "a gradient step takes the loss down until its learning rate runs out".split()  # noqa: SIM905


def prepare(data_dir: Path) -> None:
    """Writes byte tokens that a model can learn from."""
    draw = random.Random(0)
    with tempfile.TemporaryDirectory() as source:
        for number in range(_DOCUMENTS):
            Path(source, f"{number}.txt").write_text(" ".join(draw.choices(_WORDS, k=_WORDS_EACH)))
        flags = [f"--source={source}", "--tokenizer=bytes", f"--data_dir={data_dir}"]
        if dispatch.main(["prepare", *flags]):
            raise CommandError(f"can't prepare synthetic data in {data_dir}.")


if __name__ == "__main__":
    prepare(Path("data"))
