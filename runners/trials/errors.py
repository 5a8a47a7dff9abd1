"""Turns the ordinary ways in which a plug-in's run ends badly into short messages."""

import contextlib
import re
import traceback
from collections.abc import Iterator

from timetrial.common.errors import OUT_OF_MEMORY, CommandError, UsageError
from timetrial.runners.backends.interface import Backend
from timetrial.runners.plugins import compat
from timetrial.runners.plugins.algorithm import Algorithm


class TrialFailed(CommandError):
    """A sweep goes on with its next trial."""


def reason(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"


def in_brief(error: BaseException) -> str:
    return reason(error).splitlines()[0][:200]


def explain_cast(error: BaseException, backend: Backend, algorithm: Algorithm) -> None:
    """Raises a message instead, if the model can't run on weights that the plug-in has cast."""
    cause = str(error).partition("\n")[0]
    is_of_types = isinstance(error, RuntimeError | TypeError) and re.search("(?i)type|float", cause)
    if is_of_types and backend.weight_types(algorithm.held_params) - {"float32"}:
        raise TrialFailed(
            f"the plug-in's parameters are not fp32, and the step or eval failed: {cause[:200]}\n"
            "Keep the model's weights in fp32. --precision=bf16 computes with them in bf16."
        ) from error


@contextlib.contextmanager
def explained() -> Iterator[None]:
    """Any other error keeps its traceback."""
    try:
        yield
    except CommandError:
        raise
    except SystemExit as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        raise TrialFailed(
            f"the plug-in called sys.exit({'' if error.code is None else repr(error.code)}) in "
            f"{place.filename}, line {place.lineno}. To end a trial early, raise "
            "spec.TrainingCompleteError."
        ) from error
    except Exception as error:
        if missing := compat.explain_missing(error):
            raise UsageError(missing) from error
        cause = reason(error).partition("\n")[0]
        if isinstance(error, MemoryError | RuntimeError) and OUT_OF_MEMORY.search(cause):
            raise TrialFailed(
                f"out of memory ({cause[:200]})\nTry a smaller model, --batch_size or "
                "--micro_batch_size, or --remat. `timetrial plan` tells what fits a GPU."
            ) from error
        raise
