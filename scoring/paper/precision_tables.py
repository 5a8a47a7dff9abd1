"""The precision study as three tables: the cost, the gain, and the cost against the baseline's."""

import math
from collections.abc import Mapping, Sequence

from timetrial.scoring import wording
from timetrial.scoring.findings import Findings, Workload
from timetrial.scoring.paper.formats import Cell, Table
from timetrial.scoring.trial_facts import NUDGED
from timetrial.scoring.verdicts.comparisons import Comparison
from timetrial.scoring.verdicts.precision import COSTS, GAINS, Effect

Rows = Sequence[tuple[Effect, Mapping[str, Comparison]]]

_CONTROL = (
    f"{NUDGED} is the control: fp32 with its initial weights moved by a rounding error. "
    "A mode that changes a seed no more than that is not shown to do more than chaos does."
)


def tables(findings: Findings, workload: Workload) -> list[Table]:
    effects, name = workload.effects, workload.column.name
    changes = [(one, one.changes) for one in effects]
    notes = ["Above zero is worse. Per seed is the median size of the change within one seed."]
    notes += [_CONTROL] * any(one.mode == NUDGED for one in effects)
    usual = findings.optimizers[0].name
    found = [
        _table(f"{name}: what each mode costs", changes, COSTS, notes),
        _table(f"{name}: what each mode gains, as a speedup", changes, GAINS, []),
        _table(
            f"{name}: does a mode cost more than it costs {usual}?",
            [(one, one.interactions) for one in effects if one.interactions],
            COSTS,
            [f"Each change less that of {usual}. Above zero, the mode costs this optimizer more."],
            is_interaction=True,
        ),
    ]
    return [table for table in found if table.rows]


def _table(
    title: str, rows: Rows, keys: Sequence[str], notes: list[str], is_interaction: bool = False
) -> Table:
    keys = [key for key in keys if any(key in found for _, found in rows)]
    shown = [found[key] for _, found in rows for key in keys if key in found]
    levels = {wording.level(one) for one in shown if not one.doubt}
    header: list[Cell] = ["optimizer", "mode"]
    body: list[list[Cell]] = [[one.optimizer.name, _mode(one)] for one, _ in rows]
    for key in keys:
        measures = {found[key].measure for _, found in rows if key in found}
        measure = next(iter(measures))
        basis = measure.basis.split(", where") if len(measures) == 1 else ["at its own budget"]
        header.append((measure.name, basis[0]))
        for line, (_, found) in zip(body, rows, strict=True):
            line.append(_cell(found.get(key), len(levels) > 1, is_interaction))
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


def _mode(effect: Effect) -> str:
    return f"{effect.mode} vs {effect.reference.fact('precision')}"


def _cell(found: Comparison | None, with_level: bool, is_interaction: bool) -> Cell:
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
