"""Turns the PTX instructions that start or await asynchronous work into the replay's events."""

import math
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from pallas_bench.emulator import addresses, ptx
from pallas_bench.emulator.isa.decoder import elements, size_of
from pallas_bench.emulator.launch import WARP, Launch
from pallas_bench.emulator.tensor_map import TensorMap
from pallas_bench.simulator.constants import SMEM_BYTES_PER_CYCLE
from pallas_bench.simulator.result import NotSimulated

type Event = tuple[Any, ...]  # The name of a method of `replay.Warps`, and then its arguments.

MMA_K_BYTES = 32  # Every `wgmma` and `tcgen05.mma` sums over this much of a row.
_SHARED = 2**32 - 1  # Makes a generic address a shared one.
_OFFSET = 2**addresses.RANK_BITS - 1
_PEER = 1 << addresses.RANK_BITS

# These take time in ways that neither a rule below nor their machine code shows.
_UNMODELLED = re.compile(
    r"call|multimem|tex|su(ld|st|red)|tensormap|wgmma\.mma_async\.sp|tcgen05\.(shift|mma.*\.(sp|ws))"
    r"|cp\..*(im2col|gather4|scatter4)|mbarrier\.(try|test)_wait(?!.*parity)|mbarrier\.arrive_drop"
)


class Issuer(NamedTuple):
    """The threads that execute an instruction with the same operands."""

    threads: int
    rank: int  # Of their block in its cluster.


class Rule(NamedTuple):
    """How one instruction becomes events.

    Attributes:
      cause: What a warp is waiting for while it is at this instruction.
      sass: The starts of the opcodes that it becomes in machine code.
      operands: Those whose values `events` takes, after the `Issuer`.
    """

    cause: str
    sass: tuple[str, ...]
    operands: Sequence[str]
    events: Callable[..., list[Event]]


def rule_for(instruction: ptx.Instruction, launch: Launch, serialized: bool) -> Rule | None:
    """Returns None for an instruction that costs only what its machine code does.

    Args:
      serialized: Whether ptxas has put a wait after every `wgmma`.
    """
    opcode = instruction.opcode
    if opcode.startswith("wgmma.mma_async") and not _UNMODELLED.match(opcode):
        return _wgmma(instruction, serialized)
    if _UNMODELLED.match(opcode):
        raise NotSimulated(f"it has no model of `{opcode}` ({instruction.site})")
    for pattern, make in _RULES.items():
        if re.match(pattern, opcode):
            return make(instruction, launch)
    return None


def _fixed(cause: str, sass: tuple[str, ...], *events: Event) -> Rule:
    return Rule(cause, sass, (), lambda by: list(events))


def _pending(instruction: ptx.Instruction) -> int:
    return int(instruction.operands[0], 0)


def _wgmma(instruction: ptx.Instruction, serialized: bool) -> Rule:
    n = int(re.findall(r"\.m64n(\d+)", instruction.opcode)[0])
    rows = n if instruction.operands[1].startswith("{") else n + 64

    def events(by: Issuer) -> list[Event]:
        # A warpgroup reads its operands once, so each part of it pays its share.
        smem_bytes = rows * MMA_K_BYTES * by.threads / (4 * WARP)
        wait: list[Event] = [("commit", "mma"), ("wait_group", "mma", 0)] if serialized else []
        return [("mma", n / 2, smem_bytes / SMEM_BYTES_PER_CYCLE), *wait]

    return Rule("tensor cores", ("HGMMA", "IGMMA", "QGMMA"), (), events)


def _tcgen05_mma(instruction: ptx.Instruction, launch: Launch) -> Rule:
    blocks = 2 if "cta_group::2" in instruction.opcode else 1
    a_in_smem = not instruction.operands[1].startswith("[")

    def events(by: Issuer, descriptor: int) -> list[Event]:
        m, n = 16 * (descriptor >> 24 & 31) // blocks, 8 * (descriptor >> 17 & 63)
        # A lone block's 64 rows leave half of the lanes idle. In a pair, those take half of n.
        cycles = n / 4 if (m, blocks) == (64, 2) else n / 2
        rows = n / blocks + m * a_in_smem
        return [("mma", cycles, rows * MMA_K_BYTES / SMEM_BYTES_PER_CYCLE)] * by.threads

    sass = "UTCHMMA", "UTCIMMA", "UTCQMMA", "UTCOMMA"
    return Rule("tensor cores", sass, instruction.operands[3:4], events)


