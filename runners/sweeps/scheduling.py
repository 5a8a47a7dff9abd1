"""Turns a command's options into the list of trials to run."""

import dataclasses
import re
import time

from timetrial.common.errors import UsageError
from timetrial.common.storage import Folder
from timetrial.runners.base import console, seeds
from timetrial.runners.base.job import Job
from timetrial.runners.base.options import Options
from timetrial.runners.plugins import plugin_source
from timetrial.runners.records import documents, ownership, reservation
from timetrial.runners.sweeps import search_space
from timetrial.workloads import families, registry
from timetrial.workloads.definition import Definition

MAX_TRIALS = 100_000
_TIMESTAMP = "%Y-%m-%d-%H-%M-%S"


@dataclasses.dataclass(frozen=True)
class Request:
    """The options, with the files that they name read and checked. The same on every rank."""

    options: Options
    definition: Definition
    space: search_space.SearchSpace | None
    trials: range
    same_plugin: bool = False

    @classmethod
    def of(cls, options: Options, definition: Definition | None = None) -> "Request":
        definition = definition or registry.find_definition(options.workload)
        registry.check_framework(options.framework)
        plugin_source.locate(options.submission_path, options.framework)
        space, trials = read_search_space(options), _trial_numbers(options)
        if space and space.listed is not None:
            trials = _with_points(trials, len(space.listed), options)
        if (count := max(trials.stop - 1, 1) * (options.num_studies or 1)) > MAX_TRIALS:
            raise UsageError(
                f"that is {count:,} trials, over the limit of {MAX_TRIALS:,}. Lower "
                "--num_tuning_trials or --num_studies."
            )
        return cls(options, definition, space, trials)


def jobs_of(request: Request) -> list[Job]:
    """Settles the seed and the folders, which only one rank may do."""
    options, definition = request.options, request.definition
    plugin_path = plugin_source.locate(options.submission_path, options.framework)
    mode = options.precision or definition.reference_precision
    name = options.experiment_name or f"{plugin_source.short_name(plugin_path)}_{mode}"
    data_location = families.task_for(definition).locate(options.data_dir)
    with ownership.storage_errors(f"can't use {options.experiment_dir}", error_type=UsageError):
        jobs = [
            Job(options, definition, plugin_path, data_location, experiment, 0, study, trial)
            for study, experiment in _studies(name, options).items()
            for trial in request.trials
        ]
        for job in jobs:
            _check_folder(job)
        seed = _seed(request, jobs)
    points = {
        study: request.space.points(max(request.trials), seeds.derive(seed, "points", study))
        for study in {job.study for job in jobs}
        if request.space
    }
    return [
        dataclasses.replace(
            job,
            rng_seed=seed,
            same_plugin=request.same_plugin,
            point=points[job.study][job.trial - 1] if points else None,
        )
        for job in jobs
    ]


def read_search_space(options: Options) -> search_space.SearchSpace | None:
    path = options.tuning_search_space
    if options.tuning_ruleset == "self":
        if path is not None:
            raise UsageError("--tuning_ruleset=self takes no --tuning_search_space. Drop one.")
        return None
    if path is None:
        raise UsageError(
            "--tuning_ruleset=external, the default, needs --tuning_search_space=FILE. "
            "To run the plug-in with its own settings, pass --tuning_ruleset=self."
        )
    path = plugin_source.shipped_file(path, "tuning_search_space.json")
    return search_space.read(path)


def _trial_numbers(options: Options) -> range:
    # As in AlgoPerf, whose launch scripts pass the same trial flags under both rulesets.
    if options.tuning_ruleset == "self":
        if options.num_tuning_trials > 1:
            console.warn("self-tuning has one trial in each study. --num_studies repeats it.")
        return range(1, 2)
    count, start = options.num_tuning_trials, options.hparam_start_index or 0
    end = count if options.hparam_end_index is None else options.hparam_end_index
    if not 0 <= start < end <= count:
        raise UsageError(
            f"--hparam_start_index={start} and --hparam_end_index={end} must give a slice, not "
            f"empty, of the {count} trials that --num_tuning_trials asks for."
        )
    return range(start + 1, end + 1)


def _with_points(trials: range, points: int, options: Options) -> range:
    """As in AlgoPerf, a list of points ends a study when it runs out."""
    asked = options.num_tuning_trials
    if points < asked:
        console.warn(
            f"the search space lists {points} of the {asked} trials' points, so only those run."
        )
    elif points > asked:
        console.warn(
            f"{points - asked} of the search space's {points} points are left unrun. "
            f"--num_tuning_trials={points} runs them all."
        )
    return range(trials.start, min(trials.stop, points + 1))


def _studies(name: str, options: Options) -> dict[int, str]:
    """Each study's experiment name. A name that ends in `study_<k>` is that study."""
    parts = [part for part in name.split("/") if part not in ("", ".")]
    if not parts or ".." in parts:
        raise UsageError(f"--experiment_name={name} must name a folder inside --experiment_dir.")
    named_study = re.fullmatch(r"study_(\d+)", parts[-1])
    if named_study and options.num_studies:
        raise UsageError(f"--num_studies adds study_<k> itself. Take it out of the name {name}.")
    last = parts.pop() if named_study and len(parts) > 1 else None
    if options.append_timestamp:
        parts[-1] = _with_timestamp(parts, options)
    if options.num_studies:
        return {k: "/".join([*parts, f"study_{k}"]) for k in range(options.num_studies)}
    return {int(named_study[1]) if named_study else 0: "/".join(filter(None, [*parts, last]))}


def _with_timestamp(parts: list[str], options: Options) -> str:
    """The time now or, to resume, that of the latest such run."""
    pattern = re.escape(parts[-1]) + r"_\d{4}(-\d\d){5}"
    parent = Folder.at("/".join([options.experiment_dir.rstrip("/"), *parts[:-1]]))
    earlier = [name for name in parent.names() if re.fullmatch(pattern, name)]
    if earlier and options.resume_last_run:
        return max(earlier)
    return f"{parts[-1]}_{time.strftime(_TIMESTAMP)}"


def _check_folder(job: Job) -> None:
    if job.options.overwrite or reservation.is_unused(job.folder):
        return
    if not job.options.resume_last_run:
        raise UsageError(
            f"{job.folder} exists already. Add --resume_last_run to continue it or --overwrite to "
            "replace it, or choose another --experiment_name."
        )
    if not ownership.attempts(job.folder):
        raise UsageError(f"can't resume {job.folder}: timetrial didn't write it.")


def _seed(request: Request, jobs: list[Job]) -> int:
    options = request.options
    if options.rng_seed is not None:
        return options.rng_seed
    for job in jobs if options.resume_last_run else ():
        if provenance := documents.read_provenance(job.folder):
            return provenance["seed"]["rng_seed"]
    if (
        request.space
        and request.space.dimensions
        and len(request.trials) < options.num_tuning_trials
    ):
        console.warn("without one --rng_seed, each slice of a study samples from its own sequence.")
    return seeds.draw()
