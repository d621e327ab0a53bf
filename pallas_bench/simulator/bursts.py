"""Cuts a kernel's SASS into bursts of a known cost, and places them among its PTX instructions.

The PTX decides which code runs and how often. The SASS decides what that costs: ptxas has folded,
reordered, unrolled and spilled it, and has written a stall count into every instruction.
"""

import collections
import dataclasses
import re
import statistics
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from pallas_bench.emulator.launch import WARP
from pallas_bench.simulator import sass
from pallas_bench.simulator.constants import (
    SCHEDULERS,
    SMEM_BYTES_PER_CYCLE,
    Constants,
    flops_per_cycle,
)
from pallas_bench.simulator.events import Rule
from pallas_bench.simulator.flow import Flow
from pallas_bench.simulator.result import NotSimulated
from pallas_kernels.hardware import Card

LONGEST_BURST = 128  # In cycles. The warps of a scheduler take turns burst by burst.
QUEUE_CYCLES = 32  # How much work a warp may leave waiting at a slow pipe, and still go on.

# The CUDA programming guide's table of throughputs gives 16 lanes a cycle to each scheduler for
# the first of these groups, and 4 for the second.
_HALF_RATE = re.compile(
    r"IADD3|LOP3|SHF|LEA|F?SEL|[IF]SETP?|.*MNMX.?|PRMT|MOV|PLOP3|[FI]2[FI]P|IABS|SGXT|BMSK"
    r"|CS2R|P2R|R2P"
)
_SPECIAL = {"MUFU", "F2F", "I2F", "F2I", "FRND", "POPC", "FLO", "BREV"}
_FLOAT32 = {"FFMA", "FMUL", "FADD"}
_FLOAT64 = {"DFMA", "DMUL", "DADD", "DMMA"}
_ACCESSES = {
    **dict.fromkeys(("LDS", "STS", "LDSM", "STSM", "ATOMS", "SHFL"), "shared"),
    **dict.fromkeys(("LDL", "STL"), "shared"),  # L1 and shared memory are one memory.
    **dict.fromkeys(("LDG", "LD", "ATOMG", "ATOM"), "load"),
    **dict.fromkeys(("STG", "ST", "RED", "REDG"), "store"),
    "LDGSTS": "copy",
}
_MMA_SYNC = {"HMMA": "bf16", "IMMA": "int8", "QMMA": "fp8"}


class Access(NamedTuple):
    """A SASS instruction that goes through L1. `size` is its bytes for a whole warp."""

    source: int | None  # The PTX instruction that it is from. A spill has none.
    kind: str  # "shared", "load", "copy" or "store".
    size: int
    scoreboard: int | None


@dataclasses.dataclass(eq=False)
class Burst:
    """Consecutive SASS instructions of one warp.

    Attributes:
      waits: The scoreboards of the global loads that it must wait for before it starts.
      cycles: How long it takes if nothing else runs on the SM.
      stalls: The sum of its stall counts. The rest of `cycles` is waiting for results and pipes.
      spilled: The bytes of its spills that push others out of L1.
      pipes: The cycles for which it occupies each of its scheduler's pipes.
      sites: How many of its instructions each source line has.
    """

    waits: list[int]
    cycles: float = 0
    stalls: int = 0
    spilled: float = 0
    pipes: dict[str, float] = dataclasses.field(
        default_factory=lambda: collections.defaultdict(float)
    )
    accesses: list[Access] = dataclasses.field(default_factory=list)
    sites: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)


class Stretch(NamedTuple):
    """Bursts that run on every `period`th execution of a PTX instruction.

    The period is above 1 where ptxas has made several copies of a loop's body.
    """

    bursts: list[Burst]
    period: int
    phase: int


class Placed(NamedTuple):
    """The stretches that run before and after each PTX instruction, by its index."""

    before: dict[int, list[Stretch]]
    after: dict[int, list[Stretch]]

    def all(self) -> Iterator[tuple[int, Stretch]]:
        for index, stretches in (*self.before.items(), *self.after.items()):
            for stretch in stretches:
                yield index, stretch


def place(listing: str, flow: Flow, rules: Mapping[int, Rule], scheduler: "Scheduler") -> Placed:
    """Gives every stretch of SASS between two events to the PTX block that most of it is from."""
    blocks = sass.basic_blocks(listing)
    anchors = [_anchors(block, flow, rules) for block in blocks]
    copies = _copies(blocks, anchors, flow)
    placed = Placed(collections.defaultdict(list), collections.defaultdict(list))
    phases: collections.Counter[tuple[int, bool]] = collections.Counter()
    for block, events in zip(blocks, anchors, strict=True):
        sources = [events.get(at, flow.at_line(x.line)) for at, x in enumerate(block)]
        for start, stop in _between(events, len(block)):
            bursts = scheduler.run(block[start:stop])
            # A guarded instruction may be from a PTX block that few warps enter.
            unguarded = [sources[at] for at in range(start, stop) if not block[at].guarded]
            ends = events.get(start - 1), events.get(stop - 1)
            if not (found := _position(unguarded or sources[start:stop], *ends, flow)):
                continue
            index, is_after = found
            period = copies.get(flow.block_of[index], 1)
            stretch = Stretch(bursts, period, phases[found] % period)
            (placed.after if is_after else placed.before)[index].append(stretch)
            phases[found] += 1
    return placed


