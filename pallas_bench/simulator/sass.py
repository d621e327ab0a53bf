"""Reads a kernel's SASS with its scheduling bits, and the PTX line that each instruction is from.

NVIDIA does not document those bits. Their layout is the one that Jia et al. give in "Dissecting
the NVIDIA Volta GPU Architecture via Microbenchmarking", which later generations have kept.
"""

import functools
import pathlib
import re
import tempfile
from typing import NamedTuple

from pallas_bench.codegen import assembler
from pallas_bench.simulator.result import NotSimulated

SCOREBOARDS = 6
_TOKEN = re.compile(
    r'^\s*//## File "[^"]*", line (?P<line>\d+)'
    r"|^(?P<label>\S+):$"
    r"|/\*[0-9a-f]{4,}\*/\s+(?P<guard>@!?U?P\w+\s+)?(?P<opcode>[A-Z][\w.]*)(?P<operands>[^;]*);"
    r"\s*/\* 0x\w{16} \*/\s*/\* 0x(?P<high>\w{16}) \*/",
    re.MULTILINE,
)
_ESSENTIAL = re.compile(r"MMA|^STG|^UTMASTG")  # No code for a rare case has these.
_JUMPS = ("BRA", "BRX", "JMP", "EXIT", "RET", "BPT")


class Instruction(NamedTuple):
    """One machine instruction.

    Attributes:
      line: Its line in the PTX.
      stall: The cycles until its warp may issue again. This covers every fixed latency.
      signals: The scoreboard that is released when its result is ready, if its latency varies.
      waits: A mask of the scoreboards that it waits for.
    """

    opcode: str
    operands: str
    guarded: bool
    line: int
    stall: int
    signals: int | None
    waits: int


@functools.lru_cache(maxsize=8)
def disassemble(ptx: str) -> str:
    """Assembles PTX again, with line tables, which leave the code as it is."""
    if not assembler.tool("nvdisasm"):
        raise NotSimulated("it needs nvdisasm, which the inspect extra brings")
    target = re.findall(r"\.target (\w+)", ptx)[0]
    with tempfile.TemporaryDirectory() as folder:
        source, cubin = pathlib.Path(folder, "kernel.ptx"), pathlib.Path(folder, "kernel.cubin")
        source.write_text(ptx, encoding="utf-8")
        assembler.run("ptxas", "-lineinfo", "-arch", target, source, "-o", cubin)
        return assembler.run("nvdisasm", "-c", "-ndf", "-gp", "-hex", cubin).stdout


def basic_blocks(listing: str) -> list[list[Instruction]]:
    """Returns the basic blocks that run in the usual case.

    That leaves out subroutines for rare operands, retries of waits, and code for diverged warps.
    """
    instructions, labels = _parse(listing)
    successors = [_successors(instructions, index, labels) for index in range(len(instructions))]
    reached, pending = {0}, [0]
    while pending:
        pending += (new := set(successors[pending.pop()]) - reached - {len(instructions)})
        reached |= new
    if any(_ESSENTIAL.search(x.opcode) for at, x in enumerate(instructions) if at not in reached):
        raise NotSimulated("it cannot follow the branches of its machine code")
    starts = {x for i in reached if successors[i] != [i + 1] for x in (i + 1, *successors[i])}
    blocks: list[list[Instruction]] = [[]]
    for index in sorted(reached):
        if index in starts:
            blocks.append([])
        blocks[-1].append(instructions[index])
    return [block for block in blocks if block and not _calls_a_slow_path(block)]


def _parse(listing: str) -> tuple[list[Instruction], dict[str, int]]:
    instructions: list[Instruction] = []
    labels, line = {}, 0
    for token in _TOKEN.finditer(listing):
        if token["line"]:
            line = int(token["line"])
        elif token["label"]:
            labels[token["label"]] = len(instructions)
        else:
            bits = int(token["high"], 16) >> 41
            signals = bits >> 5 & 7
            instruction = Instruction(
                opcode=token["opcode"],
                operands=token["operands"].strip(),
                guarded=bool(token["guard"]),
                line=line,
                stall=max(1, bits & 15),
                signals=signals if signals < SCOREBOARDS else None,
                waits=bits >> 11 & 63,
            )
            instructions.append(instruction)
    if not instructions:
        raise NotSimulated("it cannot read what this nvdisasm prints")
    return instructions, labels


def _successors(instructions: list[Instruction], index: int, labels: dict[str, int]) -> list[int]:
    instruction = instructions[index]
    targets = [labels[x] for x in re.findall(r"\.L_x_\d+", instruction.operands) if x in labels]
    # On Ampere, ptxas may leave a loop by a guarded call, which never returns.
    leaves_loop = instruction.opcode.startswith("CALL") and instruction.guarded and targets
    if not (instruction.opcode.startswith(_JUMPS) or leaves_loop):
        return [index + 1]
    conditional = instruction.guarded or re.match(r"!?U?P\d|~?UR", instruction.operands)
    if not conditional or instruction.opcode.startswith("BRX"):
        return targets
    retries = any(
        x.opcode.startswith(("SYNCS.PHASECHK", "NANOSLEEP"))
        for target in targets
        for x in instructions[target : target + 3]
        if x.line == instruction.line
    )
    return [index + 1] if retries or ".DIV" in instruction.opcode else [*targets, index + 1]


def _calls_a_slow_path(block: list[Instruction]) -> bool:
    """Whether a block only sets up a call, as for a division of subnormal or 64-bit numbers."""
    return len(block) < 16 and any(x.opcode.startswith("CALL") and not x.guarded for x in block)
