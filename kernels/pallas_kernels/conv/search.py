"""A convolution's search space: the `mma.sync` matmul's, ranked by that cost model."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator

from pallas_kernels.conv import wgmma
from pallas_kernels.conv.mma_sync import Plan as MmaSyncPlan
from pallas_kernels.conv.mma_sync import as_matmul, execute
from pallas_kernels.conv.problem import (
    OPERANDS,
    SM80_FIELDS,
    TILE_FIELDS,
    TILINGS,
    ConvConfig,
    Layout,
    Problem,
    as_matmul_config,
    label,
    summed_and_produced,
    tile_k,
)
from pallas_kernels.conv.wgmma import MOST_TILE_M, Plan, plan_as_matmul
from pallas_kernels.conv.wgmma import execute as wgmma_execute
from pallas_kernels.dtypes import ITEMSIZE
from pallas_kernels.hardware import Card
from pallas_kernels.matmul import search, wgmma_plan
from pallas_kernels.matmul.problem import MatmulConfig
from pallas_kernels.matmul.search import with_fields
from pallas_kernels.op import Kernel, Table
from pallas_kernels.search import combinations, interleaved, options, rank
from pallas_kernels.thread.instructions import CHUNK
from pallas_kernels.tuning import ConfigError, Prediction

# A convolution's search space: the `mma.sync` matmul's, ranked by that cost model.


@functools.lru_cache(maxsize=1024)
def _mma_sync_ranked(problem: Problem, card: Card, given: ConvConfig) -> list[MmaSyncPlan]:
    plans = search.ranked_by(
        lambda tiles: _mma_sync_predict(MmaSyncPlan(problem, tiles)).seconds,
        as_matmul(problem),
        card,
        as_matmul_config(given),
    )
    return [MmaSyncPlan(problem, tiles) for tiles in plans]


def _mma_sync_predict(plan: MmaSyncPlan) -> Prediction:
    problem, itemsize = plan.problem, ITEMSIZE[plan.problem.dtype]
    shapes = (problem.shapes[name] for name in OPERANDS[problem.computes])
    copies = [math.prod(shape) * itemsize for shape in shapes if shape[-1] * itemsize % CHUNK]
    prediction = search.mma_sync_predict_tiles(plan.tiles, problem.bytes, copies)
    useful_share = problem.flops / plan.tiles.problem.flops
    return dataclasses.replace(prediction, slot_use=prediction.slot_use * useful_share)


MMA_SYNC_KERNEL = Kernel(
    ranked=_mma_sync_ranked,
    execute=execute,
    predict=_mma_sync_predict,
    search_order=lambda plans: interleaved(plans, lambda plan: search.family(plan.tiles)),
)


# A convolution's search space, ranked by the matmul's cost model. The first is the heuristic.


ROWS = (64, 128, 192, 256)


@functools.lru_cache(maxsize=1024)
def _wgmma_ranked(problem: Problem, card: Card, given: ConvConfig) -> list[Plan]:
    if (given.tile_m or 0) > MOST_TILE_M:
        raise ConfigError(f"tile_m={given.tile_m} is over the limit of {MOST_TILE_M}")

    def finish(draft: Plan) -> Plan:
        return Plan(draft.layout, search.finish(MatmulConfig(stages=given.stages), draft.tiles))

    def on_tiles(preferred: Callable[[wgmma_plan.Plan], bool]) -> Callable[[Plan], bool]:
        return lambda plan: preferred(plan.tiles)

    tilings = [
        name
        for name in options(given, "tiling", *TILINGS)
        if name != "lines" or _takes_lines(problem, given)
    ]
    if not tilings:
        raise ConfigError(f"{wgmma.NEEDS}; tile_n must be a multiple of those channels")
    layouts = (Layout(problem, tiling) for tiling in tilings)
    return rank(
        (draft for layout in layouts for draft in _drafts(layout, card, given)),
        finish,
        cost=lambda plan: _wgmma_predict(plan).seconds,
        preferences=[*map(on_tiles, search.PREFERENCES)],
        group=lambda plan: plan.layout,
    )


def _takes_lines(problem: Problem, given: ConvConfig) -> bool:
    """`tile_n` has another meaning there, so it applies only if that tiling is named too."""
    if given.tile_n and (given.tiling != "lines" or given.tile_n % summed_and_produced(problem)[1]):
        return False
    return wgmma.applies(problem)


def _drafts(layout: Layout, card: Card, given: ConvConfig) -> Iterator[Plan]:
    problem, depth = plan_as_matmul(layout), tile_k(layout.problem, layout.tiling)
    # A right operand with n contiguous arrives in whole swizzle lines.
    line = 8 if problem.transpose_b else depth
    if (given.tile_n or 0) % line:
        raise ConfigError(f"tile_n={given.tile_n} must be a multiple of {line} for these operands")
    columns = tuple(size for size in search.COLUMNS if size % line == 0)
    fields = {
        "tile_m": search.useful(ROWS, problem.m, at_least=128),
        "tile_n": search.useful(columns, problem.n, at_least=16),
        "pingpong": (False, True),
        "multicast": (False, True),
    }
    make: Callable[..., wgmma_plan.Plan] = wgmma_plan.Plan
    if layout.tiling == "lines":
        channels = summed_and_produced(layout.problem)[1]
        fields["tile_n"] = list(range(2 * channels, max(search.COLUMNS) + 1, channels))
        make = functools.partial(wgmma.Tiles, channels=channels)
    for chosen in combinations(given, fields):
        chosen |= {"multicast": "b" if chosen["multicast"] else "none", "tile_k": depth}
        draft = make(problem=problem, card=card, stages=1, swap=False, split_k=1, panel=1, **chosen)
        for split_k in options(given, "split_k", *_splits(draft)):
            yield Plan(layout, dataclasses.replace(draft, split_k=split_k))


def _splits(draft: wgmma_plan.Plan) -> list[int]:
    """No split, and those that come closest to filling half, one and two waves of blocks."""
    waves = draft.items * math.prod(draft.cluster) / draft.card.sms
    wanted = (max(1, int(share / waves)) for share in (0, 0.5, 1, 2))
    return sorted({math.ceil(draft.k_tiles / math.ceil(draft.k_tiles / parts)) for parts in wanted})


def _wgmma_predict(plan: Plan) -> Prediction:
    problem, layout = plan.problem, plan.layout
    copies = []
    if layout.border or layout.rows_contiguous:
        channel_bytes = layout.rows * layout.planes * ITEMSIZE[problem.dtype]
        copies = [channel_bytes * problem.in_channels, channel_bytes * problem.out_channels]
    prediction = search.wgmma_predict_tiles(plan.tiles, problem.bytes, copies)
    useful_share = problem.flops / plan.tiles.problem.flops
    if layout.tiling == "lines":
        useful_share /= wgmma.TAPS
    return dataclasses.replace(prediction, slot_use=prediction.slot_use * useful_share)


WGMMA_KERNEL = Kernel(ranked=_wgmma_ranked, execute=wgmma_execute, predict=_wgmma_predict)


# The convolution's kernel for each generation.


CONV = Table(
    name=lambda problem: "conv2d",
    config_type=ConvConfig,
    label=label,
    kernels={
        "sm80": with_fields("sm80", MMA_SYNC_KERNEL, *SM80_FIELDS),
        "sm90": with_fields("sm90", WGMMA_KERNEL, *TILE_FIELDS, "tiling", "multicast"),
    },
)
