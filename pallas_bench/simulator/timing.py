"""Times a workload: it replays what was traced, and takes the rest to run at the same pace."""

import dataclasses

import numpy as np

from pallas_bench.simulator import explain
from pallas_bench.simulator.constants import Constants, flops_per_cycle
from pallas_bench.simulator.replay import Memory, Replay
from pallas_bench.simulator.workload import Workload

CUBLAS_TENSOR_SHARE = 0.95  # How busy its best large matmuls are taken to keep the tensor cores.


@dataclasses.dataclass(frozen=True)
class Timing:
    """A launch's time.

    Attributes:
      busiest: The share of the time after the launch that each resource works on the busiest SM.
      busy: The share of the whole time that each works, on average over the card.
    """

    seconds: float
    busiest: dict[str, float]
    busy: dict[str, float]
    replay: Replay


def time(workload: Workload, table: Constants) -> Timing:
    """Times a launch at the card's highest clock, and again if the power limit would lower it."""
    at_boost = _at_clock(workload, table, slowdown=1)
    slowdown = _slowdown(workload, table, at_boost.busy["tensor cores"])
    return _at_clock(workload, table, slowdown) if slowdown > 1.005 else at_boost


def _at_clock(workload: Workload, table: Constants, slowdown: float) -> Timing:
    """A slower clock leaves the memory as fast as it was, so that it delivers more in a cycle."""
    card, share, moved = workload.card, workload.share, workload.traffic
    hertz = card.boost_ghz * 1e9 / slowdown
    hbm_cycles = moved.hbm * hertz / (table.hbm_share * card.datasheet_gbps * 1e9)
    l2_cycles_per_byte = hertz / (card.l2_gbps * 1e9)
    memory = Memory(
        l2_cycles=l2_cycles_per_byte / share.of_launch,
        # A kernel that mostly stores cannot spread its traffic over its few loads.
        hbm_cycles=hbm_cycles / max(moved.loaded, moved.hbm / 2, 1) / share.of_launch,
        latency=table.load_latency if moved.hbm else table.l2_latency,
    )
    more_follow = len(workload.traced) < share.clusters
    patterns = workload.trace.patterns
    replay = Replay(workload.traced, workload.resident, more_follow, patterns, memory, table)
    # A sample is drawn by work, so it has too many of the long blocks to stand for the SM's list.
    every_cluster = len(share.members) == share.clusters == len(set(map(id, workload.traced)))
    is_whole = every_cluster and not replay.stopped
    cycles = replay.now if is_whole else _extrapolated(workload, replay, table)
    if workload.allocates_tmem:
        cycles = max(cycles, share.clusters * table.tmem_interval)

    on_card = {"HBM": hbm_cycles, "L2": (moved.loaded + moved.stored) * l2_cycles_per_byte}
    cycles = max(cycles, *on_card.values(), 1)
    worked = explain.busy_cycles(replay, _replayed_share(workload, replay))
    on_sm = {name: min(cycles, value) for name, value in worked.items()}
    mean_over_busiest = len(replay.sms) / (share.of_launch * card.sms)
    average = {name: value * mean_over_busiest for name, value in on_sm.items()}
    total = cycles + table.launch_us * 1e-6 * hertz
    return Timing(
        seconds=float(total / hertz),
        busiest={name: float(x / cycles) for name, x in (on_sm | on_card).items()},
        busy={name: float(x / total) for name, x in (average | on_card).items()},
        replay=replay,
    )


def _slowdown(workload: Workload, table: Constants, tensor_share: float) -> float:
    """Returns how much longer a cycle is when the tensor cores are this busy.

    The curve passes through cuBLAS's best: the card's sustained rate, at `CUBLAS_TENSOR_SHARE`.
    With its form, fewer cycles for the same MMAs never take longer.
    """
    card = workload.card
    peak_tflops = flops_per_cycle(card) * card.sms * card.boost_ghz / 1e3
    at_best = max(1, CUBLAS_TENSOR_SHARE * peak_tflops / card.sustained_tflops)
    load = tensor_share * (table.mma_sync_share if workload.uses_mma_sync else 1)
    power = table.throttle_exponent
    return (1 + (at_best**power - 1) * (load / CUBLAS_TENSOR_SHARE) ** power) ** (1 / power)


def _spent(workload: Workload, replay: Replay) -> tuple[np.ndarray, np.ndarray]:
    """Returns the cycles that the leads spent in each basic block, and how often they ran it."""
    spent, runs = np.zeros((2, len(workload.block_cycles)))
    for lead in replay.leads:
        blocks, starts = np.array(lead.group.path).T
        edges = np.append(starts, len(lead.group.steps))
        durations = np.diff(np.array(lead.times)[edges[edges < len(lead.times)]])
        spent += np.bincount(blocks[: len(durations)], durations, len(spent))
        runs += np.bincount(blocks[: len(durations)], minlength=len(runs))
    return spent, runs


def _extrapolated(workload: Workload, replay: Replay, table: Constants) -> float:
    """Returns the cycles for all the SM's work, from the lead's mean time in each basic block."""
    spent, runs = _spent(workload, replay)
    # A basic block that comes after the trace's end is as far from its rough cost as the rest are.
    pace = spent.sum() / max(1, runs @ workload.block_cycles)
    mean = np.where(runs > 0, spent / np.maximum(runs, 1), pace * workload.block_cycles)
    tails = [x.cluster.end - x.times[-1] for x in replay.leads if x.cluster.end is not None]
    tail = float(np.mean(tails)) if tails else table.drain_cycles
    share, gap = workload.share, replay.started[0].gap
    total = share.counts[workload.lead] @ mean + share.clusters * gap
    total += share.working_clusters * tail
    # The replay too ends at the last warp's exit, since `launch_us` covers what follows.
    shared_out = total / workload.resident - gap - min(tail, table.drain_cycles)
    return max(shared_out, workload.longest @ mean)


def _replayed_share(workload: Workload, replay: Replay) -> float:
    """Returns what part of the SM's work the replay has done."""
    _, runs = _spent(workload, replay)
    weights = workload.block_cycles + 1
    return max(1, runs @ weights) / max(1, workload.share.counts[workload.lead] @ weights)