def _between(anchors: Mapping[int, int], length: int) -> Iterator[tuple[int, int]]:
    """Yields the ranges that end with an anchor, and then what is left."""
    stops = sorted({*(position + 1 for position in anchors), length})
    return zip([0, *stops], stops, strict=False)


def _position(
    sources: Sequence[int], opening: int | None, closing: int | None, flow: Flow
) -> tuple[int, bool] | None:
    """Returns the PTX instruction that a stretch runs beside, and whether it runs after it."""
    if not (live := [x for x in sources if x in flow.block_of]):
        return None
    block = statistics.mode(map(flow.block_of.__getitem__, live))
    if closing is not None and flow.block_of[closing] == block:
        return closing, False
    if opening is not None and flow.block_of[opening] == block:
        return opening, True
    return statistics.median_low(x for x in live if flow.block_of[x] == block), False


def _copies(
    blocks: Sequence[Sequence[sass.Instruction]], anchors: Sequence[Mapping[int, int]], flow: Flow
) -> dict[int | None, int]:
    """Returns how many copies ptxas has made of each PTX block.

    Events are the best witnesses, since each becomes exactly one instruction. Accesses come next.
    """
    instructions = [x for block in blocks for x in block]
    anything = [(flow.at_line(x.line), x.opcode) for x in instructions]
    accesses = [pair for pair in anything if pair[1].partition(".")[0] in _ACCESSES]
    events = [(index, "") for found in anchors for index in found.values()]
    copies: dict[int | None, int] = {}
    for witnesses in (anything, accesses, events):
        repeats = collections.defaultdict(list)
        for (index, _), count in collections.Counter(witnesses).items():
            repeats[flow.block_of.get(index)].append(count)
        copies |= {number: statistics.median_low(counts) for number, counts in repeats.items()}
    return copies


def _anchors(
    block: Sequence[sass.Instruction], flow: Flow, rules: Mapping[int, Rule]
) -> dict[int, int]:
    """Finds the events in a block of SASS. Returns the PTX instruction at each of their places."""
    sources = [flow.at_line(x.line) for x in block]
    anchors = {}
    for position, (instruction, source) in enumerate(zip(block, sources, strict=True)):
        # Inline assembly may put several instructions on one line.
        line = flow.instructions[source].line
        for index in range(source, min(source + 4, len(flow.instructions))):
            rule = rules.get(index) if flow.instructions[index].line == line else None
            if rule and instruction.opcode.startswith(rule.sass):
                anchors[position] = index
    # ptxas gives a `wgmma` the line of a neighbour, so those are matched by their order.
    if places := [i for i, x in enumerate(block) if "GMMA" in x.opcode]:
        found: list[int] = []
        for number, _ in collections.Counter(map(flow.block_of.get, sources)).most_common():
            if number is not None and len(found) < len(places):
                instructions = flow.blocks[number].instructions
                found += [i for i in instructions if i in rules and "HGMMA" in rules[i].sass]
        found.sort(key=lambda index: flow.block_of[index])
        if found:
            anchors |= {at: found[nth % len(found)] for nth, at in enumerate(places)}
    return anchors


