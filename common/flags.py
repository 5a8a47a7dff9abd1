"""Parsing one command's absl flags, without touching the process-wide `FLAGS`."""

from collections.abc import Sequence

from absl import flags

from timetrial.common.errors import UsageError, unknown


def parse(
    values: flags.FlagValues, argv: Sequence[str], usage: str, positional: Sequence[str] = ()
) -> list[str]:
    """Fills `values` from `argv` (no program name) and returns the `positional` arguments.

    `--help` prints `usage` and the flags, and exits.
    """
    if {"-h", "--help", "--helpfull", "--helpshort"} & set(argv):
        print(f"{usage.strip()}\n\nFlags:\n{_help(values)}")
        raise SystemExit(0)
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


def _help(values: flags.FlagValues) -> str:
    entries = []
    for flag in (values[name] for name in values):
        default = "" if flag.default is None else f" (default: {flag.default_as_str})"
        text = flags.text_wrap(f"{flag.help}{default}", length=100, indent="      ")
        entries.append(f"  --{'[no]' if flag.boolean else ''}{flag.name}\n{text}")
    return "\n".join(entries)
