"""Works out how well each load and store uses its sectors and its banks."""

import dataclasses
import math
import re

import numpy as np

from pallas_bench.emulator import addresses, counters, ptx
from pallas_bench.emulator.isa.decoder import elements, size_of
from pallas_bench.emulator.launch import WARP
from pallas_bench.simulator.walk import Action, Registers, Walk

L1_BYTES = 2**16  # Ordinary loads from a buffer of up to this size are taken to hit in L1.
SAMPLED_EXECUTIONS = (1, 3, 18)  # The addresses of only these are looked at.
_ACCESS = re.compile(
    r"(ld|st|atom|red)\.(?!async|.*(param|const|local))|(ld|st)matrix|cp\.async\.c[ag]"
)


@dataclasses.dataclass
class Pattern:
    """One PTX instruction's accesses, averaged over the warps that reach it.

    Attributes:
      size: The bytes of one thread.
      buffer_bytes: The size of the array that it accesses in global memory, once that is known.
      distinct_share: The share of a warp's threads that have an address of their own.
      in_l1: Whether its global loads are served by L1.
    """

    size: int
    is_load: bool
    buffer_bytes: float = math.inf
    distinct_share: float = 1
    in_l1: bool = False
    executions: int = 0
    threads: int = 0
    active_threads: int = 0
    excess_sectors: list[int] = dataclasses.field(default_factory=list)
    bank_conflicts: list[int] = dataclasses.field(default_factory=list)
    is_global: bool = True

    @property
    def active_share(self) -> float:
        return self.active_threads / self.threads if self.threads else 1

    @property
    def useful_bytes(self) -> float:
        return self.is_global * WARP * self.size * self.active_share

    @property
    def wasted_sectors(self) -> float:
        return _mean(self.excess_sectors) * self.active_share

    @property
    def conflicts(self) -> float:
        return _mean(self.bank_conflicts) * self.active_share

    @property
    def l2_bytes(self) -> float:
        """What one warp moves to or from L2. Its neighbours use the rest of a load's sectors."""
        distinct = self.useful_bytes * self.distinct_share
        if self.is_load:
            return 0 if self.in_l1 else distinct
        return distinct + self.wasted_sectors * counters.SECTOR_BYTES


def _mean(values: list[int]) -> float:
    return sum(values) / len(values) if values else 0


def pattern_of(instruction: ptx.Instruction) -> Pattern | None:
    """Returns a blank pattern, if this instruction is an access by threads."""
    opcode, operands = instruction.opcode, instruction.operands
    if not _ACCESS.match(opcode):
        return None
    if opcode.startswith("cp."):
        return Pattern(int(operands[2], 0), is_load=True)
    data = operands[1] if operands[0].startswith("[") else operands[0]
    size = 16 if "matrix" in opcode else size_of(opcode.rpartition(".")[2]) * len(elements(data))
    is_global = ".shared" not in opcode and "matrix" not in opcode
    return Pattern(size, is_load=opcode.startswith("ld"), is_global=is_global)


def address_operands(instruction: ptx.Instruction) -> list[str]:
    """Returns an access's addresses. A `cp.async` has a shared one, and then a global one."""
    return [operand for operand in instruction.operands if operand.startswith("[")]


def bytes_read_operand(instruction: ptx.Instruction) -> list[str]:
    """Returns the operand that may tell a `cp.async` to read nothing, if it has one."""
    opcode = instruction.opcode
    return (
        instruction.operands[3 : -1 if "cache_hint" in opcode else None]
        if opcode[:2] == "cp"
        else []
    )


def watcher(walk: Walk, index: int, pattern: Pattern) -> Action:
    """Returns the action that fills in an instruction's pattern during a walk of whole warps."""
    instruction, enabled = walk.flow.instructions[index], walk.enabled(index)
    readers = [walk.reader(index, x) for x in address_operands(instruction)]
    limits = [walk.reader(index, x) for x in bytes_read_operand(instruction)]
    masks = walk.flow.registers(index, [instruction.guard, *bytes_read_operand(instruction)])
    masked_by_data = any(map(walk.flow.reads_data, walk.flow.slice(masks)))
    matrices = re.search(r"matrix.*\.x(\d)", instruction.opcode)

    def watch(registers: Registers) -> None:
        active = enabled(registers)
        for limit in (read(registers) for read in limits):
            active = active & (~limit if limit.dtype == bool else limit > 0)
        if masked_by_data and walk.guessed:  # A mask that is not known lets every thread through.
            active = registers.active
        pattern.threads += WARP * walk.warps_in(registers.active)
        pattern.active_threads += int(np.count_nonzero(active))
        pattern.executions += 1
        if pattern.executions not in SAMPLED_EXECUTIONS:
            return
        first = active.argmax() // WARP * WARP
        lanes = np.flatnonzero(active[first : first + (8 * int(matrices[1]) if matrices else WARP)])
        for nth, read in enumerate(readers if lanes.size else ()):
            at = read(registers)[first + lanes].astype(np.int64)
            region = int(at[0]) >> addresses.REGION_BITS
            if region == addresses.SHARED or not pattern.is_global or nth < len(readers) - 1:
                pattern.is_global = len(readers) > 1
                pattern.bank_conflicts.append(
                    counters.bank_conflicts(at % 2**addresses.RANK_BITS, lanes, pattern.size)
                )
                continue
            pattern.excess_sectors.append(counters.excess_sectors(at, lanes, pattern.size))
            pattern.distinct_share = len(set(at.tolist())) / len(at)
            pattern.buffer_bytes = walk.kernel.region_bytes.get(region, 0)
            pattern.in_l1 = pattern.buffer_bytes <= L1_BYTES and instruction.opcode.startswith("ld")

    return watch