class Scheduler:
    """Times SASS as one warp would run it on an idle SM, if global loads took no time.

    Args:
      spill_misses: The share of the spilled registers that L1 has no room for.
    """

    def __init__(self, flow: Flow, card: Card, constants: Constants, spill_misses: float) -> None:
        self.flow, self.card, self.constants = flow, card, constants
        self.spill_misses = spill_misses
        self.now = 0.0
        self.kept: set[tuple[int, int]] = set()  # The reuse cache, as slots and registers.
        self.ready = [0.0] * sass.SCOREBOARDS
        self.free: dict[str, float] = collections.defaultdict(float)  # When each pipe is.
        self.loading: set[int] = set()  # The scoreboards that a global load holds.

    def run(self, instructions: Sequence[sass.Instruction]) -> list[Burst]:
        bursts: list[Burst] = []
        for instruction in instructions:
            awaited = [x for x in range(sass.SCOREBOARDS) if instruction.waits >> x & 1]
            loads = [x for x in awaited if x in self.loading]
            self.loading.difference_update(loads)
            if not bursts or loads or bursts[-1].cycles >= LONGEST_BURST:
                bursts.append(Burst(loads))
            start = self.now
            self.now = max([self.now, *(self.ready[x] for x in awaited)])
            self._issue(instruction, bursts[-1])
            bursts[-1].cycles += self.now - start
        return bursts

    def _issue(self, instruction: sass.Instruction, burst: Burst) -> None:
        mnemonic, source = instruction.opcode.partition(".")[0], self.flow.at_line(instruction.line)
        site = self.flow.instructions[source].site
        if mnemonic in _FLOAT64:
            raise NotSimulated(f"it has no model of float64 arithmetic ({site})")
        burst.sites[site] += 1
        reading = self._reading_cycles(mnemonic, instruction)
        burst.stalls += (stall := max(instruction.stall, reading))
        burst.pipes["issue"] += reading
        pipe, cycles, latency = self._cost(mnemonic, instruction)
        if access := self._access(mnemonic, instruction, source):
            burst.accesses.append(access)
            burst.spilled += access.size * self.spill_misses * (mnemonic == "STL")
            pipe, cycles = "L1", max(1, access.size / SMEM_BYTES_PER_CYCLE)
            if access.kind == "load" and instruction.signals is not None:
                self.loading.add(instruction.signals)
        elif pipe:
            burst.pipes[pipe] += cycles
        begins = max(self.now, self.free[pipe])
        self.free[pipe] = begins + cycles
        if instruction.signals is None:
            self.now = begins
        else:
            self.now = max(self.now, begins - QUEUE_CYCLES)
            done = begins + cycles + latency
            self.ready[instruction.signals] = max(self.ready[instruction.signals], done)
        self.now += stall

    def _reading_cycles(self, mnemonic: str, instruction: sass.Instruction) -> int:
        """Returns the cycles that an arithmetic instruction takes to read its registers.

        The register file has an even and an odd bank, and each gives one operand a cycle. An
        operand marked `.reuse` is kept for the next instruction. This is from Huerta et al.,
        "Analyzing Modern NVIDIA GPU cores".
        """
        kept, self.kept, banks = self.kept, set(), [0, 0]
        if mnemonic not in _FLOAT32:
            return 1
        for slot, operand in enumerate(instruction.operands.split(",")[1:]):
            if register := re.search(r"\bR(\d+)", operand):
                key = slot, int(register[1])
                banks[key[1] % 2] += key not in kept
                if ".reuse" in operand:
                    self.kept.add(key)
        return max(1, *banks)

    def _cost(self, mnemonic: str, instruction: sass.Instruction) -> tuple[str, float, float]:
        """Returns an instruction's pipe, the cycles for which it holds it, and its latency."""
        constants, opcode = self.constants, instruction.opcode
        if _HALF_RATE.fullmatch(mnemonic):
            return "alu", 2, 0
        if mnemonic == "IMAD" or (mnemonic in _FLOAT32 and self.card.arch.capability == (8, 0)):
            return "fma", 2, 0
        if mnemonic in _SPECIAL:
            return "special", 8, constants.special_latency - 8
        if precision := _MMA_SYNC.get(mnemonic):
            m, n, k = map(int, re.findall(r"MMA\.(16|8)(8)(\d+)", opcode)[0])
            rate = self.card.rate("tf32" if "TF32" in opcode else precision)
            rate *= flops_per_cycle(self.card) / SCHEDULERS * constants.mma_sync_share
            return "tensor", 2 * m * n * k / rate, constants.smem_latency
        if mnemonic in ("LDTM", "STTM"):
            registers = re.search(r"\.x(\d+)", opcode)
            return "tmem", int(registers[1]) if registers else 1, constants.smem_latency
        if mnemonic == "LDL":
            return "", 0, constants.smem_latency + self.spill_misses * constants.l2_latency
        if mnemonic == "MEMBAR" and ".CTA" not in opcode:
            self.now += constants.l2_latency
        # The replay charges for events. Other latencies that vary are about shared memory's.
        is_event = mnemonic.startswith(("SYNCS", "UTMA", "UTC", "BAR")) or "GMMA" in mnemonic
        return "", 0, 0 if is_event else constants.smem_latency

    def _access(self, mnemonic: str, instruction: sass.Instruction, source: int) -> Access | None:
        # ptxas pads some sequences with loads that never execute.
        if mnemonic not in _ACCESSES or instruction.operands.startswith("RZ, [RZ]"):
            return None
        if mnemonic in ("LDSM", "STSM"):
            matrices = re.search(r"\.([24])$", instruction.opcode)
            size = 128 * (int(matrices[1]) if matrices else 1)
        else:
            bits = re.search(r"\.[US]?(8|16|64|128|256)\b", instruction.opcode)
            size = WARP * (int(bits[1]) if bits else 32) // 8
        is_spill = mnemonic in ("LDL", "STL")
        return Access(None if is_spill else source, _ACCESSES[mnemonic], size, instruction.signals)
