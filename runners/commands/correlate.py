"""`timetrial correlate`."""

from collections.abc import Collection, Mapping, Sequence

from absl import flags

from timetrial.common import flags as flag_parsing
from timetrial.common.errors import UsageError, unknown
from timetrial.common.storage import Folder
from timetrial.runners.base import console
from timetrial.runners.records import ownership
from timetrial.scoring import correlation_tables, discovery, rankings, targets, text, trials
from timetrial.scoring.correlation_tables import Pair, Row
from timetrial.scoring.leaderboard import Leaderboard, build_leaderboard
from timetrial.scoring.paper import formats
from timetrial.workloads import families

_USAGE = """
Usage: timetrial correlate --submission_directory=RUNS --reference_directory=LOGS

Ranks the same entries on small workloads and in AlgoPerf's logs. Prints the correlation of each
workload's two rankings, its interval, and the ceiling that the noise of the logs sets.
"""


def main(argv: list[str]) -> int:
    values = _parse(argv)
    given = targets.read_targets(values.workload_targets)
    places, warnings = discovery.find_trials(Folder.at(values.submission_directory))
    real_places, strays = discovery.find_trials(Folder.at(values.reference_directory))
    judged, left_out = trials.load_trials(places, given, need_targets=False)
    warnings += [*strays, *left_out]

    logged = sorted({place.workload for place in real_places})
    stands_for = _of_families(judged) | _stated(values.stands_for, judged, logged)
    for name in dict.fromkeys(trial.workload for trial in judged):
        if name not in stands_for:
            warnings.append(
                f"{name} is left out: name its real one, as in --stands_for={name}=wmt."
            )
        elif stands_for[name] not in logged:
            warnings.append(f"{name} is left out: the reference has no {stands_for[name]}.")
    pairs = []
    if wanted := [place for place in real_places if place.workload in stands_for.values()]:
        real, left_out = trials.load_trials(wanted, _with_official(given))
        pairs = _pairs(build_leaderboard(real, None), build_leaderboard(judged, None), stands_for)
        warnings += [*left_out, *correlation_tables.warnings(pairs)]
    warnings = [*map(text.printable, warnings)]
    if not (pairs := [pair for pair in pairs if not pair.match.problem]):
        raise UsageError("\n".join(("no workload has a correlation.", *warnings)))

    rows = correlation_tables.correlations(pairs)
    shown = [correlation_tables.side_by_side(pair) for pair in pairs if values.show_rankings]
    console.say("\n\n".join(map(formats.plain, (*shown, correlation_tables.summary(rows)))))
    for warning in warnings:
        console.warn(warning)
    if values.output_dir:
        ranked = [row for pair in pairs for row in correlation_tables.rankings(pair)]
        _write(Folder.at(values.output_dir), {"correlations.csv": rows, "rankings.csv": ranked})
    return 0


def _parse(argv: list[str]) -> flags.FlagValues:
    values = flags.FlagValues()
    descriptions = {
        "submission_directory": "The runs on small workloads: a path or a URL. Each experiment has "
        "the name of an entry of the reference, with or without a precision such as _fp32.",
        "reference_directory": "AlgoPerf's logs, with a folder for each entry: a path or a URL.",
        "workload_targets": "A file like AlgoPerf's workload_targets.json. Its targets replace "
        "AlgoPerf 1.0's, and those of the runs.",
        "output_dir": "Where to write correlations.csv and rankings.csv: a path or a URL.",
    }
    for name, description in descriptions.items():
        flags.DEFINE_string(name, None, description, flag_values=values)
    pairing = (
        "The real workload of each small one, as in my_task=wmt,other=ogbg. By default it is "
        "AlgoPerf's workload of the same family."
    )
    flags.DEFINE_list("stands_for", None, pairing, flag_values=values)
    flags.DEFINE_bool("show_rankings", False, "Print each two rankings side by side.", values)
    flag_parsing.parse(values, argv, _USAGE)
    flag_parsing.require_flags(values, "submission_directory", "reference_directory")
    return values


def _with_official(given: targets.TargetsFile) -> targets.TargetsFile:
    """AlgoPerf's logs don't record their targets."""
    official = {
        name: targets.GivenTarget(name, task.metric.name, task.target, task.metric.higher_is_better)
        for name, task in families.built_in().items()
        if task.group == "algoperf" and task.target is not None
    }
    return targets.TargetsFile(official | given.targets)


def _of_families(judged: Sequence[trials.Trial]) -> dict[str, str]:
    """AlgoPerf's workload for each that has a built-in family."""
    known = families.built_in()
    official = {known[name].family.name: name for name in families.groups()["algoperf"]}
    records = (trial.record for trial in judged if trial.record)
    return {one.workload: official[one.family] for one in records if one.family in official}


def _stated(
    items: Sequence[str] | None, judged: Sequence[trials.Trial], logged: Collection[str]
) -> dict[str, str]:
    found, ran = {}, sorted({trial.workload for trial in judged})
    for item in items or ():
        small, equals, real = item.partition("=")
        if not equals or small in found:
            raise UsageError("--stands_for takes one pair for each workload, as in my_task=wmt.")
        for kind, name, known in (("small", small, ran), ("real", real, logged)):
            if name not in known:
                raise UsageError(f"--stands_for: {unknown(f'{kind} workload', name, known)}")
        found[small] = real
    return found


def _pairs(real: Leaderboard, small: Leaderboard, stands_for: Mapping[str, str]) -> list[Pair]:
    """One for each two columns, as runs of one name may differ in their model or target."""
    pairs = []
    for column in small.columns:
        ran, task = small.on(column), families.built_in().get(column.workload)
        is_built_in = all(t.is_built_in for _, result in ran for t in result.trials if t.record)
        group = (task and is_built_in and task.group) or "custom"
        for other in (c for c in real.columns if c.workload == stands_for.get(column.workload)):
            pairs.append(Pair(column.name, other.name, group, rankings.match(real.on(other), ran)))
    return pairs


def _write(output: Folder, files: Mapping[str, list[Row]]) -> None:
    import pandas as pd  # Slow to import, as is Matplotlib.

    from timetrial.scoring import outputs

    with ownership.storage_errors(f"can't write to {output}", error_type=UsageError):
        for name, rows in files.items():
            content = outputs.frame_csv(pd.DataFrame(rows))
            output.write_bytes(name, content.encode(errors="backslashreplace"))
