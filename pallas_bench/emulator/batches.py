"""Runs n like instructions as one, on the registers of all of them side by side.

A batch joins each operand's n registers into an array of 32 n lanes, and runs its first step on
those. A later batch takes its operands straight from such results, so only the values that some
other step reads are split into registers again.
"""

import collections
import dataclasses
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from pallas_bench.emulator.launch import WARP
from pallas_bench.emulator.program import Effect, Lanes, Registers, Step

if TYPE_CHECKING:
    from pallas_bench.emulator.warp import Warp


@dataclasses.dataclass(eq=False, slots=True)
class _Result:
    """One target of a batch. Warps can share it, since none runs during another's stretch."""

    slots: tuple[int, ...]  # The target of each step.
    values: np.ndarray = dataclasses.field(init=False)  # From the batch's last run.
    # The slots that must be written, each with its lanes of `values`.
    stored: list[tuple[int, slice]] = dataclasses.field(default_factory=list)


class _Operands:
    """A batch's operands of one type, which are joined in one go."""

    def __init__(self, operands: Sequence[tuple[int, ...]], held: Mapping[int, _Result]) -> None:
        """An operand has a slot in every step. `held` gives the result that holds a slot."""
        wanted = [slot for operand in operands for slot in operand]
        self._targets = [operand[0] for operand in operands]
        self._results = list(dict.fromkeys(held[slot] for slot in wanted if slot in held))
        # Steps share many registers, such as constants and an MMA's fragments. Each is copied once.
        self._slots = [slot for slot in dict.fromkeys(wanted) if slot not in held]
        places = [(result, slot) for result in self._results for slot in result.slots]
        rows = {
            place: row for row, place in enumerate([*places, *((None, x) for x in self._slots)])
        }
        self._rows = np.array([rows[held.get(slot), slot] for slot in wanted])

    def join(self, registers: Registers, wide: Registers) -> None:
        """Puts each operand in `wide`, under its slot in the first step."""
        parts = [result.values for result in self._results] + [registers[x] for x in self._slots]
        table = np.concatenate(parts).reshape(-1, WARP).take(self._rows, axis=0)
        table = table.reshape(len(self._targets), -1)
        for row, target in enumerate(self._targets):
            wide[target] = table[row]


def steps_of(
    groups: Sequence[Sequence[Step]], initial: Registers, reads: Mapping[int, int]
) -> list[Step]:
    """Returns one step for each group of independent steps of one form.

    Args:
      groups: Those of one stretch, in the order in which they run.
      initial: The program's registers, for their types.
      reads: How many of the whole program's operands read each slot.
    """
    steps, all_results = [], []
    held: dict[int, _Result] = {}
    from_results = collections.Counter[int]()
    for group in groups:
        if len(group) == 1:
            steps.append(group[0])
            for slot in group[0].writes:
                held.pop(slot, None)
            continue
        by_type: dict[np.dtype, dict[int, tuple[int, ...]]] = {}
        for operand in zip(*(step.inputs for step in group), strict=True):
            by_type.setdefault(initial[operand[0]].dtype, {})[operand[0]] = operand
            from_results.update(slot for slot in operand if slot in held)
        operands = [_Operands(list(some.values()), held) for some in by_type.values()]
        results = [*map(_Result, zip(*(step.writes for step in group), strict=True))]
        held |= {slot: result for result in results for slot in result.slots}
        all_results += results
        steps.append(_batch(group[0], operands, results))
    for result in all_results:
        for index, slot in enumerate(result.slots):
            if from_results[slot] < reads.get(slot, 0):
                result.stored.append((slot, slice(index * WARP, (index + 1) * WARP)))
    return steps


def _batch(first: Step, operands: Sequence[_Operands], results: Sequence[_Result]) -> Step:
    def run(warp: "Warp", lanes: Lanes) -> None:
        registers = warp.registers
        wide: Registers = {}
        for some in operands:
            some.join(registers, wide)
        warp.registers = wide
        try:
            warp.perform(first)
        finally:
            warp.registers = registers
        for result in results:
            result.values = values = wide[result.slots[0]]
            for slot, own in result.stored:
                registers[slot] = values[own]

    return Step(Effect(run), None, (), first.site, (), None, None)
