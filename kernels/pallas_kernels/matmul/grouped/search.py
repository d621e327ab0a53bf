"""The grouped matmul's candidates for each generation. The dense cost models rank them."""

import dataclasses
import math
from collections.abc import Hashable, Iterator, Sequence

from pallas_kernels.dtypes import ITEMSIZE
from pallas_kernels.hardware import Card
from pallas_kernels.hopper.warp_specialized import WGMMA_M
from pallas_kernels.matmul import mma_sync_plan
from pallas_kernels.matmul.costs import LINE_BYTES, useful_sizes
from pallas_kernels.matmul.grouped import mma_sync, tcgen05, wgmma
from pallas_kernels.matmul.grouped.problem import GroupedProblem
from pallas_kernels.matmul.operands import Operand
from pallas_kernels.matmul.plan import PlanOnMatmul
from pallas_kernels.matmul.problem import MatmulConfig, label
from pallas_kernels.matmul.search import MMA_SYNC, TCGEN05, WGMMA, OnMatmul
from pallas_kernels.op import Op
from pallas_kernels.search import Costs, combinations, options, with_first


class Wgmma(OnMatmul[GroupedProblem, MatmulConfig, wgmma.Tiles]):
    """Hopper's kernel."""

    dense = WGMMA
    fields = WGMMA.fields
    execute = staticmethod(wgmma.execute)

    THIN_ROWS = 64  # With no more rows in a group, reading the weights takes most of the time.
    # Uneven groups blur the waves that the cost model counts, so times within this factor tie.
    TIE = 1.15
    # A tie goes to a plan that multiplies at most this share of rows beyond their groups' ends.
    MOST_OVERHANG = 0.1

    def given_errors(
        self, problem: GroupedProblem, card: Card, given: MatmulConfig
    ) -> Iterator[str]:
        yield from super().given_errors(problem, card, given)
        if (given.split_k or 1) > 1 or given.cluster_k:
            yield "ragged_dot does not split k"
        if given.multicast == "b" or (problem.weight_gradient and given.multicast == "a"):
            yield f"ragged_dot cannot use multicast={given.multicast!r} here"
        if problem.weight_gradient and given.swap:
            yield "the weights' gradient needs swap=False"
        line = LINE_BYTES // ITEMSIZE[problem.matmul.dtype]
        for name, multiple in (("tile_n", WGMMA_M), ("tile_k", line)):
            if (value := getattr(given, name) or 0) % multiple:
                yield f"{name}={value} must be a multiple of {multiple} for ragged_dot"

    def candidates(
        self, problem: GroupedProblem, card: Card, given: MatmulConfig
    ) -> Iterator[wgmma.Plan]:
        gradient, rows = problem.weight_gradient, problem.typical.m
        matmul = problem.typical if gradient else problem.matmul
        make = wgmma.GradientTiles if gradient else wgmma.RowTiles
        line = LINE_BYTES // ITEMSIZE[matmul.dtype]
        if gradient:
            swaps, tile_ks = [False], [line]
        elif rows <= 2 * self.THIN_ROWS:
            swaps, tile_ks = [False, True], [line, 2 * line, 4 * line]
        else:
            swaps, tile_ks = [False], [line, 2 * line]
        if matmul.format.in_registers:  # Only `wgmma`'s left operand can come from registers.
            swaps = [True]
        for swap in options(given, "swap", *swaps):
            tile_ms, at_least = (WGMMA.COLUMNS, 16) if swap else (WGMMA.ROWS, 128)
            fields = {
                "tile_m": useful_sizes(tile_ms, rows, at_least),
                "tile_n": useful_sizes(WGMMA.ROWS, matmul.n, at_least=128),
                "tile_k": useful_sizes(tile_ks, matmul.k, at_least=2 * line),
                "pingpong": (False, True),
                "multicast": ("none",) if gradient else ("none", "a"),
            }
            for chosen in combinations(given, fields):
                chosen |= {"swap": swap, "stages": 1, "panel": 1, "split_k": 1}
                draft = make(grouped=problem, problem=matmul, card=card, **chosen)
                tiles = WGMMA.with_stages(draft, given)
                yield PlanOnMatmul(problem, tiles, tiles.config)

    def reorder(self, plans: list[wgmma.Plan]) -> list[wgmma.Plan]:
        problem, slowest = plans[0].problem, self.TIE * self.rank(plans[0])[0]
        thin = problem.rows <= self.THIN_ROWS * problem.busy_groups

        def merits(plan: wgmma.Plan) -> tuple[bool, int]:
            tokens = 0 if thin else WGMMA.tokens_per_conversion(plan.tiles)
            return plan.tiles.overhang <= self.MOST_OVERHANG, tokens

        tied = (plan for plan in plans if self.rank(plan)[0] <= slowest)
        return with_first(max(tied, key=merits), plans)

    def costs(self, plan: wgmma.Plan) -> Costs:
        problem = plan.problem
        copies = _copies(problem, plan.tiles.operands)
        return WGMMA.tile_costs(plan.tiles, problem.bytes(problem.busy_groups), copies)


