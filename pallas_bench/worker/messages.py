"""What a worker tells its parent. If the worker then dies or hangs, these say what is to blame."""

import dataclasses
from collections.abc import Callable

from pallas_bench.measure.device import Device
from pallas_bench.results import Row


@dataclasses.dataclass(frozen=True)
class Ready:
    """The process has started, on this device."""

    device: Device


@dataclasses.dataclass(frozen=True)
class PhaseStarted:
    """The worker begins to compile, call or judge the row of this name."""

    impl: str


@dataclasses.dataclass(frozen=True)
class TraceStarting:
    """The profiler is about to start. These rows are complete, with times from the wall clock."""

    rows: list[Row]


class TraceEnded:
    """The profiler has stopped."""


class ProfilerBroken:
    """The profiler no longer works in this process."""


@dataclasses.dataclass(frozen=True)
class PredictionStarting:
    """This row lacks only its prediction, which may take up to `seconds`."""

    row: Row
    seconds: float


@dataclasses.dataclass(frozen=True)
class PredictionEnded:
    """This row is complete, whether or not its time could be predicted."""

    row: Row


@dataclasses.dataclass(frozen=True)
class Finished:
    """The task is done."""

    rows: list[Row]


@dataclasses.dataclass(frozen=True)
class Raised:
    """The task raised an exception, and the process will take no other task."""

    message: str
    traceback: str


type Message = (
    Ready
    | PhaseStarted
    | TraceStarting
    | TraceEnded
    | ProfilerBroken
    | PredictionStarting
    | PredictionEnded
    | Finished
    | Raised
)
type Tell = Callable[[Message], None]


def tell_nobody(message: Message) -> None:
    """Drops a message. A task that runs in the caller's own process has no parent to tell."""
