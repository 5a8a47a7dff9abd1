"""What a record doesn't say is taken from the records like it, where all of those agree."""

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Mapping

from timetrial.scoring.discovery import TrialFolder
from timetrial.scoring.trial_facts import CHECKSUM, PLUGINS, SAMPLED, STRUCTURE, WORKLOADS, Record

Records = Mapping[TrialFolder, Record]


def reconciled(records: Records) -> Records:
    """Records that may be pooled get equal facts, and those in doubt keep unequal ones."""
    records = _filled(records, "data", lambda _, r: (r.workload, r.sampled_data))
    records = _filled(records, CHECKSUM, lambda _, r: (r.workload, r.problem["data"]))
    records = _filled(records, STRUCTURE, lambda _, r: (_problem(r), r.conditions["framework"]))
    records = _filled(records, PLUGINS, lambda at, r: (at.submission, r.conditions["plug-in"]))
    records = _filled(
        records, WORKLOADS, lambda at, r: (at.submission, r.workload, r.conditions["framework"])
    )
    return _across_frameworks(records)


def _filled(
    records: Records, wanted: str, kind: Callable[[TrialFolder, Record], Hashable]
) -> Records:
    """Each record gets the `wanted` fact if the records of its kind give it just one value.

    `wanted` is a fact of the problem, or the prefix of some libraries' versions.
    """
    field = "conditions" if wanted in (PLUGINS, WORKLOADS) else "problem"
    known: dict[Hashable, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    for place, record in records.items():
        for fact, value in getattr(record, field).items():
            is_wanted = fact.startswith(wanted) if field == "conditions" else fact == wanted
            if is_wanted and not value.endswith(SAMPLED):
                known[kind(place, record)][fact].add(value)
    filled = {}
    for place, record in records.items():
        stated = known[kind(place, record)]
        agreed = {fact: min(values) for fact, values in stated.items() if len(values) == 1}
        filled[place] = dataclasses.replace(record, **{field: getattr(record, field) | agreed})
    return filled


def _across_frameworks(records: Records) -> Records:
    """Two frameworks build one model with two structures, so only a second within one counts."""
    built = {
        (_problem(record), record.conditions["framework"], record.problem[STRUCTURE])
        for record in records.values()
        if STRUCTURE in record.problem
    }
    counts = Counter((problem, framework) for problem, framework, _ in built)
    varied = {problem for (problem, _), count in counts.items() if count > 1}
    return {
        place: record
        if _problem(record) in varied
        else dataclasses.replace(record, problem=_without_structure(record))
        for place, record in records.items()
    }


def _problem(record: Record) -> tuple[tuple[str, str], ...]:
    return (record.workload, str(record.target)), *sorted(_without_structure(record).items())


def _without_structure(record: Record) -> dict[str, str]:
    return {fact: value for fact, value in record.problem.items() if fact != STRUCTURE}
