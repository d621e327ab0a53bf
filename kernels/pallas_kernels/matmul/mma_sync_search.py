"""The candidate configs of Ampere's matmul kernel, and what each of them costs."""

import dataclasses
import math
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

from pallas_kernels.dtypes import ITEMSIZE
from pallas_kernels.hardware import SMEM_ALIGNMENT, WARP, Card
from pallas_kernels.matmul import (
    mma_sync,
    mma_sync_plan,
)
from pallas_kernels.matmul.costs import (
    ACTIVATION_INSTRUCTIONS,
    LINE_BYTES,
    TILE_FIELDS,
    MatmulSearch,
    even_splits,
    panel_for,
    useful_sizes,
    xla_copy,
    xla_finish,
)
from pallas_kernels.matmul.formats import FP8
from pallas_kernels.matmul.problem import MatmulConfig, Problem
from pallas_kernels.search import (
    SMEM_BYTES_PER_CYCLE,
    STORE_BYTES_PER_CYCLE,
    Costs,
    Work,
    combinations,
    options,
    tensor_cycles,
)
from pallas_kernels.thread.instructions import CHUNK, MMA_M, MMA_N


class MmaSync(MatmulSearch[mma_sync_plan.Plan]):
    """Ampere's kernel, which also runs on every later card."""

    family = "sm80"
    fields = (*TILE_FIELDS, "warps_m", "warps_n", "tma")
    execute = staticmethod(mma_sync.execute)

    TILES = (16, 32, 64, 128, 256)
    WARPS = (1, 2, 4, 8)
    MOST_DEFAULT_STAGES = 6

    SCHEDULERS = 4
    STEP_INSTRUCTIONS = 20  # For the barrier, the slots and the pointers.
    ROUNDING_INSTRUCTIONS = 2  # For each register that is rounded to tf32.
    BARRIER_CYCLES = 40  # The tensor cores idle for these, unless another block has work.
    EPILOGUE_INSTRUCTIONS = 3  # For each value, to stage, round and store it.
    HALF_LINE_COST = 1.15  # What L2 and HBM charge for a row that is less than a cache line.

    def __init__(self) -> None:
        self.preferences = (self._fills_every_part, self._loads_ahead, self._has_room_to_widen)

    def problem_errors(self, problem: Problem, card: Card) -> Iterator[str]:
        return mma_sync_plan.problem_errors(problem, card)

    def candidates(
        self, problem: Problem, card: Card, given: MatmulConfig
    ) -> Iterator[mma_sync_plan.Plan]:
        line = LINE_BYTES // ITEMSIZE[problem.dtype]
        tile_ks = [line // 2, line, 2 * line] if problem.k > line else [line // 2, line]
        if problem.thin and problem.format.in_registers and problem.k > 2 * line:
            tile_ks.append(4 * line)  # Narrow weights make small stages.
        least_m = max(64 if given.tile_n or given.warps_m else 32, 32 * (given.warps_m or 1))
        fields: dict[str, Sequence[Any]] = {
            "tile_m": useful_sizes(self.TILES, problem.m, at_least=least_m),
            "tile_n": useful_sizes(self.TILES, problem.n, max(128, 32 * (given.warps_n or 1))),
            "tile_k": tile_ks,
            "tma": [not any(mma_sync_plan.tma_errors(problem, card))],
        }
        for tile in combinations(given, fields):
            drafts = [
                mma_sync_plan.Plan(
                    problem=problem, card=card, stages=2, split_k=1, panel=1, **tile, **layout
                )
                for layout in self._warp_layouts(given)
            ]
            valid = [draft for draft in drafts if not any(mma_sync_plan.tile_errors(draft))]
            if not valid:  # Their errors may be needed.
                yield from drafts
            for warps in {draft.warps for draft in valid}:
                best = min((x for x in valid if x.warps == warps), key=self._reading_cost)
                yield from self._schedules(best, given)

    def _warp_layouts(self, given: MatmulConfig) -> list[dict[str, Any]]:
        """Returns the layouts of 4 and of 8 warps, or else the caller's, to be rejected."""
        every = combinations(given, {"warps_m": self.WARPS, "warps_n": self.WARPS})
        layouts = [layout for layout in every if math.prod(layout.values()) in (4, 8)]
        return layouts or [{"warps_m": given.warps_m or 1, "warps_n": given.warps_n or 1}]

    def _reading_cost(self, plan: mma_sync_plan.Plan) -> float:
        """Each warp converts the weights that it reads, which costs more than reading them."""
        per_column = 2 if plan.conversion_instructions else 1
        return plan.warp_m + per_column * plan.warp_n

    def _schedules(
        self, draft: mma_sync_plan.Plan, given: MatmulConfig
    ) -> Iterator[mma_sync_plan.Plan]:
        """Yields splits that fill the SMs, with the stages that fit one or two blocks on each."""
        card, (a, b, *_) = draft.card, draft.tiles
        panel = given.panel or panel_for(card, a.bytes, b.bytes)
        wanted = (int(per_sm * card.sms / draft.blocks) for per_sm in (0, 0.5, 1, 2, 3, 4))
        reserved = SMEM_ALIGNMENT * (1 + (draft.tma or bool(draft.problem.prologue)))
        for split_k in options(given, "split_k", *even_splits(draft, wanted)):
            most = min(self.MOST_DEFAULT_STAGES, math.ceil(draft.k_tiles / split_k) + 1)
            rooms = (card.arch.smem_bytes // blocks - reserved for blocks in (1, 2))
            counts = {max(2, min(room // draft.stage_bytes, most)) for room in rooms}
            for stages in options(given, "stages", *sorted(counts)):
                yield dataclasses.replace(draft, stages=stages, split_k=split_k, panel=panel)

    def config_errors(self, plan: mma_sync_plan.Plan) -> Iterator[str]:
        yield from mma_sync_plan.tile_errors(plan)
        yield from mma_sync_plan.stage_errors(plan)

    def distance(self, plan: mma_sync_plan.Plan) -> tuple[int, ...]:
        if any(mma_sync_plan.tile_errors(plan)):
            # The candidate nearest to a common plan names the caller's field that is at fault.
            from_common_warp_tile = abs(plan.warp_m - 32) + abs(plan.warp_n - 32)
            return 1, abs(plan.warps - 6), from_common_warp_tile, -plan.tile_k
        return 0, plan.smem_bytes

    def _fills_every_part(self, plan: mma_sync_plan.Plan) -> bool:
        return (plan.split_k - 1) * plan.steps < plan.k_tiles

    def _loads_ahead(self, plan: mma_sync_plan.Plan) -> bool:
        """With two stages, a step waits for the copies that it has just issued."""
        return plan.stages > min(2, plan.steps)

    def _has_room_to_widen(self, plan: mma_sync_plan.Plan) -> bool:
        """On a B200, ptxas widens `mma.sync`'s FP8 operands to 16 bits, in further registers."""
        widens = plan.card.arch.family == "sm100" and plan.problem.dtype in FP8
        return not widens or (plan.accumulator_registers <= 32 and plan.tile_k <= 128)

    def variety(self, plan: mma_sync_plan.Plan) -> Hashable:
        return plan.tile_m, plan.tile_n, plan.warps, plan.split_k

    def neighbours(self, plan: mma_sync_plan.Plan) -> list[dict[str, Any]]:
        changes = [{"stages": x} for x in (plan.stages - 1, plan.stages + 1) if x > 1]
        if plan.warps_m > 1:
            changes.append({"warps_m": plan.warps_m // 2, "warps_n": plan.warps_n * 2})
        if plan.warps_n > 1:
            changes.append({"warps_m": plan.warps_m * 2, "warps_n": plan.warps_n // 2})
        if plan.card.arch.tma:
            changes.append({"tma": not plan.tma})
        return changes + self._other_panels(plan)

    def costs(self, plan: mma_sync_plan.Plan) -> Costs:
        problem, (a, b, *_) = plan.problem, plan.sides
        copies = []
        if a.padded and not problem.prologue:
            copies.append(problem.batch * a.bytes)
        if plan.copies_b:
            copies.append(problem.batch * b.bytes)
        if problem.column_sums and not plan.sums_columns:
            copies.append(problem.b_bytes // 2)  # XLA's sum reads b, and writes next to nothing.
        return self.tile_costs(plan, problem.bytes, copies)

    def tile_costs(self, plan: mma_sync_plan.Plan, hbm_bytes: int, copies: list[int]) -> Costs:
        """`copies` has the bytes of each array that XLA rearranges around the kernel."""
        problem, steps = plan.problem, plan.waves * plan.steps
        resident = min(plan.blocks_per_sm, plan.waves)
        # A block that shares its SM starts and ends while another one multiplies.
        later_ends = (plan.waves - 1) / resident**2
        epilogues = (1 + later_ends) * self._epilogue_cycles(plan)
        results = problem.out_bytes // ITEMSIZE[problem.out_dtype]
        stored = results * ITEMSIZE[plan.out_dtype] * plan.split_k
        a_cost, b_cost = (
            self.HALF_LINE_COST if tile.row_bytes < LINE_BYTES else 1 for tile in plan.tiles[:2]
        )
        tiles_m, tiles_n = plan.tile_counts
        loaded = a_cost * tiles_n * problem.a_bytes + b_cost * tiles_m * problem.b_bytes
        kernel = Work(
            cycles={name: steps * cycles for name, cycles in self._step_cycles(plan).items()},
            idle_cycles=steps * self.BARRIER_CYCLES / resident + epilogues,
            # A stage's copies are issued in a step, and awaited `stages - 2` steps after its end.
            loads=steps / resident / (plan.stages - 1.5),
            idle_loads=later_ends,
            sm_bytes=steps * plan.stage_bytes,
            l2_bytes=loaded + problem.epilogue_input_bytes + stored,
            hbm_bytes=hbm_bytes * (b_cost if problem.thin else 1),
        )
        launches = [*map(xla_copy, copies), kernel]
        if not plan.finishes:
            launches += xla_finish(plan, stored, plan.sums_columns)
        return Costs(launches=launches, slot_use=plan.slot_use)

    def _step_cycles(self, plan: mma_sync_plan.Plan) -> dict[str, float]:
        """Returns what one stage costs one SM, by resource."""
        card, dtype, (a_tile, b_tile, *_) = plan.card, plan.problem.dtype, plan.tiles
        precision = "fp8" if dtype in FP8 else {"float32": "tf32", "int8": "int8"}.get(dtype)
        flops = 2 * plan.tile_m * plan.tile_n * plan.tile_k
        reads = (a_tile, plan.warps_n), (b_tile, plan.warps_m)
        read_bytes = sum(tile.bytes * times for tile, times in reads)
        loads = sum(x.bytes * times / (WARP * (4 if x.by_words else CHUNK)) for x, times in reads)
        mmas = plan.tile_m // MMA_M * (plan.tile_n // MMA_N) * plan.slices
        converted = plan.warps * plan.slices * plan.warp_n // 4
        # The conversions are logic instructions, which issue at half rate.
        issued = mmas + loads + 2 * converted * plan.conversion_instructions
        if dtype == "float32":
            issued += self.ROUNDING_INSTRUCTIONS * read_bytes / (4 * WARP)
        if not plan.tma:  # Each `cp.async` also needs its address.
            issued += 2 * plan.stage_bytes / (WARP * CHUNK)
        issued += plan.warps * self.STEP_INSTRUCTIONS
        if plan.promotion:
            issued += 2 * plan.tile_m * plan.tile_n / WARP * plan.tile_k / plan.promotion
        return {
            "tensor cores": tensor_cycles(card, flops / card.rate(precision), mma_sync=True),
            "shared memory": (plan.stage_bytes + read_bytes) / SMEM_BYTES_PER_CYCLE,
            "instructions": issued / self.SCHEDULERS,
        }

    def _epilogue_cycles(self, plan: mma_sync_plan.Plan) -> float:
        problem, values = plan.problem, min(plan.tile_m, plan.problem.m) * plan.tile_n
        storing = values * ITEMSIZE[plan.out_dtype] / STORE_BYTES_PER_CYCLE
        if not plan.finishes:
            return storing
        function = ACTIVATION_INSTRUCTIONS[problem.activation or problem.derivative]
        arithmetic = values * (self.EPILOGUE_INSTRUCTIONS + function) / (self.SCHEDULERS * WARP)
        return max(
            arithmetic, storing * (1 + problem.saves_linear + bool(problem.epilogue_input_dtype))
        )
