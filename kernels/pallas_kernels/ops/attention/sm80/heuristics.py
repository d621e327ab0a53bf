"""The `mma.sync` kernel's search space, ranked by a rough model."""

import functools
import math

from pallas_kernels.core import Kernel
from pallas_kernels.hardware.cards import Card
from pallas_kernels.ops.attention import decoding
from pallas_kernels.ops.attention.config import AttentionConfig
from pallas_kernels.ops.attention.problem import Problem
from pallas_kernels.ops.attention.registers import ROWS
from pallas_kernels.ops.attention.sm80 import execute
from pallas_kernels.ops.attention.sm80.plan import (
    HOPPER_FIELDS,
    TILE_KV,
    TILE_Q,
    Plan,
)
from pallas_kernels.ops.attention.sm80.tiles import THREADS
from pallas_kernels.tuning.ranking import combinations, rank

# Estimates, in an SM's cycles. They only rank configs, and none has been fitted to a card.
MOST_FLOPS_PER_CYCLE = 2560  # Where `wgmma` or `tcgen05` sets the datasheet's rate.
SMEM_BYTES_PER_CYCLE = 128
SCORES_PER_CYCLE = 16  # In the softmax.
STEP_CYCLES = 150  # Two barriers, and the softmax's shuffles.
TILE_CYCLES = 1500  # The first loads and the store.
LOAD_CYCLES = 700  # The latency of global memory.
OTHER_REGISTERS = 96  # What ptxas takes beside the tiles, given the room.


@functools.lru_cache(maxsize=1024)
def _ranked(problem: Problem, card: Card, given: AttentionConfig) -> list[Plan]:
    fields = {
        "tile_q": (ROWS,) if problem.decoding else TILE_Q,
        "tile_kv": TILE_KV,
        "stages": (1, 2, 3),
        "splits": decoding.split_counts(problem, card),
        **dict.fromkeys(HOPPER_FIELDS, (False,)),
    }
    drafts = (Plan(problem=problem, card=card, **chosen) for chosen in combinations(given, fields))
    # Only a card can tell whether a larger tile repays its spills, so those are for the tuner.
    plans = rank(drafts, Plan.checked, _cycles)
    return sorted(plans, key=lambda plan: plan.excess_registers)


def _cycles(plan: Plan) -> float:
    problem, card = plan.problem, plan.card
    steps = [math.ceil(count / plan.splits) for count in plan.tiling.steps_by_rank]
    blocks = problem.batch * problem.folded_heads * plan.splits * len(steps)
    registers = min(plan.tile_registers + OTHER_REGISTERS, 255)
    fitting = min(card.arch.block_limits(THREADS, registers, plan.smem_bytes).values())
    per_sm = math.ceil(blocks / card.sms)
    resident = min(fitting, per_sm)

    flops = min(card.datasheet_tflops * 1e3 / card.boost_ghz / card.sms, MOST_FLOPS_PER_CYCLE)
    matmuls = 4 * plan.tile_q * plan.tile_kv * problem.mma_size / flops
    # The keys and values are written once, and then each of four warps reads them all.
    smem = problem.tile_bytes(plan.tile_q + 10 * plan.tile_kv) / SMEM_BYTES_PER_CYCLE
    softmax = plan.tile_q * (plan.tile_kv + problem.mma_size / 8) / SCORES_PER_CYCLE
    gbps = card.sustained_gbps if problem.decoding else card.l2_gbps
    bytes_per_cycle = gbps * 1e9 / card.sustained_hertz / min(blocks, card.sms)
    loads = problem.tile_bytes(2 * plan.tile_kv) / bytes_per_cycle
    alone = max(max(matmuls, smem) + softmax + STEP_CYCLES, 2 * LOAD_CYCLES / (2 * plan.stages - 1))
    # Blocks on one SM hide most of each other's softmax and waits.
    step = max(resident * (max(matmuls, smem, loads) + softmax / 4), alone)
    mean = sum(steps) / len(steps) * step + TILE_CYCLES
    longest = max(mean * per_sm / resident, max(steps) * alone + TILE_CYCLES)
    return longest + decoding.merge_cycles(plan.splits)


KERNEL = Kernel(
    ranked=_ranked,
    execute=execute.attend,
    backward=execute.differentiate,
    search_order=lambda plans: [plans[0], *sorted(plans[1:], key=_cycles)],
)
