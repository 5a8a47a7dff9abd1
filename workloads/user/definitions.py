"""Reads the definition in a user's .py file, without loading a framework into this process."""

import functools
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path

from timetrial.common.errors import CommandError, UsageError
from timetrial.workloads import families, settings, source_file
from timetrial.workloads.execution import FRAMEWORKS
from timetrial.workloads.source_file import SourceFile
from timetrial.workloads.task import Definition, Metric, Task
from timetrial.workloads.user.workload import FAMILY

#: Sets the eval period of a file that states no cadence.
_EVALS_IN_A_BUDGET = 50


def read(location: str) -> Task:
    file = source_file.identify(Path(location).expanduser().resolve())
    has_framework = "torch" in sys.modules or "jax" in sys.modules
    return _read_here(file) if has_framework else _read_in_a_child(file)


@functools.cache
def _read_in_a_child(file: SourceFile) -> Task:
    with tempfile.TemporaryDirectory(prefix="timetrial-") as scratch:
        answer = Path(scratch, "task.pickle")
        command = [sys.executable, "-P", "-m", __name__, file.path, file.sha256, str(answer)]
        child = subprocess.run(command, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL)
        if not answer.exists():
            raise UsageError(f"running {file.path} ended with status {child.returncode}.")
        reply = pickle.loads(answer.read_bytes())
    if isinstance(reply, str):
        raise UsageError(reply)
    return reply


def _read_here(file: SourceFile) -> Task:
    names = vars(source_file.load(file))
    with source_file.explaining(file, "reading it"):
        given = names.get("DEFINITION")
        if not isinstance(given, Definition):
            raise UsageError(
                "it needs DEFINITION = task.Definition(...). See docs/own_workload.md."
            )
        _check_functions({name for name in names if callable(names[name])}, given.loss)
        name = settings.check_name(given.name or Path(file.path).stem, families.built_in())
    # NumPy's numbers become Python's, which JSON can hold.
    values = {k: v.item() if hasattr(v, "item") else v for k, v in vars(given).items()}
    del values["loss"]
    values |= {
        "name": name,
        "metric": Metric(given.metric.name, given.metric.higher_is_better),  # Not a subclass.
        "eval_period_sec": values["eval_period_sec"] or values["budget_sec"] / _EVALS_IN_A_BUDGET,
        "eval_batch_size": values["eval_batch_size"] or values["batch_size"],
    }
    is_stated = given.eval_period_sec is not None
    return Task(**values, family=FAMILY, config={}, file=file, has_stated_period=is_stated)


def _check_functions(defined: set[str], ready_made_loss: str | None) -> None:
    if "data" not in defined:
        raise UsageError("it defines no function data(data_dir).")
    frameworks = [name for name in FRAMEWORKS if f"{name}_model" in defined]
    if not frameworks:
        raise UsageError("it defines neither pytorch_model() nor jax_model().")
    for name in frameworks:
        given = [each for each in (f"{name}_loss", f"{name}_objective") if each in defined]
        given += [f"loss={ready_made_loss!r}"] if ready_made_loss else []
        if len(given) > 1:
            raise UsageError(f"it has both {given[0]} and {given[1]}. Keep one.")
        if not given:
            raise UsageError(
                f"it defines no {name}_loss(outputs, targets). Add it or {name}_objective, or give "
                "DEFINITION a ready-made loss, such as loss='cross_entropy'."
            )


if __name__ == "__main__":
    try:
        found: object = _read_here(SourceFile(*sys.argv[1:3]))
    except CommandError as error:
        found = str(error)
    except KeyboardInterrupt:
        sys.exit(130)
    Path(sys.argv[3]).write_bytes(pickle.dumps(found))
