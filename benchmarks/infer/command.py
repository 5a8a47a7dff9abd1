"""`timetrial infer`. This process checks the input and keeps the results. A child serves."""

import dataclasses
import math
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from absl import flags

from timetrial.benchmarks import result_files
from timetrial.benchmarks.infer import engine, report, supervisor, trained
from timetrial.benchmarks.infer.settings import SCENARIOS, Load, Settings, defaults_for
from timetrial.common import flags as common_flags
from timetrial.common import interrupts
from timetrial.common.errors import CommandError, UsageError, check_installed, unknown
from timetrial.common.storage import Folder
from timetrial.runners.base import console
from timetrial.runners.records.ownership import storage_errors
from timetrial.workloads import registry
from timetrial.workloads.execution import FRAMEWORKS
from timetrial.workloads.precision import EVAL_MODES, MODES

_USAGE = """
Usage: timetrial infer TRIAL_DIR --scenario=offline|server|interactive --output_dir=OUT
                       [--precision=fp32|tf32|bf16] ...

Serves a trial's checkpoint under MLPerf LoadGen, and checks the replies against fp32.
"""
_Text, _Int = flags.DEFINE_string, flags.DEFINE_integer
_Float, _Bool = flags.DEFINE_float, flags.DEFINE_bool
_FLAGS: dict[str, tuple[Any, Any, str]] = {
    "scenario": (_Text, "offline", "offline, server or interactive."),
    "output_dir": (_Text, None, "For the record and LoadGen's logs. A path or a URL."),
    "precision": (_Text, None, "fp32, tf32 or bf16. Default: the one that the trial trained in."),
    "framework": (_Text, None, "pytorch or jax. Default: the trial's."),
    "checkpoint_step": (_Int, None, "Default: the newest checkpoint."),
    "data_dir": (_Text, None, "The trial's data, if it has moved. A path or a URL."),
    "batch_size": (_Int, 64, "The most replies in progress at once."),
    "target_qps": (_Float, None, "Queries a second. Default: by workload and scenario."),
    "ttft_limit_ms": (_Float, None, "On the 99th percentile of the time to the first token."),
    "tpot_limit_ms": (_Float, None, "On the 99th percentile of the time per output token."),
    "min_duration_sec": (_Float, None, "Of the timed test. Default: by workload."),
    "uncached_baseline": (_Bool, False, "Offline: also time uncached, one-at-a-time decoding."),
    "stall_limit_sec": (_Float, 300, "Give up after this long without progress."),
}
_CHOICES = {"scenario": SCENARIOS, "precision": MODES, "framework": FRAMEWORKS}
_LOAD_FLAGS = tuple(field.name for field in dataclasses.fields(Load))
_POSITIVE = ("batch_size", *_LOAD_FLAGS, "min_duration_sec", "stall_limit_sec")
# LoadGen takes durations as 64-bit counts of nanoseconds.
_LARGEST_VALUE = 1e9
# It makes all of a test's queries beforehand, at some hundreds of bytes each.
_MOST_QUERIES = 10_000_000
_ERROR_LOG = "error.txt"


def parse(argv: Sequence[str]) -> tuple[str, dict[str, Any]]:
    """TRIAL_DIR and the flags that have a value. Reads no file."""
    values = flags.FlagValues()
    for name, (define, default, help_text) in _FLAGS.items():
        define(name, default, help_text, flag_values=values)
    (trial_dir,) = common_flags.parse(values, argv, _USAGE, ["TRIAL_DIR"])
    common_flags.require_flags(values, "scenario", "output_dir")
    parsed: dict[str, Any] = values.flag_values_dict()
    given = {name: value for name, value in parsed.items() if value not in (None, "")}
    for name in _CHOICES.keys() & given:
        given[name] = given[name].lower()
        if given[name] not in _CHOICES[name]:
            raise UsageError(unknown(f"--{name}", given[name], _CHOICES[name]))
    for name in _POSITIVE:
        if not 0 < given.get(name, 1) <= _LARGEST_VALUE:
            raise UsageError(f"--{name} must be above 0 and at most 1e9, not {given[name]:g}.")
    is_offline = given["scenario"] == "offline"
    for name in _LOAD_FLAGS:
        if is_offline and name in given:
            raise UsageError(f"--{name} is for --scenario=server or interactive, not offline.")
    if given["uncached_baseline"] and not is_offline:
        raise UsageError("--uncached_baseline is for --scenario=offline.")
    return trial_dir, given


