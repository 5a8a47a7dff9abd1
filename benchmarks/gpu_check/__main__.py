"""`python -m timetrial.benchmarks.gpu_check [FOLDER]`, from a checkout."""

import argparse
import fnmatch
import functools
import importlib.util
import math
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

_NEEDED = ("absl", "fsspec", "numpy", "psutil", "scipy", "tqdm")
#: Leaves time to end a process that overruns, within ten minutes.
_PART_SEC = 550


def main(arguments: list[str], now: Callable[[], float] = time.monotonic) -> int:
    start = now()
    missing = [name for name in _NEEDED if importlib.util.find_spec(name) is None]
    if missing := missing + ["torch or jax"] * (
        not any(map(importlib.util.find_spec, ("torch", "jax")))
    ):
        return _refuse(f"{sys.executable} lacks {', '.join(missing)}. Set PYTHON.")
    from timetrial.benchmarks.gpu_check import checks, parts
    from timetrial.benchmarks.gpu_check.harness import Harness, is_good, write_verdict
    from timetrial.common import processes

    every = parts.all_parts()
    parser = argparse.ArgumentParser("gpu-check")
    parser.add_argument("folder", nargs="?", default="experiments/gpu_check")
    parser.add_argument("--part", type=int, choices=range(1, len(every) + 1))
    parser.add_argument("--only", default="*", help="checks' names or patterns, between spaces")
    parser.add_argument("--rehearse", action="store_true", help="on the CPU, with no time limit")
    given = parser.parse_args(arguments)
    asked = [every[given.part - 1]] if given.part else every
    names, chosen = [check.name for part in asked for check in part], set[str]()
    for pattern in given.only.split() or ["*"]:
        if not (matches := fnmatch.filter(names, pattern)):
            return _refuse(f"no check matches {pattern!r}. Choose from: {' '.join(names)}")
        chosen.update(matches)

    stamp = time.strftime("%Y%m%d-%H%M%S", time.gmtime())
    folder = Path(given.folder, stamp).expanduser().resolve()
    try:
        folder.mkdir(parents=True)
    except OSError as error:
        return _refuse(f"can't make {folder}: {error.strerror}.")
    outcomes, stop = {}, processes.Stop()
    if not given.rehearse:
        outcomes["GPU"] = checks.gpu()
        print(outcomes["GPU"].line("GPU"), flush=True)
    if given.rehearse or outcomes["GPU"].status == "passed":
        platform, limit_sec = ("cpu", math.inf) if given.rehearse else ("gpu", _PART_SEC)
        with stop.listening(), tempfile.TemporaryDirectory(prefix="timetrial-") as scratch:
            for part in asked:
                left = functools.partial(lambda end: end - now(), now() + limit_sec)
                harness = Harness(folder, Path(scratch), platform, left, stop)
                outcomes |= parts.run([check for check in part if check.name in chosen], harness)
    unasked = sum(map(len, every)) - len(chosen)
    print(f"\n{write_verdict(folder, outcomes, unasked, given.rehearse, now() - start)}")
    return 128 + stop.signal if stop.signal else int(not is_good(outcomes))


def _refuse(message: str) -> int:
    print(f"error: {message}", file=sys.stderr)
    return 2


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
