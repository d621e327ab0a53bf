"""`wgmma`: a warpgroup's asynchronous matrix multiplication.

Each of the four warps issues its quarter. The whole product is computed at the first commit or wait
after all four have, with the clocks that they had when they issued it. Until a `wait_group` covers
the instruction, its reads of shared memory count as running and its accumulator may not be read.
"""

import itertools
import operator
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple, NoReturn

import numpy as np

from pallas_bench.emulator.hazards import Hazard
from pallas_bench.emulator.isa.common import mma
from pallas_bench.emulator.isa.decoder import TYPES, Decoder, Rules, elements
from pallas_bench.emulator.isa.sm90 import descriptors
from pallas_bench.emulator.ordering import Access
from pallas_bench.emulator.program import Effect, Lanes, Registers, Wait
from pallas_bench.emulator.source import origin_of
from pallas_bench.emulator.warp import ALL, Warp

if TYPE_CHECKING:
    from pallas_bench.emulator.cluster import Block

RULES = Rules()
WARPS = 4
WORK = 4  # Emulating one costs as much as this many loads.


class _Accumulator:
    """One warp's D matrix, from the first `wgmma` on it until a wait covers the last one."""

    def __init__(self, matrix: np.ndarray, registers: int) -> None:
        self.matrix = matrix
        self.placeholders = tuple(_InFlight(self, index) for index in range(registers))
        self.last, self.site = 0, ""


class _InFlight:
    """The placeholder that an accumulator's register holds while its `wgmma` runs.

    LLVM may `mov` it to another register, but any use of its value is a hazard.
    """

    __slots__ = ("accumulator", "index")

    def __init__(self, accumulator: _Accumulator, index: int) -> None:
        self.accumulator, self.index = accumulator, index

    def _refuse(self, *args: object, **kwargs: object) -> NoReturn:
        site = self.accumulator.site
        detail = f"it reads the accumulator of the `wgmma` at {site} before its wait"
        raise Hazard("race", detail, other_sites=[site], cure="call `plgpu.wgmma_wait(0)` first")

    __array__ = __array_ufunc__ = view = astype = take = tobytes = __invert__ = _refuse


class _Form(NamedTuple):
    """The parts of a `wgmma` that its opcode and its immediate operands fix."""

    n: int
    types: tuple[str, str]
    k_major: tuple[bool, bool]
    sign: int
    saturate: bool


class _Quarter(NamedTuple):
    """One warp's part of a `wgmma`, kept until all four warps have issued theirs."""

    form: _Form
    a: int | list[np.ndarray]  # A descriptor, or four registers.
    b: int
    add: bool
    accumulator: _Accumulator
    known: bytes  # The warp's clock for its own cluster.
    site: str


type _Whole = tuple[_Quarter, ...]


class _Warpgroup:
    def __init__(self, block: "Block", index: int) -> None:
        self.block = block
        self.agent = block.cluster.new_agent(f"a wgmma of warpgroup {index} of {block.name}")
        self.issued: list[list[_Quarter]] = [[] for _ in range(WARPS)]  # And not yet computed.
        block.exit_checks.append(self.multiply)  # One that was never committed outlives its block.

    def multiply(self) -> None:
        """Computes the `wgmma`s that all four warps have issued, a chain of like ones at a time."""
        if not all(self.issued):
            return
        wholes = list(zip(*self.issued, strict=False))
        for quarters in self.issued:
            del quarters[: len(wholes)]
        for _, chain in itertools.groupby(wholes, _chain_key):
            _multiply(self, list(chain))


def _chain_key(whole: _Whole) -> tuple[object, ...]:
    """Returns what the `wgmma`s of a chain along k have in common."""
    first = whole[0]
    return first.form, type(first.a), first.site, origin_of(first.site), [q.known for q in whole]


