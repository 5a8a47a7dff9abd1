"""What a training step costs in each precision mode, as a multiple of an fp32 one.

    OMP_NUM_THREADS=1 taskset -c 0 python scripts/mode_speed.py --framework=pytorch

The step is AdamW's, on a synthetic batch of the workload's own size. The modes take turns, and each
one's figure is its median CPU time, so that other work on the machine counts for little.
"""

import argparse
import itertools
import statistics
import time
from collections.abc import Callable
from typing import Any

from timetrial.runners.backends import session
from timetrial.runners.backends.interface import Backend
from timetrial.runners.base.options import Options
from timetrial.runners.plugins import loading, plugin_source
from timetrial.runners.plugins.algorithm import Algorithm, train_state
from timetrial.workloads import families, registry
from timetrial.workloads.execution import FRAMEWORKS, Execution
from timetrial.workloads.precision import MODES

_GOALS, _USUAL_GOAL = {"sotu_lm": 2}, 3
_WARM_UP_STEPS = 2


def stepper(name: str, framework: str, mode: str, backend: Backend) -> Callable[[], float]:
    """Each call takes a step, and returns its CPU time."""
    task = registry.find_task(name)
    workload = registry.build(task, framework, Execution(mode))
    backend.workload = workload
    plugin = loading.load(plugin_source.locate("adamw", framework))
    queue: Any = itertools.repeat(workload.to_device(workload.sample(task.batch_size)))
    algorithm, steps = Algorithm(plugin, workload, backend, queue, None, seed=0), itertools.count()

    def step() -> float:
        workload.set_matmul_precision(workload.precision)
        start = time.process_time()
        algorithm.update(next(steps), train_state)
        backend.pace(algorithm.held_params)
        backend.drain()
        return time.process_time() - start

    return step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--framework", choices=FRAMEWORKS, default="pytorch")
    parser.add_argument("--workload", default=",".join(families.groups()["laptop"]))
    parser.add_argument("--precision", default=",".join(MODES[1:]))
    parser.add_argument("--rounds", type=int, default=7)
    flags = parser.parse_args()
    modes = ["fp32", *flags.precision.split(",")]
    with session.open_backend(Options("", "", flags.framework)) as backend:
        for name in flags.workload.split(","):
            steppers = [stepper(name, flags.framework, mode, backend) for mode in modes]
            rounds = [[step() for step in steppers] for _ in range(_WARM_UP_STEPS + flags.rounds)]
            fp32, *others = map(statistics.median, zip(*rounds[_WARM_UP_STEPS:], strict=True))
            goal = _GOALS.get(name, _USUAL_GOAL)
            figures = (
                f"{mode} {sec / fp32:.1f}x{' (missed)' * (sec / fp32 > goal)}"
                for mode, sec in zip(modes[1:], others, strict=True)
            )
            print(f"{name}: fp32 {1000 * fp32:.1f} ms, {', '.join(figures)}", flush=True)


if __name__ == "__main__":
    main()
