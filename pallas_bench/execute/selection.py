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


@dataclasses.dataclass(frozen=True, eq=False)
class Variant:
    """One way that a run computes a case: an `Impl`, perhaps with some config fields fixed.

    Attributes:
      origin: Where the case comes from.
      name: The `impl` of the variant's rows, such as "pallas" or "pallas[stages=2]".
      overrides: The config fields that are fixed, on top of those that the `Impl` fixes itself.
    """

    origin: suites.Origin
    case: Case
    impl: Impl
    name: str
    overrides: dict[str, Any] = dataclasses.field(default_factory=dict)

    def fixing(self, overrides: dict[str, Any]) -> "Variant":
        """Returns the variant of the same `Impl` that fixes these fields, named after them."""
        fields = ",".join(f"{name}={value}" for name, value in overrides.items())
        return dataclasses.replace(self, name=f"{self.impl.name}[{fields}]", overrides=overrides)


def variants_of(origin: suites.Origin, case: Case) -> list[Variant]:
    """Returns a variant for each `Impl` of a case, with no overrides."""
    return [Variant(origin, case, impl, impl.name) for impl in case.impls]


def by_case(variants: Sequence[Variant]) -> list[list[Variant]]:
    groups: dict[tuple[str, str], list[Variant]] = {}
    for variant in variants:
        groups.setdefault((variant.origin.suite, variant.case.name), []).append(variant)
    return list(groups.values())


def origins(options: Options) -> list[suites.Origin]:
    """Returns the chosen suites and files. A user's file counts as a suite with the file's name."""
    found = [suites.Origin(name) for name in options.suite]
    found += [
        suites.Origin(pathlib.Path(file).stem, file, read_text(file, "--cases"))
        for file in options.cases
    ]
    names = [origin.suite for origin in found]
    if twice := [name for name in names if names.count(name) > 1]:
        raise UsageError(f"two of the chosen suites and files are named {twice[0]!r}; rename one")
    return found


def select(origins: Sequence[suites.Origin], options: Options) -> list[Variant]:
    """Returns the variants that `--benchmark_filter`, `--impls` and `--config` ask for."""
    cases = [(origin, case) for origin in origins for case in suites.load(origin, options).values()]
    if len({(origin.suite, case.name) for origin, case in cases}) < len(cases):
        names = collections.Counter(case.name for _, case in cases)
        raise UsageError(f"two cases are named {names.most_common(1)[0][0]!r}")
    variants = [
        variant
        for origin, case in cases
        if matches(options.benchmark_filter, case.name)
        for variant in variants_of(origin, case)
    ]
    if not variants:
        raise UsageError(
            f"--benchmark_filter={options.benchmark_filter} matches none of the "
            f"{len(cases)} cases; --benchmark_list_tests without it lists them"
        )
    known = dict.fromkeys(variant.name for variant in variants)
    if unknown := [name for name in options.impls if name not in known]:
        raise UsageError(
            f"--impls: no chosen case has {unknown[0]!r}; they have {', '.join(known)}"
        )
    if options.impls:
        variants = [variant for variant in variants if variant.name in options.impls]
    variants = [one for of_case in by_case(variants) for one in _swept(of_case, options)]
    if options.config and not any(variant.overrides for variant in variants):
        raise UsageError(_why_no_config(variants, options))
    return variants


def matches(pattern: str, name: str) -> bool:
    """Whether `--benchmark_filter` keeps a case, by Google Benchmark's rules.

    The pattern may match anywhere in the name, with or without Google's suffix. A leading `-`
    negates it.
    """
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


def _swept(of_case: list[Variant], options: Options) -> list[Variant]:
    """Applies `--config` to the variants of one case.

    The first `Impl` whose config has all of the flag's fields gets a variant for each combination
    of their values. These replace the case's kernels.
    """
    for variant in of_case:
        tunable = variant.impl.tunable
        if tunable and (combinations := options.overrides_for(tunable.config_type)):
            for overrides in combinations:
                _check_values(tunable.config_type, overrides)
            others = [other for other in of_case if other.impl.kind != "pallas"]
            return [*others, *map(variant.fixing, combinations)]
    return of_case


def _check_values(config_type: type, overrides: dict[str, Any]) -> None:
    """Refuses a value that no config may have. One that does not fit a problem gets a row."""
    try:
        with contextlib.suppress(TypeError):  # The config has other fields that need values.
            config_type(**overrides)
    except ValueError as error:
        raise UsageError(f"--config: {error}") from None


def _why_no_config(variants: Sequence[Variant], options: Options) -> str:
    tunables = [variant.impl.tunable for variant in variants if variant.impl.tunable]
    if not tunables:
        return "--config: no chosen implementation takes a config"
    wanted = ", ".join(name for name, _ in options.config)
    offered = ", ".join(field.name for field in dataclasses.fields(tunables[0].config_type))
    return f"--config: no chosen kernel has all of {wanted}; the fields are {offered}"


def suite_names(run: Run) -> set[str]:
    """Returns the suites that a run's flags chose, including its `--cases` files."""
    return {*run.flags.get("suite", ()), *_file_suites(run)}


def _file_suites(run: Run) -> set[str]:
    return {pathlib.Path(file).stem for file in run.flags.get("cases", ())}


def selected_by(run: Run, old: Run) -> Callable[[Row], bool]:
    """Returns a test of whether the flags of `run` ask for a given row of `old`."""
    given, names = run.flags, suite_names(run)
    if _file_suites(run) - _file_suites(old):  # A file that is new may be an old one, renamed.
        names |= _file_suites(old)

    def selected(row: Row) -> bool:
        return (
            (not names or row.suite in names)
            and matches(given.get("benchmark_filter", ""), row.stands_in_for or row.case)
            and (not given.get("impls") or row.impl_name in given["impls"])
        )

    return selected