def _tcgen05_copy(instruction: ptx.Instruction, launch: Launch) -> Rule:
    lanes, bits = map(int, re.findall(r"\.(\d+)x(\d+)b", instruction.opcode)[0])
    cycles = lanes * bits / 8 / SMEM_BYTES_PER_CYCLE
    return _fixed("tensor cores", ("UTCCP",), ("mma", cycles, cycles))


def _tcgen05_commit(instruction: ptx.Instruction, launch: Launch) -> Rule:
    def events(by: Issuer, barrier: int, *mask: int) -> list[Event]:
        return [("arrive_after", "mma", x, by.threads) for x in _multicast(barrier, mask)]

    return Rule("tensor cores", ("UTCBAR",), instruction.operands, events)


def _multicast(barrier: int, mask: Sequence[int]) -> list[int]:
    if not mask:
        return [barrier & _SHARED]
    return [block + (barrier & _OFFSET) for block in addresses.blocks_in(mask[0] & 0xFFFF)]


def _init(instruction: ptx.Instruction, launch: Launch) -> Rule:
    def events(by: Issuer, barrier: int, count: int) -> list[Event]:
        return [("init", barrier & _SHARED, count)]

    return Rule("its own instructions", ("SYNCS.EXCH",), instruction.operands, events)


def _arrive(instruction: ptx.Instruction, launch: Launch) -> Rule:
    opcode = instruction.opcode
    arrives = opcode.startswith("mbarrier.arrive")
    sign = 1 if "expect_tx" in opcode else -1 if "complete_tx" in opcode else 0

    def events(by: Issuer, barrier: int, amount: int = 1) -> list[Event]:
        count = arrives * by.threads * (1 if sign else amount)
        return [("arrive", barrier & _SHARED, count, sign * amount * by.threads)]

    return Rule("its own instructions", ("SYNCS.ARRIVE",), instruction.operands[arrives:], events)


def _arrive_after_copies(instruction: ptx.Instruction, launch: Launch) -> Rule:
    def events(by: Issuer, barrier: int) -> list[Event]:
        arrival = "arrive_after", "copies", barrier & _SHARED, by.threads
        if ".noinc" in instruction.opcode:
            return [arrival]
        return [("arrive", barrier & _SHARED, -by.threads, 0), arrival]

    return Rule("its own instructions", ("ARRIVES",), instruction.operands, events)


def _wait(instruction: ptx.Instruction, launch: Launch) -> Rule:
    def events(by: Issuer, barrier: int, parity: int) -> list[Event]:
        return [("wait", barrier & _SHARED, parity)]

    sass = "SYNCS.PHASECHK.TRANS64.TRYWAIT"
    return Rule("other warps", (sass,), instruction.operands[1:3], events)


