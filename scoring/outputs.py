"""What `timetrial score` prints and writes: tables, CSV files, the report and the figures."""

import csv
import io
import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import jinja2
import pandas as pd

from timetrial.common.metrics import PERPLEXITY
from timetrial.scoring import frames, proxies, text, wording
from timetrial.scoring.findings import Findings, Workload
from timetrial.scoring.leaderboard import Entry, Leaderboard
from timetrial.scoring.paper import figures, formats, layers, tables
from timetrial.scoring.paper.drawing import Pen
from timetrial.scoring.paper.figures import Figures
from timetrial.scoring.precisions import RANKS
from timetrial.scoring.trials import Trial
from timetrial.scoring.verdicts import comparisons, measures


def printed(findings: Findings) -> str:
    shown = (*tables.for_terminal(findings), *_precision(findings))
    return "\n\n".join(map(formats.plain, shown))


def files(findings: Findings, warnings: Sequence[str]) -> dict[str, bytes]:
    runs, drawn = frames.of_board(findings.board), figures.draw(findings)
    taken = {name.removesuffix(".pdf").lower() for name in drawn.pdfs}
    counted = {one.column.name: _counted_trials(one) for one in findings.workloads}
    measured = {
        name: (layers.costs(name, trials), layers.figures(name, trials, drawn.pens, taken))
        for name, trials in counted.items()
    }
    costs = [table for own, _ in measured.values() for table in own]
    shown = (*tables.for_paper(findings), *_precision(findings), *costs)
    scores = [(name, profile.score) for name, profile in findings.profiles.items()]
    texts = {
        "scores.csv": _csv(["submission", "score"], scores),
        "time_to_targets.csv": _times_csv(findings.board.timed),
        "trials.csv": frame_csv(runs.trials),
        "curves.csv": frame_csv(runs.curves),
        "tables.tex": formats.latex(shown),
        "tables.md": formats.markdown(shown),
        "report.html": _report(findings, drawn, warnings, measured),
    }
    encoded = {name: content.encode(errors="backslashreplace") for name, content in texts.items()}
    pdfs = drawn.pdfs | {f"{one.name}.pdf": one.pdf for _, own in measured.values() for one in own}
    return encoded | {f"figures/{name}": content for name, content in pdfs.items()}


def _counted_trials(workload: Workload) -> dict[str, list[Trial]]:
    return {entry.name: entry.results[workload.column.name].trials for entry in workload.entries}


def _precision(findings: Findings) -> list[formats.Table]:
    return [t for one in findings.workloads for t in tables.precision_study(findings, one)]


def _times_csv(board: Leaderboard) -> str:
    names, rows = [column.name for column in board.columns], []
    for entry in board.entries:
        times = {name: result.time_sec for name, result in entry.results.items()}
        rows.append([entry.name, *(times.get(name, math.inf) for name in names)])
    return _csv(["submission", *names], rows)


def frame_csv(frame: pd.DataFrame) -> str:
    return _csv(frame.columns, frame.to_numpy(object, na_value=None))


def _csv(header: Iterable[str], rows: Iterable[Iterable[object]]) -> str:
    out = io.StringIO()
    csv.writer(out, lineterminator="\n").writerows(map(_inert, row) for row in (header, *rows))
    return out.getvalue()


def _inert(cell: object) -> object:
    """A leading apostrophe stops a spreadsheet from running a name as a formula."""
    is_formula = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{cell}" if is_formula else cell


def template(name: str, pens: Mapping[str, Pen]) -> jinja2.Template:
    """Of one HTML file that needs no network and runs no script."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(text=text, wording=wording, finite=math.isfinite, pens=pens)
    environment.globals.update(in_brief=layers.in_brief)
    return environment.get_template(name)


def _report(
    findings: Findings, figures: Figures, warnings: Sequence[str], measured: Mapping[str, object]
) -> str:
    return template("report.html", figures.pens).render(
        findings=findings,
        baseline=findings.baseline,
        entries={entry.name: entry for entry in findings.board.entries},
        figures=figures,
        warnings=warnings,
        measured=measured,
        side_by_side=_side_by_side,
        notes_of=_notes,
        longest_sec=_longest_sec,
        in_modes=_in_modes,
        tally=_tally,
        precision_tables=tables.precision_study,
    )


def _side_by_side(workload: Workload) -> list[str]:
    """The measures that get a column. A perplexity would only repeat the loss's verdict."""
    metric = workload.trials[0].metric
    is_new = metric != PERPLEXITY and metric.name != "loss"
    keys = (*measures.CHOICES, *[measures.METRIC] * is_new)
    return [key for key in keys if workload.samples[key]]


def _notes(workload: Workload) -> list[str]:
    samples = (one for found in workload.samples.values() for one in found.values())
    return wording.notes(samples) + proxies.notes_on(workload.trials)


def _longest_sec(workload: Workload) -> float:
    ends = (end for sample in workload.samples["seconds"].values() for end in sample.studies.flat)
    return max(filter(math.isfinite, ends), default=0) or 1.0


def _in_modes(workload: Workload) -> list[Entry]:
    """The entries whose mode is known, if there are several modes."""
    known = [entry for entry in workload.entries if entry.fact("precision") in RANKS]
    known.sort(key=lambda entry: (RANKS[entry.fact("precision")], entry.name))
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
