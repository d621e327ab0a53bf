"""Works out from a kernel's code what its busiest SM has to do."""

import dataclasses
import math
from collections.abc import Mapping, Sequence

import numpy as np

from pallas_bench.codegen.machine_code import MachineCode
from pallas_bench.emulator import addresses, ptx
from pallas_bench.emulator.kernel import launch_of
from pallas_bench.emulator.launch import WARP
from pallas_bench.simulator import bursts, census, constants, events, explain, sass, trace, traffic
from pallas_bench.simulator.flow import Flow
from pallas_bench.simulator.result import Buffer
from pallas_bench.simulator.walk import Kernel
from pallas_kernels.hardware import Card

MAX_EVENTS = 30_000  # Roughly how many to replay. It is a fraction of a second's work.
MAX_TRACED_LANES = 4096
MAX_WAVES = 12  # A few waves show how blocks overlap. More would only repeat that.
ROUGH_MMA_CYCLES = 64
TMEM_COLUMNS = 512
L1_BEYOND_SMEM = 28 * 1024  # What is left for L1 when blocks take all the shared memory.


@dataclasses.dataclass
class Workload:
    """What the busiest SM has to do. It does not depend on any fitted constant.

    Attributes:
      traced: The traced clusters to replay, in order. Some may come more than once.
      resident: How many of them the SM runs at once.
      lead: The warp of a cluster's first block that has the most work.
      longest: How often that warp runs each basic block in the SM's longest cluster.
      block_cycles: A rough cost of each basic block, from its instructions and its MMAs.
      sites: The source line of each event's PTX instruction.
      causes: What a warp at that instruction waits for.
      counts: The counters of the whole launch, by source line.
    """

    card: Card
    share: census.Share
    traced: list[list[trace.Group]]
    resident: int
    lead: int
    longest: np.ndarray
    block_cycles: np.ndarray
    trace: trace.Trace
    traffic: traffic.Traffic
    allocates_tmem: bool
    uses_mma_sync: bool
    sites: dict[int, str]
    causes: dict[int, str]
    counts: dict[str, dict[str, float]]


def prepare(code: MachineCode, buffers: Sequence[Buffer], card: Card, warm: bool) -> Workload:
    module, table = ptx.parse(code.ptx), constants.for_card(card)
    starts = [addresses.start_of(addresses.FIRST_BUFFER + i) for i in range(len(buffers))]
    launch, flow = launch_of(module, code.host, code.geometry, starts), Flow(module)
    found = {
        i: events.rule_for(flow.instructions[i], launch, code.serialized) for i in flow.block_of
    }
    rules = {index: rule for index, rule in found.items() if rule}

    threads, size = math.prod(launch.block), math.prod(launch.cluster)
    limits = card.arch.block_limits(threads, code.registers, launch.dynamic_smem)
    resident = max(1, min(*limits.values(), _blocks_that_fit_in_tmem(flow)))
    places = card.sms if size == 1 else card.resident_clusters(size)
    launched = math.prod(launch.cluster_grid)
    if flow.has("clusterlaunchcontrol"):
        launched = min(launched, places * resident)
    kernel = Kernel(flow, launch, buffers, launched)
    counted = census.take(kernel)

    scheduler = bursts.Scheduler(flow, card, table, _spill_misses(code, kernel, counted, resident))
    placed = bursts.place(sass.disassemble(code.ptx), flow, rules, scheduler)
    cycles, steps, mmas = _block_costs(flow, rules, placed)
    rough_cycles = cycles + ROUGH_MMA_CYCLES * mmas
    share = census.busiest_share(counted, rough_cycles, places)
    # Warps that issue MMAs lead, although they may run few instructions.
    lead = int(np.argmax(share.counts[: launch.warps] @ (cycles + 1e4 * mmas)))

    members, replayed, part = _choose(kernel, counted, share, steps, resident)
    groups = [_groups(kernel, counted.counts[member], lead, part) for member in members]
    traced = trace.record(kernel, counted.numbers[members], groups, rules, placed)
    capacity = table.l2_share * card.l2_bytes
    return Workload(
        card=card,
        share=share,
        traced=[groups[nth % len(groups)] for nth in range(replayed)],
        resident=min(resident, share.clusters),
        lead=lead,
        longest=max(counted.counts[share.members, lead], key=lambda runs: runs @ rough_cycles),
        block_cycles=rough_cycles,
        trace=traced,
        traffic=traffic.estimate(kernel, counted, traced, places * resident, capacity, warm),
        allocates_tmem=flow.has("tcgen05.alloc"),
        uses_mma_sync=flow.has("mma.sync"),
        sites={index: flow.instructions[index].site for index in rules},
        causes={index: rule.cause for index, rule in rules.items()},
        counts=explain.counts(flow, placed, traced, counted.totals),
    )


