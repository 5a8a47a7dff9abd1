"""Writes flags.md from the commands' own parsers. Run it as `python docs/flags.py`."""

import contextlib
import io
import re
from collections.abc import Iterator
from pathlib import Path

from absl import flags

from timetrial.common.flags import HelpShown
from timetrial.runners import dispatch

PAGE = Path(__file__).with_suffix(".md")
_INTRODUCTION = """# Flags

This page lists every flag of every command. `timetrial COMMAND --help_all` prints the same text, \
and `python docs/flags.py` writes this page from it.

Write a flag as `--name=value`. Turn a switch on with `--name`, and off with `--noname`. A flag \
that says "Non-standard" departs from [the timing rules](clock.md), so its runs are marked.
"""


def page() -> str:
    links = (
        f"| [`{command}`](#timetrial-{command}) | {summary} |"
        for command, (_, summary) in dispatch._COMMANDS.items()
    )
    lines = [_INTRODUCTION, "| Command | What it does |", "|---|---|", *links]
    for command in dispatch._COMMANDS:
        lines += _section(command)
    return "\n".join(lines) + "\n"


def _section(command: str) -> Iterator[str]:
    shown = _help_of(command)
    yield f"\n## timetrial {command}\n\n```\n{shown.usage}\n```"
    for heading, section in shown.sections.items():
        if len(shown.sections) > 1:
            yield f"\n### {heading}"
        yield "\n| Flag | Default | Meaning |\n|---|---|---|"
        yield from map(_row, section)


def _help_of(command: str) -> HelpShown:
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            dispatch.main([command, "--help_all"])
    except HelpShown as shown:
        return shown
    raise ValueError(f"`timetrial {command} --help_all` shows no help.")


def _row(flag: flags.Flag) -> str:
    default = "" if flag.default is None else f"`{flag.default}`"
    if flag.boolean and flag.default is not None:
        default = "on" if flag.default else "off"
    meaning = re.sub(r"([<|*\[])", r"\\\1", " ".join(flag.help.split()))
    meaning = re.sub(r"--\w+", r"`\g<0>`", meaning)
    return f"| `--{flag.name}` | {default} | {meaning} |"


if __name__ == "__main__":
    PAGE.write_text(page())
