"""One table as plain text, Markdown or LaTeX. Any cell may hold a user's name."""

import dataclasses
import itertools
import re
import unicodedata
from collections.abc import Sequence

from timetrial.scoring import text

#: A tuple is a cell of several lines.
Cell = str | tuple[str, ...]

_MARKDOWN_SPECIAL = re.compile(r"[\\`*_\[\]<>|&~$#]")
# Braces keep a bracket or a star from being read as the argument of the rule or break before it.
# The rest are what LaTeX's default font encoding would print as another sign, or join.
_LATEX = {
    **{c: f"\\{c}" for c in "#$%&_{}"},
    **{c: f"{{{c}}}" for c in "[]*"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",
    "`": r"\textasciigrave{}",
    "-": "-{}",
}
_NEGATIVE = re.compile(r"(?<![^ (])-\{\}(?=\d)")


@dataclasses.dataclass(frozen=True)
class Table:
    title: str
    header: Sequence[Cell]
    rows: Sequence[Sequence[Cell]]
    notes: Sequence[str] = ()


def plain(table: Table) -> str:
    lines = [line for row in (table.header, *table.rows) for line in _lines(row)]
    widths = [max(map(len, cells)) for cells in zip(*lines, strict=True)]
    body = "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
    notes = "\n".join(map(text.printable, table.notes))
    return "\n\n".join(filter(None, (text.printable(table.title), body, notes)))


def markdown(tables: Sequence[Table]) -> str:
    def escape(label: str) -> str:
        return _MARKDOWN_SPECIAL.sub(r"\\\g<0>", text.printable(label))

    def line(row: Sequence[Cell]) -> str:
        cells = ("<br>".join(map(escape, filter(None, _parts(cell)))) for cell in row)
        return f"| {' | '.join(cells)} |"

    blocks = []
    for table in tables:
        lines = [line(table.header), "|---" * len(table.header) + "|", *map(line, table.rows)]
        blocks += [f"### {escape(table.title)}", "\n".join(lines), escape(" ".join(table.notes))]
    return "\n\n".join(filter(None, blocks)) + "\n"


def latex(tables: Sequence[Table]) -> str:
    return "\n".join([r"% Needs \usepackage{booktabs,graphicx}.", *map(_float, tables)])


def _float(table: Table) -> str:
    def rows(row: Sequence[Cell]) -> str:
        return "\n".join(" & ".join(map(_tex, line)) + r" \\" for line in _lines(row))

    title = table.title if table.title.endswith("?") else f"{table.title}."
    notes = [" ".join(table.notes)]
    is_tall = any(len(_lines(row)) > 1 for row in table.rows)
    lines = [
        r"\begin{table*}",
        r"\centering\small",
        rf"\caption{{{_tex(title)}}}",
        r"\smallskip",
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        rf"\begin{{tabular}}{{{'l' * len(table.header)}}}",
        r"\toprule",
        rows(table.header),
        r"\midrule",
        ("\n\\addlinespace\n" if is_tall else "\n").join(map(rows, table.rows)),
        r"\bottomrule",
        r"\end{tabular}}",
        *(rf"\par\smallskip\parbox{{\linewidth}}{{\footnotesize {_tex(n)}}}" for n in notes if n),
        r"\end{table*}",
    ]
    return "\n".join(lines) + "\n"


def _tex(label: str) -> str:
    escaped = _NEGATIVE.sub("$-$", "".join(map(_tex_character, label)))
    escaped = escaped.replace(r"\textless{}=", r"$\le$").replace(r"\textgreater{}=", r"$\ge$")
    escaped = re.sub(r"-\{\}(?!-)", "-", escaped)
    return f"{{}}{escaped}" if escaped.startswith("(") else escaped  # A rule takes (...) too.


def _tex_character(character: str) -> str:
    """pdfLaTeX stops at a letter that its fonts lack, so those are spelled by their code."""
    base = unicodedata.normalize("NFD", character)[0]
    if ord(character) < 0x100 and base.isascii():  # Latin-1's accented letters included.
        return _LATEX.get(character, character)
    return f"U+{ord(character):04X}"


def _parts(cell: Cell) -> tuple[str, ...]:
    return (cell,) if isinstance(cell, str) else cell


def _lines(row: Sequence[Cell]) -> list[list[str]]:
    lines = itertools.zip_longest(*map(_parts, row), fillvalue="")
    return [[text.printable(part) for part in line] for line in lines if any(line)]
