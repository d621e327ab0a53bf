"""Says where a simulated launch's time goes."""

import collections
import functools
import itertools
from collections.abc import Mapping, Sequence

import numpy as np

from pallas_bench.emulator import counters
from pallas_bench.simulator.bursts import Burst, Placed
from pallas_bench.simulator.flow import Flow
from pallas_bench.simulator.replay import Replay
from pallas_bench.simulator.result import Role, Stall
from pallas_bench.simulator.trace import Group, Trace

BINDING_SHARE = 0.75  # A resource that is busy for less of the time is not what binds.
_RESOURCES = {
    "tensor cores": ("tensor",),
    "instructions": ("issue", "alu", "fma"),
    "special functions": ("special",),
    "shared memory": ("shared memory",),
    "an SM's link to L2": ("loads", "stores"),
}
_LIMITS = {
    "loads": "load latency",
    "stores": "stores",
    "its own instructions": "instructions",
    "other warps": "barriers",
}
_BARRIERS = ("bar.sync", "bar.red", "barrier.sync", "barrier.cluster.wait", "mbarrier.try_wait")


def busy_cycles(replay: Replay, replayed_share: float) -> dict[str, float]:
    """Returns the cycles that each of an SM's resources works in the whole launch."""
    queues = [*replay.sms, *itertools.chain(*replay.schedulers)]
    return {
        name: max(x.worked[part] for x in queues for part in parts) / replayed_share
        for name, parts in _RESOURCES.items()
    }


def limit(shares: Mapping[str, float], roles: Sequence[Role], launch_share: float) -> str:
    """Names a resource that is nearly always busy, or else what the first role waits for most."""
    if launch_share > 0.5:
        return "launches"
    # Shared memory is about as busy as the tensor cores that it feeds, so those win a near tie.
    busiest = max(shares, key=lambda name: shares[name] * (1.1 if name == "tensor cores" else 1))
    if shares[busiest] >= BINDING_SHARE or not roles:
        return busiest
    by_cause: dict[str, float] = collections.defaultdict(float)
    for stall in roles[0].stalls:
        by_cause[stall.cause] += stall.share
    # Warps that wait for tensor cores with time to spare are held up by something else first.
    by_cause.pop("tensor cores", None)
    # Two warpgroups that take turns wait for half of the time, and their own work is the cause.
    if by_cause["other warps"] < 0.6:
        del by_cause["other warps"]
    return _LIMITS[max(by_cause, key=by_cause.__getitem__)] if by_cause else busiest


def roles(replay: Replay, sites: Mapping[int, str], causes: Mapping[int, str]) -> list[Role]:
    """Adds up the time of a block's warps, by the job that they do. Those with MMAs come first."""
    spent: dict[str, dict[tuple[str, str], float]] = {}
    numbers = collections.defaultdict(set)
    job_of = functools.cache(_job)

    @functools.cache
    def cause_and_site(name: str, source: int | Burst) -> tuple[str, str]:
        if isinstance(source, Burst):
            return _cause_of(name, source), source.sites.most_common(1)[0][0]
        return replay.causes.get(source, causes[source]), sites[source]

    for warps in (x for cluster in replay.started for x in cluster.warps if x.rank == 0):
        job = job_of(group := warps.group)
        numbers[job].update(group.warps)
        own = spent.setdefault(job, collections.defaultdict(float))
        for step, cycles in zip(group.steps, np.diff(warps.times).tolist(), strict=False):
            own[cause_and_site(step.name, step.source)] += cycles * len(group.warps)
    totals = {job: sum(own.values()) for job, own in spent.items()}
    found = []
    for job in sorted(spent, key=lambda job: (job != "MMA", -totals[job])):
        if totals[job] > 0.02 * max(totals.values()):  # This leaves out warps that end at once.
            stalls = [Stall(*key, x / totals[job]) for key, x in spent[job].items() if x]
            stalls.sort(key=lambda stall: -stall.share)
            found.append(Role(f"{_warp_names(numbers[job])} ({job})", stalls))
    return found


def _cause_of(name: str, burst: Burst) -> str:
    if name == "wait_for_loads":
        return "loads"
    return (
        "tensor cores"
        if burst.pipes.get("tensor", 0) > burst.cycles / 2
        else "its own instructions"
    )


def _job(group: Group) -> str:
    names = {step.name for step in group.steps}
    bursts = {step.source for step in group.steps if isinstance(step.source, Burst)}
    if "mma" in names or any("tensor" in burst.pipes for burst in bursts):
        return "MMA"
    return "loads" if "bulk_load" in names else "no MMA"


def _warp_names(numbers: set[int]) -> str:
    """Writes {0, 1, 2, 5} as "warps 0-2, 5"."""
    runs = itertools.groupby(enumerate(sorted(numbers)), key=lambda pair: pair[1] - pair[0])
    ranges = [[number for _, number in run] for _, run in runs]
    names = (f"{x[0]}-{x[-1]}" if len(x) > 1 else str(x[0]) for x in ranges)
    return f"warp{'s' * (len(numbers) > 1)} {', '.join(names)}"


def counts(
    flow: Flow, placed: Placed, trace: Trace, totals: np.ndarray
) -> dict[str, dict[str, float]]:
    """Returns each source line's counters. `totals` says how often warps run each basic block."""
    tally = counters.Tally()
    for index, stretch in placed.all():
        for burst in stretch.bursts:
            for site, count in burst.sites.items():
                tally.add(
                    site, "instructions", count * totals[flow.block_of[index]] / stretch.period
                )
    for index, block in flow.block_of.items():
        instruction, runs = flow.instructions[index], totals[block]
        if pattern := trace.patterns.get(index):
            tally.add(instruction.site, "global_bytes", runs * pattern.useful_bytes)
            tally.add(instruction.site, "excess_sectors", runs * pattern.wasted_sectors)
            tally.add(instruction.site, "bank_conflicts", runs * pattern.conflicts)
        elif index in trace.bulk_bytes:
            tally.add(instruction.site, "global_bytes", runs * trace.bulk_bytes[index])
        elif instruction.opcode.startswith(_BARRIERS):
            tally.add(instruction.site, "barriers", runs)
    return {site: {k: float(v) for k, v in line.items()} for site, line in tally.by_site.items()}
