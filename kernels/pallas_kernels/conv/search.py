"""The convolution's candidates for each generation. The matmul's cost models rank them."""

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Iterator

from pallas_kernels.conv import mma_sync, wgmma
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
from pallas_kernels.dtypes import ITEMSIZE
from pallas_kernels.hardware import Card
from pallas_kernels.matmul import mma_sync_plan, wgmma_plan
from pallas_kernels.matmul.costs import even_splits, useful_sizes
from pallas_kernels.matmul.problem import MatmulConfig
from pallas_kernels.matmul.search import MMA_SYNC, WGMMA, OnMatmul
from pallas_kernels.op import Op
from pallas_kernels.search import Costs, combinations, options
from pallas_kernels.thread.instructions import CHUNK


class Wgmma(OnMatmul[Problem, ConvConfig, wgmma_plan.Plan]):
    """Hopper's kernel."""

    dense = WGMMA
    fields = (*TILE_FIELDS, "tiling", "multicast")
    execute = staticmethod(wgmma.execute)

    TILE_MS = (64, 128, 192, 256)

    def __init__(self) -> None:
        super().__init__()
        self.preferences = (self._spares_registers, *self.preferences)

    def _spares_registers(self, plan: wgmma.Plan) -> bool:
        """A producer that finds windows needs registers which larger accumulators would take."""
        return plan.tiles.accumulator_registers <= WGMMA.MOST_ACCUMULATOR_REGISTERS

    def given_errors(self, problem: Problem, card: Card, given: ConvConfig) -> Iterator[str]:
        yield from super().given_errors(problem, card, given)
        if (given.tile_m or 0) > wgmma.MOST_TILE_M:
            yield f"tile_m={given.tile_m} is over the limit of {wgmma.MOST_TILE_M}"
        if not (layouts := self._layouts(problem, given)):
            yield f"{wgmma.LINES_REQUIREMENT}; tile_n must be a multiple of those channels"
        for layout in layouts:
            if (given.tile_n or 0) % (multiple := self._tile_n_multiple(layout)):
                yield f"tile_n={given.tile_n} must be a multiple of {multiple} for these operands"

    def _layouts(self, problem: Problem, given: ConvConfig) -> list[Layout]:
        takes_lines = wgmma.takes_lines(problem)
        # `tile_n` has another meaning in that tiling, so the tiling must then be named too.
        if given.tile_n:
            channels = summed_and_produced(problem)[1]
            takes_lines = takes_lines and given.tiling == "lines" and given.tile_n % channels == 0
        tilings = options(given, "tiling", *TILINGS)
        return [Layout(problem, name) for name in tilings if name != "lines" or takes_lines]

    def _tile_n_multiple(self, layout: Layout) -> int:
        """A right operand with n contiguous arrives in whole swizzle lines."""
        k_major = wgmma.as_matmul(layout).transpose_b
        return 8 if k_major else tile_k(layout.problem, layout.tiling)

    def candidates(self, problem: Problem, card: Card, given: ConvConfig) -> Iterator[wgmma.Plan]:
        for layout in self._layouts(problem, given):
            for draft in self._drafts(layout, card, given):
                # Try no split, and the splits that fill half a wave, one wave and two.
                waves = draft.items * math.prod(draft.cluster) / card.sms
                splits = even_splits(draft, (int(share / waves) for share in (0, 0.5, 1, 2)))
                for split_k in options(given, "split_k", *splits):
                    tiles = dataclasses.replace(draft, split_k=split_k)
                    tiles = WGMMA.with_stages(tiles, MatmulConfig(stages=given.stages))
                    yield wgmma.plan_of(layout, tiles)

    def _drafts(self, layout: Layout, card: Card, given: ConvConfig) -> Iterator[wgmma_plan.Plan]:
        matmul, multiple = wgmma.as_matmul(layout), self._tile_n_multiple(layout)
        columns = [size for size in WGMMA.COLUMNS if size % multiple == 0]
        fields = {
            "tile_m": useful_sizes(self.TILE_MS, matmul.m, at_least=128),
            "tile_n": useful_sizes(columns, matmul.n, at_least=16),
            "pingpong": (False, True),
            "multicast": (False, True),
        }
        make: Callable[..., wgmma_plan.Plan] = wgmma_plan.Plan
        if layout.tiling == "lines":
            channels = summed_and_produced(layout.problem)[1]
            fields["tile_n"] = list(range(2 * channels, max(WGMMA.COLUMNS) + 1, channels))
            make = functools.partial(wgmma.LineTiles, channels=channels)
        for chosen in combinations(given, fields):
            chosen["multicast"] = "b" if chosen["multicast"] else "none"
            chosen["tile_k"] = tile_k(layout.problem, layout.tiling)
            yield make(
                problem=matmul, card=card, stages=1, swap=False, split_k=1, panel=1, **chosen
            )

    def preference_group(self, plan: wgmma.Plan) -> Hashable:
        return wgmma.layout_of(plan)

    def costs(self, plan: wgmma.Plan) -> Costs:
        problem, layout = plan.problem, wgmma.layout_of(plan)
        copies = []
        if layout.border or layout.rows_contiguous:
            channel_bytes = layout.rows * layout.planes * ITEMSIZE[problem.dtype]
            copies = [channel_bytes * problem.in_channels, channel_bytes * problem.out_channels]
        costs = WGMMA.tile_costs(plan.tiles, problem.bytes, copies)
        useful_share = problem.flops / plan.tiles.problem.flops
        if layout.tiling == "lines":
            useful_share /= wgmma.LINE_TAPS
        return dataclasses.replace(costs, slot_use=costs.slot_use * useful_share)


class MmaSync(OnMatmul[Problem, ConvConfig, mma_sync_plan.Plan]):
    """Ampere's kernel, which also runs on every later card."""

    dense = MMA_SYNC
    fields = SM80_FIELDS
    execute = staticmethod(mma_sync.execute)

    def problem_errors(self, problem: Problem, card: Card) -> Iterator[str]:
        return MMA_SYNC.problem_errors(mma_sync.as_matmul(problem), card)

    def candidates(
        self, problem: Problem, card: Card, given: ConvConfig
    ) -> Iterator[mma_sync.Plan]:
        matmul = mma_sync.as_matmul(problem)
        # A `ConvConfig` has neither of these fields.
        fixed = dataclasses.replace(as_matmul_config(given), warps_k=1, persistent=False)
        for tiles in MMA_SYNC.candidates(matmul, card, fixed):
            yield mma_sync.plan_of(problem, tiles)

    def variety(self, plan: mma_sync.Plan) -> Hashable:
        return MMA_SYNC.variety(plan.tiles)

    def costs(self, plan: mma_sync.Plan) -> Costs:
        problem, itemsize = plan.problem, ITEMSIZE[plan.problem.dtype]
        shapes = (problem.shapes[name] for name in OPERANDS[problem.computes])
        # XLA pads an operand whose rows are no whole number of `cp.async`'s chunks.
        copies = [math.prod(shape) * itemsize for shape in shapes if shape[-1] * itemsize % CHUNK]
        costs = MMA_SYNC.tile_costs(plan.tiles, problem.bytes, copies)
        useful_share = problem.flops / plan.tiles.problem.flops
        return dataclasses.replace(costs, slot_use=costs.slot_use * useful_share)


CONV = Op[Problem, ConvConfig, wgmma.Plan | mma_sync.Plan](
    name=lambda problem: "conv2d",
    config_type=ConvConfig,
    label=label,
    kernels=(Wgmma(), MmaSync()),
)
