"""What a trial recorded about itself, in `result.json` or, until it ends, `meta_data_<n>.json`."""

import contextlib
import dataclasses
import hashlib
from collections.abc import Sequence
from typing import Any

from timetrial.common.errors import UsageError, unknown
from timetrial.common.metrics import MIXED_SECONDS, PERPLEXITY, Metric
from timetrial.common.storage import Folder
from timetrial.common.trial_folders import META_DATA, RESULT, numbered
from timetrial.scoring import files, precisions
from timetrial.scoring.precisions import NUDGED
from timetrial.scoring.targets import Target

FORMAT_VERSION = 1
FINAL_STATUSES = ("reached", "completed", "out_of_time", "stopped", "diverged")
#: A setting that follows a hyperparameter, and so may differ within an entry.
TUNED = "tuned"
STRUCTURE, CHECKSUM = "model structure", "data checksum"
#: Ends a fingerprint that covers only a sample of the data.
SAMPLED = ", sampled"
#: These start the conditions that are the versions of imported libraries.
PLUGINS, WORKLOADS = "plug-in's ", "workload's "

_STATUSES = (*FINAL_STATUSES, "interrupted", "failed")
_FIRST_WHOLE_REVISION = 3
_STARTED = "started.json"
_FRAMEWORK_PACKAGES = {"pytorch": "torch", "jax": "jax"}


@dataclasses.dataclass(frozen=True)
class Record:
    """`status` is `unfinished` for a trial that is still running or was killed.

    `problem` is what the trial had to solve, and `conditions` how it ran. Trials are pooled only
    if both are equal. A difference in `software` is reported, but doesn't keep them apart.
    """

    status: str
    hit_step_limit: bool
    stopped_by_caller: bool
    error: str | None
    non_standard: tuple[str, ...]
    workload: str
    family: str
    #: What the `tokens` of its log and its result count: `tokens` or `examples`.
    unit: str
    metric: Metric
    target: Target | None
    budget_sec: float | None
    budget_steps: float | None
    budget_tokens: float | None
    parallel_trials: float
    problem: dict[str, str]
    conditions: dict[str, str]
    software: dict[str, str]
    #: The digests of the files that the plug-in imported after it had loaded.
    helpers: dict[str, str]
    #: The fingerprint that an earlier release gave the data, unless its evals were unlike these.
    sampled_data: str | None
    seed: str | None
    #: The command's --rng_seed, from which `seed` is derived.
    rng_seed: str | None
    tokens_per_batch: float | None
    hyperparameters: dict[str, Any]
    #: The model's settings, as `model.<key>`, and the batch size and the budgets.
    settings: dict[str, Any]
    parameters: float | None
    #: Of the multiplications in a forward and a backward pass, for one of the `unit`.
    flops_per_token: float | None
    final_step: float | None
    time_to_target_sec: float | None
    tokens_per_sec: float | None
    first_step_sec: float | None
    training_sec: float | None
    #: Of that, the time spent waiting for data.
    data_stall_sec: float | None
    peak_memory_bytes: float | None
    matmul_error: float | None
    share_in_mode: float | None
    #: On one device.
    optimizer_state_bytes: float | None
    #: Those whose gradients overflowed under fp16's loss scaling.
    skipped_steps: float | None
    #: Whether `--weight_precision` kept bf16 values in fp32 tensors.
    emulates_weights: bool
    has_own_bf16_weights: bool


def read_started_target(folder: Folder, names: Sequence[str]) -> Target | None:
    """The target of a trial that has noted its start, and nothing else."""
    if _STARTED in names:
        with contextlib.suppress(UsageError, KeyError, TypeError):  # A kill may have cut it short.
            note = files.read_json_object(folder, _STARTED)
            return _target(_metric(note), note)
    return None


def read_record(folder: Folder, names: Sequence[str]) -> Record | None:
    """The trial's latest record. AlgoPerf's own logs have none."""
    starts = numbered(names, META_DATA)
    contents = {name: files.read_json_object(folder, name) for _, name in starts}
    contents = {name: value for name, value in contents.items() if "format_version" in value}
    if RESULT in names:
        result = files.read_json_object(folder, RESULT)
        count = result.get("preemption_count")
        resumed_since = contents and isinstance(count, int) and count < starts[-1][0]
        if not resumed_since:
            contents[RESULT] = result
    if not contents:
        return None
    *earlier, record = (_parse(folder, name, value) for name, value in contents.items())
    if any(reason.startswith(MIXED_SECONDS) for reason in record.non_standard):
        record = _on_devices_of(record, earlier[0] if earlier else record)
    # Whether steps on another number of devices count in the result, only the trial's mark tells.
    earlier = [r if _counts(r) == _counts(record) else _on_devices_of(r, record) for r in earlier]
    changed = [
        key
        for key, value in record.conditions.items()
        if any(other.conditions.get(key, value) != value for other in earlier)
    ]
    if record.helpers:  # Only now, since a later attempt may have met more of them.
        whole = hashlib.sha256(f"{record.conditions['plug-in']} {spelled(record.helpers)}".encode())
        conditions = record.conditions | {"plug-in": whole.hexdigest()}
        record = dataclasses.replace(record, conditions=conditions)
    if not changed:
        return record
    reason = f"the {', '.join(changed)} changed part of the way through"
    return dataclasses.replace(record, non_standard=(*record.non_standard, reason))


