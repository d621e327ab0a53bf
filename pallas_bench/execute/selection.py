"""Which cases and implementations the flags choose. Every mistake is found before a run starts."""

import collections
import contextlib
import dataclasses
import pathlib
import re
from collections.abc import Callable, Sequence
from typing import Any

from pallas_bench import suites
from pallas_bench.case import Case, Impl
from pallas_bench.errors import UsageError
from pallas_bench.options import Options
from pallas_bench.results import Run
from pallas_bench.results.rows import GOOGLE_SUFFIX, Row
from pallas_bench.suites.text_files import read_text


@dataclasses.dataclass(frozen=True)
class Pick:
    """A row's name, its `Impl`, and the config fields that `--config` sets for it."""

    name: str
    impl: Impl
    config: dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Selected:
    source: suites.Origin
    case: Case
    picks: list[Pick]


def variant_name(impl_name: str, config: dict[str, Any]) -> str:
    return f"{impl_name}[{','.join(f'{name}={value}' for name, value in config.items())}]"


def sources(options: Options) -> list[suites.Origin]:
    """A user's file is a suite with the file's name."""
    found = [suites.Origin(name) for name in options.suite]
    found += [
        suites.Origin(pathlib.Path(file).stem, file, read_text(file, "--cases"))
        for file in options.cases
    ]
    names = [source.suite for source in found]
    if twice := [name for name in names if names.count(name) > 1]:
        raise UsageError(f"two of the chosen suites and files are named {twice[0]!r}; rename one")
    return found


def select(sources: Sequence[suites.Origin], options: Options) -> list[Selected]:
    everything = [(s, case) for s in sources for case in suites.load(s, options).values()]
    if len({(s.suite, case.name) for s, case in everything}) < len(everything):
        names = collections.Counter(case.name for _, case in everything)
        raise UsageError(f"two cases are named {names.most_common(1)[0][0]!r}")
    chosen = [(s, case) for s, case in everything if matches(options.benchmark_filter, case.name)]
    if not chosen:
        raise UsageError(
            f"--benchmark_filter={options.benchmark_filter} matches none of the "
            f"{len(everything)} cases; --benchmark_list_tests without it lists them"
        )
    known = dict.fromkeys(impl.name for _, case in chosen for impl in case.impls)
    if unknown := [name for name in options.impls if name not in known]:
        raise UsageError(
            f"--impls: no chosen case has {unknown[0]!r}; they have {', '.join(known)}"
        )
    selected = [Selected(source, case, _picks(case, options)) for source, case in chosen]
    if options.config and not any(pick.config for one in selected for pick in one.picks):
        raise UsageError(_why_no_config(selected, options))
    return [one for one in selected if one.picks]


def matches(pattern: str, name: str) -> bool:
    """As in Google Benchmark: a search, which a leading `-` negates, in either form of the name."""
    negated = pattern.startswith("-")
    try:
        found = pattern == "all" or any(
            re.search(pattern.removeprefix("-"), text) for text in (name, name + GOOGLE_SUFFIX)
        )
    except (re.error, OverflowError, RecursionError) as error:
        raise UsageError(
            f"--benchmark_filter={pattern} is no regular expression: {error}"
        ) from None
    return found != negated


def _picks(case: Case, options: Options) -> list[Pick]:
    impls = [impl for impl in case.impls if not options.impls or impl.name in options.impls]
    swept = next(
        (x for x in impls if x.tunable and options.overrides_for(x.tunable.config_type)), None
    )
    if not (swept and swept.tunable):
        return [Pick(impl.name, impl, {}) for impl in impls]
    picks = [Pick(impl.name, impl, {}) for impl in impls if impl.kind != "pallas"]
    for config in options.overrides_for(swept.tunable.config_type):
        try:
            # A value of the wrong type is the user's slip; one that doesn't fit gets its row.
            with contextlib.suppress(TypeError):  # The config has other fields that need values.
                swept.tunable.config_type(**config)
        except ValueError as error:
            raise UsageError(f"--config: {error}") from None
        picks.append(Pick(variant_name(swept.name, config), swept, config))
    return picks


def _fields(impl: Impl) -> list[str]:
    return [f.name for f in dataclasses.fields(impl.tunable.config_type)] if impl.tunable else []


def _why_no_config(selected: Sequence[Selected], options: Options) -> str:
    wanted = ", ".join(name for name, _ in options.config)
    offered = (_fields(pick.impl) for one in selected for pick in one.picks)
    if fields := next(filter(None, offered), None):
        return f"--config: no chosen kernel has all of {wanted}; the fields are {', '.join(fields)}"
    return "--config: no chosen implementation takes a config"


def suite_names(run: Run) -> set[str]:
    """The suites that a run's flags chose, its cases files among them."""
    return {*run.flags.get("suite", ()), *_stems(run)}


def _stems(run: Run) -> set[str]:
    return {pathlib.Path(file).stem for file in run.flags.get("cases", ())}


def selected_by(run: Run, old: Run) -> Callable[[Row], bool]:
    """Whether the flags of `run` ask for a row of `old`."""
    given, names = run.flags, suite_names(run)
    if _stems(run) - _stems(old):  # A file that is new may be an old one, renamed.
        names |= _stems(old)

    def selected(row: Row) -> bool:
        return (
            (not names or row.suite in names)
            and matches(given.get("benchmark_filter", ""), row.stands_in_for or row.case)
            and (not given.get("impls") or row.impl_name in given["impls"])
        )

    return selected
