"""What a run was asked to do. Workers get the options too, and build the cases from them."""

import contextlib
import csv
import dataclasses
import io
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal

from pallas_bench.errors import UsageError
from pallas_kernels.hardware import CARDS, H100, Card

type Scalar = bool | int | float | str

MAX_COMBINATIONS = 1000


class Flag:
    """The declaration of a flag, whose name is given elsewhere.

    Attributes:
      kind: Chooses absl's function `DEFINE_<kind>`.
      text: The flag's help.
      parse: Turns absl's value into the one that the harness uses.
      absl_arguments: Further keyword arguments of absl's function, such as `lower_bound`.
    """

    def __init__(
        self,
        kind: str,
        default: object,
        text: str,
        parse: Callable[[Any], Any] = lambda value: value,
        **absl_arguments: object,
    ) -> None:
        self.kind, self.default, self.text = kind, default, text
        self.parse, self.absl_arguments = parse, absl_arguments


def _flag(*args: Any, **kwargs: Any) -> Any:
    """Declares a dataclass field that is set by the flag of its name. Takes `Flag`'s arguments."""
    flag = Flag(*args, **kwargs)
    return dataclasses.field(default=flag.parse(flag.default), metadata={"flag": flag})


def _choice(choices: str, text: str) -> Any:
    """Declares a flag that takes one of these space-separated words. The first is the default."""
    values = choices.split()
    return _flag("enum", values[0], text, enum_values=values, case_sensitive=False)


def names(listed: Sequence[str] | None) -> tuple[str, ...]:
    """Drops the empty and the repeated items of a list flag."""
    return tuple(dict.fromkeys(filter(None, listed or ())))


def as_list_flag(items: Iterable[object]) -> str:
    """Writes the value of a list flag. absl reads it as CSV, so a comma in an item is quoted."""
    csv.writer(line := io.StringIO(), lineterminator="").writerow(items)
    return line.getvalue()


def parse_threshold(text: str | None) -> float | None:
    if text is None:
        return None
    percent = text.strip().endswith("%")
    try:
        value = float(text.strip().removesuffix("%"))
    except ValueError:
        value = -1
    # A bare 5 could mean 5% or 500%, and the second would let everything pass.
    if not 0 <= value < (1e6 if percent else 1):
        raise UsageError(f"--threshold={text}: write a percentage like 5%, or a fraction like 0.05")
    return value / 100 if percent else value


def _config(given: Sequence[str] | None) -> tuple[tuple[str, tuple[Scalar, ...]], ...]:
    """Parses the uses of `--config` into each field's name and values."""
    fields: dict[str, list[str]] = {}
    for text in given or ():
        name, _, listed = (part.strip() for part in text.partition("="))
        items = names([item.strip() for item in listed.split(",")])
        if not name.isidentifier() or not items or "=" in listed:
            raise UsageError(f"--config={text}: write one field a flag, as --config=stages=2,4")
        fields.setdefault(name, []).extend(items)
    grid = tuple((name, tuple(map(_scalar, names(items)))) for name, items in fields.items())
    if (count := math.prod(len(items) for _, items in grid)) > MAX_COMBINATIONS:
        raise UsageError(
            f"--config lists {count:,} combinations; the limit is {MAX_COMBINATIONS:,}"
        )
    return grid


