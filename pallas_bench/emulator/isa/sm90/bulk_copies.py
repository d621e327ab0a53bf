"""TMA: bulk copies to and from shared memory, and the proxy fence that they need.

A load takes its data when it is issued, and lands in shared memory when the cluster's schedule says
so. It counts as reading its source until then. A store moves its data when it is issued, but counts
as running until a wait covers it.
"""

import functools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from pallas_bench.emulator import addresses, ptx
from pallas_bench.emulator.hazards import Hazard
from pallas_bench.emulator.isa.common import atomics, mbarriers, rounding, spaces
from pallas_bench.emulator.isa.decoder import INTEGERS, TYPES, Decoder, Rules, elements
from pallas_bench.emulator.memory import Memory
from pallas_bench.emulator.ordering import GLOBAL_FENCED, SHARED_FENCED, Access
from pallas_bench.emulator.program import Compute, Effect, Lanes
from pallas_bench.emulator.tensor_map import CHUNK, TensorMap, as_loaded, swizzled
from pallas_bench.emulator.warp import Warp

if TYPE_CHECKING:
    from pallas_bench.emulator.cluster import Block, Cluster

RULES = Rules()


class _Window(NamedTuple):
    """The global side of a copy: a box of items, of which some may be outside the tensor."""

    memory: Memory
    box: tuple[int, ...]
    inside: tuple[slice, ...] | np.ndarray  # Slices of the box, or a mask of its shape.
    offsets: np.ndarray  # Of the items that are inside.
    itemsize: int
    swizzle: int = CHUNK
    alignment: int = CHUNK  # What the shared address needs.
    element: str | None = None

    @property
    def size(self) -> int:
        return math.prod(self.box) * self.itemsize

    def read(self, access: Access) -> np.ndarray:
        """Reads the box. Items outside the tensor read as zeros.

        ISA: 5.5.3.3 "Out of Boundary Access".
        """
        if self.offsets.size and self.offsets.size * self.itemsize == self.size:
            whole = self.memory.load(self.offsets.ravel(), self.itemsize, access)
            return as_loaded(whole.ravel(), self.element)
        box = np.zeros((*self.box, self.itemsize), np.uint8)
        if self.offsets.size:
            items = self.memory.load(self.offsets.ravel(), self.itemsize, access)
            box[self.inside] = items.reshape(*self.offsets.shape, -1)
        return as_loaded(box.ravel(), self.element)

    def add_to_counters(self, warp: Warp) -> None:
        if self.memory in warp.grid.buffers:
            warp.count("global_bytes", self.offsets.size * self.itemsize)

    def clipped(self, data: np.ndarray) -> np.ndarray:
        """Returns only the items of the box that lie inside the tensor, which a store writes."""
        return data.reshape(*self.box, self.itemsize)[self.inside].reshape(-1, self.itemsize)

    def reorder(self, data: np.ndarray, start: int) -> np.ndarray:
        """Applies or undoes the swizzle, for data at this offset in shared memory.

        ISA: 5.5.7 "Swizzling Modes".
        """
        if start % self.alignment:
            detail = f"its shared address is misaligned: it must be a multiple of {self.alignment}"
            raise Hazard("out of bounds", detail)
        order = _chunk_order(start % 1024, data.size, self.swizzle)
        return data.reshape(-1, CHUNK).take(order, axis=0).ravel()


@functools.lru_cache(maxsize=256)
def _chunk_order(start: int, size: int, swizzle: int) -> np.ndarray:
    return (swizzled(np.arange(start, start + size, CHUNK), swizzle) - start) // CHUNK


class _Loads:
    """The agents of a cluster's TMA loads while they are in flight.

    No wait ever covers `agent`, so any access to a load's target is a race until the load lands.
    `reads` makes their accesses to global memory, which are in the async proxy. A wait that sees a
    load land covers its read, and is taken to cover those of the loads issued before it.
    """

    def __init__(self, cluster: "Cluster") -> None:
        self.agent, self.reads = cluster.new_agent("a TMA load"), cluster.new_agent("a TMA load")


class _Stores:
    """A warp's bulk stores. Their reads have their own agent, as `.read` waits only for those."""

    def __init__(self, warp: Warp) -> None:
        name = f"a TMA store of {warp.block.name}"
        self.reads, self.writes = warp.cluster.new_agent(name), warp.cluster.new_agent(name)
        self.groups: list[int] = []  # How many stores had been issued at each commit.


type _Locate = Callable[[Warp, int], _Window]  # Finds the window of one lane's copy.


