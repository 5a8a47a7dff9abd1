"""The results as tables: wide ones for the terminal, and narrow ones for a paper."""

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence

from timetrial.common.metrics import ONLY_SECONDS
from timetrial.scoring import proxies, text, wording
from timetrial.scoring.findings import Findings, Workload
from timetrial.scoring.paper.formats import Cell, Table
from timetrial.scoring.precisions import NUDGED
from timetrial.scoring.results import Result
from timetrial.scoring.trials import STATED
from timetrial.scoring.verdicts import measures
from timetrial.scoring.verdicts.comparisons import Comparison
from timetrial.scoring.verdicts.precision import COSTS, GAINS, Effect

_WORKLOADS_ACROSS = 3
_SCORE = "The score is AlgoPerf's, from the seconds of the first eval that met the target."
Rows = Sequence[tuple[Effect, Mapping[str, Comparison]]]

_CONTROL = (
    f"{NUDGED} is the control: fp32 with its initial weights moved by a rounding error. "
    "A mode that changes a seed no more than that is not shown to do more than chaos does."
)
_UNFUSED = "Narrow state is converted in passes of its own, so a fused kernel would be faster."
_WEIGHT_BYTES = (
    "The saving in weights is not measured: it is 2 bytes for each of the model's parameters, "
    "which --weight_precision rounds to bf16 but holds in fp32 tensors."
)


def for_terminal(findings: Findings) -> list[Table]:
    """One workload in full, or a cell for each of several."""
    if len(findings.board.columns) == 1:
        return [_in_full(findings, findings.workloads[0])]
    return [*_matrices(findings), *_overall(findings)]


def for_paper(findings: Findings) -> list[Table]:
    shown = [one for one in findings.workloads if one.samples[one.key]]
    return [*(_in_short(findings, workload) for workload in shown), *_overall(findings)]


def _in_full(findings: Findings, workload: Workload) -> Table:
    facts = _recorded_facts(findings)
    has_score = workload.key == "seconds"
    rows = []
    for entry in workload.entries:
        row = [entry.name, *map(entry.fact, facts)]
        row += [wording.score(findings, entry.name)] if has_score else []
        if sample := workload.samples[workload.key].get(entry.name):
            found = workload.compared[workload.key].get(entry.name)
            level = sample.doubt or text.confidence(sample.interval)
            row += [
                _count(sample),
                wording.marked_median(sample),
                f"{wording.median_range(sample)} ({level})",
                *_metric_cells(workload, entry.name),
                wording.summary(found) if found else "baseline" * (entry is findings.baseline),
            ]
        rows.append(row)
    count, name, *metrics, effect = _header(workload)
    header = ["entry", *facts, *["score"] * has_score, count, name, "interval", *metrics, effect]
    rows = [row + ["not logged"] * (len(header) - len(row)) for row in rows]
    return Table(_title(workload), header, rows, [_SCORE] * has_score + _notes(workload))


def _in_short(findings: Findings, workload: Workload) -> Table:
    samples, compared = workload.samples[workload.key], workload.compared[workload.key]
    rows, notes = [], [f"Against {findings.baseline.name}."] if compared else []
    for name in (entry.name for entry in workload.entries if entry.name in samples):
        sample, found = samples[name], compared.get(name)
        row = [name, _count(sample), wording.median(sample), *_metric_cells(workload, name)]
        if found:
            interval = f"{wording.effect_range(found)} ({wording.level(found)})"
            row += [wording.effect(found), "" if found.doubt else interval]
            row += [wording.full_verdict(found)]
        else:
            row += ["", "", "baseline" * (name == findings.baseline.name)]
        rows.append(row)
        if found and (others := [key for key in found.differences if key != "precision"]):
            notes.append(f"{name} also differs in {', '.join(others)}.")
    header = ["entry", *_header(workload), "interval", "verdict"]
    return Table(_title(workload), header, rows, [*notes, *_marks(workload), *_notes(workload)])


def _marks(workload: Workload) -> Iterator[str]:
    """A custom model or cadence that all entries share is the table's setting, and no fault."""
    samples = workload.samples[workload.key]
    reasons = {name: set(sample.result.non_standard_reasons) for name, sample in samples.items()}
    stated = {r for r in set.intersection(*reasons.values()) if any(s in r for s in STATED)}
    if stated:
        model = workload.trials[0].facts.get("model")
        told = [f"{r}, with {model}" if model and STATED[0] in r else r for r in sorted(stated)]
        yield f"Setting: {'; '.join(told)}."
    for mark in wording.MARKS:
        marked = [name for name, sample in samples.items() if mark in wording.marks(sample)]
        if mark == "non-standard":
            is_timed = {name: samples[name].measure.depends_on_clock for name in marked}
            marked = [
                name
                for name in marked
                if any(
                    is_timed[name] or not r.startswith(ONLY_SECONDS) for r in reasons[name] - stated
                )
            ]
        if marked:
            names = "all" if len(marked) == len(samples) else ", ".join(marked)
            yield f"{mark.capitalize()}: {names}."


