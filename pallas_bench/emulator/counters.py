"""The emulator's counters. They follow from the code and its inputs, and are not times."""

import collections
import functools
import math

import numpy as np

NAMES = ("instructions", "global_bytes", "excess_sectors", "bank_conflicts", "barriers")
BANKS, BANK_BYTES = 32, 4
SECTOR_BYTES = 32


class Tally:
    """Holds the counters for each Python file and line that instructions came from."""

    def __init__(self) -> None:
        self.by_site: dict[str, dict[str, float]] = collections.defaultdict(
            lambda: dict.fromkeys(NAMES, 0)
        )

    def add(self, site: str, name: str, amount: float = 1) -> None:
        self.by_site[site][name] += amount

    def merge(self, other: "Tally", scale: float = 1) -> None:
        for site, counts in other.by_site.items():
            for name, amount in counts.items():
                self.add(site, name, amount * scale)

    @property
    def totals(self) -> dict[str, int]:
        """The sum of each counter over all lines. It is empty if nothing was launched."""
        lines = self.by_site.values()
        return {name: round(sum(line[name] for line in lines)) for name in NAMES} if lines else {}


def excess_sectors(offsets: np.ndarray, size: int) -> int:
    """Counts the 32-byte sectors that a warp touches, beyond the fewest that could hold its bytes.

    Nsight Compute calls such an access uncoalesced.
    """
    wanted = set(offsets.tolist())
    touched = {offset // SECTOR_BYTES for offset in wanted}
    fewest = math.ceil(len(wanted) * size / SECTOR_BYTES)
    return max(0, len(touched) - fewest)


def bank_conflicts(offsets: np.ndarray, lanes: np.ndarray, size: int) -> int:
    """Counts the extra passes that shared memory needs when these lanes each move `size` bytes.

    A pass serves 128 bytes of requests, so 8-byte accesses go by half-warps and 16-byte ones by
    quarter-warps. Lanes that want the same word share it.
    """
    return _conflicts(offsets.astype(np.int64).tobytes(), lanes.astype(np.int64).tobytes(), size)


@functools.lru_cache(maxsize=2**16)  # Loops return to the same addresses.
def _conflicts(offsets: bytes, lanes: bytes, size: int) -> int:
    words_per_lane = max(1, size // BANK_BYTES)
    words = np.frombuffer(offsets, np.int64)[:, None] // BANK_BYTES + np.arange(words_per_lane)
    groups = np.frombuffer(lanes, np.int64) // (BANKS // words_per_lane)
    distinct = (np.unique(words[groups == group]) for group in set(groups.tolist()))
    return sum(int(np.bincount(some % BANKS).max()) - 1 for some in distinct)
