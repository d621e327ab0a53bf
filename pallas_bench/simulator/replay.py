"""Replays traced events on one SM, or on one cluster's SMs, against their pipes and barriers.

Every resource is a queue: work that asks for it starts when the work before it has ended. The SM
gets the share of the card's L2 and HBM bandwidth that it has of the launch's work.
"""

import collections
import dataclasses
import heapq
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from pallas_bench.emulator.addresses import RANK_BITS
from pallas_bench.emulator.launch import WARP
from pallas_bench.simulator.accesses import Pattern
from pallas_bench.simulator.bursts import Burst
from pallas_bench.simulator.constants import SCHEDULERS, SMEM_BYTES_PER_CYCLE, Constants
from pallas_bench.simulator.result import NotSimulated
from pallas_bench.simulator.trace import Group

# SMs do not all load at once, so one that has been idle may use the bandwidth that it has left
# unused in this many cycles. That is about the time in which their tiles drift apart.
BANDWIDTH_WINDOW = 4000


class Memory(NamedTuple):
    """The cycles that each byte costs the simulated SMs, and the latency of a load.

    L2 absorbs a burst of stores, so HBM's time for the stores is spread over the loaded bytes.
    """

    l2_cycles: float
    hbm_cycles: float
    latency: float


class _Cost(NamedTuple):
    """A burst's needs, for one warp."""

    cycles: float
    pipes: dict[str, float]
    l1_cycles: float
    loads: dict[int | None, float]  # Bytes, by scoreboard. A `cp.async` has none.
    stored: float


class _Queues:
    """Resources by name: when each is next free, and for how long it has worked."""

    def __init__(self) -> None:
        self.free: dict[str, float] = collections.defaultdict(float)
        self.worked: dict[str, float] = collections.defaultdict(float)

    def use(self, name: str, now: float, cycles: float) -> float:
        """Queues work, and returns when it ends."""
        free = self.free[name]
        self.free[name] = end = (free if free > now else now) + cycles
        self.worked[name] += cycles
        return end


@dataclasses.dataclass
class _MBarrier:
    expected: int
    pending: int
    phase: int = 0
    bytes: int = 0
    waiting: list["Warps"] = dataclasses.field(default_factory=list)


@dataclasses.dataclass
class _Meeting:
    """One use of a named barrier, or of the cluster's."""

    expected: int = 0  # Warps. Zero means all that are still running.
    arrived: int = 0
    over_at: float | None = None
    waiting: list["Warps"] = dataclasses.field(default_factory=list)


class Cluster:
    """A running cluster, which may be one block."""

    def __init__(self, replay: "Replay", groups: Sequence[Group], slot: int) -> None:
        self.slot, self.has_stored = slot, False
        self.end: float | None = None
        self.mbarriers: dict[int, _MBarrier] = {}
        self.meetings: dict[tuple[int, int] | None, _Meeting] = collections.defaultdict(_Meeting)
        self.running: collections.Counter[int] = collections.Counter()  # Warps, by rank.
        for group in groups:
            self.running[group.rank] += len(group.warps)
        self.gap = self.running[0] * replay.constants.warp_launch  # Until the next one starts.
        self.warps = [Warps(replay, self, group) for group in groups]


