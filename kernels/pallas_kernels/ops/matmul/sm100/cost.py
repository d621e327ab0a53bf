"""The cost model of the `tcgen05` matmul. docs/generations.md explains each term.

It ranks configs. Its constants come from published figures and were not fitted on a card.
"""

import math

from pallas_kernels.core import ITEMSIZE
from pallas_kernels.ops.matmul.sm90 import cost as hopper
from pallas_kernels.ops.matmul.sm100.plan import Plan
from pallas_kernels.tuning.tunable import Prediction

STEP_CYCLES = 64  # For a converter or the MMA's thread to wait and to signal.
VALUES_PER_CYCLE = 16  # A warp's load or store in the epilogue takes two cycles.
PAIR_FLOPS_PER_BYTE = 128  # Of 16-bit operands, in a pair's tile of 256 by 256.


def predict(plan: Plan) -> Prediction:
    card, problem = plan.card, plan.problem
    epilogue = _epilogue_cycles(plan) / card.sustained_hertz

    def on_one_sm(step: float) -> float:
        main_loop = plan.steps * step
        later = max(main_loop, epilogue) if plan.accumulators > 1 else main_loop + epilogue
        return hopper.LOAD_LATENCY + main_loop + epilogue + (plan.waves - 1) * later

    limits = {name: on_one_sm(step) for name, step in _step_seconds(plan).items()}
    stored = problem.batch * plan.split_k * problem.m * problem.n * ITEMSIZE[plan.out_dtype]
    tiles_m, tiles_n = plan.cluster_tiles
    moved = tiles_n * problem.a_bytes + tiles_m * problem.b_bytes + problem.source_bytes + stored
    # L2 gives at least what the best published matmul would draw with such tiles.
    l2_rate = max(card.l2_gbps * 1e9, card.sustained_tflops * 1e12 / PAIR_FLOPS_PER_BYTE)
    hbm_rate = card.sustained_gbps * 1e9
    limits |= {"L2": moved / l2_rate, "HBM": problem.bytes / hbm_rate}
    bound = max(limits.values())
    unhidden = hopper.UNHIDDEN_SHARE * (sum(limits.values()) - bound)
    others = [  # The bytes that each of XLA's launches around the kernel moves.
        2 * problem.batch * math.prod(operand.shape) * ITEMSIZE[operand.dtype]
        for operand in plan.operands
        if operand.copied
    ]
    others += [problem.b_bytes] * bool(problem.column_sums)
    others += [stored + problem.out_bytes] * (not plan.finishes)
    limits["launches"] = hopper.LAUNCH * (1 + len(others)) + sum(others) / hbm_rate
    limits["launches"] += hopper.CLUSTER_SYNC * (plan.blocks > 1)
    seconds = bound + unhidden + limits["launches"]
    return Prediction(seconds, max(limits, key=limits.__getitem__), plan.slot_use)


def _step_seconds(plan: Plan) -> dict[str, float]:
    """What one stage costs one SM, by resource."""
    card, problem, (a, b, *_) = plan.card, plan.problem, plan.operands
    cycle, weights = 1 / card.sustained_hertz, plan.tile_n * plan.tile_k
    rate = card.sustained_tflops * 1e12 / card.sms * 2 / ITEMSIZE[problem.dtype]
    multiplying = 2 * plan.tile_m * weights / rate
    # TMA writes a stage once. In a pair, each SM reads only its own half of a.
    smem_bytes = plan.stage_bytes + b.tile_bytes + plan.groups * a.tile_bytes
    converting = cycle * plan.converts * weights / problem.format.converted_per_cycle
    if plan.weight_slots == 1:  # The converters and the MMAs then take turns.
        multiplying += converting
    latency = hopper.LOAD_LATENCY + converting
    return {
        "tensor cores": multiplying,
        "shared memory": cycle * smem_bytes / hopper.SMEM_BYTES_PER_CYCLE,
        "instructions": converting + cycle * STEP_CYCLES,
        "load latency": latency / (plan.stages - 1) if plan.stages > 1 else latency + multiplying,
    }


def _epilogue_cycles(plan: Plan) -> float:
    problem, values = plan.problem, min(plan.tile_m, plan.problem.m) * plan.tile_n
    storing = max(ITEMSIZE[plan.out_dtype] / hopper.STORE_BYTES_PER_CYCLE, 1 / VALUES_PER_CYCLE)
    if not plan.finishes:
        return values * storing
    slow = (problem.activation or problem.derivative) in ("gelu", "silu")
    moving = storing * (1 + problem.saves_linear) + bool(problem.source_dtype) / VALUES_PER_CYCLE
    return values * max(moving, 2 * slow / hopper.TRANSCENDENTALS_PER_CYCLE)
