"""Tells loads whose value is never used from those that can race.

Compilers make such loads: in a Triton block with fewer values than threads, the spare warps load a
copy and never store it. The ISA calls that a data race (8.7.1 "Conflict and Data-races"), but no
value that such a load returns can change what the kernel does.

A launch first runs as usual. Only if it reports a conflict of an `ld` or an `ldmatrix` does it run
again, and follow every loaded value through the registers, lane by lane. A conflict is then held
back until its value is used. If none turns out to be, a third run leaves the unused bytes out of
the race checks, since a memory remembers only some of its readers and an unused one could have
displaced a used one.

A value is used when it, or anything computed from it, reaches an instruction that does more than
write registers: as data, as an address or as a guard. A value that this input happens to hide
still counts: one that it multiplies by zero, drops by a predicate that depends on the data, or
reads only on a path that the data did not take. A predicate that depends only on the thread's place
in the grid does drop a value.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from pallas_bench.emulator import paths
from pallas_bench.emulator.grid import Grid
from pallas_bench.emulator.hazards import Hazard, Waivers
from pallas_bench.emulator.isa.common import lanes as lane_rules
from pallas_bench.emulator.isa.common import spaces
from pallas_bench.emulator.isa.decoder import TYPES, size_of
from pallas_bench.emulator.launch import WARP
from pallas_bench.emulator.ordering import Access, Read
from pallas_bench.emulator.program import Compute, Lanes, Step, Wait
from pallas_bench.emulator.ptx import Instruction
from pallas_bench.emulator.warp import ALL, LANE, Warp

if TYPE_CHECKING:
    from pallas_bench.emulator.cluster import Block

# A set of lanes is an integer here, with a bit for each lane.
_EVERY_LANE = 2**WARP - 1
# These only write registers, but a lane's result may depend on the operands of every lane.
_ACROSS_LANES = ("mma", "movmatrix", "vote", "redux", "match")
# The results of these never depend on the kernel's data, although they are not a `Compute`.
_NOT_DATA = ("ld.param", "elect", "activemask")

type _Feed = tuple[int, int, Callable[[int], int] | None]  # A `_Source`, with a slot for its value.
type _Key = tuple[int, int]  # A load, by its agent's serial number and its epoch.
type _Warnings = dict[tuple[str, str], Hazard]  # As in `Waivers.found`.


def run(
    new_grid: Callable[[Waivers], Grid], waivers: Waivers, budget: float, prints: bool = True
) -> Grid:
    """Runs a launch, and reports all its hazards except the conflicts of unused loads.

    If `prints` is set, what the kernel prints appears once, however often it runs.
    """
    printed = 0 if prints else math.inf

    def attempt(gate: Waivers, new_warp: Callable[["Block", int], Warp]) -> Grid:
        nonlocal printed
        grid = new_grid(gate)
        grid.new_warp, grid.skipped_prints = new_warp, printed
        try:
            grid.run(budget)
        finally:
            printed = max(printed, grid.prints)
        return grid

    def forget_warnings() -> None:
        waivers.found.clear()
        waivers.found.update(earlier)

    earlier = dict(waivers.found)
    try:
        first = attempt(waivers, Warp)
    except Hazard as hazard:
        if not any(map(_is_in_doubt, (hazard, *_new_warnings(waivers, earlier).values()))):
            raise
        first = None
    warnings = _new_warnings(waivers, earlier)
    doubted = {key for key, hazard in warnings.items() if _is_in_doubt(hazard)}
    if first and not doubted:
        return first

    forget_warnings()
    tracker = _Tracker(waivers, doubted if first else None)
    try:
        attempt(tracker, functools.partial(_TrackingWarp, tracker))
    except _AllConfirmed:
        assert first
        waivers.found.update(warnings | waivers.found)
        return first

    forget_warnings()
    return attempt(waivers, functools.partial(_SkippingWarp, tracker.partly_unused()))


def _new_warnings(waivers: Waivers, earlier: _Warnings) -> _Warnings:
    return {key: hazard for key, hazard in waivers.found.items() if key not in earlier}


def _is_in_doubt(hazard: Hazard) -> bool:
    """Returns whether a hazard may be an unused load's. A known pattern is not worth a rerun."""
    return hazard.read is not None and not hazard.known


@dataclasses.dataclass(eq=False, slots=True)
class _Value:
    """What a register holds, if that depends on the kernel's data."""

    sources: Sequence["_Source"] = ()
    varies: int = _EVERY_LANE  # The lanes in which it depends on the data.
    used: int = 0  # The lanes in which it has been used.
    # Each of these is called when any of its lanes is used.
    watchers: Sequence[tuple[int, Callable[[], None]]] = ()

    def use(self, lanes: int) -> None:
        """Marks some lanes as used, and with them everything that they were computed from."""
        stack = [(self, lanes)]
        while stack:
            value, lanes = stack.pop()
            if not (lanes := lanes & ~value.used):
                continue
            value.used |= lanes
            for watched, call in value.watchers:
                if watched & lanes:
                    call()
            for source, fed, route in value.sources:
                if needed := lanes & fed:
                    stack.append((source, route(needed) if route else needed))
            if value.used == _EVERY_LANE:
                value.sources = ()  # They can be freed.