def _title(workload: Workload) -> str:
    what = f"validation {workload.label('loss')}"
    if workload.key != "loss":
        name = {"seconds": "time", "steps": "steps", "tokens": workload.unit}[workload.key]
        what = f"{name} to validation {workload.trials[0].target}, interpolated between evals"
    return f"{workload.column.name}: {what}, the median over studies"


def _header(workload: Workload) -> list[str]:
    if workload.key != "loss":
        return ["reached", workload.unit if workload.key == "tokens" else workload.key, "speedup"]
    names = [next(iter(workload.samples[key].values())).measure.name for key in _metrics(workload)]
    return ["studies", "loss", *names, "difference"]


def _metrics(workload: Workload) -> list[str]:
    if workload.key != "loss":
        return []
    return [measures.METRIC] * (workload.trials[0].metric.name != "loss") + [measures.BEST]


def _metric_cells(workload: Workload, name: str) -> list[str]:
    return [wording.median(workload.samples[key][name]) for key in _metrics(workload)]


def _count(sample: measures.Sample) -> str:
    return f"{sample.finite_count} of {len(sample.studies)}"


def _notes(workload: Workload) -> list[str]:
    samples = workload.samples[workload.key]
    own = [f"{name} is read {sample.measure.basis}." for name, sample in samples.items()]
    is_uneven = len({sample.measure for sample in samples.values()}) > 1
    return own * is_uneven + wording.notes(samples.values()) + proxies.notes_on(workload.trials)


def _matrices(findings: Findings) -> list[Table]:
    """A few workloads in each. The first has the entries' facts, and the last the notes."""
    workloads = {workload.column.name: workload for workload in findings.workloads}
    names = [column.name for column in findings.board.columns]
    order = {entry.name: place for place, entry in enumerate(findings.ranked)}
    entries = sorted(findings.board.entries, key=lambda e: order.get(e.name, len(order)))
    notes = list(dict.fromkeys(note for one in findings.workloads for note in _notes(one)))
    title = f"The median over studies, against {findings.baseline.name}"
    tables = []
    for start in range(0, len(names), _WORKLOADS_ACROSS):
        end = start + _WORKLOADS_ACROSS
        columns, facts = names[start:end], [] if start else _recorded_facts(findings)
        rows: list[list[Cell]] = []
        for entry in entries:
            cells = [
                _cell(workloads[c], entry.name) if c in entry.results else "not run"
                for c in columns
            ]
            rows.append([entry.name, *map(entry.fact, facts), *cells])
        labels = [
            (c, workloads[c].label(workloads[c].key)) if c in workloads else c for c in columns
        ]
        tables.append(Table(title, ["entry", *facts, *labels], rows, notes * (end >= len(names))))
    return tables


def _cell(workload: Workload, name: str) -> Cell:
    if not (sample := workload.samples[workload.key].get(name)):
        return "not logged"
    if not (found := workload.compared[workload.key].get(name)):
        return wording.marked_median(sample)
    size = wording.effect_range(found)
    size = "" if found.doubt or size == "unknown" else f"{size}, {wording.level(found)}"
    verdict = f"{wording.effect(found)} {wording.verdict(found)}".lstrip()
    return wording.marked_median(sample), verdict, *filter(None, (size, found.doubt, found.advice))


def _overall(findings: Findings) -> list[Table]:
    count = sum(column.scored for column in findings.board.columns)
    if not findings.ranked or len(findings.board.columns) < 2:
        return []
    rows = []
    for entry in findings.ranked:
        name = entry.name
        row = [name + " (non-standard)" * (not entry.is_standard), wording.score(findings, name)]
        row += [wording.score_range(findings, name) or "-"]
        if findings.means:
            row += wording.mean(mean) if (mean := findings.means.get(name)) else ["baseline", ""]
        rows.append(row)
    header, notes = ["entry", "score", "interval"], [_SCORE]
    if findings.means:
        header += [f"mean speedup in {findings.key}", "interval"]
        notes += ["The mean is geometric. A miss on either side leaves none: rank by the score."]
    return [Table(f"Over {text.count(count, 'workload')}", header, rows, notes)]


def _recorded_facts(findings: Findings) -> list[str]:
    facts = {key for workload in findings.workloads for t in workload.trials for key in t.facts}
    return [key for key in ("framework", "precision", "device") if key in facts]


def precision_study(findings: Findings, workload: Workload) -> list[Table]:
    return of_effects(workload.column.name, workload.effects, findings.optimizers[0].name)


