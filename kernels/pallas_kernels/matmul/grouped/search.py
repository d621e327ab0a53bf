"""The grouped matmul's search space on `mma.sync`, ranked by the dense kernel's cost model."""

import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax

from pallas_kernels.dtypes import ITEMSIZE
from pallas_kernels.hardware import Card
from pallas_kernels.hopper.warp_specialized import WGMMA_M
from pallas_kernels.matmul import search
from pallas_kernels.matmul.grouped import wgmma
from pallas_kernels.matmul.grouped.mma_sync import Plan, execute
from pallas_kernels.matmul.grouped.problem import GroupedProblem
from pallas_kernels.matmul.grouped.wgmma import GradientTiles, RowTiles, Tiles
from pallas_kernels.matmul.grouped.wgmma import Plan as WgmmaPlan
from pallas_kernels.matmul.problem import MatmulConfig, label
from pallas_kernels.matmul.search import with_fields
from pallas_kernels.op import Kernel, Table
from pallas_kernels.search import combinations, interleaved, options, rank, refuse_any
from pallas_kernels.tuning import ConfigError, Prediction

# The grouped matmul's search space on `mma.sync`, ranked by the dense kernel's cost model.


MMA_SYNC_FIELDS = (
    "stages",
    "tile_m",
    "tile_n",
    "tile_k",
    "split_k",
    "panel",
    "warps_m",
    "warps_n",
    "tma",
)


@functools.lru_cache(maxsize=256)
def _mma_sync_ranked(problem: GroupedProblem, card: Card, given: MatmulConfig) -> list[Plan]:
    if (given.split_k or 1) > 1:
        raise ConfigError("ragged_dot does not split k")
    if problem.weight_gradient and given.tma:
        raise ConfigError("the weights' gradient needs tma=False, to stop at a group's last row")
    given = dataclasses.replace(
        given, split_k=1, tma=False if problem.weight_gradient else given.tma
    )
    plans = search.ranked_by(
        lambda typical: _mma_sync_predict(Plan(problem, typical)).seconds,
        problem.typical,
        card,
        given,
    )
    return [Plan(problem, typical) for typical in plans]


def _mma_sync_predict(plan: Plan) -> Prediction:
    problem, (a, b, *_) = plan.problem, plan.tiles.sides
    copies = [a.bytes] * a.padded
    copies += [b.bytes * (1 if problem.weight_gradient else problem.groups)] * (
        plan.tiles.weights.copied
    )
    return search.mma_sync_predict_tiles(plan.modelled, problem.bytes(problem.busy_groups), copies)


def _by_family(plans: Sequence[Plan]) -> list[Plan]:
    return interleaved(plans, lambda plan: search.family(plan.typical))


MMA_SYNC_KERNEL = Kernel(
    ranked=_mma_sync_ranked, execute=execute, predict=_mma_sync_predict, search_order=_by_family
)


# The grouped matmul's search space, ranked by the dense kernel's cost model.


WGMMA_FIELDS = (
    *("stages", "tile_m", "tile_n", "tile_k", "pingpong", "swap"),
    *("multicast", "panel", "split_k", "cluster_k"),
)
THIN = 64  # With no more rows in a group, reading the weights takes most of the time.
# Uneven groups blur the waves that the cost model counts. Rows that are multiplied in vain do not.
TIE, OVERHANG = 1.15, 0.1


@functools.lru_cache(maxsize=256)
def _wgmma_ranked(problem: GroupedProblem, card: Card, given: MatmulConfig) -> list[WgmmaPlan]:
    def finish(draft: Any) -> Any:
        refuse_any(_faults(draft, given), 3)
        return search.finish(given, draft)

    drafts = _drafts(problem, card, given)
    ranked = rank(drafts, finish, _seconds, search.PREFERENCES)
    tied = (tiles for tiles in ranked if _seconds(tiles) <= TIE * _seconds(ranked[0]))
    thin = problem.matmul.m <= THIN * problem.busy_groups
    best = max(
        tied, key=lambda tiles: (tiles.overhang <= OVERHANG, 0 if thin else search.sharing(tiles))
    )
    return [WgmmaPlan(tiles) for tiles in (best, *(x for x in ranked if x is not best))]


def _seconds(tiles: Tiles) -> float:
    return _wgmma_predict(WgmmaPlan(tiles)).seconds


def _drafts(grouped: GroupedProblem, card: Card, given: MatmulConfig) -> Iterator[Tiles]:
    gradient = grouped.weight_gradient
    problem = grouped.typical if gradient else grouped.matmul
    line = 128 // ITEMSIZE[problem.dtype]
    m = grouped.typical.m
    thin = not gradient and m <= 2 * THIN
    swaps = (True,) if problem.format.in_registers else (False, True) if thin else (False,)
    tile_ks = (line,) if gradient else (line, 2 * line, 4 * line) if thin else (line, 2 * line)
    wide = search.useful(search.ROWS, problem.n, at_least=128)
    for swap in options(given, "swap", *swaps):
        fields = {
            "tile_m": search.useful(
                search.COLUMNS if swap else search.ROWS, m, 16 if swap else 128
            ),
            "tile_n": wide,
            "tile_k": search.useful(tile_ks, problem.k, at_least=2 * line),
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
    for name, multiple in (("tile_n", WGMMA_M), ("tile_k", line)):
        if (value := getattr(tiles, name)) % multiple:
            yield f"{name}={value} must be a multiple of {multiple} for ragged_dot"


def _wgmma_predict(plan: WgmmaPlan) -> Prediction:
    problem = plan.problem
    counts = (1, 1 if problem.weight_gradient else problem.groups)
    copies = [
        count * math.prod(operand.shape) * ITEMSIZE[operand.dtype]
        for count, operand in zip(counts, plan.tiles.operands, strict=True)
        if operand.copied
    ]
    return search.wgmma_predict_tiles(plan.tiles, problem.bytes(problem.busy_groups), copies)


# Under a `jit` of its own, a model's many equal calls are traced and compiled once.
@functools.partial(jax.jit, static_argnums=0)
def _execute(
    plan: WgmmaPlan, x: jax.Array, y: jax.Array, scales: Any, sizes: jax.Array
) -> jax.Array:
    if isinstance(plan.tiles, RowTiles):
        return wgmma.forward_launch(plan.tiles, x, y, scales, sizes)
    return wgmma.weight_gradient_launch(plan.tiles, x, y, sizes)


WGMMA_KERNEL = Kernel(ranked=_wgmma_ranked, execute=_execute, predict=_wgmma_predict)


# The grouped matmul's kernel for each generation.


RAGGED_DOT = Table(
    name=lambda problem: "ragged_dot",
    config_type=MatmulConfig,
    label=lambda problem, config: label(config),
    kernels={
        "sm80": with_fields("sm80", MMA_SYNC_KERNEL, *MMA_SYNC_FIELDS),
        "sm90": with_fields("sm90", WGMMA_KERNEL, *WGMMA_FIELDS),
    },
)
