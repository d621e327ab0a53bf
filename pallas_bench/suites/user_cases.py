"""Loads the `Case`s that a user's Python file defines."""

import contextlib
import importlib.util
import linecache
import os
import sys
import traceback
import zlib
from collections.abc import Iterable
from typing import Any

from pallas_bench.case import Case
from pallas_bench.errors import UsageError


def load(file: str, text: str) -> list[Case]:
    """Runs a user's file, given as `text`, and returns its cases.

    They are the file's `CASES`, which is a list or a function that returns one. If the file has no
    `CASES`, they are its top-level `Case` objects, except those that serve as stand-ins.
    """
    path = _absolute(file)
    name = f"pallas_bench_cases_{zlib.crc32(os.fsencode(path))}"
    module = importlib.util.module_from_spec(importlib.machinery.ModuleSpec(name, None))
    module.__file__ = path
    sys.modules[name] = module  # Dataclasses look their module up.
    linecache.cache[path] = (len(text), None, text.splitlines(keepends=True), path)
    if os.path.dirname(path) not in sys.path:
        sys.path.append(os.path.dirname(path))  # As for a script, its neighbours can be imported.
    try:
        with contextlib.redirect_stdout(sys.stderr):
            exec(compile(text, path, "exec", dont_inherit=True), vars(module))
            cases = _defined(vars(module))
    except (Exception, SystemExit) as error:
        detail = error.msg if isinstance(error, SyntaxError) else error
        line = _line_number(error, path)
        source = f"\n    {linecache.getline(path, line).strip()}" if line else ""
        where = place_of(error, file) or file
        raise UsageError(f"{where}: {type(error).__name__}: {detail}{source}") from None
    if not cases:
        raise UsageError(f"{file} defines no Case; put yours in a list named CASES")
    if strays := [case for case in cases if not isinstance(case, Case)]:
        raise UsageError(f"{file}: CASES holds a {type(strays[0]).__name__}, which is not a Case")
    return cases


def place_of(error: BaseException, file: str) -> str | None:
    """Returns the last line of the user's file that an error passed through, as text."""
    line = _line_number(error, _absolute(file))
    return f"{file}, line {line}" if line else None


def _absolute(file: str) -> str:
    return os.path.abspath(os.path.expanduser(file))


def _line_number(error: BaseException, path: str) -> int | None:
    if isinstance(error, SyntaxError) and error.filename == path:
        return error.lineno
    frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename == path]
    return frames[-1].lineno if frames else None


def _defined(names: dict[str, object]) -> list[Any]:
    listed = names.get("CASES", names.get("cases"))
    if listed is not None:
        listed = listed() if callable(listed) else listed
        return list(listed) if isinstance(listed, Iterable) else [listed]
    found = {id(value): value for value in names.values() if isinstance(value, Case)}
    stand_ins = {id(case.stand_in) for case in found.values()}
    return [case for key, case in found.items() if key not in stand_ins]
