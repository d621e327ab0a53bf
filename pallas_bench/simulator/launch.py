"""`simulate`, which predicts the time of one launch.

1. `census` counts how often every block runs each part of the code, and picks the busiest SM.
2. `bursts` takes the cost of each part from the SASS.
3. `trace` lists the events of that SM's warps, or of their first few thousand steps.
4. `traffic` estimates how much of what the launch loads comes from HBM.
5. `replay` times the events. What was not traced is taken to run as what was.
"""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from pallas_bench.codegen.machine_code import MachineCode
from pallas_bench.emulator import addresses, ptx
from pallas_bench.emulator.hazards import NotEmulated
from pallas_bench.emulator.kernel import launch_of
from pallas_bench.simulator import bursts, census, constants, events, explain, sass, trace, traffic
from pallas_bench.simulator.constants import Constants
from pallas_bench.simulator.flow import Flow
from pallas_bench.simulator.replay import Memory, Replay
from pallas_bench.simulator.result import Buffer, NotSimulated, Simulation
from pallas_bench.simulator.walk import Kernel
from pallas_kernels.hardware import Card

MAX_STEPS = 60_000  # Events to replay. It is about half a second's work.
MAX_TRACED_LANES = 4096
MAX_WAVES = 12  # A few waves show how blocks overlap. More would only repeat that.


def simulate(code: MachineCode, buffers: Sequence[Buffer], card: Card, warm: bool) -> Simulation:
    """Predicts one launch. `buffers` are its operands, and then its results.

    If `warm`, L2 still holds what an earlier call with the same buffers left there.
    """
    try:
        workload = prepare(code, buffers, card, warm)
    except NotEmulated as error:
        raise NotSimulated(str(error)) from None
    table = constants.for_card(card)
    timing = time(workload, table)
    seconds = timing.seconds(card, table)
    low, high, checked = 0.8, 1.25, True
    busy = {
        name: float(share * timing.cycles / (card.boost_ghz * 1e9) / seconds)
        for name, share in timing.busy.items()
    }
    roles = explain.roles(timing.replay, workload.sites, workload.causes)
    limit = explain.limit(timing.busiest, roles, table.launch_us * 1e-6 / seconds)
    return Simulation(
        seconds, low * seconds, high * seconds, checked, limit, busy, roles, workload.counts
    )


@dataclasses.dataclass
class Workload:
    """What the busiest SM has to do. It does not depend on any fitted constant.

    Attributes:
      order: The traced clusters to replay, in order. Some may come more than once.
      lead: The warp of the first block that has the most work. Its progress measures a cluster's.
      block_cycles: How long each basic block takes a warp that runs alone.
      sites: The source line of each event's PTX instruction.
      causes: What a warp at that instruction waits for.
    """

    card: Card
    share: census.Share
    trace: trace.Trace
    order: list[int]
    resident: int
    places: int
    lead: int
    block_cycles: np.ndarray
    traffic: traffic.Traffic
    sites: dict[int, str]
    causes: dict[int, str]
    counts: dict[str, dict[str, float]]


def prepare(code: MachineCode, buffers: Sequence[Buffer], card: Card, warm: bool) -> Workload:
    module, table = ptx.parse(code.ptx), constants.for_card(card)
    starts = [addresses.start_of(addresses.FIRST_BUFFER + i) for i in range(len(buffers))]
    launch, flow = launch_of(module, code.host, code.geometry, starts), Flow(module)
    rules = {i: x for i in flow.block_of if (x := events.rule_for(flow.instructions[i], launch))}
    limits = card.arch.block_limits(math.prod(launch.block), code.registers, launch.dynamic_smem)
    resident, size = max(1, min(limits.values())), math.prod(launch.cluster)
    places = card.sms if size == 1 else card.resident_clusters(size)
    launched = math.prod(launch.cluster_grid)
    if any(x.opcode.startswith("clusterlaunchcontrol") for x in flow.instructions):
        launched = min(launched, places * resident)
    kernel = Kernel(flow, launch, buffers, launched)

    counted = census.take(kernel)
    placed = bursts.place(sass.disassemble(code.ptx), flow, rules, card, table)
    block_cycles, block_steps, block_mmas = _block_costs(flow, rules, placed)
    share = census.busiest_share(counted, block_cycles + 64 * block_mmas, places)
    own = share.counts[: launch.warps]
    lead = int(np.argmax(own @ (block_cycles + 1e4 * block_mmas)))

    members, order, part = _choose(kernel, counted, share, block_steps, resident)
    groups = [_groups(kernel, counted.counts[member], lead, part) for member in members]
    traced = trace.record(kernel, counted.clusters[members], groups, rules, placed)
    moved = traffic.estimate(
        kernel, counted, traced, places * resident, table.l2_share * card.l2_bytes, warm
    )
    return Workload(
        card=card,
        share=share,
        trace=traced,
        order=order,
        resident=min(resident, share.clusters),
        places=places,
        lead=lead,
        block_cycles=block_cycles,
        traffic=moved,
        sites={index: flow.instructions[index].site for index in rules},
        causes={index: rule.cause for index, rule in rules.items()},
        counts=explain.counts(flow, placed, traced, counted.totals),
    )