def _counts(record: Record) -> tuple[str, str]:
    return record.conditions["device"].partition(" ")[0], record.conditions["processes"]


def _on_devices_of(record: Record, other: Record) -> Record:
    devices = {key: other.conditions[key] for key in ("device", "processes")}
    return dataclasses.replace(record, conditions=record.conditions | devices)


def _parse(folder: Folder, name: str, content: dict[str, Any]) -> Record:
    path = folder / name
    version = content.get("format_version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise UsageError(
            f"{path} has format_version {version}, and this timetrial reads up to "
            f"{FORMAT_VERSION}. Upgrade timetrial."
        )
    if version != FORMAT_VERSION:
        raise UsageError(f"{path} is not a trial's record: its format_version is {version!r}.")
    status = content.get("status") if name == RESULT else "unfinished"
    if name == RESULT and status not in _STATUSES:
        raise UsageError(f"{path}: {unknown('status', status, _STATUSES)}")
    try:
        return _record(str(status), content, content["provenance"])
    except KeyError as error:
        raise UsageError(f"{path} is damaged: it lacks {error}.") from None
    except (AttributeError, TypeError) as error:
        raise UsageError(f"{path} is damaged: {error}.") from None


def _record(status: str, content: dict[str, Any], provenance: dict[str, Any]) -> Record:
    workload, rules = provenance["workload"], provenance["rules"]
    seed = provenance["seed"]["trial_seed"]
    environment = provenance["precision"].get("environment") or {}
    threads = provenance["devices"]["platform"] == "cpu" and provenance["devices"].get("threads")
    git = provenance.get("git") or {}
    family = str(workload.get("family", "lm"))
    # A record that names no unit is from when only the language model counted tokens.
    unit = provenance.get("unit", "tokens" if family == "lm" else "examples")
    metric, in_tokens = _metric(workload), unit == "tokens"
    validation = "validation windows" if in_tokens else "validation examples"
    by_caller = content.get("stopped_by_caller") is True
    cut_off = status == "stopped" and content.get("completed_by_plugin") is False
    data, structure = provenance["data"], provenance.get("model_structure")
    is_sampled = (_number(data, "revision") or 0) < _FIRST_WHOLE_REVISION
    sampled = data["fingerprint"] if is_sampled else data.get("sampled_fingerprint")
    batch_size = _number(provenance["execution"], "batch_size")
    context = _number(provenance, "tokens_per_example") or (
        _number(workload["model"], "context") if in_tokens else 1
    )
    flops = _number(provenance["precision"], "flops_per_example")
    return Record(
        status=status,
        hit_step_limit=cut_off and not by_caller,
        stopped_by_caller=by_caller,
        error=str(content["error"]) if content.get("error") else None,
        non_standard=tuple(map(str, content["non_standard"])),
        workload=str(workload["name"]),
        family=family,
        unit=str(unit),
        metric=metric,
        target=_target(metric, rules),
        budget_sec=_number(rules, "budget_sec"),
        budget_steps=_number(rules, "budget_steps"),
        budget_tokens=_number(rules, "budget_tokens"),
        parallel_trials=_number(provenance["execution"], "parallel_trials") or 1,
        problem={
            "metric": f"{'rising' if metric.higher_is_better else 'falling'} {metric.name}",
            **({"file": spelled(workload["file"]["sha256"])} if workload.get("file") else {}),
            "data": spelled(data["fingerprint"]) + SAMPLED * is_sampled,
            **({CHECKSUM: spelled(data["checksum"])} if data.get("checksum") else {}),
            **({"model": spelled(workload["model"])} if workload["model"] else {}),
            validation: spelled(workload["num_validation_examples"]),
            **({STRUCTURE: spelled(structure)} if structure else {}),
        },
        conditions=_conditions(provenance),
        software={
            **{name: spelled(version) for name, version in provenance["packages"].items()},
            **{name: spelled(value) for name, value in environment.items()},
            **({"threads": spelled(threads)} if threads else {}),
            "git commit": spelled(git.get("commit")) + (" (dirty)" if git.get("dirty") else ""),
        },
        helpers=dict(provenance["submission"].get("helpers") or {}),
        sampled_data=None if sampled is None else spelled(sampled),
        seed=None if seed is None else spelled(seed),
        rng_seed=spelled(provenance["seed"].get("rng_seed", seed)),
        tokens_per_batch=batch_size and context and batch_size * context,
        hyperparameters={**(provenance.get("hyperparameters") or {})},
        settings={
            **{f"model.{key}": value for key, value in (workload["model"] or {}).items()},
            **{key: rules.get(key) for key in ("budget_steps", "budget_tokens")},
            "batch_size": provenance["execution"].get("batch_size"),
        },
        parameters=_number(provenance, "parameters"),
        flops_per_token=flops and context and flops / context,
        final_step=_number(content.get("final") or {}, "global_step"),
        time_to_target_sec=_number(content, "time_to_target_sec"),
        tokens_per_sec=_number(content, "tokens_per_sec"),
        first_step_sec=_number(content, "first_step_sec"),
        training_sec=_number(content.get("time_buckets_sec") or {}, "training"),
        # Older records have only the time in the queue, which includes the copy to the device.
        data_stall_sec=_number(
            content, "data_stall_sec" if "data_stall_sec" in content else "data_wait_sec"
        ),
        peak_memory_bytes=_number(content, "peak_memory_bytes"),
        matmul_error=_number(provenance["precision"], "matmul_error"),
        share_in_mode=_number(provenance["precision"], "share_in_mode"),
        optimizer_state_bytes=_number(content, "optimizer_state_bytes"),
        skipped_steps=_number(content, "skipped_steps"),
        emulates_weights=provenance["execution"].get("weight_precision", "fp32") != "fp32",
        has_own_bf16_weights=provenance["precision"].get("own_bf16_weights") is True,
    )


