"""What the searches of the three generations' matmul kernels share.

The costs are amounts of work, which `search.predict` turns into a time. The counts of cycles and
instructions are estimates. Each stands beside the search that uses it.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from pallas_kernels.hardware import Card
from pallas_kernels.matmul import (
    prologue,
    tcgen05_plan,
    wgmma_plan,
)
from pallas_kernels.matmul.plan import TiledPlan
from pallas_kernels.matmul.problem import MatmulConfig, Problem
from pallas_kernels.search import (
    Kernel,
    Work,
)

LINE_BYTES = 128  # A cache line, and the widest swizzle.
SPLITS = (1, 2, 3, 4, 6, 8, 12, 16)
TILE_FIELDS = ("stages", "tile_m", "tile_n", "tile_k", "split_k", "panel")

TIE = 1.05  # The cost model cannot tell apart times that are within this factor.

TRANSCENDENTALS_PER_CYCLE = 16  # gelu, silu and their derivatives take two for each value.
ACTIVATION_INSTRUCTIONS = {None: 0, "relu": 2, "silu": 5, "gelu": 7}


def useful_sizes(sizes: Sequence[int], extent: int, at_least: int) -> list[int]:
    """Drops the tile sizes that are far above or below what an axis of this extent calls for."""
    covering = next((size for size in sizes if size >= extent), sizes[-1])
    return [size for size in sizes if min(covering, 32) <= size <= max(covering, at_least)]


def panel_for(card: Card, a_tile_bytes: int, b_tile_bytes: int) -> int:
    """Returns the panel width at which one wave of blocks reads about as much of a as of b."""
    return 2 ** round(math.log2(max(1, card.sms * b_tile_bytes / a_tile_bytes)) / 2)


def xla_copy(size: int) -> Work:
    """Returns the work of XLA's rearranging an array of this many bytes."""
    return Work(hbm_bytes=2 * size)


def xla_finish(plan: TiledPlan, stored_bytes: int, sums_columns: bool = False) -> list[Work]:
    """Returns the launches in which XLA turns what the kernel stored into the result."""
    moved = stored_bytes + plan.problem.out_bytes
    still_in_l2 = stored_bytes < plan.card.l2_bytes / 2
    finish = Work(l2_bytes=moved, hbm_bytes=0 if still_in_l2 else moved)
    return [finish, Work()] if sums_columns else [finish]


def persistent_loop(
    plan: wgmma_plan.Plan | tcgen05_plan.Plan,
    step: dict[str, float],
    stall: float,
    epilogue: float,
    overlapped: bool,
) -> Work:
    """Returns the work of an SM whose one block takes tile after tile, with a producer to load.

    Args:
      step: The cycles that one stage takes of each resource.
      stall: The cycles for which they all wait in each step.
      epilogue: The cycles of one tile's epilogue.
      overlapped: Whether a tile's epilogue runs during the next tile's main loop.
    """
    steps = plan.waves * plan.steps
    hidden = min(epilogue, plan.steps * (max(step.values()) + stall)) if overlapped else 0
    return Work(
        cycles={name: steps * cycles for name, cycles in step.items()},
        idle_cycles=steps * stall + epilogue + (plan.waves - 1) * (epilogue - hidden),
        loads=steps / (plan.stages - 1) if plan.stages > 1 else 0,
        idle_loads=0 if plan.stages > 1 else steps - 1,  # A lone stage is loaded and used in turn.
        load_bytes=plan.stage_bytes,
        sm_bytes=steps * plan.stage_bytes,
    )


class MatmulSearch[P: TiledPlan](Kernel[Problem, MatmulConfig, P]):
    """What the three generations share."""

    def neighbours(self, plan: P) -> list[dict[str, Any]]:
        fewer = [stages for stages in (plan.stages - 1, plan.stages // 2) if stages > 1]
        return [*({"stages": stages} for stages in fewer), *self._other_panels(plan)]

    def _other_panels(self, plan: P) -> list[dict[str, Any]]:
        if plan.waves == 1:  # All tiles run at once, so their order does not matter.
            return []
        return [{"panel": panel} for panel in (plan.panel // 2, plan.panel * 2) if panel]

    def modules(self, problem: Problem) -> list[str]:
        return super().modules(problem) + ([prologue.__name__] if problem.prologue else [])


def even_splits(plan: TiledPlan, wanted: Iterator[int]) -> list[int]:
    """Lowers each wanted number of parts of k until none of the parts is empty."""
    steps = (math.ceil(plan.k_tiles / max(1, parts)) for parts in wanted)
    return sorted({math.ceil(plan.k_tiles / count) for count in steps})
