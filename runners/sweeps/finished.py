"""Tells which of a resumed sweep's trials are finished, without starting a process for each."""

import dataclasses
import functools
from pathlib import Path

from timetrial.common.errors import UsageError
from timetrial.datasets.examples import Data
from timetrial.runners.base.job import Job
from timetrial.runners.plugins.plugin_files import Sources
from timetrial.runners.records import documents
from timetrial.runners.trials import resuming, rules

#: What these come to is known only once the plug-in and the framework are loaded.
_MUST_BE_AS_GIVEN = ("batch_size", "torch_compile")


def marked(jobs: list[Job]) -> list[Job]:
    """Whatever is in doubt is left to the trial's own process. Another experiment is refused."""
    opened: dict[str, Data] = {}
    vouched_for: set[tuple[object, ...]] = set()

    @functools.cache
    def sources(plugin: Path) -> dict[str, bytes]:
        return Sources(plugin).contents

    def is_finished(job: Job) -> bool:
        result = documents.read_result(job.folder)
        if result is None or not _has_same_inputs(
            job, result["preemption_count"], sources(job.plugin_path)
        ):
            return False
        before, options, name = result["provenance"], job.options, job.definition.name
        fingerprint, revision = before["data"]["fingerprint"], before["data"].get("revision", 1)
        if job.definition.file:
            # Its data and model may load a framework, so one trial's process checks for its like.
            built = (before["data"].get("checksum"), before.get("model_structure"))
            problem = (name, options.framework, fingerprint, *built)
            if problem not in vouched_for:
                vouched_for.add(problem)
                return False
        else:
            try:
                opened[name] = opened.get(name) or job.open_data()
            except UsageError:
                if options.in_group:
                    return False
                raise
            fingerprint = opened[name].of_revision(revision).fingerprint
        execution = dataclasses.asdict(options.execution)
        hint = job.definition.step_hint or before["workload"]["step_hint"]
        now = before | {
            "workload": job.definition.record() | {"step_hint": hint},
            "data": {"fingerprint": fingerprint},
            "precision": {"mode": options.precision or job.definition.reference_precision},
            "execution": before["execution"] | execution,
            "rules": rules.in_force(job.definition, options).record(),
            "seed": job.seed_record,
            "hyperparameters": job.point,
        }
        return resuming.finished_result(job.folder, now, options.max_global_steps) is not None

    return [dataclasses.replace(job, is_finished=is_finished(job)) for job in jobs]


def _has_same_inputs(job: Job, attempt: int, sources: dict[str, bytes]) -> bool:
    try:
        flags = job.folder.read_json(f"flags_{attempt}.json")
        saved = {name: job.folder.read_bytes(f"source_{attempt}/{name}") for name in sources}
    except (FileNotFoundError, ValueError):
        return False
    names = (*_MUST_BE_AS_GIVEN, *["data_dir"] * bool(job.definition.file))
    return saved == sources and all(flags.get(name) == getattr(job.options, name) for name in names)
