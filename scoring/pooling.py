"""What a record doesn't say is taken from the records like it, where all of those agree."""

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Mapping

from timetrial.scoring.discovery import TrialFolder
from timetrial.scoring.trial_facts import CHECKSUM, PLUGINS, SAMPLED, STRUCTURE, WORKLOADS, Record

Records = Mapping[TrialFolder, Record]


def reconciled(records: Records) -> Records:
    """Records that may be pooled get equal facts, and those in doubt keep unequal ones."""
    records = _filled(
        records,
        "problem",
        lambda fact, value: fact == "data" and not value.endswith(SAMPLED),
        lambda _, record: (record.workload, record.sampled_data),
    )
    records = _filled(
        records,
        "problem",
        lambda fact, _: fact == CHECKSUM,
        lambda _, record: (record.workload, record.problem["data"]),
    )
    records = _filled(
        records,
        "problem",
        lambda fact, _: fact == STRUCTURE,
        lambda _, record: (_problem(record), record.conditions["framework"]),
    )
    records = _filled(
        records,
        "conditions",
        lambda fact, _: fact.startswith(PLUGINS),
        lambda place, record: (place.submission, record.conditions["plug-in"]),
    )
    records = _filled(
        records,
        "conditions",
        lambda fact, _: fact.startswith(WORKLOADS),
        lambda place, record: (place.submission, record.workload, record.conditions["framework"]),
    )
    return _across_frameworks(records)


def _filled(
    records: Records,
    field: str,
    is_lent: Callable[[str, str], bool],
    kind: Callable[[TrialFolder, Record], Hashable],
) -> Records:
    """Each record gets the facts to which the records of its kind give just one value."""
    known: dict[Hashable, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    for place, record in records.items():
        for fact, value in getattr(record, field).items():
            if is_lent(fact, value):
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