def _blocks_that_fit_in_tmem(flow: Flow) -> int:
    """Returns how many blocks an SM's tensor memory holds. A size that is computed takes it all."""
    columns = 1
    for index, instruction in enumerate(flow.instructions):
        if instruction.opcode.startswith("tcgen05.alloc"):
            sources = flow.slice(flow.registers(index, instruction.operands[1:]))
            size, *others = (flow.instructions[i].operands[1] for i in sources or [index])
            columns = max(columns, int(size) if size.isdigit() and not others else TMEM_COLUMNS)
    return TMEM_COLUMNS // columns


def _spill_misses(
    code: MachineCode, kernel: Kernel, counted: census.Census, resident: int
) -> float:
    """Returns the share of an SM's spilled registers that does not fit in L1."""
    sizes = [len(block.instructions) for block in kernel.flow.blocks]
    work = counted.counts.sum(axis=0)[: kernel.launch.warps] @ sizes
    spilling_warps = np.count_nonzero(work > work.max() / 2)  # A producer has few registers.
    spilled = resident * spilling_warps * WARP * code.stack_bytes
    l1_bytes = code.arch.smem_bytes + L1_BEYOND_SMEM - resident * kernel.launch.dynamic_smem
    return max(0, 1 - l1_bytes / spilled) if spilled else 0


def _block_costs(
    flow: Flow, rules: Mapping[int, events.Rule], placed: bursts.Placed
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns each basic block's cycles of plain instructions, its steps, and its async MMAs."""
    cycles, steps, mmas = np.zeros((3, len(flow.blocks)))
    for index, stretch in placed.all():
        cycles[flow.block_of[index]] += sum(x.cycles for x in stretch.bursts) / stretch.period
        steps[flow.block_of[index]] += len(stretch.bursts) / stretch.period
    for index in rules:
        is_mma = flow.instructions[index].opcode.startswith(("wgmma.mma", "tcgen05.mma"))
        steps[flow.block_of[index]] += 1
        mmas[flow.block_of[index]] += is_mma
    return cycles, steps, mmas


def _choose(
    kernel: Kernel, counted: census.Census, share: census.Share, steps: np.ndarray, resident: int
) -> tuple[list[int], int, float]:
    """Returns the clusters to trace, how many to replay, and what part of each fits the budget."""
    members = np.array(share.members)
    groups = len(trace.split_into_groups(kernel, counted.counts[members[0]]))
    work = (counted.counts[members] @ steps).mean(axis=1) * groups + 1
    each = np.average(work, weights=work)
    at_once = min(resident, share.clusters)
    replayed = min(share.clusters, MAX_WAVES * at_once, max(at_once, int(MAX_EVENTS / each)))
    traced = min(replayed, max(2, MAX_TRACED_LANES // (WARP * kernel.cluster_warps)))
    if traced < len(members):
        # The longer a cluster runs, the likelier it is to be on the SM at any one time.
        order = np.argsort(work, kind="stable")
        quantiles = (np.arange(traced) + 0.5) / traced * work.sum()
        chosen = order[np.searchsorted(np.cumsum(work[order]), quantiles)]
        members = np.random.default_rng(0).permutation(members[chosen])
    return members.tolist(), replayed, min(1, 1.5 * MAX_EVENTS / (each * replayed))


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
