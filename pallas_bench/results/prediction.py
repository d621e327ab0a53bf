"""A row's `prediction`, and what two predictions allow one to say. None of it is a measurement."""

from typing import Literal, NotRequired, TypedDict

type Source = Literal["simulator", "model"]


class Stall(TypedDict):
    """A share of the time of one role's warps, with its cause and its source line."""

    role: str
    cause: str
    site: str
    source: str
    share: float


class KernelPrediction(TypedDict):
    """One kernel of a program. Its times are those of all its launches together."""

    name: str
    kind: Literal["pallas", "xla"]
    launches: int
    time_ms: float
    low_ms: float
    high_ms: float
    limit: str
    by: Source
    refused: NotRequired[str]  # Why the simulator could not run it. The time is then the roofline.
    busy: NotRequired[dict[str, float]]  # The share of the time that each resource works.
    stalls: NotRequired[list[Stall]]


class Prediction(TypedDict):
    """One call of a row's function. Runs of earlier releases have only `time_ms` and `limit`."""

    time_ms: float
    limit: str
    low_ms: NotRequired[float]
    high_ms: NotRequired[float]
    by: NotRequired[Source]  # "simulator" if it has Pallas kernels, and all were simulated.
    card: NotRequired[str]
    checked: NotRequired[bool]  # Whether the model was compared with times measured on that card.
    refused: NotRequired[str]  # That of the first kernel that has one.
    kernels: NotRequired[list[KernelPrediction]]  # The longest first.
    # From the cost model that chooses our own kernels' configs.
    slot_use: NotRequired[float]
    bytes_moved: NotRequired[int | None]