class Tcgen05(OnMatmul[GroupedProblem, MatmulConfig, tcgen05.Tiles]):
    """The B200's kernel."""

    dense = TCGEN05
    fields = TCGEN05.fields
    execute = staticmethod(tcgen05.execute)

    def problem_errors(self, problem: GroupedProblem, card: Card) -> Iterator[str]:
        yield from TCGEN05.problem_errors(problem.typical, card)
        if problem.weight_gradient and problem.matmul.dtype == "float32":
            yield "the sm100 kernel has no weights' gradient in float32, which it cannot transpose"

    def given_errors(
        self, problem: GroupedProblem, card: Card, given: MatmulConfig
    ) -> Iterator[str]:
        yield from super().given_errors(problem, card, given)
        if (given.split_k or 1) > 1:
            yield "ragged_dot does not split k"

    def candidates(
        self, problem: GroupedProblem, card: Card, given: MatmulConfig
    ) -> Iterator[tcgen05.Plan]:
        gradient = problem.weight_gradient
        matmul = problem.typical if gradient else problem.matmul
        make = tcgen05.GradientTiles if gradient else tcgen05.RowTiles
        fields = TCGEN05.tile_fields(problem.typical) | {"split_k": (1,)}
        for chosen in combinations(given, fields):
            draft = make(grouped=problem, problem=matmul, card=card, stages=1, panel=1, **chosen)
            tiles = TCGEN05.with_stages(draft, given)
            yield PlanOnMatmul(problem, tiles, tiles.config)

    def variety(self, plan: tcgen05.Plan) -> Hashable:
        return TCGEN05.variety(plan.tiles)

    def costs(self, plan: tcgen05.Plan) -> Costs:
        problem, tiles = plan.problem, plan.tiles
        loaded = tiles.items * tiles.blocks * tiles.steps * tiles.mean_stage_bytes
        copies = _copies(problem, tiles.operands)
        return TCGEN05.tile_costs(tiles, loaded, problem.bytes(problem.busy_groups), copies)


def _copies(problem: GroupedProblem, operands: Sequence[Operand]) -> list[int]:
    """Returns the size of each of the two operands that XLA must first rearrange for TMA."""
    matrices = (1, 1 if problem.weight_gradient else problem.groups)
    return [
        count * math.prod(operand.shape) * ITEMSIZE[operand.dtype]
        for count, operand in zip(matrices, operands[:2], strict=True)
        if operand.copied
    ]


class MmaSync(OnMatmul[GroupedProblem, MatmulConfig, mma_sync_plan.Plan]):
    """Ampere's kernel, which also runs on every later card."""

    dense = MMA_SYNC
    fields = MMA_SYNC.fields
    execute = staticmethod(mma_sync.execute)

    def problem_errors(self, problem: GroupedProblem, card: Card) -> Iterator[str]:
        return MMA_SYNC.problem_errors(problem.typical, card)

    def given_errors(
        self, problem: GroupedProblem, card: Card, given: MatmulConfig
    ) -> Iterator[str]:
        yield from super().given_errors(problem, card, given)
        if (given.split_k or 1) > 1:
            yield "ragged_dot does not split k"
        if given.persistent:
            yield "ragged_dot needs persistent=False for the sm80 kernel"
        if problem.weight_gradient and given.tma:
            yield "the weights' gradient needs tma=False, to stop at a group's last row"

    def candidates(
        self, problem: GroupedProblem, card: Card, given: MatmulConfig
    ) -> Iterator[mma_sync.Plan]:
        tma = False if problem.weight_gradient else given.tma
        given = dataclasses.replace(given, split_k=1, tma=tma, persistent=False)
        for typical in MMA_SYNC.candidates(problem.typical, card, given):
            yield PlanOnMatmul(problem, typical, typical.config)

    def variety(self, plan: mma_sync.Plan) -> Hashable:
        return MMA_SYNC.variety(plan.tiles)

    def costs(self, plan: mma_sync.Plan) -> Costs:
        problem, whole = plan.problem, mma_sync.whole_tiles(plan)
        a, b, *_ = whole.sides
        copies = [a.bytes] if a.padded else []
        if whole.copies_b:
            copies.append(b.bytes * (1 if problem.weight_gradient else problem.groups))
        return MMA_SYNC.tile_costs(
            mma_sync.modelled_tiles(plan), problem.bytes(problem.busy_groups), copies
        )


RAGGED_DOT = Op[GroupedProblem, MatmulConfig, wgmma.Plan | tcgen05.Plan | mma_sync.Plan](
    name=lambda problem: "ragged_dot",
    config_type=MatmulConfig,
    label=lambda problem, config: label(config),
    kernels=(Wgmma(), Tcgen05(), MmaSync()),
)
