"""What the commands share: absl parsing, `--help`, and one message for bad input."""

import contextlib
import difflib
import errno
import os
import pathlib
import re
import sys
import textwrap
from collections.abc import Callable, Mapping, Sequence
from typing import NoReturn

from absl import flags

from pallas_bench.errors import Exit, UsageError, cause_of
from pallas_bench.options import Flag
from pallas_bench.results.plain import without_controls
from pallas_bench.suites.text_files import read_text

MAX_FLAGFILE_DEPTH = 10


class HelpRequested(Exception):
    """Carries the text of `--help`. absl's own exits with 1, and lists only one module's flags."""


def run(command: Callable[[Sequence[str]], int]) -> NoReturn:
    """Runs a command on the process's arguments, and exits with its status."""
    try:
        status = command(sys.argv[1:])
        sys.stdout.flush()
    except HelpRequested as text:
        print(text)
        status = Exit.OK
    except UsageError as error:
        status = complain(error)
    except KeyboardInterrupt:
        status = Exit.INTERRUPTED
    except BrokenPipeError:  # As after `| head`.
        discard_output()
        status = 141
    except OSError as error:
        if error.errno != errno.ENAMETOOLONG:  # Any call that is given a user's path can raise it.
            raise
        status = complain(UsageError(cause_of(error)))
    sys.exit(int(status))


def complain(error: Exception, status: Exit = Exit.OK) -> Exit:
    """Prints an error and returns the exit status. That of a failed row or gate takes priority."""
    with contextlib.suppress(OSError):
        print(without_controls(f"error: {error}"), file=sys.stderr)
    return status or Exit.USAGE


def discard_output() -> None:
    """Drops unwritten output, which Python would otherwise try to write again as it exits."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def expand_flagfiles(arguments: Sequence[str], depth: int = 0) -> list[str]:
    """Expands `--flagfile`. Unlike absl, it accepts a BOM, indentation, comments and quotes."""
    expanded, remaining = [], iter(arguments)
    for argument in remaining:
        name, has_value, path = argument.partition("=")
        if name not in ("--flagfile", "-flagfile"):
            expanded.append(argument)
            continue
        if depth >= MAX_FLAGFILE_DEPTH:
            raise UsageError(f"flag files include each other more than {depth} deep")
        text = read_text(path if has_value else next(remaining, ""), "--flagfile")
        lines = (line.strip() for line in text.splitlines())
        listed = [_flag_in(line) for line in lines if line and not line.startswith(("#", "//"))]
        expanded += expand_flagfiles(listed, depth + 1)
    return expanded


def _flag_in(line: str) -> str:
    """Returns a line's flag without its comment. A value that holds a # must be in quotes."""
    if quoted := re.fullmatch(r"""([^=\s]*=|)(["'])(.*?)\2(\s+#.*)?""", line):
        return quoted[1] + quoted[3]
    return re.sub(r"\s+#.*", "", line)


def define(declared: Mapping[str, Flag]) -> flags.FlagValues:
    values = flags.FlagValues()
    for name, flag in declared.items():
        add = getattr(flags, f"DEFINE_{flag.kind}")
        add(name, flag.default, help=flag.text, flag_values=values, **flag.absl_arguments)
    return values


def parse(values: flags.FlagValues, arguments: Sequence[str], usage: str) -> list[str]:
    """Sets the flags, and returns the other arguments."""
    if {"--help", "-help", "-h", "--helpfull", "--helpshort"} & set(arguments):
        raise HelpRequested(help_text(values, usage))
    try:
        return values(["pallas_bench", *expand_flagfiles(arguments)])[1:]
    except flags.UnrecognizedFlagError as error:
        close = difflib.get_close_matches(error.flagname, list(values), n=1)
        hint = f"did you mean --{close[0]}?" if close else "--help lists the flags"
        raise UsageError(f"unknown flag --{error.flagname}; {hint}") from None
    except flags.Error as error:
        raise UsageError(str(error)) from None


def help_text(values: flags.FlagValues, usage: str) -> str:
    lines = [usage.strip(), "", "Flags:"]
    for name in values:
        flag = values[name]
        default = (
            "" if flag.default in (None, "", [], False) else f" Default: {flag.default_unparsed}."
        )
        text = f"--{name}".ljust(25) + f" {flag.help.partition(';\n')[0]}{default}"
        lines += textwrap.wrap(text, 100, initial_indent="  ", subsequent_indent=" " * 28)
    return "\n".join(
        [*lines, "  --flagfile".ljust(28) + "Read more flags from a file, one a line."]
    )


def check_writable(path: str, flag: str) -> None:
    """Refuses a file that cannot be written. It is not opened, since that would empty it."""
    file = pathlib.Path(os.path.expanduser(path))
    try:
        writable = not file.is_dir() and os.access(file if file.exists() else file.parent, os.W_OK)
    except OSError as error:
        raise UsageError(f"cannot write {flag} {path}: {error.strerror}") from None
    if not writable:
        raise UsageError(f"cannot write {flag} {path}: it is a folder, read-only or in no folder")


def write_file(path: str, flag: str, text: str, mode: str = "w") -> None:
    try:
        with open(os.path.expanduser(path), f"{mode}b") as file:
            file.write(text.encode(errors="backslashreplace"))
    except OSError as error:
        raise UsageError(f"cannot write {flag} {path}: {error.strerror}") from None