def _scalar(text: str) -> Scalar:
    for convert in (int, float):
        with contextlib.suppress(ValueError):
            return convert(text)
    return {"true": True, "false": False}.get(text.lower(), text)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """The flags that bear on a run's rows, parsed. A run stores them."""

    suite: tuple[str, ...] = _flag("list", None, "The suites to run, or all.", names)
    all_suites: bool = False  # `--suite=all` was given.
    cases: tuple[str, ...] = _flag(
        "multi_string", None, "A Python file that defines your own Cases. Repeatable.", names
    )
    mode: Literal["bench", "verify", "inspect", "tune"] = _choice(
        "bench verify inspect tune",
        "Measure; check thoroughly, with no timing; read machine code; or search configs.",
    )
    benchmark_filter: str = _flag(
        "string", "", "Cases that match this regex. A leading - negates it."
    )
    benchmark_list_tests: bool = _flag("bool", False, "List the chosen cases and stop.")
    impls: tuple[str, ...] = _flag(
        "list", None, "Only these implementations, such as pallas,xla.", names
    )
    device: Literal["auto", "gpu", "cpu"] = _choice(
        "auto gpu cpu", "gpu fails at once where JAX has none."
    )
    card: str = _choice(
        " ".join(["auto", *CARDS]), "The card to compile and predict for: this machine's, or h100."
    )
    logdir: str = _flag("string", "runs", "Where run folders and TensorBoard events go.")
    timeout: float = _flag("float", 600, "Seconds that one case may take.")
    phase_timeout: float | None = _flag(
        "float", None, "Seconds that one phase of a case, such as a compile or a call, may take."
    )
    budget: float | None = _flag("float", None, "Seconds for the run, which then stops cleanly.")
    config: tuple[tuple[str, tuple[Scalar, ...]], ...] = _flag(
        "multi_string", None, "FIELD=A,B: a Pallas row for each combination. Repeatable.", _config
    )
    clock: Literal["auto", "wall"] = _choice(
        "auto wall", "wall times on the host, and never starts the profiler."
    )
    cache: str = _choice("cold warm", "Whether inputs are out of the L2 cache or in it.")
    cpu_cores: int = _flag(
        "integer", 1, "Cores for timing on a CPU, or 0 for all. One is far steadier.", lower_bound=0
    )
    seed: int = _flag("integer", 0, "Seeds the inputs and the order of rounds.", lower_bound=0)
    max_time: float | None = _flag(
        "float", None, "Seconds of timing for a row: 1 on a GPU, 0.1 to 2 on a CPU."
    )
    benchmark_repetitions: int | None = _flag(
        "integer", None, "Exactly this many rounds of timing.", lower_bound=1, upper_bound=10_000
    )
    time_interpreted: bool = _flag(
        "bool", False, "Time emulated or interpreted rows too. Such times say nothing about a GPU."
    )
    tuning_cache: str | None = _flag(
        "string", None, "Tuned configs' file, or off. Default: ~/.cache/pallas_kernels/tuning.json."
    )
    tune_candidates: int | None = _flag(
        "integer", None, "Configs to try per problem: 24 on a card, 8 without.", lower_bound=1
    )
    baseline: str | None = _flag(
        "string", None, "Judge this run against a saved one. LOGDIR/latest passes over failed runs."
    )
    threshold: float | None = _flag(
        "string",
        None,
        "The least change that counts, as 5% or 0.05. Default: 5%, and 10% for a predicted time.",
        parse_threshold,
    )
    force: bool = _flag(
        "bool", False, "Compare with an unfinished run, another device or simulator, or other work."
    )
    min_speedup: float | None = _flag(
        "float", None, "Fail if a Pallas row's speedup over XLA is below this."
    )
    resume: str | None = _flag("string", None, "Finish the latest run in --logdir, or =RUN.")
    profile: bool = _flag("bool", False, "Save a trace of each case, taken in a separate pass.")
    scheduler: str | None = _flag("string", None, "Time on the Dask cluster at this address.")
    suite_flags: tuple[tuple[str, Any], ...] = ()  # The parsed values of those that suites declare.
    # What `--resume` starts from: the flags as given, less those that are not to be stored.
    arguments: tuple[str, ...] = ()
    jax_flags: tuple[str, ...] = ()
    # The command line that repeats a run, less its choice of cases.
    repeat_flags: tuple[str, ...] = ()

    def target(self, real: Card | None) -> Card:
        """Returns the card that Pallas rows are for: the machine's real one, or else `--card`."""
        return real or CARDS.get(self.card, H100)

    def overrides_for(self, config_type: type) -> list[dict[str, Scalar]]:
        """Returns each combination of `--config`'s values, if this class has all of its fields."""
        values = dict(self.config)
        fields = {field.name for field in dataclasses.fields(config_type)}
        if not values or not values.keys() <= fields:
            return []
        combinations = itertools.product(*values.values())
        return [dict(zip(values, combination, strict=True)) for combination in combinations]

    def as_dict(self) -> dict[str, Any]:
        own = dict(vars(self))
        return own | dict(own.pop("suite_flags"))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Request:
    """A run's options, and the flags that say where its results go, which are not stored."""

    options: Options
    upload: str | None = _flag(
        "string", None, "Copy the run to this URL, such as gs://bucket/runs."
    )
    benchmark_format: str = _choice("console json csv", "What goes to standard output.")
    benchmark_out: str | None = _flag("string", None, "Also write the results to this file.")
    benchmark_out_format: str = _choice("json console csv", "That file's format.")
    benchmark_report_aggregates_only: bool = _flag(
        "bool", False, "With repetitions, only their mean, median, stddev and cv."
    )
    benchmark_display_aggregates_only: bool = _flag("bool", False, "The same, on standard output.")


def flags_of(kind: type) -> dict[str, Flag]:
    return {
        field.name: field.metadata["flag"] for field in dataclasses.fields(kind) if field.metadata
    }