def _linear_window(op: Decoder, at: str, size: str) -> _Locate:
    read_address, read_size = op.address(at), op.reader(size, "u32")

    def locate(warp: Warp, lane: int) -> _Window:
        address = int(read_address(warp.registers)[lane])
        size = int(read_size(warp.registers)[lane])
        if size % CHUNK:
            raise Hazard("out of bounds", f"a bulk copy of {size} bytes is misaligned")
        memory, base = spaces.memory_at(warp, "global", address)
        offsets = address - base + np.arange(0, size, CHUNK)
        return _Window(memory, offsets.shape, (slice(None),), offsets, CHUNK)

    return locate


def _tensor_window(op: Decoder, operand: str, filter_offsets: str | None) -> _Locate:
    """Finds a box of a tensor, four of its rows, or one pixel from each of a run of filter windows.

    ISA: 5.5.3 "Tiled Mode", 5.5.3.4 ".tile::scatter4 and .tile::gather4 modes",
    5.5.4 "im2col mode".
    """
    rank = int(op.need("1d", "2d", "3d", "4d", "5d")[0])
    four_rows = op.take("tile", "tile::gather4", "tile::scatter4") not in ("tile", None)
    descriptor, corner = ptx.split(operand.strip("[] "))
    read_address = op.address(descriptor)
    coordinates = [op.reader(name, "s32") for name in reversed(elements(corner))]
    shifts = [op.reader(x, "u16") for x in elements(filter_offsets)[::-1]] if filter_offsets else []

    def locate(warp: Warp, lane: int) -> _Window:
        tensor = _tensor_map(warp, int(read_address(warp.registers)[lane]))
        if len(tensor.sizes) != rank:
            raise Hazard("out of bounds", f"a {rank}d copy has a {len(tensor.sizes)}d descriptor")
        if bool(shifts) != bool(tensor.windows):
            raise Hazard("out of bounds", "only one of a copy and its descriptor is in im2col mode")
        corner = [int(read(warp.registers)[lane]) for read in coordinates]
        if corner[-1] * tensor.itemsize % CHUNK:
            raise Hazard("out of bounds", f"a TMA box at {corner} is misaligned: it needs 16 bytes")
        memory, base = spaces.memory_at(warp, "global", tensor.base)
        tensor, corner = tensor.in_chunks(corner)
        box = tensor.box
        inside: tuple[slice, ...] | np.ndarray
        if four_rows:
            if box[0] != 1:
                detail = f"a gather or scatter needs a TMA box of one row, and not of {box[0]}"
                raise Hazard("out of bounds", detail)
            box, rows = (4, box[1]), np.array(corner[-2::-1])[:, None]
            inside, offsets = tensor.clip_rows(rows, corner[-1])
        elif shifts:
            shift = [0, *(int(read(warp.registers)[lane]) for read in shifts)]
            inside, offsets = tensor.clip_rows(tensor.window_starts(corner) + shift, corner[-1])
        else:
            inside, offsets = tensor.clip(corner)
        offsets += tensor.base - base
        layout = tensor.itemsize, tensor.swizzle, 128, tensor.element
        return _Window(memory, box, inside, offsets, *layout)

    return locate


def _tensor_map(warp: Warp, address: int) -> TensorMap:
    region = address >> addresses.REGION_BITS
    key = region - addresses.FIRST_VARIABLE, address - addresses.start_of(region)
    if key not in warp.grid.launch.tensor_maps:
        raise Hazard("out of bounds", "its TMA descriptor is not among the kernel's parameters")
    return warp.grid.launch.tensor_maps[key]


@RULES.of("cp.async.bulk", "cp.reduce.async.bulk")
def _copy(op: Decoder) -> Effect | None:
    """Copies a range of bytes or a tensor's box, in either direction. Only a load cannot reduce.

    ISA: 9.7.9.25.4.1 "cp.async.bulk", 9.7.9.25.4.2 "cp.reduce.async.bulk",
    9.7.9.27.1.2 "cp.async.bulk.tensor", 9.7.9.27.1.3 "cp.reduce.async.bulk.tensor".
    """
    to_global = op.need("global", *spaces.SHARED) == "global"
    if not to_global and op.take("shared::cta"):
        return _between_blocks(op)
    op.need(*(spaces.SHARED if to_global else ["global"]))
    operands = op.operands[: -1 if op.take("L2::cache_hint") else None]
    target, source = operands[:2]
    in_global, in_shared = (target, source) if to_global else (source, target)
    if op.take("tensor"):
        rest = operands[2:]
        filter_offsets = rest.pop(1) if not to_global and op.take("im2col") else None
        locate = _tensor_window(op, in_global, filter_offsets)
    else:
        locate, rest = _linear_window(op, in_global, operands[2]), operands[3:]
    return _store(op, locate, in_shared) if to_global else _load(op, locate, in_shared, *rest)


