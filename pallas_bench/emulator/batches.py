"""Runs like instructions together, as one instruction on a wider warp.

NumPy takes about as long over 32 values as over a thousand, and an unrolled kernel repeats each
instruction for every register of a tile. So the steps between two branches or waits are put in an
order that brings the like ones together, and n of those run as one step on 32 n lanes. Every step
still follows the steps whose registers it depends on, and memory accesses keep their order.

The arithmetic of addresses and loop counters is mostly the same in every warp. So a run of such
steps remembers its results for the inputs that it has seen.
"""

import collections
import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from pallas_bench.emulator.hazards import Hazard
from pallas_bench.emulator.launch import WARP
from pallas_bench.emulator.program import Compute, Effect, Lanes, Program, Registers, Step

if TYPE_CHECKING:
    from pallas_bench.emulator.warp import Warp

# To batch fewer `Compute`s, or to look up their results, costs more than it saves.
MIN_COMPUTES = 4
# A run with more inputs than this is taken to work on data, which never repeats.
MAX_INPUTS = 12
MAX_REMEMBERED = 256  # Sets of inputs, for each run.

type _Run = Callable[[Registers], None]


class Stretch(NamedTuple):
    """Steps that a whole warp runs through without branching or waiting."""

    length: int  # In instructions.
    steps: list[Step]  # Fewer steps that do the same.


class Stretches(dict[int, Stretch]):
    """The stretch that starts at each step of a program, planned when a warp first gets there."""

    def __init__(self, program: Program) -> None:
        super().__init__()
        self._program = program
        written = (slot for step in program.steps for slot in step.writes)
        self._variables = {*written, *program.special.values()}

    def __missing__(self, start: int) -> Stretch:
        steps, end = self._program.steps, start
        while end < len(steps) - 1 and steps[end].form is not None:
            end += 1
        batched = [step for group in _grouped(steps[start:end]) for step in self._batched(group)]
        merged: list[Step] = []
        for computes, run in itertools.groupby(batched, lambda x: isinstance(x.action, Compute)):
            alike = list(run)
            merged += [_merged(alike, self._variables)] if computes else alike
        self[start] = Stretch(end - start, merged)
        return self[start]

    def _batched(self, group: list[Step]) -> list[Step]:
        action = group[0].action
        if isinstance(action, Compute):
            worthwhile = len(group) >= MIN_COMPUTES and not action.cheap
        else:
            worthwhile = len(group) > 1 and action.batches != "alone"
        return [_batch(group, self._program.registers)] if worthwhile else group


def _merged(steps: Sequence[Step], variables: set[int]) -> Step:
    """Returns one step that runs these `Compute`s. `variables` are the slots that may change."""
    runs = [(_with_guard(step), step.site) for step in steps]

    def run(registers: Registers) -> None:
        for compute, site in runs:
            try:
                compute(registers)
            except Hazard as hazard:
                hazard.site = site
                raise

    inputs: set[int] = set()
    outputs: set[int] = set()
    for step in steps:
        inputs |= variables.intersection(_inputs(step)) - outputs
        outputs.update(step.writes)
    repeats = len(steps) >= MIN_COMPUTES and len(inputs) <= MAX_INPUTS
    action = Compute(_remembering(run, list(inputs), list(outputs)) if repeats else run)
    return Step(action, None, (), steps[0].site, (), None, None)


def _with_guard(step: Step) -> _Run:
    """Returns a function that runs a `Compute` on the lanes that its guard enables."""
    assert isinstance(step.action, Compute)
    compute, guard = step.action.run, step.guard
    if not guard:
        return compute

    def run(registers: Registers) -> None:
        if (enabled := guard(registers)).any():
            before = [registers[slot] for slot in step.writes]
            compute(registers)
            for slot, old in zip(step.writes, before, strict=True):
                registers[slot] = np.where(enabled, registers[slot], old)

    return run


def _remembering(compute: _Run, inputs: Sequence[int], outputs: Sequence[int]) -> _Run:
    """Returns a `compute` that runs only for inputs that it has not seen lately."""
    known: dict[tuple[bytes, ...], list[tuple[int, np.ndarray]]] = {}

    def run(registers: Registers) -> None:
        try:
            key = tuple([registers[slot].tobytes() for slot in inputs])
        except Hazard:  # A running `wgmma`'s accumulator has no bytes yet, but may be moved.
            return compute(registers)
        if (results := known.get(key)) is None:
            compute(registers)
            if len(known) == MAX_REMEMBERED:
                known.clear()
            known[key] = [(slot, registers[slot]) for slot in outputs]
            return None
        for slot, value in results:
            registers[slot] = value
        return None

    return run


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
    return isinstance(step.action, Effect) and step.action.batches != "registers"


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
    writes = tuple(slot for step in group for slot in step.writes)
    places = [
        (slots[0], [(slot, slice(n * WARP, (n + 1) * WARP)) for n, slot in enumerate(slots)])
        for slots in zip(*(step.writes for step in group), strict=True)
    ]

    def split(wide: Registers, registers: Registers) -> None:
        for result, parts in places:
            values = wide[result]
            for slot, lanes in parts:
                registers[slot] = values[lanes]

    def perform(warp: "Warp", lanes: Lanes) -> None:
        registers = warp.registers
        warp.registers = wide = join(registers)
        try:
            warp.perform(first)
        finally:
            warp.registers = registers
        split(wide, registers)

    if isinstance(first.action, Effect):
        return Step(Effect(perform), None, (), first.site, (), None, None)
    compute = _with_guard(first)

    def run(registers: Registers) -> None:
        compute(wide := join(registers))
        split(wide, registers)

    reads = tuple(slot for step in group for slot in _inputs(step))
    return Step(Compute(run), None, writes, first.site, reads, None, None)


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
        wanted = [slot for operand in operands.values() for slot in operand]
        rows = {slot: row for row, slot in enumerate(dict.fromkeys(wanted))}
        order = np.array([rows[slot] for slot in wanted]) if len(rows) < len(wanted) else None
        plans.append((list(operands), list(rows), order))

    def join(registers: Registers) -> Registers:
        wide: dict[int, np.ndarray] = {}
        for targets, slots, order in plans:
            table = np.concatenate([registers[slot] for slot in slots])
            if order is not None:
                table = table.reshape(-1, WARP).take(order, axis=0)
            table = table.reshape(len(targets), -1)
            for row, target in enumerate(targets):
                wide[target] = table[row]
        return wide

    return join
