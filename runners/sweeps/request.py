"""A command's options, with the files that they name read and checked."""

import dataclasses

from timetrial.common.errors import UsageError
from timetrial.runners.base import console
from timetrial.runners.base.options import Options
from timetrial.runners.plugins import plugin_source
from timetrial.runners.sweeps import assignments, entries, search_space
from timetrial.workloads import registry
from timetrial.workloads.task import Task

MAX_TRIALS = 100_000


@dataclasses.dataclass(frozen=True)
class Request:
    """For one plug-in, mode and workload. The same on every rank."""

    options: Options
    task: Task
    space: search_space.SearchSpace | None
    trials: range
    is_calibration: bool = False

    @classmethod
    def of(cls, options: Options, task: Task | None = None) -> "Request":
        if task is None:
            budget = (options.budget_steps, options.budget_tokens, options.step_hint)
            task = registry.find_task(options.workload).with_budget(*budget)
        registry.check_framework(options.framework)
        plugin_source.locate(options.submission_path, options.framework)
        space = read_search_space(options)
        usual = len(space.listed or ()) if space and space.is_grid else 1
        options = dataclasses.replace(options, num_tuning_trials=options.num_tuning_trials or usual)
        trials = _trial_numbers(options)
        if space and space.listed is not None:
            trials = _with_points(trials, len(space.listed), options)
        _check_count(max(trials.stop - 1, 1) * (options.num_studies or 1))
        return cls(options, task, space, trials)

    @property
    def is_slice(self) -> bool:
        """Whether other jobs may be running the rest of its studies' trials."""
        return (self.options.hparam_start_index, self.options.hparam_end_index) != (None, None)

    @property
    def count(self) -> int:
        return len(self.trials) * (self.options.num_studies or 1)


def requests_of(options: Options) -> list[Request]:
    """One for each combination of the lists that the options have."""
    requests = [Request.of(each) for each in entries.expand(options)]
    _check_count(sum(request.count for request in requests))
    files: dict[str, str] = {}
    for name, file in ((each.task.name, each.options.workload) for each in requests):
        if files.setdefault(name, file) != file:
            raise UsageError(f"{files[name]} and {file} are both named {name}. Rename one.")
    modes = [request.task.reference_precision for request in requests]
    named = entries.named([request.options for request in requests], modes)
    return [dataclasses.replace(r, options=each) for r, each in zip(requests, named, strict=True)]


def read_search_space(options: Options) -> search_space.SearchSpace | None:
    flags = ("tuning_search_space", "hparams", "grid")
    given = [flag for flag in flags if getattr(options, flag) is not None]
    if options.tuning_ruleset == "self":
        if given:
            raise UsageError(f"--tuning_ruleset=self takes no --{given[0]}. Drop one.")
        return None
    if not given:
        raise UsageError(
            "--tuning_ruleset=external needs --tuning_search_space=FILE, --hparams or --grid. "
            "To run the plug-in with its own settings, pass --tuning_ruleset=self."
        )
    path = options.tuning_search_space
    return search_space.read(
        path and plugin_source.shipped_file(path, "tuning_search_space.json"),
        assignments.parse("hparams", options.hparams),
        assignments.parse("grid", options.grid),
    )


def _check_count(count: int) -> None:
    if count > MAX_TRIALS:
        raise UsageError(
            f"that is {count:,} trials, over the limit of {MAX_TRIALS:,}. Lower "
            "--num_tuning_trials or --num_studies."
        )


def _trial_numbers(options: Options) -> range:
    count, start = options.num_tuning_trials or 1, options.hparam_start_index or 0
    # As in AlgoPerf, whose launch scripts pass the same trial flags under both rulesets.
    if options.tuning_ruleset == "self":
        if count > 1:
            console.warn("self-tuning has one trial in each study. --num_studies repeats it.")
        return range(1, 2)
    end = count if options.hparam_end_index is None else options.hparam_end_index
    if not 0 <= start < end <= count:
        raise UsageError(
            f"--hparam_start_index={start} and --hparam_end_index={end} must give a slice, not "
            f"empty, of the {count} trials that --num_tuning_trials asks for."
        )
    return range(start + 1, end + 1)


def _with_points(trials: range, points: int, options: Options) -> range:
    """As in AlgoPerf, a list of points ends a study when it runs out."""
    asked = options.num_tuning_trials or 1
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
