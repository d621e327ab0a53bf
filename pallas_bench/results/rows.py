"""A row: what is known about one implementation of one case."""

import dataclasses
import math
import typing
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, NamedTuple

from pallas_bench.case import CacheState, Clock
from pallas_bench.results.plain import has_type
from pallas_bench.results.prediction import Prediction

type Status = Literal["ok", "compiled", "skipped", "unsupported", "wrong", "error", "timeout"]
type Action = Literal["measure", "verify", "compile", "profile"]

FAILED = ("wrong", "error", "timeout")
MAX_SPILL_BYTES = 256  # A config that spills up to this much in each thread may still be the best.
GOOGLE_SUFFIX = "/iterations:1/manual_time"  # Follows a case's name in Google Benchmark's format.


class Key(NamedTuple):
    """What identifies a row within a run, and matches it with the same row of another run."""

    suite: str
    case: str
    impl: str


@dataclasses.dataclass(kw_only=True)
class Outcome:
    """Which row this is, and how it ended.

    Attributes:
      message: Why the row has its status.
      coverage: How much a sampled or `--mode=verify` check covered: its `runs`, `values_judged` of
        `values`, and in the emulator `clusters_run` of `clusters`. For a whole model with no card,
        `kernels` counts the kernels that were checked one by one.
    """

    suite: str
    case: str
    impl: str
    status: Status = "ok"
    message: str | None = None
    kind: Literal["xla", "pallas", "host"] | None = None
    stands_in_for: str | None = None
    interpreted: bool = False  # It ran without a card, in the emulator or in JAX's interpreter.
    checked_on: Literal["card", "emulator", "interpreter"] | None = None
    coverage: dict[str, int] | None = None
    must_check: bool = False  # A user's own kernel. The run fails unless its values are judged.
    peer: bool = False  # Someone else's kernel, which is shown beside ours.


@dataclasses.dataclass(kw_only=True)
class Work:
    """What one call computes.

    Attributes:
      shape: The case's sizes, as text.
      title: The case's name in charts.
      inputs_hash: A hash of the inputs' shapes and types.
      precision: The tensor-core type whose peak bounds the rate.
    """

    shape: str | None = None
    title: str | None = None
    inputs_hash: str | None = None
    precision: str | None = None
    flops: int | None = None
    bytes: int | None = None


@dataclasses.dataclass(kw_only=True)
class Choice:
    """The kernel's config. Until a worker completes it, it holds only the fields that are fixed.

    Attributes:
      config_source: "given" by the user, or from the tuning "cache", the shipped "table" or the
        kernel's "heuristic".
      config_label: The config's short form in tables.
      config_type: The name of the config's class.
    """

    config: dict[str, Any] | None = None
    config_source: str | None = None
    config_label: str | None = None
    config_type: str | None = None


@dataclasses.dataclass(kw_only=True)
class Measurement:
    """What was found by calling the implementation.

    Attributes:
      clock: The clock that timed the row. docs/measuring.md describes the clocks and the cache.
      cache: Whether the inputs were timed in a "cold" or a "warm" cache.
      launches: The kernel launches that the device's clock saw in one call.
      wall_ms: The median wall time of a call, when calls are issued back to back.
      compile_s: The seconds that compiling took.
      bandwidth_share: `gbps` as a share of the datasheet's bandwidth.
      profile: With `--profile`, the trace's `folder`, and on a card the costliest `kernels`.
    """

    rel_error: float | None = None
    clock: Clock | None = None
    cache: CacheState | None = None
    launches: int | None = None
    time_ms: float | None = None
    samples_ms: list[float] | None = None
    wall_ms: float | None = None
    compile_s: float | None = None
    tflops: float | None = None
    gbps: float | None = None
    bandwidth_share: float | None = None
    speedup: float | None = None
    speedup_ci: list[float] | None = None
    same_as: str | None = None
    profile: dict[str, Any] | None = None


@dataclasses.dataclass(kw_only=True)
class Analysis:
    """What the compiler, the emulator and the predictions say. None of it is a measured time.

    Attributes:
      counters: The `instructions`, `global_bytes`, `excess_sectors`, `bank_conflicts` and
        `barriers` of the full size, so a stand-in has none. They come from the simulator, or from
        the emulator if the simulator refuses the kernel.
      counted_on: The shape that `counters` were taken on.
      least_bytes: The least traffic that the case needs, to compare with `global_bytes`.
      costliest: The five source lines with the highest counts. Each has its `site`, its `source`,
        its `share` and those counts.
      floor_ms: The roofline, which is the time at the card's sustained rates. A kernel may beat it.
      trial: The row's part in `--mode=tune`. With no card, "predicted_best" replaces "winner".
    """

    code: dict[str, Any] | None = None
    counters: dict[str, int] | None = None
    counted_on: str | None = None
    least_bytes: int | None = None
    costliest: list[dict[str, Any]] | None = None
    floor_ms: float | None = None
    prediction: Prediction | None = None
    trial: Literal["candidate", "finalist", "winner", "predicted_best"] | None = None


