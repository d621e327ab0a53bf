"""Runs like instructions together, as one instruction on a wider warp.

NumPy takes about as long over 32 values as over a thousand, and an unrolled kernel repeats each
instruction for every register of a tile. So the steps between two branches or waits are put in an
order that brings the like ones together, and n of those run as one step on 32 n lanes. Every step
still follows the steps whose registers it depends on, and memory accesses keep their order.
"""

import collections
import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from pallas_bench.emulator.launch import WARP
from pallas_bench.emulator.program import Compute, Effect, Lanes, Program, Registers, Step

if TYPE_CHECKING:
    from pallas_bench.emulator.warp import Warp

# Joining and splitting the registers of fewer `Compute`s costs more than it saves.
MIN_COMPUTES = 4


class Stretch(NamedTuple):
    """Steps that a whole warp runs through without branching or waiting.

    Each part is a step, and the function that runs it if it is an unguarded `Compute`.
    """

    length: int  # In instructions.
    parts: list[tuple[Step, Callable[[Registers], None] | None]]


class Stretches(dict[int, Stretch]):
    """The stretch that starts at each step of a program, planned when a warp first gets there."""

    def __init__(self, program: Program) -> None:
        super().__init__()
        self._program = program

    def __missing__(self, start: int) -> Stretch:
        steps, end = self._program.steps, start
        while end < len(steps) - 1 and steps[end].form is not None:
            end += 1
        parts = [part for group in _grouped(steps[start:end]) for part in self._batched(group)]
        self[start] = Stretch(end - start, [(part, _plain(part)) for part in parts])
        return self[start]

    def _batched(self, group: list[Step]) -> list[Step]:
        action = group[0].action
        if len(group) < (MIN_COMPUTES if isinstance(action, Compute) else 2):
            return group
        if isinstance(action, Compute) and action.cheap and not group[0].guard:
            return group
        return [_batch(group, self._program.registers)]


def _plain(step: Step) -> Callable[[Registers], None] | None:
    return step.action.run if isinstance(step.action, Compute) and not step.guard else None


def _inputs(step: Step) -> tuple[int, ...]:
    """Returns the slots that a step's result depends on. A guard keeps some lanes' old values."""
    return step.reads + step.writes if step.guard else step.reads


def _grouped(steps: Sequence[Step]) -> Iterator[list[Step]]:
    """Yields groups of independent steps of one form, in an order in which they can run.

    `Compute`s go first, and then memory accesses, so that the costliest groups grow the largest.
    """
    followers = _followers(steps)
    blockers = collections.Counter(later for some in followers for later in some)
    accesses = collections.deque(i for i, step in enumerate(steps) if _accesses_memory(step))
    computes: dict[Hashable, list[int]] = {}
    others: dict[Hashable, list[int]] = {}

    def offer(index: int) -> None:
        if not _accesses_memory(step := steps[index]):
            ready = computes if isinstance(step.action, Compute) else others
            ready.setdefault(step.form, []).append(index)

    def next_accesses() -> list[int]:
        group: list[int] = []
        while accesses and not blockers[accesses[0]]:
            if group and steps[accesses[0]].form != steps[group[0]].form:
                break
            group.append(accesses.popleft())
        return group

    for index in range(len(steps)):
        if not blockers[index]:
            offer(index)
    while computes or others or accesses:
        if computes:
            group = computes.pop(next(iter(computes)))
        else:
            group = next_accesses() or others.pop(next(iter(others)))
        yield [steps[index] for index in group]
        for later in (later for index in group for later in followers[index]):
            blockers[later] -= 1
            if not blockers[later]:
                offer(later)


def _accesses_memory(step: Step) -> bool:
    return isinstance(step.action, Effect) and step.action.batches == "memory"


def _followers(steps: Sequence[Step]) -> list[set[int]]:
    """Returns, for each step, the later ones that read its results or overwrite its registers."""
    followers: list[set[int]] = [set() for _ in steps]
    writer: dict[int, int] = {}
    readers: dict[int, list[int]] = collections.defaultdict(list)
    for index, step in enumerate(steps):
        for slot in step.reads + step.writes:
            if slot in writer:
                followers[writer[slot]].add(index)
        for slot in step.writes:
            for reader in readers.pop(slot, ()):
                followers[reader].add(index)
            writer[slot] = index
        for slot in step.reads:
            readers[slot].append(index)
    return followers


def _batch(group: Sequence[Step], initial: Registers) -> Step:
    """Returns one step that runs the group's first step on the registers of all of them."""
    first = group[0]
    join = _joiner([_inputs(step) for step in group], initial)
    targets = list(zip(*(step.writes for step in group), strict=True))

    def split(wide: Registers, registers: Registers) -> None:
        for slots in targets:
            for slot, value in zip(slots, wide[slots[0]].reshape(-1, WARP), strict=True):
                registers[slot] = value

    def run(warp: "Warp", lanes: Lanes) -> None:
        registers = warp.registers
        warp.registers = wide = join(registers)
        try:
            warp.perform(first)
        finally:
            warp.registers = registers
        split(wide, registers)

    return Step(Effect(run), None, (), first.site, (), None, None)


def _joiner(
    inputs: Sequence[tuple[int, ...]], initial: Registers
) -> Callable[[Registers], Registers]:
    """Returns a function that joins each operand of some steps into the first step's slot."""
    by_type: dict[np.dtype, dict[int, tuple[int, ...]]] = {}
    for operand in zip(*inputs, strict=True):
        by_type.setdefault(initial[operand[0]].dtype, {})[operand[0]] = operand
    plans = []
    for operands in by_type.values():
        # Steps share many registers, such as constants and an MMA's fragments. Each is copied once.
        slots, rows = np.unique([*operands.values()], return_inverse=True)
        read = operator.itemgetter(*slots.tolist(), int(slots[0]))  # A single slot gives no tuple.
        plans.append((list(operands), read, rows.ravel()))

    def join(registers: Registers) -> Registers:
        wide: dict[int, np.ndarray] = {}
        for targets, read, rows in plans:
            table = np.concatenate(read(registers)).reshape(-1, WARP)
            joined = table.take(rows, axis=0).reshape(len(targets), -1)
            wide.update(zip(targets, joined, strict=True))
        return wide

    return join