class _Source(NamedTuple):
    """An operand that a value was computed from."""

    value: _Value
    fed: int  # The result's lanes that depend on it.
    # Gives the operand's lanes that some lanes of the result come from, if not the same ones.
    route: Callable[[int], int] | None = None


def _computed(sources: list[_Source]) -> _Value | None:
    """Returns a value that is computed from others, or None if no lane of it depends on them."""
    varies = 0
    for source, fed, route in sources:
        varies |= fed if route else fed & source.varies
    return _Value(sources, varies) if varies else None


_UNTRACKED = _Value(used=_EVERY_LANE)  # Data whose load cannot race, or always counts as used.


class _Form(NamedTuple):
    """Where a load puts each piece of `size` bytes that it reads.

    Both arrays have a row for the lane that gives the address, and a column for each piece there.
    """

    space: str
    size: int
    register: np.ndarray  # The index among the load's target registers.
    lane: np.ndarray
    addressing: Lanes | None  # The lanes that give addresses, if they are not the active ones.


@functools.cache
def _form_of(opcode: str, registers: int) -> _Form | None:
    """Returns the form of an `ld` or an `ldmatrix`, or None for any other instruction.

    ISA: 9.7.9.8 "ld", 9.7.14.5.15 "ldmatrix".
    """
    name, *modifiers = opcode.split(".")
    space = next((word for word in modifiers if word in spaces.SHARED), "generic")
    if name == "ld" and not opcode.startswith(_NOT_DATA):
        lane, register = np.indices((WARP, registers))
        kind = next(word for word in modifiers if word in TYPES)
        return _Form(space, size_of(kind), register, lane, None)
    if name == "ldmatrix" and "m8n8" in modifiers:
        giver, column = np.indices((WARP, 8))
        register, row = np.divmod(giver, 8)
        lane = 4 * column + row // 2 if "trans" in modifiers else 4 * row + column // 2
        return _Form(space, 2, register, lane, 8 * registers > LANE)
    return None


class _SteppingWarp(Warp):
    """A warp that runs one instruction at a time, and knows when an access is a plain load."""

    batching = False
    _loading: tuple[Step, _Form] | None = None

    def access(self) -> Access:
        access = super().access()
        if not self._loading:
            return access
        step, form = self._loading
        assert step.address
        lanes = self._enabled(step) if form.addressing is None else form.addressing
        targets = spaces.resolve(self, form.space, step.address(self.registers), lanes)
        return self._begin_load(access, step, form, targets)

    def _begin_load(
        self, access: Access, step: Step, form: _Form, targets: list[spaces.Target]
    ) -> Access:
        """Is called before each load reads memory, and returns the access to read it with."""
        return access

    def _execute(self, step: Step) -> Wait | None:
        form = _form_of(self._instruction.opcode, len(step.writes))
        self._loading = (step, form) if form else None
        try:
            return super()._execute(step)
        finally:
            self._loading = None

    @property
    def _instruction(self) -> Instruction:
        return self.program.module.instructions[self._pc]

    def _enabled(self, step: Step) -> Lanes:
        return step.guard(self.registers) & self._active if step.guard else self._active


class _Load(NamedTuple):
    """One load by one warp, in the second run."""

    form: _Form
    values: list[_Value]  # One for each target register.
    lanes: int  # Those that it writes.
    # For each memory that it reads, by name, the offsets and the lanes that gave them.
    places: dict[str, tuple[np.ndarray, np.ndarray | slice]]

    @property
    def is_all_used(self) -> bool:
        return not any(self.lanes & ~value.used for value in self.values)

    def receivers(self, read: Read) -> Iterator[tuple[_Value, int]]:
        """Yields each value that holds the byte of a conflict, and the lanes in which it does."""
        if read.place is None:
            yield from ((value, self.lanes) for value in self.values)
            return
        name, offset = read.place
        offsets, givers = self.places[name]
        starts = _piece_offsets(self.form, offsets)
        hit = (starts <= offset) & (offset < starts + self.form.size)
        registers, lanes = self.form.register[givers][hit], self.form.lane[givers][hit]
        for register in set(registers.tolist()):
            yield self.values[register], _bits(np.isin(LANE, lanes[registers == register]))


class _AllConfirmed(Exception):
    """Ends the second run early, since every warning of the first has proved true."""


