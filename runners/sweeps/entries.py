"""Expands the lists of plug-ins, formats and workloads that one command may give."""

import dataclasses
import itertools
import os
import re

from timetrial.common.errors import UsageError
from timetrial.runners.base.job import Job
from timetrial.runners.base.options import Options
from timetrial.runners.plugins import plugin_source
from timetrial.workloads import families
from timetrial.workloads.execution import OPTIMIZER_FORMATS

NUDGED = "nudged"
#: Ends the name of one study of an experiment.
STUDY = re.compile(r"(/study_\d+)$")


def expand(options: Options) -> list[Options]:
    """One for each combination."""
    workloads, plugins, modes = (
        _items(flag, getattr(options, flag))
        for flag in ("workload", "submission_path", "precision")
    )
    states, weights = (_items(flag, getattr(options, flag)) for flag in OPTIMIZER_FORMATS)
    spaces = _items("tuning_search_space", options.tuning_search_space, may_repeat=True)
    if len(spaces) not in (1, len(plugins)):
        raise UsageError("give one --tuning_search_space for all plug-ins, or one for each.")
    groups = families.groups()
    members = {name: item in groups for item in workloads for name in groups.get(str(item), [item])}
    pairs = list(zip(plugins, itertools.cycle(spaces), strict=False))
    return [
        dataclasses.replace(
            options,
            workload=str(workload),
            in_group=members[workload],
            submission_path=str(plugin),
            tuning_search_space=space,
            precision="fp32" if mode == NUDGED else mode,
            nudged=mode == NUDGED,
            state_precision=state,
            weight_precision=weight,
        )
        for workload, (plugin, space), mode, state, weight in itertools.product(
            members, pairs, modes, states, weights
        )
    ]


def named(entries: list[Options], reference_modes: list[str]) -> list[Options]:
    """Gives each an experiment, which is one for all workloads: `<plug-in>_<mode>`.

    The optimizer's narrow formats follow, as in `adamw_fp32_state_8bit_weight_bf16_kahan`.
    Several of those go inside a given --experiment_name, above its `study_<k>`.
    """
    usual = reference_modes[0] if len(set(reference_modes)) == 1 else "reference"
    names = [_name(options, usual) for options in entries]
    owners: dict[str, str] = {}
    for name, options in zip(names, entries, strict=True):
        if (other := owners.setdefault(name, options.submission_path)) != options.submission_path:
            raise UsageError(
                f"{other} and {options.submission_path} would share the folder {name}. Rename one."
            )
    given = entries[0].experiment_name
    if given and len(owners) == 1:
        return entries
    above, study, *_ = [*STUDY.split((given or "").rstrip("/")), ""]
    return [
        dataclasses.replace(options, experiment_name=f"{above}/{name}{study}".lstrip("/"))
        for name, options in zip(names, entries, strict=True)
    ]


def experiment_of(job: Job) -> str:
    """Without the study that --num_studies added."""
    return STUDY.sub("", job.experiment) if job.options.num_studies else job.experiment


def _name(options: Options, usual_mode: str) -> str:
    plugin = plugin_source.locate(options.submission_path, options.framework)
    mode = NUDGED if options.nudged else options.precision or usual_mode
    narrow = options.execution.narrow_formats.items()
    formats = (f"{flag.removesuffix('_precision')}_{value}" for flag, value in narrow)
    return "_".join((plugin_source.short_name(plugin), mode, *formats))


def _items(flag: str, text: str | None, may_repeat: bool = False) -> list[str | None]:
    if text is None or "," not in text or os.path.isfile(os.path.expanduser(text)):
        return [text]
    items = [item.strip() for item in text.split(",") if item.strip()]
    if not items or (len(set(items)) < len(items) and not may_repeat):
        raise UsageError(f"--{flag}={text} must list each of its values once.")
    return [*items]
