"""`python -m timetrial.benchmarks.gpu_check [FOLDER]`, from a checkout."""

import concurrent.futures
import importlib.util
import sys
import time
from collections.abc import Callable
from pathlib import Path

_NEEDED = ("absl", "fsspec", "hypothesis", "numpy", "psutil", "pytest", "scipy", "tomli_w", "tqdm")
_MODULES = {"pytorch": "torch", "jax": "jax"}
#: The checks of correctness share the GPU for this long. `bench` then has it alone.
_CHECKS_SEC = 270
#: Leaves time to end a process that overruns, within ten minutes.
_TOTAL_SEC = 560


def main(arguments: list[str], now: Callable[[], float] = time.monotonic) -> int:
    start = now()
    frameworks = [name for name, module in _MODULES.items() if importlib.util.find_spec(module)]
    missing = [name for name in _NEEDED if importlib.util.find_spec(name) is None]
    if missing := missing + ["torch or jax"] * (not frameworks):
        print(f"error: {sys.executable} lacks {', '.join(missing)}. Set PYTHON.", file=sys.stderr)
        return 2
    from timetrial.benchmarks.gpu_check import checks, verdict
    from timetrial.common import processes

    stamp = time.strftime("%Y%m%d-%H%M%S", time.gmtime())
    folder = Path(*arguments[:1] or ["experiments", "gpu_check"], stamp).expanduser().resolve()
    try:
        folder.mkdir(parents=True)
    except OSError as error:
        print(f"error: can't make {folder}: {error.strerror}.", file=sys.stderr)
        return 2
    stop = processes.Stop()
    bed = checks.Bed(folder, lambda: start + _CHECKS_SEC - now(), stop)
    outcomes = [checks.gpu()]
    if outcomes[0].passed:
        print("Checking. This takes up to ten minutes.", flush=True)
        with stop.listening(), concurrent.futures.ThreadPoolExecutor(5) as pool:
            running = [pool.submit(checks.tests, bed)]
            for check in (checks.probe, checks.kill_and_resume):
                running += [pool.submit(check, bed, framework) for framework in frameworks]
            outcomes += [each.result() for each in running]
            outcomes.append(
                checks.bench(checks.Bed(folder, lambda: start + _TOTAL_SEC - now(), stop))
            )
    print(verdict.write(folder, outcomes, now() - start))
    return 128 + stop.signal if stop.signal else int(not all(each.passed for each in outcomes))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
