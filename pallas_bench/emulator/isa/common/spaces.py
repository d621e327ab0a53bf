"""Finds the memory that each lane's address lies in.

ISA: 6.4.1.1 "Generic Addressing", 5.1.7 "Shared State Space".
"""

import functools
from typing import NamedTuple

import numpy as np

from pallas_bench.emulator import addresses, counters
from pallas_bench.emulator.hazards import Hazard
from pallas_bench.emulator.isa.decoder import Decoder
from pallas_bench.emulator.launch import WARP
from pallas_bench.emulator.memory import Memory
from pallas_bench.emulator.ordering import Access
from pallas_bench.emulator.program import Lanes
from pallas_bench.emulator.shared_memory import SharedMemory
from pallas_bench.emulator.warp import ALL, Warp

SHARED = ("shared", "shared::cta", "shared::cluster")
_OTHERS = ("global", "local", "const", "param", "param::entry")

type _Group = np.ndarray | slice  # The numbers of some lanes.


class Target(NamedTuple):
    """The part of a warp's access that goes to one memory."""

    memory: Memory
    offsets: np.ndarray
    lanes: _Group  # The lanes that these offsets belong to.


def take_space(op: Decoder) -> str:
    return op.take(*SHARED, *_OTHERS) or "generic"


def note_width(op: Decoder, space: str, size: int) -> None:
    """Records an access's width. Races in shared memory are found in units of the narrowest."""
    if space not in _OTHERS:
        op.file.narrowest_shared_access = min(op.file.narrowest_shared_access, size)


def resolve(warp: Warp, space: str, address: np.ndarray, lanes: Lanes) -> list[Target]:
    """Splits the active lanes' addresses by the memory that they lie in."""
    if space in SHARED:
        parts = _split_shared(address.tobytes(), None if lanes is ALL else lanes.tobytes())
        return [
            Target(memory_at(warp, space, base)[0], offsets, group)
            for base, offsets, group in parts
        ]
    targets = []
    for start, group in _split(address, lanes):
        memory, base = memory_at(warp, space, start)
        offsets = address[group] - base
        if memory is warp.local:  # Each lane has a stack of its own.
            size = warp.grid.local_bytes
            if offsets.min() < 0 or offsets.max() >= size:
                raise Hazard("out of bounds", f"it goes outside {size} bytes of local memory")
            offsets += _numbers(group, len(offsets)) % WARP * size
        targets.append(Target(memory, offsets, group))
    return targets


def _split(address: np.ndarray, lanes: Lanes) -> list[tuple[int, _Group]]:
    """Groups the active lanes by their addresses' high bits, which it gives as an address."""
    chosen = slice(None) if lanes is ALL else lanes.nonzero()[0]
    keys = address[chosen] >> addresses.RANK_BITS
    if keys.tobytes() == keys[:1].tobytes() * len(keys):
        return [(int(keys[0]) << addresses.RANK_BITS, chosen)]
    numbers = _numbers(chosen, len(address))
    return [
        (key << addresses.RANK_BITS, numbers[keys == key]) for key in sorted(set(keys.tolist()))
    ]


@functools.lru_cache(maxsize=2**12)  # Loops and blocks return to the same addresses.
def _split_shared(
    address_bytes: bytes, lane_bytes: bytes | None
) -> list[tuple[int, np.ndarray, _Group]]:
    """Returns, for each block that is addressed, its generic address, the offsets and the lanes."""
    address = np.frombuffer(address_bytes, np.int64) + addresses.SHARED_WINDOW
    lanes = ALL if lane_bytes is None else np.frombuffer(lane_bytes, bool)
    return [(base, address[group] - base, group) for base, group in _split(address, lanes)]


def load(
    targets: list[Target], lanes: int, size: int, access: Access, atomic: bool = False
) -> np.ndarray:
    """Loads `size` bytes for each active lane, as a (lanes, size) array. Other rows are zero."""
    if len(targets[0].offsets) == lanes:
        return targets[0].memory.load(targets[0].offsets, size, access, atomic)
    data = np.zeros((lanes, size), np.uint8)
    for memory, offsets, group in targets:
        data[group] = memory.load(offsets, size, access, atomic)
    return data


def count(warp: Warp, targets: list[Target], size: int) -> None:
    """Adds one access of `size` bytes a lane to the launch's counters."""
    for memory, offsets, lanes in targets:
        numbers = _numbers(lanes, len(offsets))
        if isinstance(memory, SharedMemory):
            warp.count("bank_conflicts", counters.bank_conflicts(offsets, numbers, size))
        elif memory in warp.grid.buffers:
            warp.count("global_bytes", size * len(offsets))
            warp.count("excess_sectors", counters.excess_sectors(offsets, numbers, size))


def _numbers(lanes: _Group, count: int) -> np.ndarray:
    return np.arange(count) if isinstance(lanes, slice) else lanes


def memory_at(warp: Warp, space: str, address: int) -> tuple[Memory, int]:
    """Returns the memory that a generic address lies in, and the address of that memory's start."""
    region = address >> addresses.REGION_BITS
    if region == addresses.SHARED and space not in _OTHERS:
        block, offset = warp.cluster.block_at(address - addresses.SHARED_WINDOW)
        if block is not warp.block and space in ("shared", "shared::cta"):
            raise Hazard("out of bounds", f"a `.{space}` address lies in {block.name}")
        return block.shared, address - offset
    memory = warp.local if region == addresses.LOCAL else warp.grid.regions.get(region)
    if not memory or space in SHARED:
        raise Hazard("out of bounds", f"its {space} address lies in no buffer")
    return memory, addresses.start_of(region)
