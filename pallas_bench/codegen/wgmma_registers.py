"""Finds SASS instructions that overwrite a register while a `wgmma` may still be reading it.

A `wgmma` reads its left operand's four registers until a wait covers it. The emulator cannot see
this fault, since PTX has unlimited registers and only ptxas reuses them.
"""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

MAX_GROUPS = 8  # More than any wait leaves running.
# These have no register result, although their first register operand may look like one.
_NO_RESULT = (
    *("ST", "RED.", "REDG", "BAR", "BRX", "CALL", "RET", "WARPSYNC", "NANOSLEEP", "UTMA"),
    *("ISETP", "FSETP", "HSETP", "DSETP", "FCHK", "R2P", "R2UR", "R2B"),
)


class Instruction(NamedTuple):
    opcode: str
    operands: str
    predicated: bool = False


class _Running(NamedTuple):
    """The registers that each committed group reads, oldest first, and those of the open group."""

    committed: tuple[frozenset[int], ...] = ()
    open: frozenset[int] = frozenset()


def overwrites(code: Sequence[Instruction], labels: Mapping[str, int]) -> list[Instruction]:
    """Returns the faulty instructions on any path. `labels` has each label's index in `code`."""
    if not any(map(_left_operand, code)):
        return []
    found: set[int] = set()
    seen = {start := (0, _Running())}
    pending = [start]
    while pending:
        place, running = pending.pop()
        instruction = code[place]
        written = _written(instruction)
        if any(not group.isdisjoint(written) for group in (*running.committed, running.open)):
            found.add(place)
        running = _after(instruction, running)
        for following in _successors(instruction, place, labels):
            if following < len(code) and (following, running) not in seen:
                seen.add((following, running))
                pending.append((following, running))
    return [code[place] for place in sorted(found)]


def _after(instruction: Instruction, running: _Running) -> _Running:
    committed, open_group = running
    if "GMMA" in instruction.opcode:
        open_group = open_group.union(_left_operand(instruction))
        if "gsb0" in instruction.operands:  # ptxas folds the commit into a group's last `wgmma`.
            return _Running((*committed, open_group)[-MAX_GROUPS:])
    elif instruction.opcode.startswith("WARPGROUP.DEPBAR"):
        left_running = int(instruction.operands.split()[-1], 16)
        committed = committed[-left_running:] if left_running else ()
    return _Running(committed, open_group)


def _successors(instruction: Instruction, place: int, labels: Mapping[str, int]) -> list[int]:
    opcode, operands, conditional = instruction
    if opcode.startswith(("BRA", "BRX")):
        targets = [labels[label] for label in re.findall(r"\.L_x_\d+", operands)]
        conditional = conditional or bool(re.search(r"\bU?P\d|\bUR\d|DIV|CONV", opcode + operands))
        return [*targets, place + 1] if conditional else targets
    return [] if opcode.startswith(("EXIT", "RET")) and not conditional else [place + 1]


def _left_operand(instruction: Instruction) -> range:
    """Returns the registers of a `wgmma`'s left operand, if that is in registers."""
    found = "GMMA" in instruction.opcode and re.match(r"R\d+, R(\d+)", instruction.operands)
    return range(int(found[1]), int(found[1]) + 4) if found else range(0)


def _written(instruction: Instruction) -> range:
    opcode = instruction.opcode
    result = re.match(r"(?:P\w+, )*R(\d+)\b", instruction.operands)
    if not result or "GMMA" in opcode or opcode.startswith(_NO_RESULT):
        return range(0)
    modifiers = opcode.split(".")[1:]
    if opcode.startswith("LDSM"):
        count = int(modifiers[-1]) if modifiers[-1] in ("2", "4") else 1
    elif "128" in modifiers:
        count = 4
    else:
        count = 2 if {"64", "WIDE"} & set(modifiers) or opcode == "CS2R" else 1
    return range(int(result[1]), int(result[1]) + count)
