"""Records, for a few clusters, the list of events that each group of warps goes through."""

import collections
import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from pallas_bench.emulator.launch import WARP
from pallas_bench.simulator import accesses
from pallas_bench.simulator.bursts import Burst, Placed, Stretch
from pallas_bench.simulator.constants import SCHEDULERS
from pallas_bench.simulator.events import Event, Issuer, Rule
from pallas_bench.simulator.flow import Flow, Register
from pallas_bench.simulator.walk import Action, Kernel, Mask, Registers, Walk


class Step(NamedTuple):
    """An event, and the place where a warp's time goes while it is there."""

    name: str
    arguments: tuple[Any, ...]
    source: int | Burst  # The PTX instruction of an event, or a burst of plain instructions.


@dataclasses.dataclass(eq=False)
class Group:
    """Warps of one warpgroup that take the same path. The replay moves them as one.

    Attributes:
      warps: Their numbers in their block.
      path: The basic blocks that they run, each with the index of its first step.
      quota: The most basic blocks to record.
      leads: Whether the replay measures the cluster's progress by these warps.
      cut_short: Whether they had more to run.
    """

    rank: int
    warps: list[int]
    quota: float = math.inf
    leads: bool = False
    steps: list[Step] = dataclasses.field(default_factory=list)
    path: list[tuple[int, int]] = dataclasses.field(default_factory=list)
    visits: collections.Counter[int] = dataclasses.field(default_factory=collections.Counter)
    cut_short: bool = False


@dataclasses.dataclass
class Trace:
    """What the walk found out about the accesses, by their PTX instructions.

    Attributes:
      bulk_bytes: For each bulk copy, the global bytes that it moves when one warp reaches it.
    """

    patterns: dict[int, accesses.Pattern]
    bulk_bytes: dict[int, float]


