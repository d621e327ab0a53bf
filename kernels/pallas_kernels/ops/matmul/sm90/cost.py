"""The matmul cost model. docs/tuning.md explains each term.

It ranks configs. Its constants come from published figures and were not fitted on a card.
"""

import math

from pallas_kernels.core import ITEMSIZE
from pallas_kernels.hardware.cards import Card
from pallas_kernels.ops.matmul.sm90.plan import Plan
from pallas_kernels.sm90 import ROWS
from pallas_kernels.tuning.tunable import Prediction

LAUNCH = 2e-6
CLUSTER_SYNC = 0.2e-6
LOAD_LATENCY = 0.7e-6
SMEM_BYTES_PER_CYCLE = 128
STORE_BYTES_PER_CYCLE = 32
SINGLE_VALUES_PER_CYCLE = 8  # Loaded or stored without TMA.
TRANSCENDENTALS_PER_CYCLE = 16  # gelu, silu and their derivatives take two a value.
ARITHMETIC_PER_CYCLE = 128
# The epilogue's instructions for one value, to round and stage it and for each fused operation.
STAGING_INSTRUCTIONS, SOURCE_INSTRUCTIONS = 1, 2
ACTIVATION_INSTRUCTIONS = {None: 0, "relu": 2, "silu": 5, "gelu": 7}
STEP_CYCLES = 64  # Barriers and descriptors.
FENCE_CYCLES = 128  # `ldmatrix` and the fence, where no second warpgroup hides them.
# Limits never overlap perfectly, so of two configs with one bound the less busy wins.
UNHIDDEN_SHARE = 0.01


