"""The matmul cost model. docs/tuning.md explains each term.

It ranks configs. Its constants come from published figures and were not fitted on a card.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from pallas_kernels.dtypes import ITEMSIZE
from pallas_kernels.hardware import SMEM_ALIGNMENT, WARP, Card
from pallas_kernels.hopper.warp_specialized import WGMMA_M
from pallas_kernels.matmul import mma_sync_plan, tcgen05_plan, wgmma_plan
from pallas_kernels.matmul.formats import FP8
from pallas_kernels.matmul.mma_sync import execute as mma_sync_execute
from pallas_kernels.matmul.mma_sync_plan import Plan as MmaSyncPlanPlan
from pallas_kernels.matmul.problem import MatmulConfig, Problem, label
from pallas_kernels.matmul.tcgen05 import execute as tcgen05_execute
from pallas_kernels.matmul.tcgen05_plan import BARRIERS_BYTES
from pallas_kernels.matmul.tcgen05_plan import Plan as Tcgen05PlanPlan
from pallas_kernels.matmul.wgmma import execute
from pallas_kernels.matmul.wgmma_plan import Plan
from pallas_kernels.op import Kernel, Table
from pallas_kernels.op import Plan as OpPlan
from pallas_kernels.search import combinations, interleaved, options, rank, refuse_any
from pallas_kernels.thread.instructions import CHUNK, MMA_M, MMA_N
from pallas_kernels.thread.tcgen05 import LANES
from pallas_kernels.thread.tiles import LINE
from pallas_kernels.tuning import Config, ConfigError, Prediction, fields_of

# The matmul cost model. docs/tuning.md explains each term.
#
# It ranks configs. Its constants come from published figures and were not fitted on a card.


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
WGMMA_STEP_CYCLES = 64  # Barriers and descriptors.
FENCE_CYCLES = 128  # `ldmatrix` and the fence, where no second warpgroup hides them.
# Limits never overlap perfectly, so of two configs with one bound the less busy wins.
WGMMA_UNHIDDEN_SHARE = 0.01


def wgmma_predict(plan: Plan) -> Prediction:
    problem = plan.problem
    copies = [
        problem.batch * math.prod(operand.shape) * ITEMSIZE[operand.dtype]
        for operand in plan.operands
        if operand.copied
    ]
    if problem.column_sums and not plan.sums_columns:
        copies.append(problem.b_bytes // 2)  # XLA's sum reads b, and writes next to nothing.
    return wgmma_predict_tiles(plan, problem.bytes, copies)


def wgmma_predict_tiles(plan: Plan, hbm_bytes: int, copies: list[int]) -> Prediction:
    """`copies` has the bytes of each array that XLA rearranges around the kernel."""
    card = plan.card
    limits = {
        name: _sm_seconds(plan, step) for name, step in _wgmma_step_seconds(plan, card).items()
    }
    limits["HBM"] = hbm_bytes / (card.sustained_gbps * 1e9)
    limits["L2"] = _l2_bytes(plan) / (card.l2_gbps * 1e9)
    bound = max(limits.values())
    unhidden = WGMMA_UNHIDDEN_SHARE * (sum(limits.values()) - bound)
    limits["launches"] = _launch_seconds(plan, card, copies)
    seconds = bound + unhidden + limits["launches"]
    return Prediction(seconds, max(limits, key=limits.__getitem__), plan.slot_use)


def _wgmma_step_seconds(plan: Plan, card: Card) -> dict[str, float]:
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
    right_bytes = plan.rows // WGMMA_M * sum(plan.mma_columns) * plan.tile_k * itemsize
    smem_bytes = plan.stage_bytes + left_bytes + right_bytes
    exposed = cycle * FENCE_CYCLES * (converts and plan.pingpong)
    issued = WGMMA_STEP_CYCLES + converts * left_values / format.converted_per_cycle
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
    epilogue = _wgmma_epilogue_cycles(plan) / plan.card.sustained_hertz
    later_waves = max(main_loop, epilogue) if plan.pingpong else main_loop + epilogue
    if plan.cluster_k:  # The other parts arrive first.
        epilogue += 1 / plan.card.sustained_hertz * plan.inbox_bytes / STORE_BYTES_PER_CYCLE
        later_waves = main_loop + epilogue
    return main_loop + epilogue + (plan.waves - 1) * later_waves


def _wgmma_epilogue_cycles(plan: Plan) -> float:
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


# The matmul's search space, ranked by the cost model. Its first config is the heuristic.


ROWS = (64, 128, 256)
COLUMNS = (8, 16, 32, 64, 96, 128, 160, 192, 256)
SPLITS = (1, 2, 3, 4, 6, 8, 12, 16)
WGMMA_MOST_STAGES = 8
TIE = 1.05  # The cost model cannot tell apart times that are within this factor.
ACTIVATION_TIE = 1.1  # Ping-pong's smaller tiles are bound by L2, whose rate is only a lower bound.
# With more, what is left of a thread's 232 can be too little, and ptxas spills or serialises.
MOST_ACCUMULATOR_REGISTERS, MOST_PROMOTING = 128, 192


@functools.lru_cache(maxsize=1024)
def _wgmma_ranked(problem: Problem, card: Card, given: MatmulConfig) -> list[Plan]:
    drafts, complete = _wgmma_drafts(problem, card, given), functools.partial(finish, given)
    plans = rank(drafts, complete, _seconds, PREFERENCES)
    activates = not problem.thin and (problem.activation or problem.derivative)
    most = _seconds(plans[0]) * (ACTIVATION_TIE if activates else TIE)
    tied = itertools.takewhile(lambda plan: _seconds(plan) <= most, plans)

    def merits(plan: Plan) -> tuple[bool, bool, int]:
        """One launch is a sure gain. So, probably, is a full card or an overlapped activation."""
        fills = problem.thin and plan.busy_sms >= 0.9
        return plan.stored_parts == 1, plan.takes_turns if activates else fills, sharing(plan)

    best = max(tied, key=merits)
    return [best, *(plan for plan in plans if plan is not best)]


def sharing(plan: Plan) -> int:
    """The more tokens share each converted weight, the less conversion there is to hide."""
    format = plan.problem.format
    converts = format.in_registers and format.dequantizes and not plan.problem.thin
    return min(plan.columns, 128) if converts else 0


def _seconds(plan: Plan) -> float:
    return wgmma_predict(plan).seconds


def _wgmma_family(plan: Plan) -> tuple[int, ...]:
    return plan.tile_m, plan.tile_n, plan.pingpong, plan.swap, plan.split_k, plan.cluster_k


def _wgmma_drafts(problem: Problem, card: Card, given: MatmulConfig) -> Iterator[Plan]:
    tried = functools.partial(options, given)
    line = 128 // ITEMSIZE[problem.dtype]
    tile_ks = (line, 2 * line, 4 * line) if problem.thin else (line, 2 * line)
    # With few tiles, only splitting k can occupy the card.
    few_tiles = problem.batch * math.ceil(problem.m / 128) * math.ceil(problem.n / 256) < card.sms
    # Only as `wgmma`'s left operand is a ragged (k, n) array read without a copy.
    b = problem.format.operand(problem, ROWS[-1], line)
    may_swap = problem.thin or (given.tile_m or 64) % 64 or (b.ragged and b.axes[0] == "k")
    swaps = (False, True) if may_swap else (False,)
    for swap in tried("swap", *((True,) if problem.format.in_registers else swaps)):
        rows = useful(ROWS, problem.n if swap else problem.m, at_least=128)
        columns = useful(COLUMNS, problem.m if swap else problem.n, at_least=16)
        fields = {
            "tile_m": columns if swap else rows,
            "tile_n": rows if swap else columns,
            "tile_k": useful(tile_ks, problem.k, at_least=line),
            "pingpong": (False, True),
            "split_k": SPLITS if few_tiles else (1,),
            "multicast": ("none", "b", "a"),
        }
        for chosen in combinations(given, fields):
            draft = Plan(problem=problem, card=card, swap=swap, stages=1, panel=1, **chosen)
            if draft.split_k == 1 or not given.cluster_k:
                yield draft
            possible = card.arch.distributed_smem and draft.multicast == "none"
            if draft.split_k > 1 and True in tried("cluster_k", possible):
                yield dataclasses.replace(draft, cluster_k=True)


def useful(sizes: tuple[int, ...], extent: int, at_least: int) -> list[int]:
    """Drops sizes far above or below what the extent calls for."""
    covering = next((size for size in sizes if size >= extent), sizes[-1])
    return [size for size in sizes if min(covering, 32) <= size <= max(covering, at_least)]


def finish(given: MatmulConfig, draft: Plan) -> Plan:
    """As many stages as fit, and a panel that makes one wave's operands about equal in bytes."""
    refuse_any(
        wgmma_plan.multiple_faults(draft), 2, not draft.pingpong
    )  # Ping-pong allows more tiles.
    refuse_any(wgmma_plan.limit_faults(draft), 1, draft.accumulator_registers)
    room = draft.card.arch.smem_bytes - draft.smem_bytes - 2048  # Less alignment and barriers.
    if draft.inbox_in_stages:  # More stages can use what the inbox takes beyond this one.
        room += max(0, draft.inbox_bytes - draft.stage_bytes)
    stages = max(1, min(1 + room // draft.stage_bytes, WGMMA_MOST_STAGES, draft.k_tiles))
    a, b = draft.operands
    panel = 2 ** round(math.log2(max(1, draft.card.sms * b.tile_bytes / a.tile_bytes)) / 2)
    plan = dataclasses.replace(draft, stages=given.stages or stages, panel=given.panel or panel)
    refuse_any(wgmma_plan.stage_faults(plan), 0, plan.smem_bytes)
    return plan


def _fits_registers(plan: Plan) -> bool:
    sums = plan.accumulator_registers
    if plan.problem.format.scales_both and plan.columns > 192:  # Each column has a scale too.
        return False
    return sums <= MOST_ACCUMULATOR_REGISTERS and sums + plan.partial_registers <= MOST_PROMOTING


def _wgmma_has_busy_partner(plan: Plan) -> bool:
    problem = plan.problem
    busy = {"none": True, "a": problem.n > plan.tile_n, "b": problem.m > plan.tile_m}
    return busy[plan.multicast]


def _loads_whole_lines(plan: Plan) -> bool:
    return all(
        op.tile[-1] * ITEMSIZE[op.dtype] % 128 == 0 or op.tile[-1] >= op.shape[-1]
        for op in plan.operands
    )


def _wgmma_neighbours(plan: Plan) -> list[dict[str, int]]:
    changes = [{"stages": stages} for stages in (plan.stages - 1, plan.stages // 2) if stages > 1]
    if plan.waves > 1:
        changes += [{"panel": panel} for panel in (plan.panel // 2, plan.panel * 2) if panel]
    return changes


PREFERENCES = (_fits_registers, _wgmma_has_busy_partner, _loads_whole_lines)
WGMMA_KERNEL = Kernel(
    ranked=_wgmma_ranked,
    execute=execute,
    predict=wgmma_predict,
    search_order=lambda plans: interleaved(plans, _wgmma_family),
    neighbours=_wgmma_neighbours,
)


# The cost model of the `mma.sync` matmul. docs/generations.md explains each term.
#
# It ranks configs. Its constants come from published figures and were not fitted on a card.


PRECISION = {"float32": "tf32", "int8": "int8", **dict.fromkeys(FP8, "fp8")}
SCHEDULERS = 4
LOAD_BYTES_PER_CYCLE = 64  # From L2 into one SM.
STEP_INSTRUCTIONS = 20  # The barrier, the slots and the pointers.
ROUNDING_INSTRUCTIONS = 2  # For each register that is rounded to tf32.
BARRIER_CYCLES = 40  # For which the tensor cores idle, unless another block has work.
EPILOGUE_INSTRUCTIONS = 3  # For each value, to stage, round and store it.
MMA_SYNC_UNHIDDEN_SHARE = (
    0.05  # The same warps do everything, so limits overlap less than on Hopper.
)
L2_SHARE = 0.1  # Of its time, besides. Traffic draws power, and lengthens the queues.
HALF_LINE_COST = 1.15  # Of a row that is less than a cache line, to L2 and to HBM.


def mma_sync_predict(plan: MmaSyncPlanPlan) -> Prediction:
    problem, (a, b, *_) = plan.problem, plan.sides
    copies = [problem.batch * a.bytes] * (a.padded and not problem.prologue)
    copies += [problem.batch * b.bytes] * plan.weights.copied
    if problem.column_sums and not plan.sums_columns:
        copies.append(problem.b_bytes // 2)  # XLA's sum reads b, and writes next to nothing.
    return mma_sync_predict_tiles(plan, problem.bytes, copies)


def mma_sync_predict_tiles(plan: MmaSyncPlanPlan, hbm_bytes: int, copies: list[int]) -> Prediction:
    """`copies` has the bytes of each array that XLA rearranges around the kernel."""
    card, problem = plan.card, plan.problem
    together = min(plan.blocks_per_sm, plan.waves)
    # A block that shares its SM starts and ends while another one multiplies.
    ends = (LOAD_LATENCY + _mma_sync_epilogue_cycles(plan) / card.sustained_hertz) * (
        1 + (plan.waves - 1) / together**2
    )
    steps = plan.waves * plan.steps
    limits = {
        name: ends + steps * step for name, step in _mma_sync_step_seconds(plan, together).items()
    }
    stored = problem.out_bytes // ITEMSIZE[problem.out_dtype] * ITEMSIZE[plan.out_dtype]
    stored *= plan.split_k
    a_cost, b_cost = (HALF_LINE_COST if x.row_bytes < LINE else 1 for x in plan.tiles[:2])
    tiles_m, tiles_n = plan.tile_counts
    loaded = a_cost * tiles_n * problem.a_bytes + b_cost * tiles_m * problem.b_bytes
    limits["L2"] = (loaded + problem.source_bytes + stored) / (card.l2_gbps * 1e9)
    limits["HBM"] = hbm_bytes * (b_cost if problem.thin else 1) / (card.sustained_gbps * 1e9)
    bound = max(limits.values())
    unhidden = MMA_SYNC_UNHIDDEN_SHARE * (sum(limits.values()) - bound) + L2_SHARE * limits["L2"]
    limits["launches"] = LAUNCH + sum(LAUNCH + 2 * x / (card.sustained_gbps * 1e9) for x in copies)
    if not plan.finishes:
        gbps = card.l2_gbps if stored < card.l2_bytes / 2 else card.sustained_gbps
        launches = LAUNCH * (1 + plan.sums_columns)
        limits["launches"] += launches + (stored + problem.out_bytes) / (gbps * 1e9)
    seconds = bound + unhidden + limits["launches"]
    return Prediction(seconds, max(limits, key=limits.__getitem__), plan.slot_use)


def _mma_sync_step_seconds(plan: MmaSyncPlanPlan, together: int) -> dict[str, float]:
    """What one stage costs one SM, by resource, when it holds `together` blocks."""
    card, (a_tile, b_tile, *_) = plan.card, plan.tiles
    cycle = 1 / card.sustained_hertz
    rate = card.sustained_tflops * 1e12 / card.sms * card.rate(PRECISION.get(plan.problem.dtype))
    multiplying = 2 * plan.tile_m * plan.tile_n * plan.tile_k / rate
    reads = (a_tile, plan.warps_n), (b_tile, plan.warps_m)
    loads = sum(x.bytes * times / (WARP * (4 if x.by_words else CHUNK)) for x, times in reads)
    mmas = plan.tile_m // MMA_M * (plan.tile_n // MMA_N) * plan.slices
    converted = plan.warps * plan.slices * plan.warp_n // 4
    # Logic instructions issue at half rate. Each copy also needs its address.
    issued = mmas + loads + 2 * converted * plan.weights.instructions_per_register
    if plan.problem.dtype == "float32":
        issued += ROUNDING_INSTRUCTIONS * sum(x.bytes * times for x, times in reads) / (4 * WARP)
    issued += 0 if plan.tma else 2 * plan.stage_bytes / (WARP * CHUNK)
    issued += plan.warps * STEP_INSTRUCTIONS
    if plan.promotion:
        issued += 2 * plan.tile_m * plan.tile_n / WARP * plan.tile_k / plan.promotion
    smem_bytes = plan.stage_bytes + sum(tile.bytes * times for tile, times in reads)
    idle = cycle * BARRIER_CYCLES / together
    # A stage's copies are issued during a step, and awaited `stages - 2` steps after its end.
    latency = LOAD_LATENCY / together / (plan.stages - 1.5)
    return {
        "tensor cores": multiplying + idle,
        "shared memory": cycle * smem_bytes / SMEM_BYTES_PER_CYCLE + idle,
        "instructions": cycle * issued / SCHEDULERS + idle,
        "load latency": max(latency, cycle * plan.stage_bytes / LOAD_BYTES_PER_CYCLE),
    }


def _mma_sync_epilogue_cycles(plan: MmaSyncPlanPlan) -> float:
    problem, values = plan.problem, min(plan.tile_m, plan.problem.m) * plan.tile_n
    storing = values * ITEMSIZE[plan.out_dtype] / STORE_BYTES_PER_CYCLE
    if not plan.finishes:
        return storing
    function = ACTIVATION_INSTRUCTIONS[problem.activation or problem.derivative]
    arithmetic = values * (EPILOGUE_INSTRUCTIONS + function) / (SCHEDULERS * WARP)
    return max(arithmetic, storing * (1 + problem.saves_linear + bool(problem.source_dtype)))


# The search space of the `mma.sync` matmul, ranked by its cost model.


TILES = (16, 32, 64, 128, 256)
WARPS = (1, 2, 4, 8)
MMA_SYNC_MOST_STAGES = 6


@functools.lru_cache(maxsize=1024)
def _mma_sync_ranked(problem: Problem, card: Card, given: MatmulConfig) -> list[MmaSyncPlanPlan]:
    return ranked_by(lambda plan: mma_sync_predict(plan).seconds, problem, card, given)


def ranked_by(
    seconds: Callable[[MmaSyncPlanPlan], float],
    problem: Problem,
    card: Card,
    given: MatmulConfig,
) -> list[MmaSyncPlanPlan]:
    refuse_any(mma_sync_plan.problem_faults(problem, card))
    drafts = (x for tile in _tiles(problem, card, given) for x in _schedules(tile, given))
    preferences = [_fills_every_part, _loads_ahead, _has_room_to_widen]
    return list(dict.fromkeys(rank(drafts, _checked, seconds, preferences)))


def _checked(plan: MmaSyncPlanPlan) -> MmaSyncPlanPlan:
    # Of the drafts, the one nearest to a common plan names the given field that is at fault.
    distance = abs(plan.warps - 6), abs(plan.warp_m - 32) + abs(plan.warp_n - 32), -plan.tile_k
    refuse_any(mma_sync_plan.tile_faults(plan), 1, *distance)
    refuse_any(mma_sync_plan.stage_faults(plan), 0, plan.smem_bytes)
    return plan


def _fills_every_part(plan: MmaSyncPlanPlan) -> bool:
    return (plan.split_k - 1) * plan.steps < plan.k_tiles


def _loads_ahead(plan: MmaSyncPlanPlan) -> bool:
    """With two stages, a step waits for the copies that it has just issued."""
    return plan.stages > min(2, plan.steps)


def _has_room_to_widen(plan: MmaSyncPlanPlan) -> bool:
    """On a B200, ptxas widens `mma.sync`'s FP8 operands to 16 bits, in further registers."""
    widens = plan.card.arch.family == "sm100" and plan.problem.dtype in FP8
    return not widens or (plan.accumulator_registers <= 32 and plan.tile_k <= 128)


def _tiles(problem: Problem, card: Card, given: MatmulConfig) -> Iterator[MmaSyncPlanPlan]:
    """Each tile, with the layouts of 4 and of 8 warps that read the least shared memory."""
    line = 128 // ITEMSIZE[problem.dtype]
    depths = [line // 2, line, 2 * line] if problem.k > line else [line // 2, line]
    if problem.thin and problem.format.in_registers and problem.k > 2 * line:
        depths.append(4 * line)  # Narrow weights make small stages.
    fields: dict[str, Sequence[Any]] = {
        "tile_m": _useful(problem.m, 64 if given.tile_n or given.warps_m else 16, given.warps_m),
        "tile_n": _useful(problem.n, 128, given.warps_n),
        "tile_k": depths,
        "tma": [not next(mma_sync_plan.tma_faults(problem, card), None)],
    }
    for tile in combinations(given, fields):
        layouts = combinations(given, {"warps_m": WARPS, "warps_n": WARPS})
        fixed: dict[str, Any] = {"stages": 2, "split_k": 1, "panel": 1} | tile
        drafts = [
            MmaSyncPlanPlan(problem=problem, card=card, **fixed, **layout)
            for layout in layouts
            if math.prod(layout.values()) in (4, 8)
        ] or [
            MmaSyncPlanPlan(
                problem=problem,
                card=card,
                **fixed,
                warps_m=given.warps_m or 1,
                warps_n=given.warps_n or 1,
            )
        ]
        sound = [draft for draft in drafts if not next(mma_sync_plan.tile_faults(draft), None)]
        for warps in {draft.warps for draft in sound}:
            yield min((draft for draft in sound if draft.warps == warps), key=_reading_cost)
        yield from () if sound else drafts


def _useful(extent: int, at_least: int, warps: int | None) -> list[int]:
    """Drops sizes far above or below what the extent calls for."""
    covering = next((size for size in TILES if size >= extent), TILES[-1])
    most = max(covering, at_least, 32 * (warps or 1))
    return [size for size in TILES if min(covering, 32) <= size <= most]


def _reading_cost(plan: MmaSyncPlanPlan) -> float:
    """Each warp converts the weights that it reads, which costs more than reading them."""
    per_column = 2 if plan.weights.instructions_per_register else 1
    return plan.warp_m + per_column * plan.warp_n


def _schedules(tile: MmaSyncPlanPlan, given: MatmulConfig) -> Iterator[MmaSyncPlanPlan]:
    """As many stages as fit with one block or two on an SM, and splits that fill the SMs."""
    if next(mma_sync_plan.tile_faults(tile), None):
        yield tile
        return
    card, (a, b, *_) = tile.card, tile.tiles
    parts = (max(1, int(per_sm * card.sms / tile.blocks)) for per_sm in (0, 0.5, 1, 2, 3, 4))
    wanted = sorted({math.ceil(tile.k_tiles / math.ceil(tile.k_tiles / x)) for x in parts})
    for split_k in options(given, "split_k", *wanted):
        steps, counts = math.ceil(tile.k_tiles / split_k), set()
        for together in (1, 2):
            others = SMEM_ALIGNMENT * (1 + (tile.tma or bool(tile.problem.prologue)))
            room = card.arch.smem_bytes // together - others
            counts.add(max(2, min(room // tile.stage_bytes, MMA_SYNC_MOST_STAGES, steps + 1)))
        # One wave's operands are then about equal in bytes.
        panel = 2 ** round(math.log2(max(1, card.sms * b.bytes / a.bytes)) / 2)
        for stages in options(given, "stages", *sorted(counts)):
            yield dataclasses.replace(
                tile, stages=stages, split_k=split_k, panel=given.panel or panel
            )


def family(plan: MmaSyncPlanPlan) -> tuple[int, ...]:
    return plan.tile_m, plan.tile_n, plan.warps, plan.split_k


def _mma_sync_neighbours(plan: MmaSyncPlanPlan) -> list[dict[str, int]]:
    changes = [{"stages": stages} for stages in (plan.stages - 1, plan.stages + 1) if stages > 1]
    if plan.warps_m > 1:
        changes.append({"warps_m": plan.warps_m // 2, "warps_n": plan.warps_n * 2})
    if plan.warps_n > 1:
        changes.append({"warps_m": plan.warps_m * 2, "warps_n": plan.warps_n // 2})
    if plan.card.arch.tma:
        changes.append({"tma": not plan.tma})
    if plan.waves > 1:
        changes += [{"panel": panel} for panel in (plan.panel // 2, plan.panel * 2) if panel]
    return changes


MMA_SYNC_KERNEL = Kernel(
    ranked=_mma_sync_ranked,
    execute=mma_sync_execute,
    predict=mma_sync_predict,
    search_order=lambda plans: interleaved(plans, family),
    neighbours=_mma_sync_neighbours,
)


# The cost model of the `tcgen05` matmul. docs/generations.md explains each term.
#
# It ranks configs. Its constants come from published figures and were not fitted on a card.


TCGEN05_STEP_CYCLES = 64  # For a converter or the MMA's thread to wait and to signal.
VALUES_PER_CYCLE = 16  # A warp's load or store in the epilogue takes two cycles.
PAIR_FLOPS_PER_BYTE = 128  # Of 16-bit operands, in a pair's tile of 256 by 256.


def tcgen05_predict(plan: Tcgen05PlanPlan) -> Prediction:
    card, problem = plan.card, plan.problem
    epilogue = _tcgen05_epilogue_cycles(plan) / card.sustained_hertz

    def on_one_sm(step: float) -> float:
        main_loop = plan.steps * step
        later = max(main_loop, epilogue) if plan.accumulators > 1 else main_loop + epilogue
        return LOAD_LATENCY + main_loop + epilogue + (plan.waves - 1) * later

    limits = {name: on_one_sm(step) for name, step in _tcgen05_step_seconds(plan).items()}
    stored = problem.batch * plan.split_k * problem.m * problem.n * ITEMSIZE[plan.out_dtype]
    tiles_m, tiles_n = plan.cluster_tiles
    moved = tiles_n * problem.a_bytes + tiles_m * problem.b_bytes + problem.source_bytes + stored
    # L2 gives at least what the best published matmul would draw with such tiles.
    l2_rate = max(card.l2_gbps * 1e9, card.sustained_tflops * 1e12 / PAIR_FLOPS_PER_BYTE)
    hbm_rate = card.sustained_gbps * 1e9
    limits |= {"L2": moved / l2_rate, "HBM": problem.bytes / hbm_rate}
    bound = max(limits.values())
    unhidden = WGMMA_UNHIDDEN_SHARE * (sum(limits.values()) - bound)
    others = [  # The bytes that each of XLA's launches around the kernel moves.
        2 * problem.batch * math.prod(operand.shape) * ITEMSIZE[operand.dtype]
        for operand in plan.operands
        if operand.copied
    ]
    others += [problem.b_bytes] * bool(problem.column_sums)
    others += [stored + problem.out_bytes] * (not plan.finishes)
    limits["launches"] = LAUNCH * (1 + len(others)) + sum(others) / hbm_rate
    limits["launches"] += CLUSTER_SYNC * (plan.blocks > 1)
    seconds = bound + unhidden + limits["launches"]
    return Prediction(seconds, max(limits, key=limits.__getitem__), plan.slot_use)


def _tcgen05_step_seconds(plan: Tcgen05PlanPlan) -> dict[str, float]:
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
    latency = LOAD_LATENCY + converting
    return {
        "tensor cores": multiplying,
        "shared memory": cycle * smem_bytes / SMEM_BYTES_PER_CYCLE,
        "instructions": converting + cycle * TCGEN05_STEP_CYCLES,
        "load latency": latency / (plan.stages - 1) if plan.stages > 1 else latency + multiplying,
    }


def _tcgen05_epilogue_cycles(plan: Tcgen05PlanPlan) -> float:
    problem, values = plan.problem, min(plan.tile_m, plan.problem.m) * plan.tile_n
    storing = max(ITEMSIZE[plan.out_dtype] / STORE_BYTES_PER_CYCLE, 1 / VALUES_PER_CYCLE)
    if not plan.finishes:
        return values * storing
    slow = (problem.activation or problem.derivative) in ("gelu", "silu")
    moving = storing * (1 + problem.saves_linear) + bool(problem.source_dtype) / VALUES_PER_CYCLE
    return values * max(moving, 2 * slow / TRANSCENDENTALS_PER_CYCLE)


# The search space of the `tcgen05` matmul, ranked by its cost model.


TILE_MS = (16, 32, 64, 96, 128, 160, 192, 224, 256)
TCGEN05_MOST_STAGES = 12


@functools.lru_cache(maxsize=1024)
def _tcgen05_ranked(problem: Problem, card: Card, given: MatmulConfig) -> list[Tcgen05PlanPlan]:
    refuse_any(tcgen05_plan.problem_faults(problem, card))
    drafts, finish = _tcgen05_drafts(problem, card, given), functools.partial(_finish, given)
    return rank(
        drafts, finish, lambda plan: tcgen05_predict(plan).seconds, [_tcgen05_has_busy_partner]
    )


def _tcgen05_drafts(problem: Problem, card: Card, given: MatmulConfig) -> Iterator[Tcgen05PlanPlan]:
    depth = tcgen05_plan.least_tile_k(problem)
    # With few tiles, only splitting k can occupy the card.
    few_tiles = problem.batch * math.ceil(problem.m / 256) * math.ceil(problem.n / LANES) < card.sms
    fields = {
        "tile_m": useful(TILE_MS, problem.m, at_least=128 if problem.transpose_a else 32),
        "tile_n": useful((LANES, 2 * LANES), problem.n, at_least=LANES),
        "tile_k": useful((depth, 2 * depth), problem.k, at_least=depth),
        "split_k": SPLITS if few_tiles else (1,),
        "multicast": ("none", "a"),
    }
    for chosen in combinations(given, fields):
        yield Tcgen05PlanPlan(problem=problem, card=card, stages=1, panel=1, **chosen)


def _finish(given: MatmulConfig, draft: Tcgen05PlanPlan) -> Tcgen05PlanPlan:
    """As many stages as fit, and a panel that makes one wave's operands about equal in bytes."""
    refuse_any(tcgen05_plan.tile_faults(draft), 1, draft.blocks, -draft.tile_m % 64, draft.tile_k)
    room = draft.card.arch.dynamic_smem_bytes // SMEM_ALIGNMENT * SMEM_ALIGNMENT
    fitting = (room - BARRIERS_BYTES) // draft.stage_bytes
    stages = max(1, min(fitting, TCGEN05_MOST_STAGES, draft.waves * draft.steps))
    a, b, *_ = draft.operands
    ratio = draft.card.sms * b.tile_bytes / (a.tile_bytes * draft.blocks)
    panel = 2 ** round(math.log2(max(1, ratio)) / 2)
    plan = dataclasses.replace(draft, stages=given.stages or stages, panel=given.panel or panel)
    refuse_any(tcgen05_plan.stage_faults(plan), 0, plan.smem_bytes)
    return plan


def _tcgen05_has_busy_partner(plan: Tcgen05PlanPlan) -> bool:
    return plan.blocks == 1 or plan.problem.n > plan.tile_n


def _tcgen05_family(plan: Tcgen05PlanPlan) -> tuple[int, ...]:
    return plan.tile_m, plan.tile_n, plan.blocks, plan.split_k


def _tcgen05_neighbours(plan: Tcgen05PlanPlan) -> list[dict[str, int]]:
    changes = [{"stages": stages} for stages in (plan.stages - 1, plan.stages // 2) if stages > 1]
    if plan.waves > 1:
        changes += [{"panel": panel} for panel in (plan.panel // 2, plan.panel * 2) if panel]
    return changes


TCGEN05_KERNEL = Kernel(
    ranked=_tcgen05_ranked,
    execute=tcgen05_execute,
    predict=tcgen05_predict,
    takes=lambda problem, card: not next(tcgen05_plan.problem_faults(problem, card), None),
    search_order=lambda plans: interleaved(plans, _tcgen05_family),
    neighbours=_tcgen05_neighbours,
)


# The matmul's kernel for each generation.


def with_fields(family: str, kernel: Kernel, *fields: str) -> Kernel:
    """The kernel, which now refuses a config that sets any field but these."""

    def ranked(problem: Any, card: Card, config: Config) -> Sequence[OpPlan]:
        if foreign := [name for name in fields_of(config) if name not in ("kernel", *fields)]:
            raise ConfigError(
                f"the {family} kernel, which runs this on {card.name}, has no {foreign[0]}; "
                f"it has {', '.join(fields)}"
            )
        return kernel.ranked(problem, card, config)

    return dataclasses.replace(kernel, ranked=ranked)


_TILES = ("stages", "tile_m", "tile_n", "tile_k", "split_k", "panel")
MATMUL = Table(
    name=lambda problem: "matmul",
    config_type=MatmulConfig,
    label=lambda problem, config: label(config),
    kernels={
        "sm80": with_fields("sm80", MMA_SYNC_KERNEL, *_TILES, "warps_m", "warps_n", "tma"),
        "sm90": with_fields(
            "sm90", WGMMA_KERNEL, *_TILES, "pingpong", "swap", "multicast", "cluster_k"
        ),
        "sm100": with_fields("sm100", TCGEN05_KERNEL, *_TILES, "multicast"),
    },
)