class Replay:
    """Runs clusters, `resident` at a time, until they end or a trace that was cut short does.

    Args:
      more_follow: Whether the launch has more clusters. The replay then stops when the SM is no
        longer full, since the last clusters would run faster than their like do in the launch.
    """

    def __init__(
        self,
        clusters: Sequence[Sequence[Group]],
        resident: int,
        more_follow: bool,
        patterns: Mapping[int, Pattern],
        memory: Memory,
        constants: Constants,
    ) -> None:
        self.constants, self.memory, self.patterns = constants, memory, patterns
        ranks = 1 + max(group.rank for group in clusters[0])
        self.sms = [_Queues() for _ in range(ranks)]
        self.schedulers = [[_Queues() for _ in range(SCHEDULERS)] for _ in range(ranks)]
        self.card = _Queues()
        self.now, self.stopped, self.cut_short = 0.0, False, False
        self.started: list[Cluster] = []
        self.causes: dict[Any, str] = {}  # What each wait on an mbarrier has waited for.
        self.agenda: list[tuple[float, int, Callable[..., None], tuple[Any, ...]]] = []
        self._order = itertools.count()
        self._unstarted: Iterator[Sequence[Group]] = iter(clusters)
        self._more_follow = more_follow
        self.costs: dict[Burst, _Cost] = {}
        for slot in range(min(resident, len(clusters))):
            self.start_next(slot, 0.0)
        while self.agenda and not self.stopped:
            self.now, _, action, arguments = heapq.heappop(self.agenda)
            action(self.now, *arguments)
        if not self.stopped and any(cluster.end is None for cluster in self.started):
            # A lead may be left waiting for warps whose trace was cut, but only near its own end.
            near_the_end = (2 * len(x.times) > len(x.group.steps) for x in self.leads)
            if not (self.cut_short and any(near_the_end)):
                raise NotSimulated("its warps wait for each other, and the replay cannot go on")
            self.stopped = True

    @property
    def leads(self) -> list["Warps"]:
        return [x for cluster in self.started for x in cluster.warps if x.group.leads]

    def at(self, time: float, action: Callable[..., None], *arguments: Any) -> None:
        heapq.heappush(self.agenda, (time, next(self._order), action, arguments))

    def start_next(self, slot: int, time: float) -> None:
        if (groups := next(self._unstarted, None)) is None:
            self.stopped = self._more_follow
            return
        self.started.append(cluster := Cluster(self, groups, slot))
        for warps in cluster.warps:
            self.at(time, warps.run)

    def load(self, now: float, moved: float, ranks: Sequence[int]) -> float:
        """Returns when bytes from global memory have reached these SMs."""
        memory, since = self.memory, now - BANDWIDTH_WINDOW
        port_cycles = moved / self.constants.load_bytes_per_cycle
        return memory.latency + max(
            self.card.use("L2", since, moved * memory.l2_cycles),
            self.card.use("HBM", since, moved * memory.hbm_cycles),
            *(self.sms[rank].use("loads", now, port_cycles) for rank in ranks),
        )

    def store(self, now: float, moved: float, warps: "Warps") -> float:
        """Returns when bytes for global memory have left an SM."""
        self.card.use("L2", now - BANDWIDTH_WINDOW, moved * self.memory.l2_cycles)
        warps.cluster.has_stored = True
        return warps.sm.use("stores", now, moved / self.constants.store_bytes_per_cycle)

    def cost(self, burst: Burst) -> _Cost:
        l1_cycles, stored = 0.0, burst.spilled
        loads: dict[int | None, float] = collections.defaultdict(float)
        for access in burst.accesses:
            passes, moved = max(1, access.size / SMEM_BYTES_PER_CYCLE), float(access.size)
            if access.source is not None and (pattern := self.patterns.get(access.source)):
                passes = (
                    passes * pattern.active_share + pattern.conflicts + pattern.wasted_sectors / 4
                )
                moved *= pattern.l2_bytes / (WARP * pattern.size)
            l1_cycles += passes
            if access.kind == "store":
                stored += moved
            elif access.kind != "shared" and moved:
                scoreboard = None if access.kind == "copy" else access.scoreboard
                loads[scoreboard] += moved
        slip = burst.sites.total() * (self.constants.issue_cycles - 1)
        pipes = {**burst.pipes, "issue": burst.pipes["issue"] + slip}
        cycles = max(burst.cycles, burst.stalls + slip)
        self.costs[burst] = cost = _Cost(cycles, pipes, l1_cycles, loads, stored)
        return cost