@dataclasses.dataclass(kw_only=True)
class Place:
    """Where the row ran.

    Attributes:
      host: The machine's name.
      device: The device's name, as people read it.
      gpu_id: The card's UUID.
      gpu_state: The card's `sm_mhz` and `memory_mhz` while it was timed, the reasons why it was
        `throttled`, and the number of `other_processes` on it.
    """

    host: str | None = None
    device: str | None = None
    gpu_id: str | None = None
    gpu_state: dict[str, Any] | None = None


@dataclasses.dataclass(kw_only=True)
class Remarks:
    """What a reader should know besides the figures.

    Attributes:
      note: The `note` of the `Impl`.
      warnings: What the run found that a reader should know before quoting the row.
      pending: The actions that an interrupted run left undone.
      traceback: Where a failed row raised its error.
      repeat: A command that runs a failed row again.
      curves: A job's values at each step, such as its loss.
      image: A PNG that the row made, in base64.
    """

    note: str | None = None
    warnings: list[str] = dataclasses.field(default_factory=list)
    pending: list[Action] = dataclasses.field(default_factory=list)
    traceback: str | None = None
    repeat: str | None = None
    curves: dict[str, list[float | None]] | None = None
    image: str | None = None
    extra: dict[str, Any] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(kw_only=True)
class Row(Remarks, Place, Analysis, Measurement, Choice, Work, Outcome):
    """One line of a run's results. docs/results.md describes the fields that scripts mostly read.

    The other fields are explained below, or in the base classes above.

    A field that does not apply is None, False or empty. `message`, `warnings`, `title` and `device`
    are text for people to read, so code that needs one of their facts reads it from another field.
    """

    # New fields go at the end, so that the columns of results.csv keep their places.
    absence: Literal["stopped", "left_out"] | None = None  # The run ended, or lacked this suite.
    variant_of: str | None = None  # The `Impl`'s own name, if `impl` also spells out `overrides`.
    overrides: dict[str, Any] | None = None  # The config fields in a name like `pallas[stages=2]`.
    platform: str | None = None  # JAX's name for the kind of device that timed it, such as "cpu".
    cpu_title: str | None = None  # Replaces `title` beside a CPU's times.
    sampled: bool = False  # `counters` are scaled up from a sample of the launch's blocks.
    why_unchecked: str | None = None  # Why a kernel that compiled was not checked at this size.
    # Those of `warnings` which say that passing the check proves nothing.
    doubts: list[str] = dataclasses.field(default_factory=list)
    checked_size: Literal["full", "sample", "stand_in"] | None = None  # What ran, with no card.
    counted_by: Literal["simulator", "emulator"] | None = None  # Which of them took `counters`.
    # Those of "flops" and "precision" that the case did not give, and were read from its JAX code.
    inferred: list[str] = dataclasses.field(default_factory=list)
    program_hash: str | None = None  # Equal for rows that compile to the same machine code.

    @property
    def impl_name(self) -> str:
        return self.variant_of or self.impl

    @property
    def key(self) -> Key:
        return Key(self.suite, self.case, self.impl)

    @property
    def full_size_key(self) -> Key:
        """The key of the row that this one stands in for, or else its own key."""
        return Key(self.suite, self.stands_in_for or self.case, self.impl)

    @property
    def failed(self) -> bool:
        return self.status in FAILED

    @property
    def unfinished(self) -> bool:
        """Whether the run ended before all the work for this row was done."""
        return bool(self.pending) or self.absence == "stopped"

    @property
    def left_out(self) -> bool:
        return self.absence == "left_out"

    @property
    def ours(self) -> bool:
        """Whether this is a kernel under test: the user's or this project's, and not a peer."""
        return self.kind == "pallas" and not self.peer

    @property
    def timed_on_cpu(self) -> bool:
        return bool(self.time_ms) and self.platform == "cpu"

    @property
    def label(self) -> str:
        """The name of the row's case in charts."""
        if self.cpu_title and self.timed_on_cpu:
            return self.cpu_title
        return self.title or self.case

    @property
    def code_fault(self) -> str | None:
        """What makes the machine code slow, if anything does."""
        code = self.code or {}
        if spilled := code.get("spill_bytes"):
            return f"spills {spilled} bytes"
        return "its wgmma is serialised" if code.get("serialized") else None

    @property
    def grave_code_fault(self) -> str | None:
        """The `code_fault`, unless it is a spill so small that the config is still worth trying."""
        code = self.code or {}
        if code.get("serialized"):
            return "its wgmma is serialised"
        return self.code_fault if (code.get("spill_bytes") or 0) > MAX_SPILL_BYTES else None

    def warn(self, message: str) -> None:
        # Copies of a row share their lists, so a list is replaced and never changed in place.
        if message not in self.warnings:
            self.warnings = [*self.warnings, message]

    def doubt(self, message: str) -> None:
        """Adds a warning that keeps the row from being called right."""
        self.warn(message)
        if message not in self.doubts:
            self.doubts = [*self.doubts, message]

    def clear_doubts(self) -> None:
        self.warnings = [text for text in self.warnings if text not in self.doubts]
        self.doubts = []

    def take_warnings(self, other: "Row", suffix: str = "") -> None:
        """Copies the warnings of another row. Those that are doubts stay doubts."""
        for text in other.warnings:
            if text in other.doubts:
                self.doubt(text + suffix)
            else:
                self.warn(text + suffix)

    def take_counts(self, other: "Row") -> None:
        """Copies the counters of another form of this row, with all that describes them."""
        self.counters, self.costliest = other.counters, other.costliest
        self.counted_by, self.counted_on = other.counted_by, other.counted_on
        self.sampled, self.least_bytes = other.sampled, other.least_bytes

    def take_check(self, other: "Row") -> None:
        """Takes the result of a check that ran without a card, on this row or on its stand-in."""
        self.take_warnings(other)
        if other.failed:
            self.status, self.message = other.status, f"on {other.shape}, {other.message}"
            self.why_unchecked = None
        elif not self.checked_on and other.status == "ok":
            self.checked_on, self.checked_size = other.checked_on, other.checked_size
            self.coverage, self.rel_error = other.coverage, other.rel_error
            self.message = self.why_unchecked = None
        elif not self.checked_on:
            self.mark_unchecked(other.message)

    def mark_unchecked(self, reason: str | None) -> None:
        """Records why a kernel that compiled could not be checked at this size."""
        self.why_unchecked, self.message = reason, f"not checked: {reason}"

    def ended(self, status: Status, message: str, traceback: str | None = None) -> "Row":
        """Returns a copy of the row with another outcome."""
        return dataclasses.replace(
            self, status=status, message=message, traceback=traceback, why_unchecked=None
        )

    def stopped(self, reason: str) -> "Row":
        """Returns a copy that says that the run ended before it reached this row."""
        return dataclasses.replace(self.ended("skipped", f"not run: {reason}"), absence="stopped")


