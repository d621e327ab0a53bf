"""The `mma.sync` kernel's search space, ranked by a rough model."""

import functools
import math

from pallas_kernels.attention import decoding, mma_sync, wgmma_backward, wgmma_forward
from pallas_kernels.attention.mma_sync_plan import HOPPER_FIELDS, TILE_KV, TILE_Q, Plan
from pallas_kernels.attention.mma_sync_tiles import THREADS
from pallas_kernels.attention.problem import TILE_SIZES, AttentionConfig, Problem, label
from pallas_kernels.attention.registers import ROWS
from pallas_kernels.attention.wgmma_plan import Plan as WgmmaPlanPlan
from pallas_kernels.attention.wgmma_plan import unsupported_feature
from pallas_kernels.hardware import Card
from pallas_kernels.hopper.warp_specialized import WGMMA_M
from pallas_kernels.op import Kernel, Table
from pallas_kernels.search import combinations, rank

# The `mma.sync` kernel's search space, ranked by a rough model.


# Estimates, in an SM's cycles. They only rank configs, and none has been fitted to a card.
MOST_FLOPS_PER_CYCLE = 2560  # Where `wgmma` or `tcgen05` sets the datasheet's rate.
SMEM_BYTES_PER_CYCLE = 128
SCORES_PER_CYCLE = 16  # In the softmax.
MMA_SYNC_STEP_CYCLES = 150  # Two barriers, and the softmax's shuffles.
MMA_SYNC_TILE_CYCLES = 1500  # The first loads and the store.
LOAD_CYCLES = 700  # The latency of global memory.
OTHER_REGISTERS = 96  # What ptxas takes beside the tiles, given the room.


@functools.lru_cache(maxsize=1024)
def _mma_sync_ranked(problem: Problem, card: Card, given: AttentionConfig) -> list[Plan]:
    fields = {
        "tile_q": (ROWS,) if problem.decoding else TILE_Q,
        "tile_kv": TILE_KV,
        "stages": (1, 2, 3),
        "splits": decoding.split_counts(problem, card),
        **dict.fromkeys(HOPPER_FIELDS, (False,)),
    }
    drafts = (Plan(problem=problem, card=card, **chosen) for chosen in combinations(given, fields))
    # Only a card can tell whether a larger tile repays its spills, so those are for the tuner.
    plans = rank(drafts, Plan.checked, _mma_sync_cycles)
    return sorted(plans, key=lambda plan: plan.excess_registers)


def _mma_sync_cycles(plan: Plan) -> float:
    problem, card = plan.problem, plan.card
    steps = [math.ceil(count / plan.splits) for count in plan.tiling.steps_by_rank]
    blocks = problem.batch * problem.folded_heads * plan.splits * len(steps)
    registers = min(plan.tile_registers + OTHER_REGISTERS, 255)
    fitting = min(card.arch.block_limits(THREADS, registers, plan.smem_bytes).values())
    per_sm = math.ceil(blocks / card.sms)
    resident = min(fitting, per_sm)

    flops = min(card.datasheet_tflops * 1e3 / card.boost_ghz / card.sms, MOST_FLOPS_PER_CYCLE)
    matmuls = 4 * plan.tile_q * plan.tile_kv * problem.mma_head_size / flops
    # The keys and values are written once, and then each of four warps reads them all.
    smem = problem.tile_bytes(plan.tile_q + 10 * plan.tile_kv) / SMEM_BYTES_PER_CYCLE
    softmax = plan.tile_q * (plan.tile_kv + problem.mma_head_size / 8) / SCORES_PER_CYCLE
    gbps = card.sustained_gbps if problem.decoding else card.l2_gbps
    bytes_per_cycle = gbps * 1e9 / card.sustained_hertz / min(blocks, card.sms)
    loads = problem.tile_bytes(2 * plan.tile_kv) / bytes_per_cycle
    alone = max(
        max(matmuls, smem) + softmax + MMA_SYNC_STEP_CYCLES, 2 * LOAD_CYCLES / (2 * plan.stages - 1)
    )
    # Blocks on one SM hide most of each other's softmax and waits.
    step = max(resident * (max(matmuls, smem, loads) + softmax / 4), alone)
    mean = sum(steps) / len(steps) * step + MMA_SYNC_TILE_CYCLES
    longest = max(mean * per_sm / resident, max(steps) * alone + MMA_SYNC_TILE_CYCLES)
    return longest + decoding.merge_cycles(plan.splits)


MMA_SYNC_KERNEL = Kernel(
    ranked=_mma_sync_ranked,
    execute=mma_sync.attend,
    backward=mma_sync.differentiate,
    search_order=lambda plans: [plans[0], *sorted(plans[1:], key=_mma_sync_cycles)],
)


# Attention's search space, ranked by a rough model. Its first config is the heuristic.


STAGES = (4, 3, 2)