class Warps:
    """A group of warps as it runs. Each method from `burst` on is an event of its trace.

    An event takes the time, and returns when the warps go on, or None if another must wake them.

    Attributes:
      times: When each of its steps began, and then when it ended.
    """

    def __init__(self, replay: Replay, cluster: Cluster, group: Group) -> None:
        self.replay, self.cluster, self.group = replay, cluster, group
        self.constants, self.count, self.rank = replay.constants, len(group.warps), group.rank
        self.sm = replay.sms[group.rank]
        # Each warp of a group has its own scheduler, and the last one's stands for them all.
        # Blocks of fewer than four warps take the schedulers in turn.
        number = cluster.slot * min(SCHEDULERS, cluster.running[group.rank]) + group.warps[-1]
        self.scheduler = replay.schedulers[group.rank][number % SCHEDULERS]
        self.times: list[float] = []
        self.loaded: dict[int | None, float] = collections.defaultdict(float)  # By scoreboard.
        # For "mma", "copies" and "stores": when the latest one ends, and when each group does.
        self.latest: dict[str, float] = collections.defaultdict(float)
        self.committed: dict[str, list[float]] = collections.defaultdict(list)
        self.mma_ends = collections.deque([0.0], maxlen=self.constants.mma_queue + 1)
        self.joined = _Meeting()

    def run(self, now: float) -> None:
        steps, times, agenda = self.group.steps, self.times, self.replay.agenda
        while (position := len(times)) < len(steps):
            times.append(now)
            name, arguments, _ = steps[position]
            if (end := getattr(self, name)(now, *arguments)) is None:
                return
            now = end
            if agenda and agenda[0][0] < now:
                self.replay.at(now, self.run)
                return
        times.append(now)
        self._exit(now)

    def _exit(self, now: float) -> None:
        cluster, replay = self.cluster, self.replay
        replay.now = max(replay.now, now)
        if self.group.cut_short:
            replay.stopped |= self.group.leads
            replay.cut_short = True
            return
        cluster.running[self.rank] -= self.count
        for key in list(cluster.meetings):
            self._check_meeting(now, key)
        if not cluster.running.total():
            cluster.end = now + self.constants.drain_cycles * cluster.has_stored
            replay.start_next(cluster.slot, cluster.end + cluster.gap)

    def burst(self, now: float, burst: Burst) -> float:
        replay, scheduler = self.replay, self.scheduler
        duration, pipes, l1_cycles, loads, stored = replay.costs.get(burst) or replay.cost(burst)
        end = now + duration
        for pipe, cycles in pipes.items():
            end = max(end, scheduler.use(pipe, now, cycles))
        if l1_cycles:
            # Threads' accesses are not held up by the queued MMAs, but they do hold those up.
            self.sm.use("shared memory", now, l1_cycles * self.count)
            end = max(end, self.sm.use("L1", now, l1_cycles * self.count))
        for scoreboard, moved in loads.items():
            done = max(end, replay.load(now, moved * self.count, [self.rank]))
            self.loaded[scoreboard] = done
            if scoreboard is None:
                self.latest["copies"] = done
        if stored:  # Stores hold a warp up only when the queue to L2 is full.
            end = max(end, replay.store(now, stored * self.count, self) - self.constants.l2_latency)
        return end

    def wait_for_loads(self, now: float, scoreboards: Sequence[int]) -> float:
        return max(now, *(self.loaded[scoreboard] for scoreboard in scoreboards))

    def mma(self, now: float, cycles: float, smem_cycles: float) -> float:
        scheduler = self.scheduler
        end = scheduler.use("tensor", now, cycles)
        scheduler.free["tensor"] = end = max(end, self.sm.use("shared memory", now, smem_cycles))
        self.mma_ends.append(end)
        self.latest["mma"] = end + self.constants.mma_latency
        return max(now, self.mma_ends[0]) if len(self.mma_ends) == self.mma_ends.maxlen else now

    def commit(self, now: float, kind: str) -> float:
        self.committed[kind].append(self.latest[kind])
        return now

    def wait_group(self, now: float, kind: str, pending: int) -> float:
        ends = self.committed[kind]
        return max(now, ends[-1 - pending]) if len(ends) > pending else now

    def bulk_load(
        self, now: float, moved: int, size: int, signals: Sequence[tuple[int, int]]
    ) -> float:
        done = self.replay.load(now, moved, [rank for rank, _ in signals])
        for rank, barrier in signals:
            self.replay.sms[rank].use("shared memory", now, size / SMEM_BYTES_PER_CYCLE)
            self.replay.at(done, self._signal, barrier, 0, -size, "loads")
        return now + self.constants.tma_issue_cycles

    def bulk_store(self, now: float, moved: int, size: int) -> float:
        self.sm.use("shared memory", now, size / SMEM_BYTES_PER_CYCLE)
        self.latest["stores"] = self.replay.store(now, moved, self) + self.constants.remote_latency
        return now + self.constants.tma_issue_cycles

    def remote_store(self, now: float, barrier: int, size: int) -> float:
        sent = self.sm.use("stores", now, size / self.constants.store_bytes_per_cycle)
        landed = sent + self.constants.remote_latency
        self.replay.at(landed, self._signal, barrier, 0, -size, "other warps")
        return now

    def init(self, now: float, barrier: int, count: int) -> float:
        self.cluster.mbarriers[barrier] = _MBarrier(count, count)
        return now

    def arrive(self, now: float, barrier: int, count: int, size: int) -> float:
        self.replay.at(
            now + self._latency_to(barrier), self._signal, barrier, count, size, "other warps"
        )
        return now

    def arrive_after(self, now: float, kind: str, barrier: int, count: int) -> float:
        time = max(now, self.latest[kind]) + self._latency_to(barrier)
        cause = "tensor cores" if kind == "mma" else "loads"
        self.replay.at(time, self._signal, barrier, count, 0, cause)
        return now

    def wait(self, now: float, barrier: int, parity: int) -> float | None:
        state = self._mbarrier(barrier)
        if (state.phase - parity) % 2:
            return now + self.constants.wait_cycles
        state.waiting.append(self)
        return None

    def barrier(self, now: float, name: int, expected: int, waits: bool) -> float | None:
        meeting = self.cluster.meetings[self.rank, name]
        meeting.expected, meeting.arrived = expected, meeting.arrived + self.count
        meeting.waiting += [self] * waits
        self._check_meeting(now, (self.rank, name))
        return None if waits else now

    def cluster_arrive(self, now: float) -> float:
        self.joined = self.cluster.meetings[None]
        self.joined.arrived += self.count
        self._check_meeting(now, None)
        return now

    def cluster_wait(self, now: float) -> float | None:
        if self.joined.over_at is not None:
            return max(now, self.joined.over_at)
        self.joined.waiting.append(self)
        return None

    def _check_meeting(self, now: float, key: tuple[int, int] | None) -> None:
        """Ends a meeting that is full. Its key is a rank and a name, or None for the cluster."""
        meeting, running = self.cluster.meetings[key], self.cluster.running
        if meeting.arrived >= (meeting.expected or (running[key[0]] if key else running.total())):
            del self.cluster.meetings[key]
            latency = self.constants.arrive_latency if key else self.constants.remote_latency
            meeting.over_at = now + latency
            for warps in meeting.waiting:
                self.replay.at(meeting.over_at, warps.run)

    def _latency_to(self, barrier: int) -> float:
        is_own = barrier >> RANK_BITS == self.rank
        return self.constants.arrive_latency if is_own else self.constants.remote_latency

    def _mbarrier(self, barrier: int) -> _MBarrier:
        if barrier not in self.cluster.mbarriers:
            raise NotSimulated("it uses an mbarrier that it has not initialised")
        return self.cluster.mbarriers[barrier]

    def _signal(self, now: float, barrier: int, count: int, size: int, cause: str) -> None:
        state = self._mbarrier(barrier)
        state.pending -= count
        state.bytes += size
        if state.pending > 0 or state.bytes:
            return
        state.phase, state.pending = state.phase + 1, state.pending + state.expected
        for warps in state.waiting:
            self.replay.causes[warps.group.steps[len(warps.times) - 1].source] = cause
            self.replay.at(now + self.constants.wait_cycles, warps.run)
        state.waiting.clear()
