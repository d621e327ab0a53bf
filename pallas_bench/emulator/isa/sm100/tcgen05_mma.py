"""`tcgen05.mma`: one thread starts a block's matrix multiplication, or that of a pair of blocks.

The product is computed when the instruction is issued. Its reads and writes count as running until
a wait sees the arrival of a later `tcgen05.commit`.
"""

import collections
import dataclasses
import functools
from typing import TYPE_CHECKING

import numpy as np

from pallas_bench.emulator import addresses
from pallas_bench.emulator.hazards import Hazard, NotEmulated
from pallas_bench.emulator.isa.common import mma, spaces
from pallas_bench.emulator.isa.decoder import Decoder, Rules
from pallas_bench.emulator.isa.sm90 import descriptors, mbarriers
from pallas_bench.emulator.isa.sm100.tensor_memory import CTA_GROUPS, LANES, MmaAgents, TensorMemory
from pallas_bench.emulator.ordering import Access, Clock
from pallas_bench.emulator.program import Effect, Lanes
from pallas_bench.emulator.warp import Warp

if TYPE_CHECKING:
    from pallas_bench.emulator.cluster import Block

RULES = Rules()
# By kind, what the type fields of an instruction descriptor mean.
_OPERANDS = {
    "kind::f16": {0: "f16", 1: "bf16"},
    "kind::tf32": {2: "tf32"},
    "kind::f8f6f4": {0: "e4m3", 1: "e5m2"},
    "kind::i8": {0: "u8", 1: "s8"},
}
_RESULTS = {0: np.float16, 1: np.float32, 2: np.int32}
WORK = 8  # What one costs to emulate, in loads and stores.


@dataclasses.dataclass(frozen=True)
class _Form:
    """A decoded instruction descriptor. `rows` is one block's share of M.

    ISA: 9.7.16.4.2 "Instruction descriptor".
    """

    rows: int
    n: int
    types: tuple[str, ...]
    k_major: tuple[bool, ...]
    result: type
    negated: bool
    saturate: bool


