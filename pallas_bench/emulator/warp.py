"""A warp: 32 lanes that step through a program together, apart from where they branch."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from pallas_bench.emulator.hazards import Hazard
from pallas_bench.emulator.launch import WARP
from pallas_bench.emulator.memory import POISON, Memory
from pallas_bench.emulator.ordering import ORDERED, Access, Clock
from pallas_bench.emulator.program import Compute, Lanes, Registers, Step, Wait

if TYPE_CHECKING:
    from pallas_bench.emulator.cluster import Block, Cluster
    from pallas_bench.emulator.grid import Grid

LANE = np.arange(WARP, dtype=np.uint32)
ALL: Lanes = np.ones(WARP, bool)  # Compared by identity, as the common case.
_NONE: Lanes = np.zeros(WARP, bool)
READY = Wait(lambda: True, lambda: "its turn")


class Parts(dict[Any, Any]):
    """The state that families of instructions keep on a warp, a block or a cluster.

    `parts[Kind]` is `Kind(owner)`, made when it is first asked for. A new generation's instructions
    therefore bring their own state, and add no field to those classes.
    """

    def __init__(self, owner: object) -> None:
        self._owner = owner

    def __missing__(self, kind: Callable[[Any], Any]) -> Any:
        self[kind] = kind(self._owner)
        return self[kind]

    if TYPE_CHECKING:

        def __getitem__[T](self, kind: Callable[[Any], T]) -> T: ...


class _Stalled(NamedTuple):
    """Some lanes of a warp that wait while its other lanes run."""

    pc: int
    lanes: Lanes
    wait: Wait
    spinning: bool


class Warp:
    """One warp's registers, clock and place in the program.

    When lanes diverge, each group waits in `_parked` under its program counter, and the group with
    the lowest one runs first. If that group has to wait, so does the warp, until `run_other_lanes`.
    """

    block: "Block"
    cluster: "Cluster"
    grid: "Grid"
    batching = True  # If false, every instruction goes through `_execute`.

    def __init__(self, block: "Block", index: int) -> None:
        self.block, self.index, self.cluster = block, index, block.cluster
        self.grid = block.cluster.grid
        self.program = self.grid.program
        self.agent = self.cluster.new_agent(f"warp {index} of {block.name}")
        self.agent.is_warp = True
        self.clock = self.cluster.new_clock()
        # A relaxed atomic publishes what came before the last fence, and the next fence acquires
        # what it has seen.
        self.fenced, self.observed = self.cluster.new_clock(), self.cluster.new_clock()
        self.registers: Registers = list(self.program.registers)
        self.site = self.program.steps[0].site
        self.wait: Wait | None = READY  # None once it has exited.
        self.spinning = False  # Whether that wait is one that another cluster could end.
        self.parts = Parts(self)
        self.local = Memory("local memory", np.full(WARP * self.grid.local_bytes, POISON, np.uint8))
        self._pc = 0
        self._active = _lanes(index * WARP + LANE < math.prod(self.grid.launch.block))
        self._parked: dict[int, Lanes] = {}
        self._stalled: list[_Stalled] = []
        self._polls: dict[int, tuple[int, list[Any]]] = {}

    def access(self) -> Access:
        """Numbers an ordinary memory access that this warp is about to make."""
        self.grid.accesses += 1
        access = self.agent.begin(self.site, self.clock, asynchronous=False)
        self.clock.local[ORDERED, self.agent.index] = access.epoch
        return access

    def count(self, name: str, amount: int = 1) -> None:
        self.grid.tally.add(self.site, name, amount)

    def release(self, relaxed: bool) -> Clock:
        """Returns the clock that a release by this warp publishes."""
        return self.fenced if relaxed else self.clock

    def acquire(self, clock: Clock, relaxed: bool = False) -> None:
        """Orders this warp after a published clock. If `relaxed`, that waits for its next fence."""
        (self.observed if relaxed else self.clock).join(clock)

    def take_turn(self) -> None:
        """Runs until the next wait, or the end."""
        try:
            self._end_wait()
            grid, steps = self.grid, self.program.steps
            while not self.wait and (self._active is not _NONE or self._parked or self._stalled):
                if grid.instructions > grid.stop_after:  # A loop may never wait.
                    self.wait = READY
                    break
                if self._parked or self._stalled:
                    self.wait = self._choose_lanes()
                elif self.batching and self._active is ALL and steps[self._pc].form:
                    self._run_straight()
                    continue
                self.wait = wait = self.wait or self._execute(steps[self._pc])
                if wait and wait is not READY and not self.cluster.reshuffles and wait.ready():
                    self._end_wait()
        except Hazard as hazard:
            hazard.site = hazard.site or self.site
            raise

    def run_other_lanes(self) -> bool:
        """Sets aside the lanes that wait, if others can run, and returns whether it did.

        Lanes are scheduled independently, so some may wait for what the others will do.

        ISA: 3.2 "Independent Thread Scheduling".
        """
        assert self.wait
        if not (self._free_groups() or any(group.wait.ready() for group in self._stalled)):
            return False
        self._stalled.append(_Stalled(self._pc, self._active, self.wait, self.spinning))
        self._active, self.wait = _NONE, READY
        return True

    def perform(self, step: Step) -> Wait | None:
        """Runs a step on the active lanes that its guard enables."""
        lanes, registers, action = self._active, self.registers, step.action
        if step.guard:
            enabled = step.guard(registers)
            enabled = _lanes(enabled if lanes is ALL else enabled & lanes)
            if enabled is _NONE:
                return None
            if lanes is ALL or enabled.tobytes() != lanes.tobytes():
                lanes = enabled
        before = () if lanes is ALL else [(slot, registers[slot]) for slot in step.writes]
        wait = action.run(registers) if isinstance(action, Compute) else action.run(self, lanes)
        for slot, old in before:
            registers[slot] = np.where(lanes, registers[slot], old)
        return wait

    def branch(self, target: int, lanes: Lanes) -> None:
        if lanes is self._active:
            self._pc = target
        else:
            self._park(target, lanes)
            self._active = _lanes(self._active & ~lanes)

    def exit(self, lanes: Lanes) -> None:
        self._active = _lanes(self._active & ~lanes)

    def poll(self) -> Wait:
        """Ends the turn after a load that a loop may spin on.

        The warp blocks if neither memory nor its registers have changed since it last ran that
        load.
        """
        changes, (earlier_changes, earlier) = self.grid.changes, self._polls.get(self._pc, (-1, []))
        assert isinstance(self.registers, list)  # Only a batch's are not, and it never polls.
        self._polls[self._pc] = changes, list(self.registers)
        if changes != earlier_changes or not all(map(_same, earlier, self.registers)):
            return READY
        self.spinning = True
        return Wait(lambda: self.grid.changes != changes, lambda: "a value that nothing changes")

    def _end_wait(self) -> None:
        assert self.wait
        then, self.wait, self.spinning = self.wait.then, None, False
        if then:
            then()

    def _run_straight(self) -> None:
        """Runs up to the next step that may branch or wait, with like steps in batches."""
        stretch, registers = self.grid.stretches[self._pc], self.registers
        for step in stretch.steps:
            self.site, action = step.site, step.action
            if isinstance(action, Compute):
                action.run(registers)
            elif step.guard:
                self.perform(step)
            else:
                action.run(self, ALL)
        self.grid.straight_run_starts[self._pc] += 1
        self._pc += stretch.length
        self.grid.instructions += stretch.length

    def _execute(self, step: Step) -> Wait | None:
        self.grid.single_steps[self._pc] += 1
        self._pc += 1
        self.grid.instructions += 1
        self.site = step.site
        return self.perform(step)

    def _park(self, pc: int, lanes: Lanes) -> None:
        self._parked[pc] = self._parked.get(pc, _NONE) | lanes

    def _waits_for_other_lanes(self, pc: int) -> bool:
        action = self.program.steps[pc].action
        if isinstance(action, Compute) or not action.converged:
            return False
        if not action.members:
            return True
        members = action.members(self.registers, self._parked[pc])
        elsewhere = [lanes for at, lanes in self._parked.items() if at != pc]
        elsewhere += [group.lanes for group in self._stalled]
        return any((lanes & members).any() for lanes in elsewhere)

    def _free_groups(self) -> list[int]:
        return [pc for pc in self._parked if not self._waits_for_other_lanes(pc)]

    def _choose_lanes(self) -> Wait | None:
        """Makes the next group of lanes active. Returns its wait, if it is one that has stalled."""
        if self._active is not _NONE:
            self._park(self._pc, self._active)
        free = self._free_groups()
        if self._stalled and not free:
            ready = (i for i, group in enumerate(self._stalled) if group.wait.ready())
            self._pc, self._active, wait, self.spinning = self._stalled.pop(next(ready, 0))
            self.site = self.program.steps[self._pc - 1].site
            return wait
        if not free and len(self._parked) > 1:
            sites = " and ".join(self.program.steps[pc].site for pc in self._parked)
            raise Hazard("deadlock", f"the lanes of {self.agent.name} wait apart, at {sites}")
        self._pc = min(free or self._parked)
        self._active = _lanes(self._parked.pop(self._pc))
        return None


def _lanes(mask: np.ndarray) -> Lanes:
    flags = mask.tobytes()  # Searching bytes is quicker than any call of NumPy's.
    return ALL if 0 not in flags else mask if 1 in flags else _NONE


def _same(a: np.ndarray, b: np.ndarray) -> bool:
    return a is b or np.array_equal(a, b)
