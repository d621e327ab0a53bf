"""What the emulator counts. They follow from the code and its inputs, and are no times."""

import collections
import functools

import numpy as np

NAMES = ("instructions", "global_bytes", "excess_sectors", "bank_conflicts", "barriers")
BANKS, BANK_BYTES = 32, 4
SECTOR_BYTES = 32


class Tally:
    """Counts, by the Python file and line that their instructions came from."""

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
        """Empty if nothing was launched."""
        lines = self.by_site.values()
        return {name: round(sum(line[name] for line in lines)) for name in NAMES} if lines else {}


def excess_sectors(offsets: np.ndarray, size: int) -> int:
    """The 32-byte sectors that a warp's access touches, beyond the fewest that could hold it.

    This is what Nsight Compute calls uncoalesced.
    """
    wanted = set(offsets.tolist())
    touched = {offset // SECTOR_BYTES for offset in wanted}
    return max(0, len(touched) + len(wanted) * size // -SECTOR_BYTES)


def bank_conflicts(offsets: np.ndarray, lanes: np.ndarray, size: int) -> int:
    """The extra passes that shared memory needs when these lanes each move `size` bytes.

    A pass serves 128 bytes of requests, so 8-byte accesses go by half-warps and 16-byte ones by
    quarters. Lanes that want the same word share it.
    """
    return _conflicts(offsets.astype(np.int64).tobytes(), lanes.astype(np.int64).tobytes(), size)


@functools.lru_cache(maxsize=2**16)  # Loops return to the same addresses.
def _conflicts(offsets: bytes, lanes: bytes, size: int) -> int:
    each = max(1, size // BANK_BYTES)
    words = np.frombuffer(offsets, np.int64)[:, None] // BANK_BYTES + np.arange(each)
    groups = np.frombuffer(lanes, np.int64) // (BANKS // each)
    distinct = (np.unique(words[groups == group]) for group in set(groups.tolist()))
    return sum(int(np.bincount(some % BANKS).max()) - 1 for some in distinct)