@functools.cache
def _form(descriptor: int, kind: str, blocks: int) -> _Form:
    def field(start: int, width: int = 1) -> int:
        return descriptor >> start & (1 << width) - 1

    types = tuple(_OPERANDS[kind].get(field(start, 3), "") for start in (7, 10))
    if field(2) or not all(types) or field(4, 2) not in _RESULTS:
        raise NotEmulated(f"the emulator has no `tcgen05.mma.{kind}` as in {descriptor:#x}")
    m, n = 16 * field(24, 5), 8 * field(17, 6)
    if m not in (64 * blocks, 128 * blocks) or n % (8 * blocks) or not 0 < n <= 256:
        raise Hazard("out of bounds", f"no `tcgen05.mma` of {blocks} blocks is {m} by {n}")
    k_major, negated = (not field(15), not field(16)), field(13) != field(14)
    return _Form(m // blocks, n, types, k_major, _RESULTS[field(4, 2)], negated, bool(field(3)))


class _Queue:
    """A warp's MMAs and commits, which finish in the order in which they were issued.

    ISA: 9.7.16.6.2 "Pipelined tcgen05 Instructions".
    """

    def __init__(self, warp: Warp) -> None:
        self.agent = warp.cluster.new_agent(f"a `tcgen05.mma` of {warp.agent.name}")
        self.commits: collections.deque[tuple[list[int], Clock, str]] = collections.deque()
        warp.cluster.parts[MmaAgents].append(self.agent)

    def clock(self, warp: Warp) -> Clock:
        clock = warp.clock.copy()
        clock.complete(self.agent, self.agent.epoch)
        return clock


def _from_shared(
    block: "Block", descriptor: int, rows: int, kind: str, k_major: bool, access: Access
) -> np.ndarray:
    """Reads an operand from shared memory, as `wgmma` does.

    The ISA fixes bit 46 of the descriptor at 1. That is not checked, since JAX's kernels run
    without it.

    ISA: 9.7.16.4.1 "Shared memory descriptor".
    """
    if descriptor >> 61 & 1 or descriptor >> 52 & 1 or (kind == "tf32" and not k_major):
        raise NotEmulated("the emulator has no 32-byte swizzle atoms and no absolute offsets")
    return descriptors.operand(block.shared, descriptor, rows, kind, k_major, access)


def _accumulate(
    block: "Block", address: int, product: np.ndarray, form: _Form, add: bool, access: Access
) -> None:
    """Adds a product to the accumulator at `address` in tensor memory, or overwrites it.

    ISA: 9.7.16.10.5.1 "Layout A (M = 256)", 9.7.16.10.5.2 "Layout B (M = 128 + cta-group::2 + Dense
    A matrix)", 9.7.16.10.5.4 "Layout D (M = 128 + cta-group::1)", 9.7.16.10.5.6 "Layout F (M = 64 +
    non .ws mode)".
    """
    lane, column = divmod(address, 2**16)
    if lane not in ((0, 16) if len(product) < LANES else (0,)):
        raise Hazard("out of bounds", f"an accumulator cannot start at lane {lane}")
    parts = [product] if len(product) == LANES else np.split(product, 4)  # 16 rows to a warp.
    for start, part in zip(range(lane, LANES, 32), parts, strict=False):
        lanes = range(start, start + len(part))
        verb = "adds to" if add else "writes"
        words = block.parts[TensorMemory].use(lanes, column, part.shape[1], access, verb)
        d: np.ndarray = words.view(form.result)[:, :: 4 // np.dtype(form.result).itemsize]
        if not add:
            words[...] = 0
        mma.accumulate(d, part, form.saturate)


@RULES.of("tcgen05.mma")
def _mma(op: Decoder) -> Effect:
    """Computes D = A B + D. A is in shared or tensor memory, and D is in tensor memory.

    In a pair, each block has its own rows of A and D, and supplies half of B's columns.

    ISA: 9.7.16.10.9.1 "tcgen05.mma".
    """
    count, kind = int(op.need(*CTA_GROUPS)[-1]), op.need(*_OPERANDS)
    d, a, b, instruction, *masks, scale_d = op.operands
    if masks:
        raise op.refusal("the lane masks or the scale of ")
    in_tmem = a.startswith("[")
    readers = [op.address(d), op.address(a) if in_tmem else op.reader(a, "b64")]
    readers += [op.reader(b, "b64"), op.reader(instruction, "b32"), op.reader(scale_d, "pred")]

    def issue(warp: Warp, d: int, a: int, b: int, instruction: int, add: int) -> None:
        form, queue = _form(instruction, kind, count), warp.parts[_Queue]
        blocks = warp.cluster.blocks[warp.block.rank // count * count :][:count]
        if len(blocks) < count:
            raise Hazard("launch", f"{warp.block.name} has no peer for a `cta_group::2` MMA")
        if in_tmem and form.rows != LANES:
            raise op.refusal("an A of 64 rows in tensor memory for ")
        warp.grid.accesses += WORK
        access = queue.agent.begin(warp.site, queue.clock(warp), asynchronous=True)
        unfenced = access._replace(asynchronous=False)  # Tensor memory has no proxies.
        right = form.n // count, form.types[1], form.k_major[1]
        columns = np.vstack([_from_shared(block, b, *right, access) for block in blocks]).T
        for block in blocks:
            if in_tmem:
                words = block.parts[TensorMemory].use(range(LANES), a, 8, unfenced, "reads")
                rows = mma.values(words.copy().view(np.uint8), form.types[0])
            else:
                rows = _from_shared(block, a, form.rows, form.types[0], form.k_major[0], access)
            product = (-rows if form.negated else rows) @ columns
            if count == 2 and form.rows < LANES:  # The upper lanes take the second half of N.
                product = np.vstack(np.hsplit(product, 2))
            _accumulate(block, d, product, form, bool(add), unfenced)

    def run(warp: Warp, lanes: Lanes) -> None:
        for lane in np.flatnonzero(lanes).tolist():
            issue(warp, *(int(read(warp.registers)[lane]) for read in readers))

    return Effect(run)


@RULES.of("tcgen05.commit")
def _commit(op: Decoder) -> Effect:
    """Arrives on an mbarrier once the warp's earlier MMAs have finished.

    A multicast arrives at the same offset in each block of its mask.

    ISA: 9.7.16.12.1 "tcgen05.commit".
    """
    op.need(*CTA_GROUPS)
    op.need("mbarrier::arrive::one")
    op.need("b64")
    window = 0 if op.take(*spaces.SHARED) else addresses.SHARED_WINDOW
    address = op.address(op.operands[0])
    mask = op.reader(op.operands[1], "b16") if op.take("multicast::cluster") else None

    def run(warp: Warp, lanes: Lanes) -> None:
        queue = warp.parts[_Queue]
        for lane in np.flatnonzero(lanes).tolist():
            block, offset = warp.cluster.block_at(int(address(warp.registers)[lane]) - window)
            bits = int(mask(warp.registers)[lane]) if mask else 1 << block.rank
            targets = [base + offset for base in addresses.blocks_in(bits)]
            for target in targets:
                mbarriers.find(warp, target)
            queue.commits.append((targets, queue.clock(warp), warp.site))
            warp.cluster.in_flight.append(functools.partial(_arrive, warp, queue))

    return Effect(run)


def _arrive(warp: Warp, queue: _Queue) -> None:
    targets, clock, site = queue.commits.popleft()
    try:
        for target in targets:
            mbarriers.find(warp, target).arrive(1, clock, site)
    except Hazard as hazard:
        hazard.site = site
        raise
