"""Reads the definition in a user's .py file, without loading a framework into this process."""

import dataclasses
import functools
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from timetrial.common.errors import CommandError, UsageError
from timetrial.workloads import families, settings, task
from timetrial.workloads.definition import EVALS_IN_A_BUDGET, DataChoice, Definition, SourceFile
from timetrial.workloads.execution import FRAMEWORKS
from timetrial.workloads.user import source


def read(location: str) -> Definition:
    file = source.identify(Path(location).expanduser().resolve())
    has_framework = "torch" in sys.modules or "jax" in sys.modules
    return _read_here(file) if has_framework else _read_in_a_child(file)


@functools.cache
def _read_in_a_child(file: SourceFile) -> Definition:
    with tempfile.TemporaryDirectory(prefix="timetrial-") as scratch:
        answer = Path(scratch, "definition.json")
        command = [sys.executable, "-P", "-m", __name__, file.path, file.sha256, str(answer)]
        child = subprocess.run(command, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL)
        if not answer.exists():
            raise UsageError(f"running {file.path} ended with status {child.returncode}.")
        reply = json.loads(answer.read_bytes())
    if isinstance(reply, str):
        raise UsageError(reply)
    return families.from_record(reply)


def _read_here(file: SourceFile) -> Definition:
    names = vars(source.load(file))
    with source.explaining(file, "reading it"):
        given = names.get("DEFINITION")
        if not isinstance(given, task.Definition):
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
        "eval_period_sec": values["eval_period_sec"] or values["budget_sec"] / EVALS_IN_A_BUDGET,
        "eval_batch_size": values["eval_batch_size"] or values["batch_size"],
    }
    return Definition(
        **values, model={}, data=DataChoice(), num_train_examples=None, family="user", file=file
    )


def _check_functions(defined: set[str], ready_made_loss: str | None) -> None:
    if "data" not in defined:
        raise UsageError("it defines no function data(data_dir).")
    frameworks = [name for name in FRAMEWORKS if f"{name}_model" in defined]
    if not frameworks:
        raise UsageError("it defines neither pytorch_model() nor jax_model().")
    for loss in (f"{name}_loss" for name in frameworks):
        if loss in defined and ready_made_loss:
            raise UsageError(f"it has both {loss} and loss={ready_made_loss!r}. Keep one.")
        if loss not in defined and not ready_made_loss:
            raise UsageError(
                f"it defines no {loss}(outputs, targets). Add it, or give DEFINITION a ready-made "
                "one, such as loss='cross_entropy'."
            )


if __name__ == "__main__":
    try:
        found: object = dataclasses.asdict(_read_here(SourceFile(*sys.argv[1:3])))
    except CommandError as error:
        found = str(error)
    except KeyboardInterrupt:
        sys.exit(130)
    Path(sys.argv[3]).write_text(json.dumps(found))
