"""The candidate configs of the B200's matmul kernel, and what each of them costs."""

import dataclasses
import itertools
import math
from collections.abc import Hashable, Iterator, Sequence

from pallas_kernels.dtypes import ITEMSIZE
from pallas_kernels.hardware import SMEM_ALIGNMENT, Card
from pallas_kernels.matmul import (
    tcgen05,
    tcgen05_plan,
)
from pallas_kernels.matmul.costs import (
    SPLITS,
    TIE,
    TILE_FIELDS,
    TRANSCENDENTALS_PER_CYCLE,
    MatmulSearch,
    panel_for,
    persistent_loop,
    useful_sizes,
    xla_copy,
    xla_finish,
)
from pallas_kernels.matmul.problem import MatmulConfig, Problem
from pallas_kernels.search import (
    SMEM_BYTES_PER_CYCLE,
    STORE_BYTES_PER_CYCLE,
    Costs,
    Work,
    combinations,
    tensor_cycles,
    with_first,
)
from pallas_kernels.thread.tcgen05 import LANES


class Tcgen05(MatmulSearch[tcgen05_plan.Plan]):
    """The kernel for the B200 and its kind."""

    family = "sm100"
    fields = (*TILE_FIELDS, "multicast")
    execute = staticmethod(tcgen05.execute)

    TILE_MS = (16, 32, 64, 96, 128, 160, 192, 224, 256)
    MOST_DEFAULT_STAGES = 12

    STEP_CYCLES = 64  # For a converting warp, or the thread that issues MMAs, to wait and signal.
    VALUES_PER_CYCLE = 16  # A warp's load or store in the epilogue takes two cycles.

    def __init__(self) -> None:
        self.preferences = (self._has_busy_partner,)

    def problem_errors(self, problem: Problem, card: Card) -> Iterator[str]:
        return tcgen05_plan.problem_errors(problem, card)

    def candidates(
        self, problem: Problem, card: Card, given: MatmulConfig
    ) -> Iterator[tcgen05_plan.Plan]:
        # With few tiles, only splitting k can occupy the card.
        tiles = problem.batch * math.ceil(problem.m / 256) * math.ceil(problem.n / LANES)
        fields = self.tile_fields(problem) | {"split_k": SPLITS if tiles < card.sms else (1,)}
        for chosen in combinations(given, fields):
            draft = tcgen05_plan.Plan(problem=problem, card=card, stages=1, panel=1, **chosen)
            yield self.with_stages(draft, given)
            if problem.thin and draft.blocks == 1 and not draft.converts:
                yield self.with_stages(draft, given, tcgen05_plan.half_of_smem(card))

    def tile_fields(self, problem: Problem) -> dict[str, Sequence[int | str]]:
        """Returns the values worth trying for each field that shapes a cluster's tile."""
        least_k = tcgen05_plan.least_tile_k(problem)
        return {
            "tile_m": useful_sizes(self.TILE_MS, problem.m, 128 if problem.transpose_a else 32),
            "tile_n": useful_sizes((LANES, 2 * LANES), problem.n, at_least=LANES),
            "tile_k": useful_sizes((least_k, 2 * least_k), problem.k, at_least=least_k),
            "multicast": ("none", "a"),
        }

    def with_stages[P: tcgen05_plan.Plan](
        self, draft: P, given: MatmulConfig, room: int | None = None
    ) -> P:
        """Gives a draft as many stages as fit in a block or in `room` bytes, and its panel."""
        if any(tcgen05_plan.tile_errors(draft)):
            return draft
        room = (room or draft.card.arch.dynamic_smem_bytes) // SMEM_ALIGNMENT * SMEM_ALIGNMENT
        fitting = (room - draft.fixed_bytes) // draft.stage_bytes
        stages = max(1, min(fitting, self.MOST_DEFAULT_STAGES, draft.waves * draft.steps))
        a, b, *_ = draft.operands
        panel = panel_for(draft.card, a.tile_bytes * draft.blocks, b.tile_bytes)
        return dataclasses.replace(draft, stages=given.stages or stages, panel=given.panel or panel)

    def config_errors(self, plan: tcgen05_plan.Plan) -> Iterator[str]:
        yield from tcgen05_plan.tile_errors(plan)
        yield from tcgen05_plan.stage_errors(plan)

    def distance(self, plan: tcgen05_plan.Plan) -> tuple[int, ...]:
        if any(tcgen05_plan.tile_errors(plan)):
            return 1, plan.blocks, -plan.tile_m % 64, plan.tile_k
        return 0, plan.smem_bytes

    def _has_busy_partner(self, plan: tcgen05_plan.Plan) -> bool:
        """A pair of blocks helps only if the second has a tile too."""
        return plan.blocks == 1 or plan.problem.n > plan.tile_n

    def reorder(self, plans: list[tcgen05_plan.Plan]) -> list[tcgen05_plan.Plan]:
        """Chooses the default among the plans that the model cannot tell apart."""

        def merits(plan: tcgen05_plan.Plan) -> tuple[bool, ...]:
            hides_epilogue = plan.waves == 1 or plan.accumulators > 1
            adds_launch = plans[0].finishes and not plan.finishes
            return plan.gates, hides_epilogue, plan.leaves_room and not adds_launch

        slowest = self.rank(plans[0])[0] * TIE
        tied = itertools.takewhile(lambda plan: self.rank(plan)[0] <= slowest, plans)
        return with_first(max(tied, key=merits), plans)

    def variety(self, plan: tcgen05_plan.Plan) -> Hashable:
        return plan.tile_m, plan.tile_n, plan.blocks, plan.split_k

    def costs(self, plan: tcgen05_plan.Plan) -> Costs:
        problem, (tiles_m, tiles_n) = plan.problem, plan.cluster_tiles
        copies = [
            problem.batch * math.prod(operand.shape) * ITEMSIZE[operand.dtype]
            for operand in plan.operands
            if operand.copied
        ]
        loaded = tiles_n * problem.a_bytes + tiles_m * problem.b_bytes
        return self.tile_costs(plan, loaded, problem.bytes, copies)

    def tile_costs(
        self, plan: tcgen05_plan.Plan, loaded: float, hbm_bytes: float, copies: Sequence[int]
    ) -> Costs:
        """Returns the costs of any op that runs on this kernel.

        Args:
          loaded: The bytes that TMA loads from L2.
          hbm_bytes: The op's least possible traffic.
          copies: The size of each array that XLA must first rearrange.
        """
        problem, (step, stall) = plan.problem, self._step_cycles(plan)
        epilogue = self._epilogue_cycles(plan)
        stored = problem.batch * plan.split_k * problem.m * plan.stored_n * ITEMSIZE[plan.out_dtype]
        kernel = dataclasses.replace(
            persistent_loop(plan, step, stall, epilogue, overlapped=plan.accumulators > 1),
            sm_bytes=plan.waves * plan.steps * plan.mean_stage_bytes,
            l2_bytes=loaded + problem.epilogue_input_bytes + stored,
            hbm_bytes=hbm_bytes,
            cluster_syncs=plan.blocks > 1,
        )
        launches = [*map(xla_copy, copies), kernel]
        if problem.column_sums:
            launches.append(Work(hbm_bytes=problem.b_bytes))
        if not plan.finishes:
            launches += xla_finish(plan, stored)
        return Costs(launches=launches, slot_use=plan.slot_use)

    def _step_cycles(self, plan: tcgen05_plan.Plan) -> tuple[dict[str, float], float]:
        """Returns what one stage costs one SM by resource, and the stall that nothing hides."""
        problem, (a, b, *_), weights = plan.problem, plan.operands, plan.tile_n * plan.tile_k
        flops = 2 * plan.mean_rows * weights
        # TMA writes a stage once. In a pair, each SM reads only its own half of a.
        a_bytes = a.tile_bytes * plan.mean_rows / plan.tile_m
        smem_bytes = plan.mean_stage_bytes + b.tile_bytes + plan.strips * a_bytes
        converting = plan.converts * weights / problem.format.converted_per_cycle
        # With one slot for the converted weights, the conversions and the MMAs take turns. In the
        # simulator, the MMAs still wait for about a quarter of the conversions if there are two.
        stall = converting / plan.weight_slots**2 if plan.converts else 0
        step = {
            "tensor cores": tensor_cycles(plan.card, flops * ITEMSIZE[problem.dtype] / 2),
            "shared memory": smem_bytes / SMEM_BYTES_PER_CYCLE,
            "instructions": converting - stall + self.STEP_CYCLES,
        }
        return step, stall

    def _epilogue_cycles(self, plan: tcgen05_plan.Plan) -> float:
        problem, values = plan.problem, min(plan.mean_rows, plan.problem.m) * plan.stored_tile_n
        storing = max(ITEMSIZE[plan.out_dtype] / STORE_BYTES_PER_CYCLE, 1 / self.VALUES_PER_CYCLE)
        if not plan.finishes:
            return values * storing
        transcendentals = 2 * ((problem.activation or problem.derivative) in ("gelu", "silu"))
        loading = bool(problem.epilogue_input_dtype) / self.VALUES_PER_CYCLE
        exchanging = plan.exchanges * 2 * ITEMSIZE["float32"] / SMEM_BYTES_PER_CYCLE
        moving = storing * problem.epilogue().results + loading + exchanging
        return values * max(moving, transcendentals / TRANSCENDENTALS_PER_CYCLE)