def _block_costs(
    flow: Flow, rules: dict[int, events.Rule], placed: bursts.Placed
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns each basic block's cycles of plain instructions, its steps, and its MMAs."""
    cycles, steps, mmas = np.zeros((3, len(flow.blocks)))
    for index, stretch in placed.all():
        cycles[flow.block_of[index]] += sum(x.cycles for x in stretch.bursts) / stretch.period
        steps[flow.block_of[index]] += len(stretch.bursts) / stretch.period
    for index in rules:
        steps[flow.block_of[index]] += 1
        mmas[flow.block_of[index]] += flow.instructions[index].opcode.startswith(
            ("wgmma.mma", "tcgen05.mma")
        )
    return cycles, steps, mmas


def _choose(
    kernel: Kernel, counted: census.Census, share: census.Share, steps: np.ndarray, resident: int
) -> tuple[list[int], list[int], float]:
    """Returns the clusters to trace, the order to replay them in, and what part of each."""
    work = (counted.counts @ steps).sum(axis=1)
    groups = len(trace.split_into_groups(kernel, counted.counts[share.members[0]]))
    each = work[share.members].mean() * groups / kernel.cluster_warps + 1
    at_once = min(resident, share.clusters)
    replayed = min(share.clusters, MAX_WAVES * at_once, max(at_once, int(MAX_STEPS / each)))
    traced = min(
        replayed, len(share.members), max(2, MAX_TRACED_LANES // (32 * kernel.cluster_warps))
    )
    members = share.members
    if traced < len(members):
        by_work = sorted(members, key=work.__getitem__)
        members = [by_work[int((nth + 0.5) * len(by_work) / traced)] for nth in range(traced)]
        members = np.random.default_rng(0).permutation(members).tolist()
    return (
        members,
        [nth % traced for nth in range(replayed)],
        min(1, 1.5 * MAX_STEPS / (each * replayed)),
    )


def _groups(kernel: Kernel, counts: np.ndarray, lead: int, part: float) -> list[trace.Group]:
    """Returns a cluster's groups, each set to record this part of its path."""
    groups = trace.split_into_groups(kernel, counts)
    for group in groups:
        group.leads = group.rank == 0 and lead in group.warps
        length = counts[group.rank * kernel.launch.warps + group.warps[0]].sum()
        # The others record more, so that the lead does not have to wait for their missing steps.
        if part < 1:
            group.quota = part * length + 64 if group.leads else 1.2 * part * length + 512
    return groups


@dataclasses.dataclass(frozen=True)
class Timing:
    """A launch at the card's highest clock.

    Attributes:
      busiest: The share of those cycles that each resource works, on the busiest SM.
      busy: The same, on average over the card.
    """

    cycles: float
    busiest: dict[str, float]
    busy: dict[str, float]
    replay: Replay

    def seconds(self, card: Card, table: Constants) -> float:
        stretch = 1 + table.throttle * self.busy["tensor cores"]
        return table.launch_us * 1e-6 + self.cycles * stretch / (card.boost_ghz * 1e9)


def time(workload: Workload, table: Constants) -> Timing:
    card, share, moved = workload.card, workload.share, workload.traffic
    hbm_rate = table.hbm_share * card.datasheet_gbps / card.boost_ghz  # In bytes a cycle.
    l2_rate = card.l2_gbps / card.boost_ghz
    memory = Memory(
        l2_cycles=1 / (l2_rate * share.of_launch),
        hbm_cycles=moved.hbm / max(moved.loaded, moved.hbm / 2, 1) / (hbm_rate * share.of_launch),
        latency=table.load_latency if moved.hbm else table.l2_latency,
    )
    clusters = [workload.trace.clusters[nth] for nth in workload.order]
    endless = len(clusters) < share.clusters
    replay = Replay(clusters, workload.resident, endless, workload.trace.patterns, memory, table)
    cycles = replay.now + (_untraced_cycles(workload, replay, table) if replay.stopped else 0)
    cycles = float(max(cycles, moved.hbm / hbm_rate))
    busiest = explain.busy(replay)
    sms = card.sms / len(replay.sms)
    busy = {name: value / (share.of_launch * sms) for name, value in busiest.items()}
    on_card = {
        "HBM": moved.hbm / hbm_rate / cycles,
        "L2": (moved.loaded + moved.stored) / l2_rate / cycles,
    }
    return Timing(cycles, busiest | on_card, busy | on_card, replay)


def _untraced_cycles(workload: Workload, replay: Replay, table: Constants) -> float:
    """Returns the time for the rest of the SM's work, from the lead's mean time in each block."""
    spent, runs = np.zeros((2, len(workload.block_cycles)))
    between = []  # From the end of the lead to the end of its cluster.
    for cluster in replay.started:
        lead = next(x for x in cluster.warps if x.group.leads)
        blocks, starts = np.array(lead.group.path).T
        edges = np.append(starts, len(lead.group.steps))
        edges = edges[edges < len(lead.times)]
        durations = np.diff(np.array(lead.times)[edges])
        spent += np.bincount(blocks[: len(durations)], durations, len(spent))
        runs += np.bincount(blocks[: len(durations)], minlength=len(runs))
        if cluster.end is not None:
            between.append(cluster.end - lead.times[-1])
    mean = np.where(runs > 0, spent / np.maximum(runs, 1), workload.block_cycles)
    gap = table.block_gap + (float(np.mean(between)) if between else 0)
    total = workload.share.counts[workload.lead] @ mean + workload.share.clusters * gap
    return total / workload.resident - table.block_gap - replay.now