def _named_barrier(instruction: ptx.Instruction, launch: Launch) -> Rule:
    operands = instruction.operands[1:-1] if ".red" in instruction.opcode else instruction.operands

    def events(by: Issuer, name: int, threads: int = 0) -> list[Event]:
        return [("barrier", name, threads // WARP, ".arrive" not in instruction.opcode)]

    return Rule("other warps", ("BAR.",), operands, events)


def tensor_map(launch: Launch, address: int) -> TensorMap:
    region = address >> addresses.REGION_BITS
    key = region - addresses.FIRST_VARIABLE, address - addresses.start_of(region)
    if key not in launch.tensor_maps:
        raise NotSimulated("it has no model of TMA descriptors that are made on the card")
    return launch.tensor_maps[key]


def global_side(instruction: ptx.Instruction) -> list[str]:
    """Returns a bulk copy's global address, or its descriptor and then its coordinates."""
    operand = instruction.operands[0 if is_store(instruction) else 1]
    first, *corner = ptx.split(operand.strip("[] "))
    return [first, *(elements(corner[0]) if corner else ())]


def is_store(instruction: ptx.Instruction) -> bool:
    return bool(re.search(r"\.global\.shared", instruction.opcode))


def _bulk_copy(instruction: ptx.Instruction, launch: Launch) -> Rule:
    opcode = instruction.opcode
    operands = instruction.operands[: -1 if "cache_hint" in opcode else None]
    is_tensor = ".tensor" in opcode
    operands = [global_side(instruction)[0], *operands[2:]] if is_tensor else operands[2:]

    def events(by: Issuer, extent: int, barrier: int = 0, *mask: int) -> list[Event]:
        size = moved = extent
        if is_tensor:  # The part of a box that lies outside its tensor moves no global bytes.
            tensor = tensor_map(launch, extent)
            size = math.prod(tensor.box) * tensor.itemsize
            moved = math.prod(map(min, tensor.box, tensor.sizes)) * tensor.itemsize
        if is_store(instruction):
            return [("bulk_store", moved, size)] * by.threads
        if ".global" not in opcode:
            return [("remote_store", barrier & _SHARED, size * by.threads)]
        signals = _multicast(barrier, mask)
        ranks = [x >> addresses.RANK_BITS for x in signals] if mask else [by.rank]
        if "cta_group::2" in opcode:  # In each pair, the address says whose barrier counts.
            signals = [x & ~_PEER | barrier & _PEER for x in signals]
        return [("bulk_load", moved, size, (*zip(ranks, signals, strict=True),))] * by.threads

    sass = "UTMALDG", "UTMASTG", "UTMAREDG", "UBLKCP", "UBLKRED"
    return Rule("its own instructions", sass, operands, events)


def _remote_store(instruction: ptx.Instruction, launch: Launch) -> Rule:
    size = size_of(instruction.opcode.rpartition(".")[2]) * len(elements(instruction.operands[1]))

    def events(by: Issuer, barrier: int) -> list[Event]:
        return [("remote_store", barrier & _SHARED, size * by.threads)]

    return Rule("stores", ("STAS", "REDAS"), instruction.operands[2:], events)


def _try_cancel(instruction: ptx.Instruction, launch: Launch) -> Rule:
    everyone = [2 ** math.prod(launch.cluster) - 1] if "multicast" in instruction.opcode else []

    def events(by: Issuer, barrier: int) -> list[Event]:
        signals = [(x >> addresses.RANK_BITS, x) for x in _multicast(barrier, everyone)]
        return [("bulk_load", 0, 16, (*signals,))]

    return Rule("its own instructions", ("UGETNEXTWORKID",), instruction.operands[1:], events)


_RULES: dict[str, Callable[[ptx.Instruction, Launch], Rule | None]] = {
    r"wgmma\.commit": lambda x, _: _fixed("tensor cores", (), ("commit", "mma")),
    r"wgmma\.wait": lambda x, _: _fixed(
        "tensor cores", ("WARPGROUP.DEPBAR",), ("wait_group", "mma", _pending(x))
    ),
    r"tcgen05\.mma": _tcgen05_mma,
    r"tcgen05\.cp": _tcgen05_copy,
    r"tcgen05\.commit": _tcgen05_commit,
    r"mbarrier\.init": _init,
    r"mbarrier\.(arrive|expect_tx|complete_tx)": _arrive,
    r"mbarrier\.(try|test)_wait": _wait,
    r"barrier\.cluster\.arrive": lambda x, _: _fixed(
        "other warps", ("UCGABAR_ARV",), ("cluster_arrive",)
    ),
    r"barrier\.cluster\.wait": lambda x, _: _fixed(
        "other warps", ("UCGABAR_WAIT",), ("cluster_wait",)
    ),
    r"bar(rier)?\.(?!warp)": _named_barrier,
    r"cp\.async\.commit": lambda x, _: _fixed("loads", ("LDGDEPBAR",), ("commit", "copies")),
    r"cp\.async\.wait_group": lambda x, _: _fixed(
        "loads", ("DEPBAR",), ("wait_group", "copies", _pending(x))
    ),
    r"cp\.async\.wait_all": lambda x, _: _fixed(
        "loads", ("DEPBAR",), ("commit", "copies"), ("wait_group", "copies", 0)
    ),
    r"cp\.async\.mbarrier": _arrive_after_copies,
    r"cp\.async\.bulk\.commit": lambda x, _: _fixed(
        "stores", ("UTMACMDFLUSH",), ("commit", "stores")
    ),
    r"cp\.async\.bulk\.wait": lambda x, _: _fixed(
        "stores", ("DEPBAR",), ("wait_group", "stores", _pending(x))
    ),
    r"cp\.(reduce\.)?async\.bulk\.(?!prefetch)": _bulk_copy,
    r"(st|red)\.async": _remote_store,
    r"clusterlaunchcontrol\.try_cancel": _try_cancel,
}
