"""Where a program can go from an instruction, and which registers it reads on the way."""

import functools

from pallas_bench.emulator.program import Program
from pallas_bench.emulator.ptx import Instruction


def targets(branch: Instruction) -> tuple[int, ...]:
    """Returns the indices of the instructions that a `bra` or a `brx` can go to."""
    labels, scopes = branch.operands, branch.scope.outwards
    if branch.opcode.startswith("brx"):
        table = branch.operands[1]
        labels = next(x.jump_tables[table] for x in scopes() if table in x.jump_tables)
    return tuple(next(x.labels[label] for x in scopes() if label in x.labels) for label in labels)


def jumps(instruction: Instruction) -> tuple[int, ...] | None:
    """Returns a branch's targets. An exit has none, and any other instruction gives None."""
    name = instruction.opcode.partition(".")[0]
    if name in ("bra", "brx"):
        return targets(instruction)
    return () if name in ("ret", "exit") else None


@functools.lru_cache(maxsize=256)
def read_between(program: Program, starts: tuple[int, ...], ends: tuple[int, ...]) -> set[int]:
    """Returns the slots that are read on any path from one of `starts`, up to one of `ends`."""
    slots, seen, waiting = set[int](), {*ends, len(program.steps)}, list(starts)
    while waiting:
        if (index := waiting.pop()) in seen:
            continue
        seen.add(index)
        slots.update(program.steps[index].reads)
        instruction = program.module.instructions[index]
        elsewhere = jumps(instruction)
        waiting += elsewhere or ()
        if elsewhere is None or instruction.guard:
            waiting.append(index + 1)
    return slots