class _Warpgroups(list[_Warpgroup]):
    def __init__(self, block: "Block") -> None:
        super().__init__(_Warpgroup(block, i) for i in range(-(-len(block.warps) // WARPS)))


class _Queue:
    """One warp's view of its warpgroup's `wgmma`s."""

    def __init__(self, warp: Warp) -> None:
        self.warpgroup = warp.block.parts[_Warpgroups][warp.index // WARPS]
        self.fenced = False
        self.issued = 0
        self.groups: list[int] = []  # How many had been issued at each commit.
        self.running: list[_Accumulator] = []


@RULES.of("wgmma.mma_async.sync.aligned")
def _mma(op: Decoder) -> Effect:
    """Issues this warp's quarter of D = A B + D. A is in registers or in shared memory.

    ISA: 9.7.15.5.2 "wgmma.mma_async".
    """
    shape = re.match(r"m64n(\d+)", op.take_matching(r"m64n\d+k(8|16|32)") or "")
    if not shape:
        raise op.refusal()
    dtype = TYPES[op.need("f32", "f16", "s32")]
    types = op.need(*mma.OPERAND_TYPES), op.need(*mma.OPERAND_TYPES)
    d, a, b, scale_d, *immediates = op.operands
    flags = [*map(op.integer, immediates)]
    signs = flags[:2] or [1, 1]
    # Only 16-bit types have transposes, and an A in registers has none.
    trans_a, trans_b = [0, 0, *flags[2:]][-2:]
    k_major = not trans_a, not trans_b
    form = _Form(int(shape[1]), types, k_major, signs[0] * signs[1], bool(op.take("satfinite")))
    slots = [op.target(name, "b32")[0] for name in elements(d)]
    op.file.copied_to.update(slots)
    read_d = operator.itemgetter(*slots)
    in_registers = a.startswith("{")
    read_a = [op.reader(name, "b32" if in_registers else "b64") for name in elements(a)]
    read_b, read_add = op.reader(b, "b64"), op.reader(scale_d, "pred")

    def accumulator_in(registers: Registers, queue: _Queue) -> _Accumulator:
        current = read_d(registers)
        if isinstance(current[0], _InFlight) and current == current[0].accumulator.placeholders:
            return current[0].accumulator
        accumulator = _Accumulator(mma.d_matrix(np.array(current), dtype), len(slots))
        for slot, placeholder in zip(slots, accumulator.placeholders, strict=True):
            registers[slot] = placeholder
        queue.running.append(accumulator)
        return accumulator

    def run(warp: Warp, lanes: Lanes) -> None:
        queue, registers = warp.parts[_Queue], warp.registers
        if lanes is not ALL:
            raise Hazard("deadlock", f"only some lanes of {warp.agent.name} reach a `wgmma`")
        if not queue.fenced:
            raise Hazard("fence", "a warpgroup's first `wgmma` needs a `wgmma.fence` before it")
        queue.issued += 1
        accumulator = accumulator_in(registers, queue)
        accumulator.last, accumulator.site = queue.issued, warp.site
        a = [read(registers) for read in read_a] if in_registers else int(read_a[0](registers)[0])
        b, add = int(read_b(registers)[0]), read_add(registers)[0]
        quarter = _Quarter(form, a, b, add, accumulator, warp.clock.local.tobytes(), warp.site)
        queue.warpgroup.issued[warp.index % WARPS].append(quarter)

    return Effect(run, converged=True, batches="alone")


def _multiply(warpgroup: _Warpgroup, chain: Sequence[_Whole]) -> None:
    """Computes a chain of `wgmma`s. Their reads of shared memory count as one access."""
    form, site, cluster = chain[0][0].form, chain[0][0].site, warpgroup.block.cluster
    for first, *others in chain:
        for other in others:
            same_a = not isinstance(first.a, int) or other.a == first.a
            if other.form is not first.form or other.b != first.b or not same_a:
                raise Hazard("race", "the warps of a warpgroup issue different `wgmma`s", site)
    # Each warp's quarter may start when that warp issues it, so an earlier access is ordered before
    # the `wgmma` only if all four warps are ordered after it.
    clock = cluster.new_clock()
    known = np.frombuffer(b"".join(quarter.known for quarter in chain[0]), clock.local.dtype)
    known.reshape(WARPS, *clock.local.shape).min(axis=0, out=clock.local)
    for _ in chain:  # Waits count `wgmma`s by the agent's epochs.
        access = warpgroup.agent.begin(site, clock, asynchronous=True)
    cluster.grid.accesses += WORK * len(chain)
    try:
        left, right = _operands(warpgroup.block, chain, access)
    except Hazard as hazard:
        hazard.site = hazard.site or site
        raise
    products = left @ right.mT
    if form.sign < 0:
        products = -products
    for whole, product in zip(chain, products, strict=True):
        for quarter, rows in zip(whole, product.reshape(WARPS, 16, -1), strict=True):
            if not quarter.add:
                quarter.accumulator.matrix[...] = 0
            mma.accumulate(quarter.accumulator.matrix, rows, form.saturate)


def _operands(block: "Block", chain: Sequence[_Whole], access: Access) -> tuple[np.ndarray, ...]:
    """Reads a chain's A and B, each as (wgmmas, rows, k) float32 values."""
    form, shared = chain[0][0].form, block.shared
    a = tuple(first.a for first, *_ in chain if isinstance(first.a, int))
    b = tuple(first.b for first, *_ in chain)
    if a:
        left = descriptors.operands(shared, a, 64, form.types[0], form.k_major[0], access)
    else:
        rows = [mma.operand_rows(np.array(q.a), 16) for whole in chain for q in whole]
        left = mma.values(np.array(rows).reshape(len(chain), 64, -1), form.types[0])
    return left, descriptors.operands(shared, b, form.n, form.types[1], form.k_major[1], access)


@RULES.of("wgmma.fence.sync.aligned")
def _fence(op: Decoder) -> Effect:
    """Allows the warp's first `wgmma`.

    Later fences are not checked. They guard physical registers, and ptxas adds any that are
    missing.

    ISA: 9.7.15.7.1 "wgmma.fence".
    """

    def run(warp: Warp, lanes: Lanes) -> None:
        warp.parts[_Queue].fenced = True

    return Effect(run, converged=True, batches="alone")


@RULES.of("wgmma.commit_group.sync.aligned")
def _commit_group(op: Decoder) -> Effect:
    """Closes a group of the `wgmma`s issued so far.

    ISA: 9.7.15.7.2 "wgmma.commit_group".
    """

    def run(warp: Warp, lanes: Lanes) -> None:
        queue = warp.parts[_Queue]
        queue.groups.append(queue.issued)
        queue.warpgroup.multiply()

    return Effect(run, converged=True, batches="alone")


@RULES.of("wgmma.wait_group.sync.aligned")
def _wait_group(op: Decoder) -> Effect:
    """Waits until at most the given number of groups is pending, and delivers their results.

    A group belongs to the warpgroup, so one warp's wait covers the quarters of all four.

    ISA: 9.7.15.7.3 "wgmma.wait_group".
    """
    pending, slots = op.integer(op.operands[0]), op.file.copied_to

    def run(warp: Warp, lanes: Lanes) -> Wait:
        queue = warp.parts[_Queue]
        agent = queue.warpgroup.agent
        queue.warpgroup.multiply()  # Those that lack a commit are running all the same.
        last = queue.groups[-1 - pending] if len(queue.groups) > pending else 0

        def finish() -> None:
            warp.clock.complete(agent, last)
            if done := [a for a in queue.running if a.last <= last]:
                queue.running = [a for a in queue.running if a.last > last]
                _deliver(warp.registers, slots, {a: mma.d_registers(a.matrix) for a in done})

        return Wait(lambda: agent.epoch >= last, lambda: "a `wgmma` that other warps skip", finish)

    return Effect(run, converged=True)


def _deliver(
    registers: Registers, slots: set[int], results: dict[_Accumulator, np.ndarray]
) -> None:
    """Replaces the placeholders of finished accumulators with their values."""
    for slot in slots:
        value = registers[slot]
        if type(value) is _InFlight and value.accumulator in results:
            registers[slot] = results[value.accumulator][value.index]
