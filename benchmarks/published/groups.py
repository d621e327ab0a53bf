"""The groups of problems on which we are compared with published times, and their samples.

A sample depends only on the published data and a seed, and never on a prediction.
"""

import dataclasses
import functools
import hashlib
from collections.abc import Callable, Iterator
from typing import Any

from published import best_times
from published.best_times import Times
from published.problems import Attention, Matmul, Published

SEED = 0
# These take a few tiles more than a whole number of waves, so a tiled kernel leaves SMs idle.
PAST_A_WAVE = (Matmul(2049, 3072, 8192), Matmul(257, 2048, 51200))


@dataclasses.dataclass(frozen=True)
class Group:
    """A kind of problem on one card.

    Attributes:
      title: The name of its line in docs/performance.md.
      size: The most problems in the sample.
      longest_ms: Problems with a longer published time are left out, since they simulate slowly.
      holds: Says whether one of the problems in `times` belongs to the group.
    """

    title: str
    times: Callable[[], Times]
    size: int
    longest_ms: float
    holds: Callable[[Any], bool] = lambda problem: True

    def population(self) -> list[Published]:
        short = (one for one in self.times().best if one.seconds * 1e3 <= self.longest_ms)
        return [one for one in short if self.holds(one.problem)]

    def sample(self) -> list[Published]:
        """Draws the problems in a random order, so that any start of the sample is fair too."""

        def place(one: Published) -> bytes:
            return hashlib.sha256(f"{SEED} {one.card} {one.problem}".encode()).digest()

        return sorted(self.population(), key=place)[: self.size]


# Every published problem with heads of 16 or 32 has a bias, and none has heads of 80 or 96.
ATTENTION_KINDS = {
    "256": "heads of 256",
    "bias": "a bias and a dense mask",
    "plain": "heads of 64 or 128",
}


def attention_kind(problem: Attention) -> str:
    if problem.bias or problem.mask:
        return "bias"
    return "256" if problem.head_size == 256 else "plain"


def _attention_groups() -> Iterator[tuple[str, Group]]:
    def is_of_kind(kind: str, problem: Attention) -> bool:
        return attention_kind(problem) == kind

    for direction in ("forward", "backward"):
        times = functools.partial(best_times.attention, "h100", direction == "backward")
        for kind, description in ATTENTION_KINDS.items():
            title, holds = (
                f"Attention, {direction}, {description}",
                functools.partial(is_of_kind, kind),
            )
            yield f"attention-{kind}-{direction}", Group(title, times, 10, 10, holds)


def _cublas_groups(card: str, suffix: str) -> Iterator[tuple[str, Group]]:
    times = functools.partial(best_times.matmuls, card)
    yield f"bf16-{card}", Group(f"bf16{suffix}", times, 200, 3)
    title = f"bf16 just past a wave{suffix}"
    yield f"bf16-{card}-past-a-wave", Group(title, times, 2, 3, lambda x: x in PAST_A_WAVE)


GROUPS = {
    **dict(_cublas_groups("h100", "")),
    "gated-h100": Group("Gated bf16", lambda: best_times.gated("h100"), 10, 3),
    **dict(_attention_groups()),
    **dict(_cublas_groups("a100", ", on an A100")),
    "gated-a100": Group(
        "Gated bf16, on an A100 40GB", lambda: best_times.gated("a100-40gb"), 10, 3
    ),
    "ragged-b200": Group("Grouped bf16, on a B200", lambda: best_times.ragged("b200"), 10, 10),
}
