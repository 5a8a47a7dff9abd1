"""Parsing one command's absl flags, without touching the process-wide `FLAGS`."""

from collections.abc import Mapping, Sequence
from typing import NoReturn

from absl import flags

from timetrial.common.errors import UsageError, unknown


class HelpShown(SystemExit):
    """Ends a command that has printed its help. The flag reference is made from these."""

    def __init__(self, usage: str, sections: Mapping[str, Sequence[flags.Flag]]) -> None:
        super().__init__(0)
        self.usage, self.sections = usage, sections


def parse(
    values: flags.FlagValues,
    argv: Sequence[str],
    usage: str,
    positional: Sequence[str] = (),
    *,
    common: Sequence[str] = (),
    headings: Mapping[str, str] | None = None,
) -> list[str]:
    """Fills `values` from `argv` (no program name) and returns the `positional` arguments.

    `--help` prints `usage` and the `common` flags, or all if none are named, and exits.
    `--help_all` prints all flags, with each of the `headings` before the flag that is its key.
    """
    asks_for_all = not {"--help_all", "--helpfull"}.isdisjoint(argv)
    if asks_for_all or not {"-h", "--help", "--helpshort"}.isdisjoint(argv):
        if common and not asks_for_all:
            _show_help(values, usage, common, {})
        _show_help(values, usage, list(values), headings or {})
    try:
        arguments = values(["timetrial", *argv])[1:]
    except flags.UnrecognizedFlagError as error:
        names = [f"--{name}" for name in sorted(values)]
        raise UsageError(unknown("flag", f"--{error.flagname}", names)) from None
    except flags.Error as error:
        raise UsageError(str(error)) from None
    if len(arguments) > len(positional):
        raise UsageError(
            f"unexpected argument {arguments[len(positional)]!r}. Flags are written --name=value."
        )
    if len(arguments) < len(positional):
        raise UsageError(f"missing {positional[len(arguments)]}. See --help.")
    return arguments


def require_flags(values: flags.FlagValues, *names: str) -> None:
    missing = [f"--{name}" for name in names if values[name].value in (None, "", [])]
    if missing:
        raise UsageError(f"missing {', '.join(missing)}. See --help.")


def _show_help(
    values: flags.FlagValues, usage: str, names: Sequence[str], headings: Mapping[str, str]
) -> NoReturn:
    sections: dict[str, list[flags.Flag]] = {}
    heading = "Flags"
    for name in names:
        heading = headings.get(name, heading)
        sections.setdefault(heading, []).append(values[name])
    print(usage.strip())
    for heading, section in sections.items():
        print(f"\n{heading}:")
        for flag in section:
            default = "" if flag.default is None else f" (default: {flag.default_as_str})"
            text = flags.text_wrap(f"{flag.help}{default}", length=100, indent="      ")
            print(f"  --{'[no]' if flag.boolean else ''}{flag.name}\n{text}")
    if len(names) < len(values):
        print(f"\n--help_all lists all {len(values)} flags.")
    raise HelpShown(usage.strip(), sections)