def _conditions(provenance: dict[str, Any]) -> dict[str, str]:
    """The most telling come first: a label names the first that tells two runs apart."""
    devices, precision = provenance["devices"], provenance["precision"]
    framework = provenance["framework"]
    values = {
        "framework": framework,
        "precision": precision["mode"],
        "device": f"{devices['count']} x {devices['kind']}",
        "plug-in": provenance["submission"]["sha256"],
        "tuning_ruleset": provenance["rules"]["tuning_ruleset"],
        **{key: value for key, value in provenance["rules"].items() if key != "target"},
        **{key: provenance["rules"].get(key) for key in ("budget_steps", "budget_tokens")},
        **provenance["execution"],
        "step_hint": provenance["workload"].get("step_hint"),
        "platform": devices["platform"],
        "processes": devices["processes"],
        "realisation": precision.get("realisation"),
        "attention_kernel": precision.get("attention_kernel"),
        "version": provenance["packages"].get(_FRAMEWORK_PACKAGES.get(framework)),
    }
    for owner, packages in (
        (PLUGINS, provenance["submission"].get("packages")),
        (WORKLOADS, provenance.get("workload_packages")),
    ):
        values |= {owner + name: version for name, version in (packages or {}).items()}
    values.pop("parallel_trials", None)  # It bears only on seconds, which are then marked.
    if values.pop("nudged", False):
        values["precision"] = (
            NUDGED if precision["mode"] == "fp32" else f"{precision['mode']}, nudged"
        )
    state, weights = (values.pop(flag, "fp32") for flag in precisions.FORMATS)
    if precision.get("own_bf16_weights") and weights == "fp32":
        weights = precisions.OWN
    values["precision"] = precisions.label(spelled(values["precision"]), state, weights)
    if "batch_size" in (provenance.get("hyperparameters") or {}):
        values |= {"batch_size": TUNED, "step_hint": TUNED}
    return {key: spelled(value) for key, value in values.items()}


def _metric(fields: dict[str, Any]) -> Metric:
    if (stated := fields.get("metric")) is None:
        return PERPLEXITY
    name, higher_is_better = stated["name"], stated["higher_is_better"]
    if not (isinstance(name, str) and name.isidentifier() and isinstance(higher_is_better, bool)):
        raise TypeError(f"'metric' is {stated!r}, not a name and a direction")
    return Metric(name, higher_is_better)


def _target(metric: Metric, fields: dict[str, Any]) -> Target | None:
    value = _number(fields, "target")
    return None if value is None else Target(metric, value)


def _number(fields: dict[str, Any], key: str) -> float | None:
    value = fields.get(key)
    if value is not None and not files.is_number(value):
        raise TypeError(f"{key!r} is {value!r}, not a number")
    return None if value is None else float(value)


def spelled(value: Any) -> str:
    """One spelling for equal values, such as 60 and 60.0."""
    if isinstance(value, dict):
        return ", ".join(f"{key}={spelled(item)}" for key, item in sorted(value.items()))
    if isinstance(value, float):
        return f"{value:.15g}"
    return str(value).lower() if value is None or isinstance(value, bool) else str(value)