class _Tracker(Waivers):
    """The second run's gate for hazards, which holds a load's conflict until its value is used."""

    def __init__(self, waivers: Waivers, doubted: set[tuple[str, str]] | None) -> None:
        """`doubted` has the first run's warnings about loads. It is None if that run failed."""
        super().__init__(waivers.checks)
        self.found, self._doubted = waivers.found, doubted
        self.loads: dict[_Key, _Load] = {}  # A load that is not here counts as used.
        self.running: set[_TrackingWarp] = set()

    def report(self, check: str, hazard: Hazard) -> None:
        read = hazard.read if _is_in_doubt(hazard) else None
        if not read or not (load := self.loads.get((read.serial, read.epoch))):
            self._confirm(check, hazard)
            return
        for value, lanes in load.receivers(read):
            if value.used & lanes:
                self._confirm(check, hazard)
            else:
                confirm = functools.partial(self._confirm, check, hazard)
                value.watchers = [*value.watchers, (lanes, confirm)]

    def partly_unused(self) -> dict[_Key, list[int]]:
        """Returns the used lanes of each register, for the loads that were not used whole."""
        for load in self.loads.values():
            for value in load.values:
                value.watchers = ()
        for warp in self.running:  # A sample stopped them, so they might yet use any register.
            for value in warp.values.values():
                value.use(_EVERY_LANE)
        return {
            key: [value.used for value in load.values]
            for key, load in self.loads.items()
            if not load.is_all_used
        }

    def _confirm(self, check: str, hazard: Hazard) -> None:
        super().report(check, hazard)
        if self._doubted and self._doubted <= self.found.keys():
            raise _AllConfirmed


class _TrackingWarp(_SteppingWarp):
    """A warp of the second run, which records what each register was computed from."""

    def __init__(self, tracker: _Tracker, block: "Block", index: int) -> None:
        super().__init__(block, index)
        self.values: dict[int, _Value] = {}  # By slot, for those that depend on the data.
        self._tracker = tracker
        self._keys: list[_Key] = []  # Of its loads.
        self._loaded: list[_Value] = []  # What the current instruction has loaded, if it can race.
        tracker.running.add(self)

    def take_turn(self) -> None:
        super().take_turn()
        if not self.wait:
            self._tracker.running.remove(self)
            for key in self._keys:
                if self._tracker.loads[key].is_all_used:
                    del self._tracker.loads[key]

    def _begin_load(
        self, access: Access, step: Step, form: _Form, targets: list[spaces.Target]
    ) -> Access:
        if any(memory.writable or memory.guard for memory, _, _ in targets):
            self._loaded = [_Value() for _ in step.writes]
            self._keys.append(key := (access.agent.serial, access.epoch))
            places = {memory.name: (offsets, lanes) for memory, offsets, lanes in targets}
            lanes = _bits(self._enabled(step))
            self._tracker.loads[key] = _Load(form, self._loaded, lanes, places)
        return access

    def _execute(self, step: Step) -> Wait | None:
        instruction, enabled = self._instruction, _bits(self._enabled(step))
        operands, guard = step.reads, None
        if step.guard:
            operands, guard = step.reads[:-1], self.values.get(step.reads[-1])
        # Where the data decides the guard, other data could have decided it the other way.
        undecided = guard.varies & _bits(self._active) if guard else 0
        lanes = enabled | undecided
        sources = self._sources(instruction, step, operands, lanes)
        if sources is None:
            self._use_operands(instruction, step, operands, lanes)
            if guard:
                guard.use(undecided)
            self._use_on_paths_not_taken(operands, enabled, undecided)
            result = None if instruction.opcode.startswith(_NOT_DATA) else _UNTRACKED
        else:
            result = _computed([*sources, _Source(guard, undecided)] if guard else sources)

        self._loaded = []
        wait = super()._execute(step)
        results: Sequence[_Value | None] = [result] * len(step.writes)
        for slot, value in zip(step.writes, self._loaded or results, strict=True):
            self._assign(slot, value, lanes, kept=_EVERY_LANE & (undecided | ~enabled))
        return wait

    def _use_on_paths_not_taken(
        self, operands: Sequence[int], enabled: int, undecided: int
    ) -> None:
        """At a branch that the data decides, uses whatever its other paths would have read."""
        jumps, after = paths.jumps(self._instruction), self._pc + 1
        if jumps is None:
            return
        ways = [((after,), jumps, undecided & enabled), (jumps, (after,), undecided & ~enabled)]
        if operands and (index := self.values.get(operands[0])):  # That of a `brx`.
            ways.append((jumps, (), index.varies & enabled))
        for starts, ends, lanes in ways:
            if lanes:
                for slot in paths.read_between(self.program, starts, ends) & self.values.keys():
                    self.values[slot].use(lanes)

    def _sources(
        self, instruction: Instruction, step: Step, operands: Sequence[int], lanes: int
    ) -> list[_Source] | None:
        """Returns what an instruction's results depend on, or None if it does more than compute."""
        name = instruction.opcode.partition(".")[0]
        feeds: list[_Feed]
        if name in _ACROSS_LANES:
            feeds = [(slot, lanes, _any_lane) for slot in operands]
        elif name == "shfl":
            feeds = self._shuffled(instruction, operands, lanes)
        elif isinstance(step.action, Compute):
            chosen = self._chosen_lanes(instruction, operands)
            feeds = [(slot, lanes & chosen.get(slot, lanes), None) for slot in operands]
        else:
            return None
        values = self.values
        return [_Source(values[slot], fed, route) for slot, fed, route in feeds if slot in values]

    def _shuffled(
        self, instruction: Instruction, operands: Sequence[int], lanes: int
    ) -> list[_Feed]:
        value, *controls = operands
        route: Callable[[int], int] = _any_lane
        if value in self.values and not any(slot in self.values for slot in controls):
            mode = next(x for x in ("up", "down", "bfly", "idx") if f".{x}" in instruction.opcode)
            b, c = (self.registers[slot].astype(np.int32) for slot in controls[:2])
            givers, _ = lane_rules.shuffle_sources(mode, b, c, np.arange(WARP))
            route = functools.partial(_givers_of, givers.tolist())
        return [(value, lanes, route), *((slot, lanes, None) for slot in controls)]

    def _chosen_lanes(self, instruction: Instruction, operands: Sequence[int]) -> dict[int, int]:
        """Returns the only lanes in which some operands matter, where a predicate decides that."""
        opcode = instruction.opcode
        if not opcode.startswith(("selp", "and.pred", "or.pred")):
            return {}
        a, b = operands[:2]
        if a == b or any("!" in operand for operand in instruction.operands):
            return {}
        if opcode.startswith("selp"):
            return {a: self._may_be(True, operands[2]), b: self._may_be(False, operands[2])}
        neutral = opcode == "and.pred"
        return {a: self._may_be(neutral, b), b: self._may_be(neutral, a)}

    def _may_be(self, truth: bool, predicate: int) -> int:
        """Returns the lanes in which a predicate has this truth, or could have with other data."""
        value = self.values.get(predicate)
        return _bits(self.registers[predicate] == truth) | (value.varies if value else 0)

    def _use_operands(
        self, instruction: Instruction, step: Step, operands: Sequence[int], lanes: int
    ) -> None:
        if instruction.opcode.startswith("wgmma"):
            operands = *operands, *step.writes  # It also reads its accumulator.
        if lanes and getattr(step.action, "converged", False):
            lanes = _EVERY_LANE
        for slot in operands:
            if slot in self.values:
                self.values[slot].use(lanes)

    def _assign(self, slot: int, value: _Value | None, written: int, kept: int) -> None:
        """Records a write to some lanes of a register, whose `kept` lanes may stay as they are."""
        old = self.values.pop(slot, None)
        if kept:
            value = _computed([_Source(x, fed) for x, fed in ((value, written), (old, kept)) if x])
        if value:
            self.values[slot] = value


