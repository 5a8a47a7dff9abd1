"""The report: one HTML file that needs no network and runs no script."""

import math
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import jinja2

from timetrial.common.metrics import PERPLEXITY
from timetrial.scoring import text, wording
from timetrial.scoring.board import Entry
from timetrial.scoring.findings import Findings, Workload
from timetrial.scoring.optimizers import MODES
from timetrial.scoring.paper import precision_tables
from timetrial.scoring.paper.figures import Figures
from timetrial.scoring.verdicts import comparisons, measures


def render(findings: Findings, figures: Figures, warnings: Sequence[str]) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(text=text, wording=wording, finite=math.isfinite, pens=figures.pens)
    return environment.get_template("report.html").render(
        findings=findings,
        baseline=findings.baseline,
        entries={entry.name: entry for entry in findings.board.entries},
        figures=figures,
        warnings=warnings,
        side_by_side=_side_by_side,
        notes_of=_notes,
        longest_sec=_longest_sec,
        in_modes=_in_modes,
        tally=_tally,
        precision_tables=precision_tables.tables,
    )


def _side_by_side(workload: Workload) -> list[str]:
    """The measures that get a column. A perplexity would only repeat the loss's verdict."""
    metric = workload.trials[0].metric
    is_new = metric != PERPLEXITY and metric.name != "loss"
    keys = (*measures.CHOICES, *[measures.METRIC] * is_new)
    return [key for key in keys if workload.samples[key]]


def _notes(workload: Workload) -> list[str]:
    return wording.notes(one for found in workload.samples.values() for one in found.values())


def _longest_sec(workload: Workload) -> float:
    ends = (end for sample in workload.samples["seconds"].values() for end in sample.studies.flat)
    return max(filter(math.isfinite, ends), default=0) or 1.0


def _in_modes(workload: Workload) -> list[Entry]:
    """The entries whose mode is known, if there are several modes."""
    known = [entry for entry in workload.entries if entry.fact("precision") in MODES]
    known.sort(key=lambda entry: (MODES.index(entry.fact("precision")), entry.name))
    return known if len({entry.fact("precision") for entry in known}) > 1 else []


def _tally(findings: Findings, name: str) -> list[tuple[str, str, int]]:
    """How many scored workloads gave each verdict: its kind, its words and the count."""
    counts: Counter[tuple[str, str]] = Counter()
    for workload in (one for one in findings.workloads if one.column.scored):
        if found := workload.compared[workload.key].get(name):
            is_same = found.verdict == comparisons.SAME
            counts[found.verdict, "the same" if is_same else wording.verdict(found)] += 1
        else:
            counts[comparisons.OPEN, "not compared"] += 1
    return [(*key, count) for key, count in sorted(counts.items())]
