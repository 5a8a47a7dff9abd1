"""The compiler's own account of the step that a JAX plug-in has jitted."""

from collections.abc import Callable
from typing import Any

import jax

from timetrial.benchmarks.plan import costs
from timetrial.common import patching
from timetrial.runners.trials.setup import Setup


def of_step(setup: Setup, step: Callable[[], object]) -> dict[str, Any]:
    module = setup.plugin.module
    jitted = {name: f for name, f in vars(module).items() if isinstance(f, jax.stages.Wrapped)}
    ((name, function),) = jitted.items()
    programs = []

    def watched(*arguments: Any, **keywords: Any) -> Any:
        # Before the call, which donates its arguments. JAX has this compilation cached.
        programs.append(function.lower(*arguments, **keywords).compile())
        return function(*arguments, **keywords)

    with patching.attributes(module, **{name: watched}):
        step()
    return costs.of_compiled(programs[0])