FIELDS = tuple(field.name for field in dataclasses.fields(Row))
_TYPES = typing.get_type_hints(Row)
# The keys of `code` that hold text. All its other keys hold numbers.
_TEXT_KEYS = ("card", "arch", "occupancy_limit")


def from_json(stored: Mapping[str, Any]) -> Row:
    """Raises `ValueError` for a row that a gate could misjudge, or that a report could not show."""
    row = Row(**{name: stored[name] for name in FIELDS if stored.get(name) is not None})
    key = tuple(row.key)
    for name, hint in _TYPES.items():
        if not has_type(getattr(row, name), hint):
            raise ValueError(f"the row {key} has a value of the wrong type for {name!r}")
    for name, value in (row.code or {}).items():
        if not has_type(value, str if name in _TEXT_KEYS else float | None):
            raise ValueError(f"the row {key} has a value of the wrong type for {name!r}")
    times = [ms for ms in (row.time_ms, *(row.samples_ms or ())) if ms is not None]
    if not all(0 < ms < math.inf for ms in times):
        raise ValueError(f"the row {key} has a time that is not a positive number")
    if row.prediction and not all(0 <= ms < math.inf for ms in predicted_times(row.prediction)):
        raise ValueError(f"the row {key} has a predicted time that is negative or not finite")
    return row


def predicted_times(prediction: Prediction) -> list[float]:
    """Returns every time in a prediction, with the ends of its ranges."""
    parts = [prediction, *prediction.get("kernels", ())]
    return [
        ms
        for part in parts
        for ms in (part["time_ms"], part.get("low_ms"), part.get("high_ms"))
        if ms is not None
    ]


def grouped[K](rows: Iterable[Row], key: Callable[[Row], K]) -> dict[K, list[Row]]:
    groups: dict[K, list[Row]] = {}
    for row in rows:
        groups.setdefault(key(row), []).append(row)
    return groups


def by_case(rows: Iterable[Row]) -> dict[tuple[str, str], list[Row]]:
    """Groups rows by their suite and case."""
    return grouped(rows, lambda row: (row.suite, row.case))