def main(argv: list[str]) -> int:
    trial_dir, given = parse(argv)
    check_installed("mlperf_loadgen", extra="loadgen")
    trial = trained.find(trial_dir, given.get("checkpoint_step"))
    settings = _settings(given, trial)
    for framework in (trial.framework, settings.framework):
        registry.check_framework(framework)
    dataset = trained.open_data(trial, given.get("data_dir"))
    pool = engine.prompt_pool(dataset.validation, trial.task.config.context)

    output = Folder.at(given["output_dir"])
    result_files.check_writable(output)
    call_id = result_files.new_call_id()
    name = "_".join((settings.scenario, settings.framework, settings.precision, call_id))

    console.say(report.heading(trial, settings, len(pool)))
    measured = _supervised(trial, settings, pool, output / name, given["stall_limit_sec"])
    record = report.record(trial, settings, len(pool), measured, logs_name=name)
    try:  # A closed terminal must not cost the record, nor a full disk the summary.
        with storage_errors(f"can't write to {output}"):
            path = result_files.write(output, name, record)
    finally:
        console.say(report.summary(record))
    console.say(f"Record: {path}\nLogs: {output / name}")
    if record["failures"]:
        first, *others = record["failures"]
        raise CommandError(" ".join([first, *(f"Also, {other}" for other in others)]))
    return 0


def _settings(given: dict[str, Any], trial: trained.Trial) -> Settings:
    if (mode := given.get("precision", trial.precision)) not in EVAL_MODES:
        raise UsageError(
            f"a model can't be served in {mode}, which is a mode for training. Choose a "
            f"--precision from: {', '.join(EVAL_MODES)}."
        )
    defaults = defaults_for(trial.task)
    duration_sec = given.get("min_duration_sec", defaults.min_duration_sec)
    if load := defaults.loads.get(given["scenario"]):
        load = dataclasses.replace(load, **{k: given[k] for k in _LOAD_FLAGS if k in given})
        if load.target_qps * duration_sec > _MOST_QUERIES:
            raise UsageError(
                f"--target_qps times --min_duration_sec must be at most {_MOST_QUERIES:,} queries."
            )
    return Settings(
        scenario=given["scenario"],
        framework=given.get("framework", trial.framework),
        precision=mode,
        batch_size=given["batch_size"],
        min_duration_sec=duration_sec,
        load=load,
        uncached_baseline=given["uncached_baseline"],
    )


def _supervised(
    trial: trained.Trial,
    settings: Settings,
    pool: list[np.ndarray],
    logs: Folder,
    stall_limit_sec: float,
) -> report.Measurement:
    """LoadGen appends to local files, which are copied to `logs` however the test ends."""
    from timetrial.benchmarks.infer import measurement  # It imports LoadGen, which is optional.

    if settings.load:  # The longest pause between two queries is no stall.
        stall_limit_sec += math.floor(math.log(_MOST_QUERIES) / settings.load.target_qps)
    with tempfile.TemporaryDirectory(prefix="timetrial-") as name, interrupts.unwinding():
        scratch = Path(name)
        try:
            return supervisor.call(
                measurement.measure,
                *(trial, settings, pool, scratch),
                stall_limit_sec=stall_limit_sec,
                error_log=scratch / _ERROR_LOG,
            )
        except CommandError as error:
            if (scratch / _ERROR_LOG).exists():
                raise CommandError(f"{error}\nThe traceback is in {logs}/{_ERROR_LOG}") from None
            raise
        finally:
            with storage_errors(f"can't write to {logs}"):
                for file in scratch.iterdir():
                    logs.write_bytes(file.name, file.read_bytes())