def _load(op: Decoder, locate: _Locate, target: str, signal: str, *mask: str) -> Effect:
    """Builds a copy from global to shared memory.

    A multicast writes the data, and signals the mbarrier, at the same offsets in each block of its
    mask.
    """
    op.need("mbarrier::complete_tx::bytes")
    paired = op.take("cta_group::1", "cta_group::2") == "cta_group::2"
    read_target, read_barrier = op.address(target), op.address(signal)
    read_mask = op.reader(mask[0], "b16") if op.take("multicast::cluster") else None

    def issue(warp: Warp, lane: int) -> None:
        cluster, registers, window = warp.cluster, warp.registers, locate(warp, lane)
        block, start = cluster.block_at(int(read_target(registers)[lane]))
        signalled, barrier_offset = cluster.block_at(int(read_barrier(registers)[lane]))
        bits = int(read_mask(registers)[lane]) if read_mask else 1 << block.rank
        warp.grid.accesses += 1
        reading = cluster.parts[_Loads].reads.begin(warp.site, warp.clock, asynchronous=True)
        data = window.reorder(window.read(reading), start)
        window.add_to_counters(warp)
        # In a pair, the barrier is in whichever of the two blocks its address says.
        peer = (signalled.rank & 1) << addresses.RANK_BITS
        signals = {
            base: (base & ~(1 << addresses.RANK_BITS) | peer if paired else base) + barrier_offset
            for base in addresses.blocks_in(bits)
        }
        deliver(warp, data, start, signals, reading)

    return _for_each_lane(issue)


def _between_blocks(op: Decoder) -> Effect:
    """Builds a copy or a reduction from a block's shared memory into another block's.

    Only the target's mbarrier says when the source has been read, so the read is made by that
    barrier's agent. A reduction takes effect at once, as `red.async` does.
    """
    op.need("mbarrier::complete_tx::bytes")
    operation = _reduction(op)
    dtype = TYPES[op.need(*INTEGERS) if operation else "b8"]
    target, source, count, signal = op.operands
    readers = op.address(target), op.address(source), op.reader(count, "u32"), op.address(signal)

    def issue(warp: Warp, lane: int) -> None:
        to, origin, size, barrier_address = (int(read(warp.registers)[lane]) for read in readers)
        if (to | origin | size) % CHUNK:
            raise Hazard("out of bounds", "a bulk copy's addresses and size need multiples of 16")
        block, start = warp.cluster.block_at(to)
        own, offset = warp.cluster.block_at(origin)
        if own is not warp.block or block is warp.block:
            detail = "a bulk copy within shared memory must go from its own block to another"
            raise Hazard("out of bounds", detail)
        barrier = mbarriers.find(warp, barrier_address)
        access = barrier.copies.begin(warp.site, warp.clock, asynchronous=True)
        data = own.shared.read_range(offset, size, access)
        if not operation:
            deliver(warp, data, start, {to - start: barrier_address})
        elif size:
            values = data.reshape(-1, CHUNK).view(dtype)
            block.shared.update(np.arange(start, start + size, CHUNK), operation, [values], access)
            barrier.complete(size)

    return _for_each_lane(issue)


def _reduction(op: Decoder) -> Callable[..., np.ndarray] | None:
    """Returns the operation of a `cp.reduce`, or None for a plain copy."""
    if not op.instruction.opcode.startswith("cp.reduce"):
        return None
    return atomics.OPERATIONS[op.need(*atomics.OPERATIONS)]


def deliver(
    warp: Warp, data: np.ndarray, start: int, signals: dict[int, int], read: Access | None = None
) -> None:
    """Starts an asynchronous write of `data` at offset `start` of some blocks' shared memory.

    `signals` maps each such block's base address to the address of the mbarrier that counts the
    bytes. A wait on that mbarrier will also cover `read`, the access that fetched the data.
    """
    if not data.size:
        return  # The barrier counts no bytes for it, so no wait could cover its landing.
    cluster = warp.cluster
    access = cluster.parts[_Loads].agent.begin(warp.site, warp.clock, asynchronous=True)
    for base, signal in signals.items():
        block, barrier = cluster.block_at(base)[0], mbarriers.find(warp, signal)
        block.shared.reserve_range(start, data.size, access)
        land = functools.partial(_land, block, start, data, barrier, access, read)
        cluster.in_flight.append(land)


