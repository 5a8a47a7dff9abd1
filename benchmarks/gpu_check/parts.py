"""All the checks, with the most valuable first, in parts that each get ten minutes."""

import concurrent.futures
import dataclasses
import functools
import importlib.util
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import psutil

from timetrial.benchmarks.bench.environments import default_task
from timetrial.benchmarks.gpu_check import cases, checks
from timetrial.benchmarks.gpu_check.cases import Case
from timetrial.benchmarks.gpu_check.checks import Training
from timetrial.benchmarks.gpu_check.harness import Harness, Outcome, Unfinished
from timetrial.common import machine
from timetrial.workloads.execution import FRAMEWORKS

_MODULES = {"pytorch": ("torch",), "jax": ("jax", "flax", "optax")}
_OTHER_BASELINES = ("nadamw", "muon", "schedule_free_adamw")
_BYTES_EACH = 4 * 2**30
#: Each has a CUDA context of its own, on one GPU.
_MOST_AT_ONCE = 16


@dataclasses.dataclass(frozen=True)
class Check:
    name: str
    run: Callable[[Harness], Outcome]
    #: The modules without which it is skipped.
    needs: Sequence[str] = ()


def all_parts() -> list[list[Check]]:
    training = Training()

    def trials(families: Sequence[str], mode: str, **rest: Any) -> list[Check]:
        each = (Case(f, framework, mode, **rest) for f in families for framework in FRAMEWORKS)
        return [
            Check(case.name, functools.partial(training.check, case=case), _MODULES[case.framework])
            for case in each
        ]

    def in_both(name: str, check: Callable[..., Outcome]) -> list[Check]:
        return [
            Check(f"{name}-{each}", functools.partial(check, framework=each), _MODULES[each])
            for each in FRAMEWORKS
        ]

    families = cases.family_names()
    random = [name for name in families if Case(name, "", "").is_random_at_full_size()]
    tests = [
        Check(file.stem, functools.partial(checks.tests, file=file), checks.modules_of(file))
        for file in checks.test_files()
    ]
    return [
        [*in_both("probe", checks.probe), *trials(families, "bf16"), *trials(families, "tf32")],
        [
            *in_both("kill", checks.kill_and_resume),
            *tests,
            *trials(random, "bf16", dropout=True),
            *(
                check
                for name in _OTHER_BASELINES
                for check in trials([default_task("cpu").family.name], "fp32", baseline=name)
            ),
            *trials(families, "fp32"),
        ],
        [Check("bench", checks.bench)],  # Alone, since it measures.
    ]


def run(part: Sequence[Check], harness: Harness) -> dict[str, Outcome]:
    """Starts them in order, one on each core, and prints each outcome as it comes."""
    room = psutil.virtual_memory().available // _BYTES_EACH
    workers = max(1, min(machine.usable_cores(), room, _MOST_AT_ONCE))
    with concurrent.futures.ThreadPoolExecutor(workers) as pool:
        names = {pool.submit(_outcome, check, harness): check.name for check in part}
        for future in concurrent.futures.as_completed(names):
            print(future.result().line(names[future]), flush=True)
    return {name: future.result() for future, name in names.items()}


def _outcome(check: Check, harness: Harness) -> Outcome:
    if missing := [name for name in check.needs if importlib.util.find_spec(name) is None]:
        return Outcome("skipped", f"needs {', '.join(missing)}")
    try:
        return check.run(harness)
    except Unfinished as reason:
        return Outcome("not_run", str(reason))
    except Exception as error:  # The other checks' outcomes must not be lost with it.
        traceback.print_exception(error)
        return Outcome("failed", repr(error))
