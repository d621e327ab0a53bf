"""The candidate configs of Ampere's matmul kernel, and what each of them costs."""

import dataclasses
import functools
import math
from collections.abc import Hashable, Iterator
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
    fields = (*TILE_FIELDS, "warps_m", "warps_n", "warps_k", "tma", "persistent")
    execute = staticmethod(mma_sync.execute)

    TILES = (16, 32, 64, 128, 256)
    BETWEEN_TILES = (48, 80, 96, 112, 160, 192, 224)  # Further values of `tile_m`.
    WARPS = (1, 2, 4, 8)
    WARPS_K = (1, 2, 4)
    MOST_DEFAULT_STAGES = 6
    WORTH_SAVING = 0.97  # One of `BETWEEN_TILES` is tried only if it saves 3% of the rows.

    SCHEDULERS = 4
    STEP_INSTRUCTIONS = 20  # For the barrier, the slots and the pointers.
    ROUNDING_INSTRUCTIONS = 2  # For each register that is rounded to tf32.
    EPILOGUE_INSTRUCTIONS = 3  # For each value, to stage, round and store it.
    HALF_LINE_COST = 1.15  # What L2 and HBM charge for a row that is less than a cache line.

    # These are rounded from the simulator's times for an A100.
    STALL_CYCLES = 160  # What a step loses at its barrier and its loads, if a warp is alone.
    COPY_CYCLES = 6  # For a warp to issue one `cp.async` outside the main loop.
    BAND_CYCLES = 200  # The latencies of one trip of the epilogue's loop.
    SUMMING_CYCLES = 50  # What each further warp along k adds to those.
    EXPOSED_STAGING = 0.5  # The share of the epilogue's use of shared memory that nothing hides.
    EXIT_CYCLES = 1500  # From a block's last store until another block can take its place.
    WARP_START_CYCLES = 100

    def __init__(self) -> None:
        self.preferences = (self._fills_every_part, self._loads_ahead, self._has_room_to_widen)

    def problem_errors(self, problem: Problem, card: Card) -> Iterator[str]:
        return mma_sync_plan.problem_errors(problem, card)

    def candidates(
        self, problem: Problem, card: Card, given: MatmulConfig
    ) -> Iterator[mma_sync_plan.Plan]:
        tma = not (given.persistent or any(mma_sync_plan.tma_errors(problem, card)))
        make_draft = functools.partial(
            mma_sync_plan.Plan,
            problem=problem,
            card=card,
            stages=2,
            split_k=1,
            panel=1,
            tma=tma if given.tma is None else given.tma,
            persistent=bool(given.persistent),
        )
        layouts = self._warp_layouts(given)
        for tile in self._tiles(problem, card, given):
            drafts = [make_draft(**tile, **layout) for layout in layouts]
            valid = [draft for draft in drafts if not any(mma_sync_plan.tile_errors(draft))]
            if not valid:  # Their errors may be needed.
                yield from drafts
            for draft in self._best_layouts(valid):
                yield from self._schedules(draft, given)

    def _tiles(self, problem: Problem, card: Card, given: MatmulConfig) -> Iterator[dict[str, Any]]:
        line = LINE_BYTES // ITEMSIZE[problem.dtype]
        tile_ks = [line // 2, line, 2 * line] if problem.k > line else [line // 2, line]
        # Few rows make small stages, and many warps along k need deep ones.
        if (problem.thin and problem.k > 2 * line) or (given.warps_k or 1) > 2:
            tile_ks.append(4 * line)
        least_m = max(64 if given.tile_n or given.warps_m else 32, 32 * (given.warps_m or 1))
        tile_ms = useful_sizes(self.TILES, problem.m, at_least=least_m)
        tile_ns = useful_sizes(self.TILES, problem.n, max(128, 32 * (given.warps_n or 1)))
        # With b transposed, even the narrowest tile reads whole cache lines.
        if problem.thin and problem.transpose_b:
            tile_ns = sorted({self.TILES[0], *tile_ns})
        for tile_n in options(given, "tile_n", *tile_ns):
            fields = {"tile_m": tile_ms, "tile_n": [tile_n], "tile_k": tile_ks}
            yield from combinations(given, fields)
            # A narrower tile is bound by its loads, and a shallower one by its barriers.
            if tile_n >= 64 and given.tile_m is None:
                saves_rows = functools.partial(self._saves_rows, problem, card, tile_n=tile_n)
                between = list(filter(saves_rows, self.BETWEEN_TILES))
                yield from combinations(given, fields | {"tile_m": between, "tile_k": tile_ks[1:]})

    def _saves_rows(self, problem: Problem, card: Card, tile_m: int, tile_n: int) -> bool:
        """Says whether this `tile_m` leaves less padding or a fuller last wave than the usual."""

        def rows(tile_m: int) -> tuple[int, int]:
            """Returns the rows that all of the tiles have, and that the busiest SM's have."""
            tiles = problem.batch * math.ceil(problem.m / tile_m) * math.ceil(problem.n / tile_n)
            return tiles * tile_m, math.ceil(tiles / card.sms) * tile_m

        usual = rows(next(size for size in self.TILES if size > tile_m))
        saves = any(x < self.WORTH_SAVING * y for x, y in zip(rows(tile_m), usual, strict=True))
        return saves and tile_m < problem.m + 2 * MMA_M and not problem.transpose_a

    def _warp_layouts(self, given: MatmulConfig) -> list[dict[str, Any]]:
        """Returns the layouts of 4 and of 8 warps, or else the caller's, to be rejected."""
        counts = {"warps_m": self.WARPS, "warps_n": self.WARPS, "warps_k": self.WARPS_K}
        if given.warps_m and given.warps_n:  # No warps are added, unless these are too few.
            counts["warps_k"] = (max(1, 4 // (given.warps_m * given.warps_n)),)
        every = combinations(given, counts)
        layouts = [layout for layout in every if math.prod(layout.values()) in (4, 8)]
        return layouts or [{name: getattr(given, name) or 1 for name in counts}]

    def _best_layouts(self, drafts: list[mma_sync_plan.Plan]) -> list[mma_sync_plan.Plan]:
        """Picks a tile's best layouts of 4 and of 8 warps, both with warps along k and without."""
        unsliced = [draft for draft in drafts if draft.warps_k == 1]
        if unsliced and unsliced[0].waves > 2:  # An SM then gets enough warps from its blocks.
            drafts = unsliced
        best: dict[tuple[int, bool], mma_sync_plan.Plan] = {}
        for draft in sorted(drafts, key=self._layout_cost):
            best.setdefault((draft.warps, draft.warps_k > 1), draft)
        return list(best.values())

    def _layout_cost(self, plan: mma_sync_plan.Plan) -> tuple[bool, float]:
        """Each warp converts the weights that it reads, which costs more than reading them."""
        per_column = 2 if plan.conversion_instructions else 1
        return not plan.finishes, plan.warp_m + per_column * plan.warp_n

    def _schedules(
        self, draft: mma_sync_plan.Plan, given: MatmulConfig
    ) -> Iterator[mma_sync_plan.Plan]:
        """Yields splits that fill the SMs, with the stages that fit one or two blocks on each."""
        card, (a, b, *_) = draft.card, draft.tiles
        panel = given.panel or panel_for(card, a.bytes, draft.halves * b.bytes)
        # Warps along k and the tiles in between already fill the SMs, so they try fewer splits.
        usual = draft.warps_k == 1 and draft.tile_m in self.TILES
        blocks_per_sm = (0, 0.5, 1, 2, 3, 4) if usual else (0, 1, 2)
        wanted = (int(per_sm * card.sms / draft.items) for per_sm in blocks_per_sm)
        reserved = SMEM_ALIGNMENT * (1 + (draft.tma or bool(draft.problem.prologue)))
        # The epilogue of a persistent block has only the last slot, which may be too small.
        beyond_slot = max(0, draft.warps * draft.staging.bytes - draft.stage_bytes)
        for split_k in options(given, "split_k", *even_splits(draft, wanted)):
            most = min(self.MOST_DEFAULT_STAGES, math.ceil(draft.k_tiles / split_k) + 1)
            may_persist = self._may_persist(draft, split_k)
            for persistent in options(given, "persistent", *sorted({False, may_persist})):
                spare = reserved + persistent * beyond_slot
                rooms = (card.arch.smem_bytes // blocks - spare for blocks in (1, 2))
                counts = {max(2, min(room // draft.stage_bytes, most)) for room in rooms}
                for stages in options(given, "stages", *sorted(counts)):
                    yield dataclasses.replace(
                        draft, stages=stages, split_k=split_k, panel=panel, persistent=persistent
                    )

    def _may_persist(self, draft: mma_sync_plan.Plan, split_k: int) -> bool:
        """Small tiles are left out, since many of their blocks share an SM and hide each other."""
        several_tiles = draft.items * split_k > draft.card.sms
        return several_tiles and draft.sum_registers >= 64 and not draft.tma

    def config_errors(self, plan: mma_sync_plan.Plan) -> Iterator[str]:
        yield from mma_sync_plan.tile_errors(plan)
        yield from mma_sync_plan.stage_errors(plan)

    def distance(self, plan: mma_sync_plan.Plan) -> tuple[int, ...]:
        if any(mma_sync_plan.tile_errors(plan)):
            # The candidate nearest to a common plan names the caller's field that is at fault.
            from_common_warp_tile = abs(plan.warp_m - 32) + abs(plan.warp_n - 32)
            return 1, abs(plan.warps - 6), plan.warps_k, from_common_warp_tile, -plan.tile_k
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
        return plan.tile_m, plan.tile_n, plan.warps, plan.split_k, plan.persistent

    def neighbours(self, plan: mma_sync_plan.Plan) -> list[dict[str, Any]]:
        changes = [{"stages": x} for x in (plan.stages - 1, plan.stages + 1) if x > 1]
        if plan.warps_m > 1:
            changes.append({"warps_m": plan.warps_m // 2, "warps_n": plan.warps_n * 2})
        if plan.warps_n > 1:
            changes.append({"warps_m": plan.warps_m * 2, "warps_n": plan.warps_n // 2})
        if plan.card.arch.tma:
            changes.append({"tma": not plan.tma, "persistent": False})
        if plan.waves > 1:
            changes.append({"tma": False, "persistent": not plan.persistent})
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
        # Much of what holds up one block is hidden if another one shares its SM.
        exposed = 1 / resident**2
        last_round = plan.waves % resident  # These blocks have fewer others beside them.
        stalls = (plan.waves - last_round) * self._stall_cycles(plan, resident)
        stalls += last_round * self._stall_cycles(plan, max(1, last_round))
        ends = (1 + exposed * (plan.waves - 1)) * self._end_cycles(plan)
        later_blocks = 0 if plan.persistent else exposed * (plan.waves - resident)
        ends += later_blocks * (self.EXIT_CYCLES + plan.warps * self.WARP_START_CYCLES)
        # The copies of a tile's first stages are all issued together.
        later_stages = plan.waves * max(0, plan.steps - (plan.stages - 1))
        results = problem.batch * problem.m * plan.stored_n
        stored = results * ITEMSIZE[plan.out_dtype] * plan.split_k
        a_cost, b_cost = (
            self.HALF_LINE_COST if tile.row_bytes < LINE_BYTES else 1 for tile in plan.tiles[:2]
        )
        tiles_m, tiles_n = plan.tile_counts
        loaded = a_cost * tiles_n * problem.a_bytes + b_cost * tiles_m * problem.b_bytes
        partial_sums = 0 if plan.finishes else stored
        kernel = Work(
            cycles={name: steps * cycles for name, cycles in self._step_cycles(plan).items()},
            idle_cycles=stalls + ends,
            # A stage's copies are issued in a step, and awaited `stages - 2` steps after its end.
            loads=later_stages / resident / (plan.stages - 1.5),
            idle_loads=later_blocks,
            sm_bytes=steps * plan.stage_bytes,
            l2_bytes=loaded + problem.epilogue_input_bytes + stored,
            hbm_bytes=hbm_bytes * (b_cost if problem.thin else 1) + partial_sums,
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
        reads = (a_tile, plan.warps_n), (b_tile, plan.warps_m * plan.halves)
        read_bytes = sum(tile.bytes * times for tile, times in reads)
        loads = sum(x.bytes * times / (WARP * (4 if x.by_words else CHUNK)) for x, times in reads)
        mmas = plan.tile_m // MMA_M * (plan.tile_n // MMA_N) * plan.slices * plan.warps_k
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

    def _stall_cycles(self, plan: mma_sync_plan.Plan, resident: int) -> float:
        """Returns what an SM loses in one tile's main loop, while it runs this many blocks."""
        warps_per_scheduler = resident * plan.warps / self.SCHEDULERS
        return plan.steps * self.STALL_CYCLES / warps_per_scheduler / resident**2

    def _end_cycles(self, plan: mma_sync_plan.Plan) -> float:
        """Returns what one tile takes outside its main loop: its first copies and its epilogue."""
        problem = plan.problem
        prefetched = 0 if plan.tma else (plan.stages - 1) * plan.stage_bytes
        bands = math.ceil(min(plan.warp_m, problem.m) / MMA_M)
        staged = 2 * bands * plan.warps * plan.staging.bytes  # They are written, and then read.
        return (
            self.COPY_CYCLES * prefetched / (self.SCHEDULERS * WARP * CHUNK)
            + (self.BAND_CYCLES + self.SUMMING_CYCLES * (plan.warps_k - 1)) * bands
            + self.EXPOSED_STAGING * staged / SMEM_BYTES_PER_CYCLE
            + self._finishing_cycles(plan)
        )

    def _finishing_cycles(self, plan: mma_sync_plan.Plan) -> float:
        problem, values = plan.problem, min(plan.tile_m, plan.problem.m) * plan.stored_tile_n
        storing = values * ITEMSIZE[plan.out_dtype] / STORE_BYTES_PER_CYCLE
        if not plan.finishes:
            return storing
        function = ACTIVATION_INSTRUCTIONS[problem.activation or problem.derivative]
        arithmetic = values * (self.EPILOGUE_INSTRUCTIONS + function) / (self.SCHEDULERS * WARP)
        arrays = problem.epilogue().results + bool(problem.epilogue_input_dtype)
        return max(arithmetic, storing * arrays)