def _land(
    block: "Block",
    start: int,
    data: np.ndarray,
    barrier: mbarriers.MBarrier,
    issued: Access,
    read: Access | None,
) -> None:
    """Finishes a write that `deliver` started, and counts its bytes on the mbarrier."""
    site = issued.agent.sites[issued.epoch - 1]
    try:
        block.shared.fill_range(start, data, barrier.copies.begin(site, issued.clock, True))
        if read:
            barrier.cover(read.agent, read.epoch)
        barrier.complete(data.size)
    except Hazard as hazard:
        hazard.site = site
        raise


def _store(op: Decoder, locate: _Locate, source: str) -> Effect:
    """Builds a copy or a reduction from shared to global memory."""
    op.need("bulk_group")
    read_source = op.address(source)
    operation = _reduction(op)
    op.skip("noftz")
    kind = op.take(*TYPES)  # A tensor's type is in its descriptor.
    if operation and kind == "f32":
        operation = rounding.flushing(operation, TYPES[kind])

    def issue(warp: Warp, lane: int) -> None:
        stores, window = warp.parts[_Stores], locate(warp, lane)
        block, start = warp.cluster.block_at(int(read_source(warp.registers)[lane]))
        reading = stores.reads.begin(warp.site, warp.clock, asynchronous=True)
        writing = stores.writes.begin(warp.site, warp.clock, asynchronous=True)
        data = window.reorder(block.shared.read_range(start, window.size, reading), start)
        if not window.offsets.size:
            return
        offsets, items = window.offsets.ravel(), window.clipped(data)
        window.add_to_counters(warp)
        if operation:
            values = items.view(TYPES[str(kind or window.element)])
            window.memory.update(offsets, operation, [values], writing)
        else:
            window.memory.store(offsets, items, writing)
        warp.grid.changes += 1

    return _for_each_lane(issue)


def _for_each_lane(issue: Callable[[Warp, int], None]) -> Effect:
    def run(warp: Warp, lanes: Lanes) -> None:
        for lane in lanes.nonzero()[0].tolist():
            issue(warp, lane)

    return Effect(run, batches="alone")


@RULES.of("cp.async.bulk.commit_group")
def _commit_group(op: Decoder) -> Effect:
    """Closes a group of the bulk stores issued so far.

    ISA: 9.7.9.27.2.1 "cp.async.bulk.commit_group".
    """

    def run(warp: Warp, lanes: Lanes) -> None:
        stores = warp.parts[_Stores]
        stores.groups.append(stores.reads.epoch)

    return Effect(run, batches="alone")


@RULES.of("cp.async.bulk.wait_group")
def _wait_group(op: Decoder) -> Effect:
    """Waits until at most the given number of groups of bulk stores is pending.

    ISA: 9.7.9.27.2.2 "cp.async.bulk.wait_group".
    """
    only_reads, pending = op.take("read"), op.integer(op.operands[0])

    def run(warp: Warp, lanes: Lanes) -> None:
        stores = warp.parts[_Stores]
        if len(stores.groups) > pending:
            for agent in [stores.reads] if only_reads else [stores.reads, stores.writes]:
                warp.clock.complete(agent, stores.groups[-1 - pending])

    return Effect(run, batches="alone")


@RULES.of("fence.proxy.async", "fence.proxy.async::generic")
def _proxy_fence(op: Decoder) -> Effect:
    """Orders the ordinary accesses before it with the asynchronous operations after it.

    The forms that order in only one direction are taken to order in both.

    ISA: 9.7.13.4 "membar/fence", 9.7.9.25.2 "Async Proxy".
    """
    atomics.take_order(op, "acquire", "release")
    space = op.take("global", *spaces.SHARED) or op.take_matching("sync_restrict::shared::.*")
    rows = [SHARED_FENCED, GLOBAL_FENCED]
    if space:
        rows = [GLOBAL_FENCED if space == "global" else SHARED_FENCED]

    def run(warp: Warp, lanes: Lanes) -> None:
        for row in rows:
            warp.clock.fence_proxy(row)

    return Effect(run, batches="alone")


@RULES.of("cp.async.bulk.prefetch")
def _prefetch(op: Decoder) -> Compute:
    """Does nothing, since a prefetch only warms a cache.

    ISA: 9.7.9.25.4.3 "cp.async.bulk.prefetch", 9.7.9.27.1.4 "cp.async.bulk.prefetch.tensor".
    """
    op.skip("global", "L2", "L2::cache_hint", "tensor", "tile", "tile::gather4", "im2col")
    op.take_matching("[1-5]d")
    return Compute(lambda registers: None)
