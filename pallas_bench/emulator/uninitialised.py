"""Reads of memory that nothing has written.

Compilers and kernels often load such bytes and then discard them, as in a tile's padding. So a
read is a hazard only if it matters: the launch runs again with other bytes in that memory, and
its outputs must stay the same.
"""

import dataclasses

from pallas_bench.emulator.hazards import Hazard
from pallas_bench.emulator.ordering import Access

# In every float type and signed integer type, these bytes make a NaN or -1, a large positive value,
# a negative value and zero. No maximum, minimum, mask or flag gives the same result from all four.
FILLS = (0xFF, 0x7B, 0xFB, 0x00)
MAX_SITES = 3


@dataclasses.dataclass
class Uninitialised:
    """The byte that a launch's memory starts with, and the lines that have read it."""

    fill: int = FILLS[0]
    reads: dict[str, str] = dataclasses.field(default_factory=dict)  # The first at each site.

    def note(self, access: Access, place: str) -> None:
        site = access.agent.sites[access.epoch - 1]
        self.reads.setdefault(site, f"{access.agent.name} reads {place}")

    def hazard(self, kernel: str) -> Hazard:
        (site, what), *others = self.reads.items()
        detail = f"{what}, which nothing has written, and the result depends on such bytes"
        if others:
            detail += "; they are also read at " + ", ".join(at for at, _ in others[:MAX_SITES])
        return Hazard("uninitialised", detail, site, kernel)
