"""What a reader must know before quoting a number: printed, and at the top of the report."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator

from timetrial.common import metrics
from timetrial.common.trial_folders import EVAL_LOG
from timetrial.scoring import studies, text
from timetrial.scoring.leaderboard import Column, Leaderboard
from timetrial.scoring.results import Result
from timetrial.scoring.trial_facts import FINAL_STATUSES, WORKLOADS
from timetrial.scoring.trials import INCOMPLETE, LATE

# A ranking across any of these is not a ranking of algorithms.
_UNEVEN_FACTS = (
    *("device", "tuning_ruleset", "budget_sec", "budget_steps", "budget_tokens"),
    *("eval_precision", "reuse_compile_cache"),
)


def find_caveats(board: Leaderboard) -> list[str]:
    caveats = list(_about_board(board))
    for column in board.columns:
        caveats += _about_column(board, column)
        entries_by_caveat = defaultdict(list)
        for entry, result in board.on(column):
            for caveat in _about_result(result):
                entries_by_caveat[caveat].append(entry.name)
        for caveat, names in entries_by_caveat.items():
            caveats.append(f"{', '.join(names)} on {column.name}: {caveat}")
    return caveats


def _about_board(board: Leaderboard) -> Iterator[str]:
    for name, count in Counter(entry.submission for entry in board.entries).items():
        if count > 1:
            yield f"{name} holds unlike runs, which are shown as {count} labelled entries."
    for name, count in Counter(column.workload for column in board.columns).items():
        if count > 1:
            yield (
                f"{name} was run with different targets, metrics, files, data or models, so it "
                f"counts as {count} workloads. Compare times within each; the scores mix them."
            )
    if emulated := [entry.name for entry in board.entries if entry.is_emulated]:
        yield (
            f"{', '.join(emulated)}: the precision was only emulated, so its seconds get no "
            "verdict and no score. Compare with --metric=steps or --metric=loss."
        )
    trials = [t for e in board.entries for result in e.results.values() for t in result.trials]
    if count := sum(not trial.record and bool(trial.log.evals) for trial in trials):
        yield (
            f"No record of precision, device, data, seed, batch size or budget for "
            f"{text.count(count, 'trial')}: their logs are taken as they are, "
            "and a crash looks like a miss."
        )


def _about_column(board: Leaderboard, column: Column) -> Iterator[str]:
    ran = board.on(column)
    if not column.has_target:
        if board.timed.entries:
            yield f"{column.name} has no target, so the scores leave it out."
    elif not column.scored:
        yield f"{column.name} is not a base workload, so the scores leave it out."
    elif not ran:
        yield f"No entry ran {column.name}, which counts as a miss for all."
    elif absent := [e.name for e in board.timed.entries if column.name not in e.results]:
        yield f"{', '.join(absent)} didn't run {column.name}, which the score counts as a miss."
    libraries = {fact for _, result in ran for fact in result.facts if fact.startswith(WORKLOADS)}
    for fact in (*_UNEVEN_FACTS, *sorted(libraries)):
        values = sorted({result.facts[fact] for _, result in ran if fact in result.facts})
        if len(values) > 1:
            yield f"The entries on {column.name} differ in {fact}: {', '.join(values)}."
    records = (trial.record for _, result in ran for trial in result.trials if trial.record)
    if len(threads := {r.software["threads"] for r in records if "threads" in r.software}) > 1:
        yield f"The trials on {column.name} differ in CPU threads: {', '.join(sorted(threads))}."
    most = max((len(result.studies) for _, result in ran), default=0)
    if fewer := [f"{e.name} ({len(r.studies)})" for e, r in ran if len(r.studies) < most]:
        yield f"Others have {most} studies on {column.name}, but not {', '.join(fewer)}."
    counts = sorted({max(result.trial_counts) for _, result in ran})
    if len(counts) > 1:
        yield (
            f"The entries on {column.name} had from {counts[0]} to {counts[-1]} trials per study. "
            "A study keeps its best, so a verdict is given only against the entry with more."
        )


def _about_result(result: Result) -> Iterator[str]:
    for trial in result.trials:
        if trial.outcome in INCOMPLETE:
            error = trial.record.error if trial.record else None
            cause = f" ({error.strip().splitlines()[-1][:200]})" if error and error.strip() else ""
            effect = "Its final loss is unknown, and the interval allows any."
            if trial.target:
                effect = (
                    "The score counts it as a miss, and the interval allows any time after its "
                    "last eval."
                )
            yield f"{trial.place.path}: {trial.outcome}{cause}. {effect}"
        if trial.outcome == LATE and not trial.has_fixed_length:
            yield f"{trial.place.path} met the target only past the budget, so its time is a miss."
        if trial.hit and trial.diverged:
            yield f"{trial.place.path} diverged after it met the target. Its loss counts as worst."
        if trial.hit and trial.record and trial.record.status not in FINAL_STATUSES:
            yield f"{trial.place.path} met the target, but has no final loss: it didn't finish."
        if trial.log.evals and math.isnan(trial.best_value) and trial.outcome != "diverged":
            yield f"{trial.place.path} has no number under {trial.metric.column}."
        if trial.log.cut_line:
            yield (
                f"line {trial.log.cut_line} of {trial.place.path}/{EVAL_LOG} looks cut "
                "short and is left out. If it is whole, end it with a line break."
            )
    for reason, trials in studies.grouped(result.left_out, result.left_out.__getitem__).items():
        others = f", like {text.count(len(trials) - 1, 'other trial')}" * (len(trials) > 1)
        yield f"{trials[0].place.path} {reason} and is not counted{others}."
    if result.has_copied_logs:
        yield "two studies have the same eval times, so one may be a copy. No verdict is given."
    if len(counts := result.trial_counts) > 1:
        yield f"its studies have from {counts[0]} to {counts[-1]} trials, so they aren't alike."
    if any(trial.record and trial.record.has_own_bf16_weights for trial in result.trials):
        yield "the plug-in cast the weights to bf16 by itself."
    yield from _about_stalls(result)
    total = len(result.trials)
    for reason, count in sorted(result.non_standard_reasons.items()):
        share = "" if count == total else f" in {count} of {total} trials"
        yield f"non-standard{share}: {reason.rstrip('.')}."
    software = [trial.record.software for trial in result.trials if trial.record]
    names = sorted({name for versions in software for name in versions})
    if changed := [name for name in names if len({s.get(name) for s in software}) > 1]:
        yield f"its trials are pooled although they differ in {', '.join(changed)}."


def _about_stalls(result: Result) -> Iterator[str]:
    records = (trial.record for trial in result.trials if trial.record)
    seconds = ((record.data_stall_sec or 0, record.training_sec or 0) for record in records)
    if shares := [stall / whole for stall, whole in seconds if metrics.is_data_bound(stall, whole)]:
        yield (
            f"{len(shares)} of {text.count(len(result.trials), 'trial')} waited for data for up "
            f"to {max(shares):.0%} of the training time, so the seconds partly time the loader."
        )
