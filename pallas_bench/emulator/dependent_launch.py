"""Programmatic dependent launch (PDL): a kernel that starts while earlier ones still run.

Launches never overlap here. Instead, a launch knows which of its buffers an earlier one may still
be using, and an access to those is a race unless `griddepcontrol.wait` comes before it.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from pallas_bench.emulator.hazards import Hazard, Waivers
from pallas_bench.emulator.ordering import ORDERED, Access, Clock, read_by_warp

if TYPE_CHECKING:
    from pallas_bench.emulator.grid import Grid

EARLIER_KERNELS = 0  # The first agent of every cluster. A wait completes its only access.


def has_waited(clock: Clock) -> bool:
    """Returns whether a `griddepcontrol.wait` comes before the owner of this clock."""
    return bool(clock.local[ORDERED, EARLIER_KERNELS])


def check(waivers: Waivers, access: Access, verb: str, place: str) -> None:
    """Reports an access to a buffer in use, unless a `griddepcontrol.wait` comes before it."""
    site = access.agent.sites[access.epoch - 1]
    if not has_waited(access.clock) and not waivers.has_warned("race", site):
        detail = (
            f"{access.agent.name} {verb} {place} before `griddepcontrol.wait`, "
            "while an earlier kernel may still be using those bytes"
        )
        cure = "call `plgpu.griddepcontrol_wait()` before this line"
        hazard = Hazard("race", detail, site, cure=cure)
        hazard.read = read_by_warp(access.agent, access.epoch, verb)
        waivers.report("race", hazard)


class Stream:
    """The results of the launches that may still be running when the next one starts."""

    def __init__(self) -> None:
        self._unfinished: list[np.ndarray] = []

    def is_writing(self, array: np.ndarray) -> bool:
        """Returns whether an array is the result of a launch that may still be running.

        XLA hands each launch copies of its buffers, so they are recognised by their bytes.
        """
        same_size = (other for other in self._unfinished if other.nbytes == array.nbytes)
        return any(np.array_equal(_bytes(array), _bytes(other)) for other in same_size)

    def add(self, grid: "Grid", results: Sequence[np.ndarray]) -> None:
        earlier = self._unfinished if grid.signalled_before_waiting else []
        self._unfinished = [*earlier, *results]


def _bytes(array: np.ndarray) -> np.ndarray:
    return np.ravel(array).view(np.uint8)