def of_effects(name: str, effects: Sequence[Effect], usual: str) -> list[Table]:
    """Three tables: each mode's cost, its gain, and its cost against that of `usual`."""
    changes = [(one, one.changes) for one in effects]
    notes = ["Above zero is worse. Per seed is the median size of the change within one seed."]
    notes += [_CONTROL] * any(one.mode == NUDGED for one in effects)
    costs = _precision_table(f"{name}: what each mode costs", changes, COSTS, notes)
    has_formats = any(" + " in one.mode for one in effects)
    timing = [_UNFUSED] * any(" state" in one.mode for one in effects)
    found = [
        _with_bytes(costs, effects) if has_formats and costs.rows else costs,
        _precision_table(f"{name}: what each mode gains, as a speedup", changes, GAINS, timing),
        _precision_table(
            f"{name}: does a mode cost more than it costs {usual}?",
            [(one, one.interactions) for one in effects if one.interactions],
            COSTS,
            [f"Each change less that of {usual}. Above zero, the mode costs this optimizer more."],
            is_interaction=True,
        ),
    ]
    return [table for table in found if table.rows]


def _with_bytes(table: Table, effects: Sequence[Effect]) -> Table:
    """The table has a row for each effect."""
    rows, notes = [], ["The state is the optimizer's on one device, with any Kahan terms."]
    for row, effect in zip(table.rows, effects, strict=True):
        own, usual = (result.recorded("optimizer_state_bytes") for result in effect.results)
        share = f" ({1 - own / usual:z.0%})" if own >= 0 and usual > 0 else ""
        weights = _weight_bytes(effect.results[1]) - _weight_bytes(effect.results[0])
        rows.append([*row, text.size(own), text.size(usual - own) + share, text.size(weights)])
    header = [*table.header, "state", ("bytes saved", "in state"), ("bytes saved", "in weights")]
    if any(" weights" in effect.mode for effect in effects):
        notes.append(_WEIGHT_BYTES)
    else:
        header, rows = header[:-1], [row[:-1] for row in rows]
    return dataclasses.replace(table, header=header, rows=rows, notes=[*table.notes, *notes])


def _weight_bytes(result: Result) -> float:
    return result.recorded("parameters") * (2 if " weights" in result.facts["precision"] else 4)


def _precision_table(
    title: str, rows: Rows, keys: Sequence[str], notes: list[str], is_interaction: bool = False
) -> Table:
    keys = [key for key in keys if any(key in found for _, found in rows)]
    shown = [found[key] for _, found in rows for key in keys if key in found]
    levels = {wording.level(one) for one in shown if not one.doubt}
    header: list[Cell] = ["optimizer", "mode"]
    body: list[list[Cell]] = [
        [one.optimizer.name, f"{one.mode} vs {one.reference.fact('precision')}"] for one, _ in rows
    ]
    for key in keys:
        measures = {found[key].measure for _, found in rows if key in found}
        measure = next(iter(measures))
        basis = measure.basis.split(", where") if len(measures) == 1 else ["at its own budget"]
        header.append((measure.name, basis[0]))
        for line, (_, found) in zip(body, rows, strict=True):
            line.append(_change_cell(found.get(key), len(levels) > 1, is_interaction))
        if key in COSTS and not is_interaction:
            header.append("per seed")
            for line, (one, _) in zip(body, rows, strict=True):
                line.append(_per_seed(one, key))
    notes = [f"Intervals: {level}." for level in levels if len(levels) == 1] + notes
    for one, found in rows:
        others = {name for c in found.values() for name in c.differences} - {"precision"}
        if others:
            notes.append(f"{one.entry.name} also differs in {', '.join(sorted(others))}.")
    samples = [s for one, _ in rows for key in keys for s in one.samples.get(key, ())]
    if not is_interaction:
        notes += wording.notes(samples)
    for mark in ("incomplete", "non-standard"):  # An emulated mode's own cells say so.
        if any(mark in wording.marks(sample) for sample in samples):
            notes.append(f"This rests on {mark} runs.")
    return Table(title, header, body if keys else [], notes)


def _change_cell(found: Comparison | None, with_level: bool, is_interaction: bool) -> Cell:
    if found is None:
        return "-"
    as_change = found.measure.key in COSTS
    interval = wording.effect_range(found, as_change) + f", {wording.level(found)}" * with_level
    is_bare = found.doubt or interval.startswith("unknown")
    size = wording.effect(found, as_change) + ("" if is_bare else f" ({interval})")
    return size.strip() or "-", wording.full_verdict(found, is_interaction)


def _per_seed(effect: Effect, key: str) -> str:
    size = effect.per_seed.get(key, math.nan)
    if not math.isfinite(size):
        return "-"
    return f"{100 * math.expm1(size):.1f}%" if key == "steps" else f"{size:.2g}"