class _SkippingWarp(_SteppingWarp):
    """A warp of the third run, whose loads are checked only in the pieces that get used."""

    def __init__(self, partly_unused: dict[_Key, list[int]], block: "Block", index: int) -> None:
        super().__init__(block, index)
        self._partly_unused = partly_unused

    def _begin_load(
        self, access: Access, step: Step, form: _Form, targets: list[spaces.Target]
    ) -> Access:
        if (used := self._partly_unused.get((access.agent.serial, access.epoch))) is None:
            return access
        opcode = self.program.module.instructions[self._pc - 1].opcode
        atomic = any(order in opcode for order in (".relaxed", ".acquire", ".volatile"))
        for memory, offsets, givers in targets:
            wanted = (np.take(used, form.register[givers]) >> form.lane[givers]) & 1 == 1
            if wanted.any():
                memory.load(_piece_offsets(form, offsets)[wanted], form.size, access, atomic)
        return access._replace(checked=False)


def _piece_offsets(form: _Form, offsets: np.ndarray) -> np.ndarray:
    return offsets[:, None] + form.size * np.arange(form.lane.shape[1])


def _bits(lanes: Lanes) -> int:
    if lanes is ALL:
        return _EVERY_LANE
    return int.from_bytes(np.packbits(lanes, bitorder="little").tobytes(), "little")


def _any_lane(lanes: int) -> int:
    return _EVERY_LANE


def _givers_of(givers: list[int], lanes: int) -> int:
    """Returns the lanes that a shuffle's `lanes` take their values from."""
    return sum({1 << giver for lane, giver in enumerate(givers) if lanes >> lane & 1})
