"""The grouped matmul's search space, ranked by the dense kernel's cost model."""

import functools
import math
from collections.abc import Iterator
from typing import Any

import jax

from pallas_kernels.core import ITEMSIZE, Kernel
from pallas_kernels.hardware.cards import Card
from pallas_kernels.ops.matmul.config import MatmulConfig
from pallas_kernels.ops.matmul.grouped.problem import GroupedProblem
from pallas_kernels.ops.matmul.grouped.sm90 import forward, weight_gradient
from pallas_kernels.ops.matmul.grouped.sm90.plan import GradientTiles, Plan, RowTiles, Tiles
from pallas_kernels.ops.matmul.sm90 import cost
from pallas_kernels.ops.matmul.sm90 import heuristics as dense
from pallas_kernels.sm90 import ROWS
from pallas_kernels.tuning.ranking import combinations, options, rank, refuse_any
from pallas_kernels.tuning.tunable import Prediction

FIELDS = (
    *("stages", "tile_m", "tile_n", "tile_k", "pingpong", "swap"),
    *("multicast", "panel", "split_k", "cluster_k"),
)
THIN = 64  # With no more rows in a group, reading the weights takes most of the time.
# Uneven groups blur the waves that the cost model counts. Rows that are multiplied in vain do not.
TIE, OVERHANG = 1.15, 0.1


@functools.lru_cache(maxsize=256)
def _ranked(problem: GroupedProblem, card: Card, given: MatmulConfig) -> list[Plan]:
    def finish(draft: Any) -> Any:
        refuse_any(_faults(draft, given), 3)
        return dense.finish(given, draft)

    drafts = _drafts(problem, card, given)
    ranked = rank(drafts, finish, _seconds, dense.PREFERENCES)
    tied = (tiles for tiles in ranked if _seconds(tiles) <= TIE * _seconds(ranked[0]))
    thin = problem.matmul.m <= THIN * problem.busy_groups
    best = max(
        tied, key=lambda tiles: (tiles.overhang <= OVERHANG, 0 if thin else dense.sharing(tiles))
    )
    return [Plan(tiles) for tiles in (best, *(x for x in ranked if x is not best))]


def _seconds(tiles: Tiles) -> float:
    return _predict(Plan(tiles)).seconds


def _drafts(grouped: GroupedProblem, card: Card, given: MatmulConfig) -> Iterator[Tiles]:
    gradient = grouped.weight_gradient
    problem = grouped.typical if gradient else grouped.matmul
    line = 128 // ITEMSIZE[problem.dtype]
    m = grouped.typical.m
    thin = not gradient and m <= 2 * THIN
    swaps = (True,) if problem.format.in_registers else (False, True) if thin else (False,)
    tile_ks = (line,) if gradient else (line, 2 * line, 4 * line) if thin else (line, 2 * line)
    wide = dense.useful(dense.ROWS, problem.n, at_least=128)
    for swap in options(given, "swap", *swaps):
        fields = {
            "tile_m": dense.useful(dense.COLUMNS if swap else dense.ROWS, m, 16 if swap else 128),
            "tile_n": wide,
            "tile_k": dense.useful(tile_ks, problem.k, at_least=2 * line),
            "pingpong": (False, True),
            "multicast": ("none",) if gradient else ("none", "a"),
        }
        for chosen in combinations(given, fields):
            chosen |= {"swap": swap, "stages": 1, "panel": 1, "split_k": 1}
            kind = GradientTiles if gradient else RowTiles
            yield kind(grouped=grouped, problem=problem, card=card, **chosen)


def _faults(tiles: Tiles, given: MatmulConfig) -> Iterator[str]:
    gradient = tiles.grouped.weight_gradient
    if (given.split_k or 1) > 1 or given.cluster_k:
        yield "ragged_dot does not split k"
    if tiles.multicast == "b" or (gradient and tiles.multicast == "a"):
        yield f"ragged_dot cannot use multicast={tiles.multicast!r} here"
    if gradient and tiles.swap:
        yield "the weights' gradient needs swap=False"
    line = 128 // ITEMSIZE[tiles.problem.dtype]
    for name, multiple in (("tile_n", ROWS), ("tile_k", line)):
        if (value := getattr(tiles, name)) % multiple:
            yield f"{name}={value} must be a multiple of {multiple} for ragged_dot"


def _predict(plan: Plan) -> Prediction:
    problem = plan.problem
    counts = (1, 1 if problem.weight_gradient else problem.groups)
    copies = [
        count * math.prod(operand.shape) * ITEMSIZE[operand.dtype]
        for count, operand in zip(counts, plan.tiles.operands, strict=True)
        if operand.copied
    ]
    return cost.predict_tiles(plan.tiles, problem.bytes(problem.busy_groups), copies)


# Under a `jit` of its own, a model's many equal calls are traced and compiled once.
@functools.partial(jax.jit, static_argnums=0)
def _execute(plan: Plan, x: jax.Array, y: jax.Array, scales: Any, sizes: jax.Array) -> jax.Array:
    if isinstance(plan.tiles, RowTiles):
        return forward.launch(plan.tiles, x, y, scales, sizes)
    return weight_gradient.launch(plan.tiles, x, y, sizes)


KERNEL = Kernel(ranked=_ranked, execute=_execute, predict=_predict)