def predict(plan: Plan) -> Prediction:
    problem = plan.problem
    copies = [
        problem.batch * math.prod(operand.shape) * ITEMSIZE[operand.dtype]
        for operand in plan.operands
        if operand.copied
    ]
    if problem.column_sums and not plan.sums_columns:
        copies.append(problem.b_bytes // 2)  # XLA's sum reads b, and writes next to nothing.
    return predict_tiles(plan, problem.bytes, copies)


def predict_tiles(plan: Plan, hbm_bytes: int, copies: list[int]) -> Prediction:
    """`copies` has the bytes of each array that XLA rearranges around the kernel."""
    card = plan.card
    limits = {name: _sm_seconds(plan, step) for name, step in _step_seconds(plan, card).items()}
    limits["HBM"] = hbm_bytes / (card.sustained_gbps * 1e9)
    limits["L2"] = _l2_bytes(plan) / (card.l2_gbps * 1e9)
    bound = max(limits.values())
    unhidden = UNHIDDEN_SHARE * (sum(limits.values()) - bound)
    limits["launches"] = _launch_seconds(plan, card, copies)
    seconds = bound + unhidden + limits["launches"]
    return Prediction(seconds, max(limits, key=limits.__getitem__), plan.slot_use)


def _step_seconds(plan: Plan, card: Card) -> dict[str, float]:
    """What one stage costs one SM, by resource."""
    itemsize = ITEMSIZE[plan.problem.dtype]
    cycle = 1 / card.sustained_hertz
    format = plan.problem.format
    converts = format.in_registers
    flops_per_second = card.sustained_tflops * 1e12 / card.sms * 2 / itemsize
    left_values = plan.rows * plan.tile_k
    left_bytes = (
        len(plan.mma_columns)
        * left_values
        * (format.bits(plan.problem.dtype) / 8 if converts else itemsize)
    )
    right_bytes = plan.rows // ROWS * sum(plan.mma_columns) * plan.tile_k * itemsize
    smem_bytes = plan.stage_bytes + left_bytes + right_bytes
    exposed = cycle * FENCE_CYCLES * (converts and plan.pingpong)
    issued = STEP_CYCLES + converts * left_values / format.converted_per_cycle
    if plan.promotion:  # One consumer multiplies while the other promotes, unless they take turns.
        promoting = left_values * plan.columns / plan.promotion / ARITHMETIC_PER_CYCLE
        issued += promoting
        exposed += cycle * (promoting + FENCE_CYCLES) * plan.pingpong
    multiplying = 2 * left_values * sum(plan.mma_columns) / flops_per_second + exposed
    # A lone stage is loaded and multiplied in turn.
    loading = LOAD_LATENCY / (plan.stages - 1) if plan.stages > 1 else LOAD_LATENCY + multiplying
    return {
        "tensor cores": multiplying,
        "shared memory": cycle * smem_bytes / SMEM_BYTES_PER_CYCLE,
        "instructions": cycle * issued + exposed,
        "load latency": loading,
    }


def _sm_seconds(plan: Plan, step: float) -> float:
    main_loop = plan.steps * step
    epilogue = _epilogue_cycles(plan) / plan.card.sustained_hertz
    later_waves = max(main_loop, epilogue) if plan.pingpong else main_loop + epilogue
    if plan.cluster_k:  # The other parts arrive first.
        epilogue += 1 / plan.card.sustained_hertz * plan.inbox_bytes / STORE_BYTES_PER_CYCLE
        later_waves = main_loop + epilogue
    return main_loop + epilogue + (plan.waves - 1) * later_waves


def _epilogue_cycles(plan: Plan) -> float:
    """For one tile. Stores are asynchronous, so they hide the arithmetic or hide behind it."""
    problem, values = plan.problem, plan.tile_m * plan.tile_n
    results = 1 + (problem.saves_linear and plan.finishes)
    tile_bytes = min(plan.tile_m, problem.m) * plan.tile_n * ITEMSIZE[plan.out_dtype]
    storing = (
        tile_bytes / STORE_BYTES_PER_CYCLE
        if plan.stores_by_tma
        else values / SINGLE_VALUES_PER_CYCLE
    )
    if not plan.finishes:
        return storing
    function, has_source = problem.activation or problem.derivative, bool(problem.source_dtype)
    instructions = results * STAGING_INSTRUCTIONS + problem.bias + problem.format.scaled
    instructions += ACTIVATION_INSTRUCTIONS[function] * (2 if problem.derivative else 1)
    instructions += SOURCE_INSTRUCTIONS * has_source
    transcendentals = 2 * (function in ("gelu", "silu"))
    arithmetic = max(
        instructions / ARITHMETIC_PER_CYCLE, transcendentals / TRANSCENDENTALS_PER_CYCLE
    )
    loading = (has_source and not plan.stages_source) / SINGLE_VALUES_PER_CYCLE
    return max(results * storing, values * (arithmetic + loading))


def _l2_bytes(plan: Plan) -> float:
    problem = plan.problem
    written = _stored_bytes(plan) + problem.out_bytes * problem.saves_linear
    return plan.loaded_bytes + problem.source_bytes + written


def _stored_bytes(plan: Plan) -> int:
    problem = plan.problem
    return problem.batch * plan.stored_parts * problem.m * problem.n * ITEMSIZE[plan.out_dtype]


def _launch_seconds(plan: Plan, card: Card, copies: list[int]) -> float:
    """The kernel's launch, and every copy or sum that XLA runs around it."""
    problem = plan.problem
    seconds = LAUNCH + CLUSTER_SYNC * (plan.cluster_size > 1)
    if plan.cluster_k:  # Each wave is new blocks, which start together with empty stages.
        seconds += CLUSTER_SYNC * plan.inbox_in_stages + LOAD_LATENCY * (plan.waves - 1)
    for size in copies:
        seconds += LAUNCH + 2 * size / (card.sustained_gbps * 1e9)
    if plan.stored_parts > 1 or plan.out_columns != problem.n:
        size = _stored_bytes(plan)
        gbps = card.l2_gbps if size < card.l2_bytes / 2 else card.sustained_gbps
        seconds += LAUNCH * (1 + plan.sums_columns) + (size + problem.out_bytes) / (gbps * 1e9)
    return seconds
