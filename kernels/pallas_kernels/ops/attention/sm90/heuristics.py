"""Attention's search space, ranked by a rough model. Its first config is the heuristic."""

import functools
import math

from pallas_kernels.core import Kernel
from pallas_kernels.hardware.cards import Card
from pallas_kernels.ops.attention import decoding
from pallas_kernels.ops.attention.config import TILE_SIZES, AttentionConfig
from pallas_kernels.ops.attention.problem import Problem
from pallas_kernels.ops.attention.sm90 import execute, key_gradients
from pallas_kernels.ops.attention.sm90.plan import Plan, lacking
from pallas_kernels.sm90 import ROWS
from pallas_kernels.tuning.ranking import combinations, rank

STAGES = (4, 3, 2)

# Estimates, in an SM's cycles. They only rank configs, and none has been fitted to a card.
CLOCK_SHARE = 1700 / 1755  # Of the card's sustained clock, that attention is assumed to hold.
FLOPS_PER_CYCLE = 4096
SOFTMAX_CYCLES_PER_KEY = 7
STEP_CYCLES = 250  # Barriers and the drain of the tensor cores, which other warpgroups can hide.
ISSUE_CYCLES = 80  # The part of a step's fixed cost that nothing hides.
CLUSTER_CYCLES = 25  # A step's wait for the neighbouring block.
TILE_CYCLES = 1500  # A tile's first and last matmuls, and its store.
SHARE_CYCLES = 500  # To stage the score gradients and a share of q's, with both consumers in step.
MOST_BYTES_PER_CYCLE = 25  # That one SM draws from memory.


@functools.lru_cache(maxsize=1024)
def _ranked(problem: Problem, card: Card, given: AttentionConfig) -> list[Plan]:
    fields = {
        "tile_q": (ROWS,) if problem.decoding and not given.pingpong else TILE_SIZES,
        "tile_kv": TILE_SIZES,
        "stages": STAGES,
        "pingpong": (True, False),
        "multicast": (False, True),
        "splits": decoding.split_counts(problem, card),
        "fused_backward": (False, True) if problem.gradients else (False,),
    }
    drafts = (Plan(problem=problem, card=card, **chosen) for chosen in combinations(given, fields))
    plans = rank(drafts, Plan.checked, _cycles)
    if not problem.gradients:
        return plans
    # Both backward schedules go with the best forward config, and only the better with the rest.
    plans.sort(key=lambda plan: _backward_cycles(problem, card, plan.fused_backward))
    better = [plan for plan in plans if plan.fused_backward == plans[0].fused_backward]
    return [better[0], *plans[len(better) :][:1], *better[1:]]


@functools.lru_cache(maxsize=1024)
def _backward_cycles(problem: Problem, card: Card, fused: bool) -> float:
    pairs = key_gradients.TILE_Q[problem.head_size] * key_gradients.TILE_KV
    matmul = 2 * pairs * problem.head_size / FLOPS_PER_CYCLE
    tiles, hertz = key_gradients.scheduler(problem, card, fused), CLOCK_SHARE * card.sustained_hertz
    if not fused:  # The kernel for q's gradient has tiles enough to fill the card.
        every = sum(tiles.steps) * tiles.streams / card.sms
        return tiles.makespan * (4 * matmul + STEP_CYCLES) + every * (3 * matmul + STEP_CYCLES)
    # XLA reads two arrays for `delta`. The sums, twice as wide, are written and read for a third.
    passes = 7 * problem.batch * problem.heads * problem.tile_bytes(problem.queries)
    moving = passes / (card.sustained_gbps * 1e9) * hertz + 2 * decoding.MERGE_CYCLES
    return tiles.makespan * (5 * matmul + STEP_CYCLES + SHARE_CYCLES) + moving


def _cycles(plan: Plan) -> float:
    problem, scheduler = plan.problem, plan.scheduler
    matmuls = 4 * ROWS * plan.tile_kv * problem.head_size / FLOPS_PER_CYCLE
    softmax = SOFTMAX_CYCLES_PER_KEY * plan.tile_kv
    blocks = scheduler.clusters * plan.cluster
    gbps = plan.card.sustained_gbps if problem.decoding else plan.card.l2_gbps * plan.cluster
    bytes_per_cycle = gbps * 1e9 / (CLOCK_SHARE * plan.card.sustained_hertz) / blocks
    if problem.decoding:
        bytes_per_cycle = min(bytes_per_cycle, MOST_BYTES_PER_CYCLE)
    step = max(
        plan.consumers * (matmuls + ISSUE_CYCLES) + CLUSTER_CYCLES * plan.multicast,
        matmuls / 2 + softmax + STEP_CYCLES,
        2 * problem.tile_bytes(plan.tile_kv) / bytes_per_cycle,
    )
    costs = [steps * step + TILE_CYCLES for steps in scheduler.steps]
    if len(set(costs)) == 1:
        longest = costs[0] * math.ceil(scheduler.tiles / scheduler.clusters)
    else:
        longest = max(costs[0], sum(costs) * scheduler.streams / scheduler.clusters)
    return longest + decoding.merge_cycles(plan.splits)


KERNEL = Kernel(
    ranked=_ranked,
    execute=execute.attend,
    backward=execute.differentiate,
    takes=lambda problem, card: not lacking(problem),
)
