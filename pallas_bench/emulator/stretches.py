"""Plans how to run the steps between two branches or waits in few calls of NumPy.

NumPy takes about as long over 32 values as over a thousand, and an unrolled kernel repeats each
instruction for every register of a tile. So the steps are put in an order that brings the like ones
together, and those run as a batch. Every step still follows the steps whose registers it depends
on, and memory accesses keep their order.

The arithmetic of addresses and loop counters is mostly the same in every warp. So a run of such
steps remembers its results for the inputs that it has seen.
"""

import collections
import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from pallas_bench.emulator import batches, paths
from pallas_bench.emulator.hazards import Hazard
from pallas_bench.emulator.program import Compute, Effect, Program, Registers, Step

# To batch fewer `Compute`s, or to look up the results of fewer, costs more than it saves.
MIN_BATCH, MIN_REMEMBERED = 8, 3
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
        self._reads = collections.Counter(slot for step in program.steps for slot in step.inputs)
        self._labels = {at for x in program.module.instructions for at in paths.jumps(x) or ()}

    def __missing__(self, start: int) -> Stretch:
        steps, end = self._program.steps, start + 1
        while end < len(steps) and steps[end].form is not None and end not in self._labels:
            end += 1
        groups = [part for group in _grouped(steps[start:end]) for part in _worth_batching(group)]
        batched = batches.steps_of(groups, self._program.registers, self._reads)
        merged: list[Step] = []
        for computes, run in itertools.groupby(batched, lambda x: isinstance(x.action, Compute)):
            alike = list(run)
            merged += [_merged(alike, self._variables)] if computes else alike
        self[start] = Stretch(end - start, merged)
        return self[start]


def _worth_batching(group: list[Step]) -> list[list[Step]]:
    """Returns the group whole if a batch would be quicker, or else each of its steps alone."""
    action = group[0].action
    if isinstance(action, Compute):
        worthwhile = len(group) >= MIN_BATCH and not action.copies
    else:
        worthwhile = action.batches != "alone"
    return [group] if worthwhile else [[step] for step in group]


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
        inputs |= variables.intersection(step.inputs) - outputs
        outputs.update(step.writes)
    repeats = len(steps) >= MIN_REMEMBERED and len(inputs) <= MAX_INPUTS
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


def _grouped(steps: Sequence[Step]) -> Iterator[list[Step]]:
    """Yields groups of independent steps of one form, in an order in which they can run.

    `Compute`s go first, and then memory accesses, so that the costliest groups grow the largest.
    """
    followers = _followers(steps)
    blockers = collections.Counter(later for some in followers for later in some)
    accesses = collections.deque(i for i, step in enumerate(steps) if _keeps_its_order(step))
    computes: dict[Hashable, list[int]] = {}
    others: dict[Hashable, list[int]] = {}

    def offer(index: int) -> None:
        if not _keeps_its_order(step := steps[index]):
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


def _keeps_its_order(step: Step) -> bool:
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