# Estimates, in an SM's cycles. They only rank configs, and none has been fitted to a card.
CLOCK_SHARE = 1700 / 1755  # Of the card's sustained clock, that attention is assumed to hold.
FLOPS_PER_CYCLE = 4096
SOFTMAX_CYCLES_PER_KEY = 7
WGMMA_STEP_CYCLES = (
    250  # Barriers and the drain of the tensor cores, which other warpgroups can hide.
)
ISSUE_CYCLES = 80  # The part of a step's fixed cost that nothing hides.
CLUSTER_CYCLES = 25  # A step's wait for the neighbouring block.
WGMMA_TILE_CYCLES = 1500  # A tile's first and last matmuls, and its store.
SHARE_CYCLES = 500  # To stage the score gradients and a share of q's, with both consumers in step.
MOST_BYTES_PER_CYCLE = 25  # That one SM draws from memory.


@functools.lru_cache(maxsize=1024)
def _wgmma_ranked(problem: Problem, card: Card, given: AttentionConfig) -> list[WgmmaPlanPlan]:
    fields = {
        "tile_q": (WGMMA_M,) if problem.decoding and not given.pingpong else TILE_SIZES,
        "tile_kv": TILE_SIZES,
        "stages": STAGES,
        "pingpong": (True, False),
        "multicast": (False, True),
        "splits": decoding.split_counts(problem, card),
        "fused_backward": (False, True) if problem.gradients else (False,),
    }
    drafts = (
        WgmmaPlanPlan(problem=problem, card=card, **chosen)
        for chosen in combinations(given, fields)
    )
    plans = rank(drafts, WgmmaPlanPlan.checked, _wgmma_cycles)
    if not problem.gradients:
        return plans
    # Both backward schedules go with the best forward config, and only the better with the rest.
    plans.sort(key=lambda plan: _backward_cycles(problem, card, plan.fused_backward))
    better = [plan for plan in plans if plan.fused_backward == plans[0].fused_backward]
    return [better[0], *plans[len(better) :][:1], *better[1:]]


@functools.lru_cache(maxsize=1024)
def _backward_cycles(problem: Problem, card: Card, fused: bool) -> float:
    pairs = wgmma_backward.TILE_Q[problem.head_size] * wgmma_backward.TILE_KV
    matmul = 2 * pairs * problem.head_size / FLOPS_PER_CYCLE
    tiles, hertz = (
        wgmma_backward.scheduler(problem, card, fused),
        CLOCK_SHARE * card.sustained_hertz,
    )
    if not fused:  # The kernel for q's gradient has tiles enough to fill the card.
        every = sum(tiles.steps_by_rank) * tiles.heads / card.sms
        return tiles.makespan * (4 * matmul + WGMMA_STEP_CYCLES) + every * (
            3 * matmul + WGMMA_STEP_CYCLES
        )
    # XLA reads two arrays for `delta`. The sums, twice as wide, are written and read for a third.
    passes = 7 * problem.batch * problem.heads * problem.tile_bytes(problem.queries)
    moving = passes / (card.sustained_gbps * 1e9) * hertz + 2 * decoding.MERGE_CYCLES
    return tiles.makespan * (5 * matmul + WGMMA_STEP_CYCLES + SHARE_CYCLES) + moving


def _wgmma_cycles(plan: WgmmaPlanPlan) -> float:
    problem, scheduler = plan.problem, plan.scheduler
    matmuls = 4 * WGMMA_M * plan.tile_kv * problem.head_size / FLOPS_PER_CYCLE
    softmax = SOFTMAX_CYCLES_PER_KEY * plan.tile_kv
    blocks = scheduler.clusters * plan.cluster
    gbps = plan.card.sustained_gbps if problem.decoding else plan.card.l2_gbps * plan.cluster
    bytes_per_cycle = gbps * 1e9 / (CLOCK_SHARE * plan.card.sustained_hertz) / blocks
    if problem.decoding:
        bytes_per_cycle = min(bytes_per_cycle, MOST_BYTES_PER_CYCLE)
    step = max(
        plan.consumers * (matmuls + ISSUE_CYCLES) + CLUSTER_CYCLES * plan.multicast,
        matmuls / 2 + softmax + WGMMA_STEP_CYCLES,
        2 * problem.tile_bytes(plan.tile_kv) / bytes_per_cycle,
    )
    costs = [steps * step + WGMMA_TILE_CYCLES for steps in scheduler.steps_by_rank]
    if len(set(costs)) == 1:
        longest = costs[0] * math.ceil(scheduler.tiles / scheduler.clusters)
    else:
        longest = max(costs[0], sum(costs) * scheduler.heads / scheduler.clusters)
    return longest + decoding.merge_cycles(plan.splits)


WGMMA_KERNEL = Kernel(
    ranked=_wgmma_ranked,
    execute=wgmma_forward.attend,
    backward=wgmma_backward.differentiate,
    takes=lambda problem, card: not unsupported_feature(problem),
)


# Attention's kernel for each generation.


ATTENTION = Table(
    name=lambda problem: "attention",
    config_type=AttentionConfig,
    label=lambda problem, config: label(config),
    kernels={"sm80": MMA_SYNC_KERNEL, "sm90": WGMMA_KERNEL},
)
