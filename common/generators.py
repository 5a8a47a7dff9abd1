"""The process-wide random generators that a user's code may draw from."""

import contextlib
import pickle
import random
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Afterwards they are as before. PyTorch's counts once something has imported it."""
    python, numpy, torch = _states()
    random.seed(seed)
    np.random.seed(seed % 2**32)
    if torch is not None:
        sys.modules["torch"].default_generator.manual_seed(seed)
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        if torch is not None:
            sys.modules["torch"].set_rng_state(torch)


def position() -> bytes:
    """It changes whenever one of them is drawn from."""
    python, numpy, torch = _states()
    return pickle.dumps((python, numpy, None if torch is None else torch.numpy().tobytes()))


def _states() -> tuple[Any, Any, Any]:
    torch = sys.modules.get("torch")
    return random.getstate(), np.random.get_state(), torch and torch.get_rng_state()
