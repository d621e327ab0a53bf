"""The emulator's counters. They follow from the code and its inputs, and are not times."""

import collections
import functools

import numpy as np

from pallas_bench.emulator.launch import WARP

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


def excess_sectors(offsets: np.ndarray, lanes: np.ndarray, size: int) -> int:
    """Counts the 32-byte sectors that a warp touches, beyond the fewest that could hold its bytes.

    Nsight Compute calls such an access uncoalesced. Lanes from 32 on belong to further accesses.
    """
    # Loops move the addresses on, but keep their pattern.
    pattern = offsets - int(offsets[0]) // SECTOR_BYTES * SECTOR_BYTES
    return _excess(_key(pattern), _key(lanes), size)


@functools.lru_cache(maxsize=2**12)
def _excess(offsets: bytes, lanes: bytes, size: int) -> int:
    starts, accesses = np.frombuffer(offsets, np.int64), np.frombuffer(lanes, np.int64) // WARP
    wanted, touched = (
        np.bincount(_distinct(accesses, x)[0]) for x in (starts, starts // SECTOR_BYTES)
    )
    fewest = -(-wanted * size // SECTOR_BYTES)
    return int(np.maximum(touched - fewest, 0).sum())


def bank_conflicts(offsets: np.ndarray, lanes: np.ndarray, size: int) -> int:
    """Counts the extra passes that shared memory needs when these lanes each move `size` bytes.

    A pass serves 128 bytes of requests, so 8-byte accesses go by half-warps and 16-byte ones by
    quarter-warps. Lanes that want the same word share it.
    """
    return _conflicts(_key(offsets), _key(lanes), size)


@functools.lru_cache(maxsize=2**12)  # Loops return to the same addresses.
def _conflicts(offsets: bytes, lanes: bytes, size: int) -> int:
    words_per_lane = max(1, size // BANK_BYTES)
    words = np.frombuffer(offsets, np.int64)[:, None] // BANK_BYTES + np.arange(words_per_lane)
    groups = np.frombuffer(lanes, np.int64) // (BANKS // words_per_lane)
    groups, words = _distinct(groups.repeat(words_per_lane), words.ravel())
    requests = np.bincount(groups * BANKS + words % BANKS, minlength=(groups.max() + 1) * BANKS)
    passes = requests.reshape(-1, BANKS).max(axis=1)
    return int(passes.sum() - np.count_nonzero(passes))


def _distinct(groups: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the groups and the values, without the repeats of a value within its group."""
    order = np.lexsort((values, groups))
    groups, values = groups[order], values[order]
    new = np.append(True, (groups[1:] != groups[:-1]) | (values[1:] != values[:-1]))
    return groups[new], values[new]


def _key(values: np.ndarray) -> bytes:
    return values.astype(np.int64, copy=False).tobytes()
