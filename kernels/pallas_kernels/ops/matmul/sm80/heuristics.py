"""The search space of the `mma.sync` matmul, ranked by its cost model."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from pallas_kernels.core import ITEMSIZE, Kernel
from pallas_kernels.hardware.arch import SMEM_ALIGNMENT
from pallas_kernels.hardware.cards import Card
from pallas_kernels.ops.matmul.config import MatmulConfig
from pallas_kernels.ops.matmul.formats.eight_bit import FP8
from pallas_kernels.ops.matmul.problem import Problem
from pallas_kernels.ops.matmul.sm80 import cost, faults
from pallas_kernels.ops.matmul.sm80.kernel import execute
from pallas_kernels.ops.matmul.sm80.plan import Plan
from pallas_kernels.tuning.ranking import combinations, interleaved, options, rank, refuse_any

TILES = (16, 32, 64, 128, 256)
WARPS = (1, 2, 4, 8)
MOST_STAGES = 6


@functools.lru_cache(maxsize=1024)
def _ranked(problem: Problem, card: Card, given: MatmulConfig) -> list[Plan]:
    return ranked_by(lambda plan: cost.predict(plan).seconds, problem, card, given)


def ranked_by(
    seconds: Callable[[Plan], float],
    problem: Problem,
    card: Card,
    given: MatmulConfig,
) -> list[Plan]:
    refuse_any(faults.problem_faults(problem, card))
    drafts = (x for tile in _tiles(problem, card, given) for x in _schedules(tile, given))
    preferences = [_fills_every_part, _loads_ahead, _has_room_to_widen]
    return list(dict.fromkeys(rank(drafts, _checked, seconds, preferences)))


def _checked(plan: Plan) -> Plan:
    # Of the drafts, the one nearest to a common plan names the given field that is at fault.
    distance = abs(plan.warps - 6), abs(plan.warp_m - 32) + abs(plan.warp_n - 32), -plan.tile_k
    refuse_any(faults.tile_faults(plan), 1, *distance)
    refuse_any(faults.stage_faults(plan), 0, plan.smem_bytes)
    return plan


def _fills_every_part(plan: Plan) -> bool:
    return (plan.split_k - 1) * plan.steps < plan.k_tiles


def _loads_ahead(plan: Plan) -> bool:
    """With two stages, a step waits for the copies that it has just issued."""
    return plan.stages > min(2, plan.steps)


def _has_room_to_widen(plan: Plan) -> bool:
    """On a B200, ptxas widens `mma.sync`'s FP8 operands to 16 bits, in further registers."""
    widens = plan.card.arch.family == "sm100" and plan.problem.dtype in FP8
    return not widens or (plan.accumulator_registers <= 32 and plan.tile_k <= 128)


def _tiles(problem: Problem, card: Card, given: MatmulConfig) -> Iterator[Plan]:
    """Each tile, with the layouts of 4 and of 8 warps that read the least shared memory."""
    line = 128 // ITEMSIZE[problem.dtype]
    depths = [line // 2, line, 2 * line] if problem.k > line else [line // 2, line]
    if problem.thin and problem.format.in_registers and problem.k > 2 * line:
        depths.append(4 * line)  # Narrow weights make small stages.
    fields: dict[str, Sequence[Any]] = {
        "tile_m": _useful(problem.m, 64 if given.tile_n or given.warps_m else 16, given.warps_m),
        "tile_n": _useful(problem.n, 128, given.warps_n),
        "tile_k": depths,
        "tma": [not next(faults.tma_faults(problem, card), None)],
    }
    for tile in combinations(given, fields):
        layouts = combinations(given, {"warps_m": WARPS, "warps_n": WARPS})
        fixed: dict[str, Any] = {"stages": 2, "split_k": 1, "panel": 1} | tile
        drafts = [
            Plan(problem=problem, card=card, **fixed, **layout)
            for layout in layouts
            if math.prod(layout.values()) in (4, 8)
        ] or [
            Plan(
                problem=problem,
                card=card,
                **fixed,
                warps_m=given.warps_m or 1,
                warps_n=given.warps_n or 1,
            )
        ]
        sound = [draft for draft in drafts if not next(faults.tile_faults(draft), None)]
        for warps in {draft.warps for draft in sound}:
            yield min((draft for draft in sound if draft.warps == warps), key=_reading_cost)
        yield from () if sound else drafts


def _useful(extent: int, at_least: int, warps: int | None) -> list[int]:
    """Drops sizes far above or below what the extent calls for."""
    covering = next((size for size in TILES if size >= extent), TILES[-1])
    most = max(covering, at_least, 32 * (warps or 1))
    return [size for size in TILES if min(covering, 32) <= size <= most]


def _reading_cost(plan: Plan) -> float:
    """Each warp converts the weights that it reads, which costs more than reading them."""
    per_column = 2 if plan.weights.instructions_per_register else 1
    return plan.warp_m + per_column * plan.warp_n


def _schedules(tile: Plan, given: MatmulConfig) -> Iterator[Plan]:
    """As many stages as fit with one block or two on an SM, and splits that fill the SMs."""
    if next(faults.tile_faults(tile), None):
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
            counts.add(max(2, min(room // tile.stage_bytes, MOST_STAGES, steps + 1)))
        # One wave's operands are then about equal in bytes.
        panel = 2 ** round(math.log2(max(1, card.sms * b.bytes / a.bytes)) / 2)
        for stages in options(given, "stages", *sorted(counts)):
            yield dataclasses.replace(
                tile, stages=stages, split_k=split_k, panel=given.panel or panel
            )


def family(plan: Plan) -> tuple[int, ...]:
    return plan.tile_m, plan.tile_n, plan.warps, plan.split_k


def _neighbours(plan: Plan) -> list[dict[str, int]]:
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


KERNEL = Kernel(
    ranked=_ranked,
    execute=execute,
    predict=cost.predict,
    search_order=lambda plans: interleaved(plans, family),
    neighbours=_neighbours,
)