def split_into_groups(kernel: Kernel, counts: np.ndarray) -> list[Group]:
    """Groups a cluster's warps by their `counts` in the census."""
    alike = collections.defaultdict(list)
    for number, row in enumerate(counts):
        rank, warp = divmod(number, kernel.launch.warps)
        alike[rank, warp // SCHEDULERS, row.tobytes()].append(warp)
    return [Group(rank, warps) for (rank, _, _), warps in alike.items()]


def record(
    kernel: Kernel,
    numbers: np.ndarray,
    clusters: list[list[Group]],
    rules: Mapping[int, Rule],
    placed: Placed,
) -> Trace:
    """Fills in the groups of the clusters that have these numbers."""
    flow = kernel.flow
    patterns = {i: x for i in flow.block_of if (x := accesses.pattern_of(flow.instructions[i]))}
    needed, wanted = _registers_of(flow, rules), set()
    for index in patterns:
        access = flow.instructions[index]
        operands = *accesses.address_operands(access), *accesses.bytes_read_operand(access)
        wanted |= flow.registers(index, [access.guard, *operands])
    flow.require_known(for_events := flow.slice(needed), "its barriers or copies")
    walk = Walk(kernel, numbers, flow.control | for_events, flow.slice(wanted))
    recorder = _Recorder(walk, clusters)
    actions: dict[int, list[Action]] = collections.defaultdict(list)
    for index, stretches in placed.before.items():
        actions[index] += map(recorder.stretch, stretches)
    for index, rule in rules.items():
        actions[index].append(recorder.event(index, rule))
    for index, pattern in patterns.items():
        actions[index].append(accesses.watcher(walk, index, pattern))
    for index, stretches in placed.after.items():
        actions[index] += map(recorder.stretch, stretches)
    walk.run(recorder.enter, actions)
    copies = {i: rule for i, rule in rules.items() if "UTMALDG" in rule.sass}
    unreached = {i: x for i, x in copies.items() if not recorder.warp_visits[flow.block_of[i]]}
    if not (unreached and any(group.cut_short for group in recorder.groups)):
        return Trace(patterns, recorder.bytes_per_visit())
    late = _bytes_of_late_copies(kernel, numbers[0], clusters[0], unreached)
    return Trace(patterns, recorder.bytes_per_visit() | late)


def _bytes_of_late_copies(
    kernel: Kernel, number: int, groups: Sequence[Group], copies: Mapping[int, Rule]
) -> dict[int, float]:
    """Walks one cluster to its end, for the bulk copies that come after the trace was cut."""
    flow = kernel.flow
    walk = Walk(kernel, [number], flow.control | flow.slice(_registers_of(flow, copies)))
    recorder = _Recorder(walk, [[Group(group.rank, group.warps) for group in groups]])
    walk.run(recorder.enter, {i: [recorder.event(i, rule)] for i, rule in copies.items()})
    return recorder.bytes_per_visit()


def _registers_of(flow: Flow, rules: Mapping[int, Rule]) -> set[Register]:
    """Returns the registers that these events read."""
    each = (flow.registers(i, [flow.instructions[i].guard, *x.operands]) for i, x in rules.items())
    return set().union(*each)


class _Recorder:
    """The actions that add steps to the groups which a walk is running."""

    def __init__(self, walk: Walk, clusters: list[list[Group]]) -> None:
        self.walk, self.groups = walk, [group for cluster in clusters for group in cluster]
        kernel, of_warp, number = walk.kernel, np.zeros(walk.warps, np.int64), 0
        for nth, cluster in enumerate(clusters):
            for group in cluster:
                first = nth * kernel.cluster_warps + group.rank * kernel.launch.warps
                of_warp[first + np.array(group.warps)] = number
                number += 1
        self.group_of_lane = np.repeat(of_warp, WARP)
        self.block = 0
        self.running: list[Group] = []
        self._running_lanes: Mask | None = None
        self.warp_visits: collections.Counter[int] = collections.Counter()
        self.bulk_bytes: collections.Counter[int] = collections.Counter()

    def bytes_per_visit(self) -> dict[int, float]:
        block_of = self.walk.flow.block_of
        return {i: total / self.warp_visits[block_of[i]] for i, total in self.bulk_bytes.items()}

    def enter(self, block: int, registers: Registers) -> None:
        if registers.active is not self._running_lanes:
            numbers = np.flatnonzero(np.bincount(self.group_of_lane[registers.active])).tolist()
            self.running = [self.groups[number] for number in numbers]
        if full := [group for group in self.running if len(group.path) >= group.quota]:
            for group in full:
                group.cut_short = True
                registers.active = registers.active & (
                    self.group_of_lane != self.groups.index(group)
                )
            self.running = [group for group in self.running if not group.cut_short]
        self.block, self._running_lanes = block, registers.active
        for group in self.running:
            group.path.append((block, len(group.steps)))
            group.visits[block] += 1
            self.warp_visits[block] += len(group.warps)

    def stretch(self, stretch: Stretch) -> Action:
        steps = []
        for burst in stretch.bursts:
            if burst.waits:
                steps.append(Step("wait_for_loads", (burst.waits,), burst))
            steps.append(Step("burst", (burst,), burst))

        def add(registers: Registers) -> None:
            for group in self.running:
                if (group.visits[self.block] - 1) % stretch.period == stretch.phase:
                    group.steps += steps

        return add

    def event(self, index: int, rule: Rule) -> Action:
        is_guarded, enabled = self.walk.flow.instructions[index].guard, self.walk.enabled(index)
        readers = [self.walk.reader(index, operand) for operand in rule.operands]
        known: dict[tuple[int, ...], tuple[list[Step], int]] = {}

        def steps_for(key: tuple[int, ...]) -> tuple[list[Step], int]:
            threads, rank, *values = key
            events: list[Event] = rule.events(Issuer(threads, rank), *values)
            moved = sum(x[1] for x in events if x[0] in ("bulk_load", "bulk_store"))
            return [Step(x[0], x[1:], index) for x in events], moved

        def add(registers: Registers) -> None:
            if readers or is_guarded:
                issues = self._issues(enabled(registers), [read(registers) for read in readers])
            else:
                issues = [(group, (WARP * len(group.warps), group.rank)) for group in self.running]
            for group, key in issues:
                steps, moved = known.get(key) or known.setdefault(key, steps_for(key))
                group.steps += steps
                if moved:
                    self.bulk_bytes[index] += moved

        return add

    def _issues(
        self, enabled: Mask, operands: Sequence[np.ndarray]
    ) -> list[tuple[Group, tuple[int, ...]]]:
        """Counts the threads of each group that have the same operands."""
        lanes = np.flatnonzero(enabled)
        columns = np.array([x[lanes] for x in (self.group_of_lane, *operands)], np.int64)
        starts = [
            0,
            *(np.flatnonzero((columns[:, 1:] != columns[:, :-1]).any(axis=0)) + 1).tolist(),
        ]
        threads: dict[tuple[int, ...], int] = collections.defaultdict(int)
        if lanes.size:
            rows = map(tuple, columns[:, starts].T.tolist())
            for row, start, stop in zip(rows, starts, [*starts[1:], lanes.size], strict=True):
                threads[row] += stop - start
        return [
            (self.groups[number], (count, self.groups[number].rank, *values))
            for (number, *values), count in threads.items()
        ]
