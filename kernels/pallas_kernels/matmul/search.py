"""The matmul's candidates and costs for each generation, and the `Op` that chooses among them.

The costs are amounts of work, which `search.predict` turns into a time. The counts of cycles and
instructions here are estimates. docs/tuning.md and docs/generations.md explain each term.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

from pallas_kernels.dtypes import ITEMSIZE
from pallas_kernels.hardware import SMEM_ALIGNMENT, WARP, Card
from pallas_kernels.hopper.warp_specialized import WGMMA_M
from pallas_kernels.matmul import (
    mma_sync,
    mma_sync_plan,
    prologue,
    tcgen05,
    tcgen05_plan,
    wgmma,
    wgmma_plan,
)
from pallas_kernels.matmul.formats import FP8
from pallas_kernels.matmul.plan import PlanOnMatmul, TiledPlan
from pallas_kernels.matmul.problem import MatmulConfig, Problem, label
from pallas_kernels.op import Op
from pallas_kernels.search import (
    SMEM_BYTES_PER_CYCLE,
    STORE_BYTES_PER_CYCLE,
    Costs,
    Kernel,
    Work,
    combinations,
    options,
    tensor_cycles,
    with_first,
)
from pallas_kernels.thread.instructions import CHUNK, MMA_M, MMA_N
from pallas_kernels.thread.tcgen05 import LANES
from pallas_kernels.tuning import Config

LINE_BYTES = 128  # A cache line, and the widest swizzle.
SPLITS = (1, 2, 3, 4, 6, 8, 12, 16)
TILE_FIELDS = ("stages", "tile_m", "tile_n", "tile_k", "split_k", "panel")

TRANSCENDENTALS_PER_CYCLE = 16  # gelu, silu and their derivatives take two for each value.
ACTIVATION_INSTRUCTIONS = {None: 0, "relu": 2, "silu": 5, "gelu": 7}


def useful_sizes(sizes: Sequence[int], extent: int, at_least: int) -> list[int]:
    """Drops the tile sizes that are far above or below what an axis of this extent calls for."""
    covering = next((size for size in sizes if size >= extent), sizes[-1])
    return [size for size in sizes if min(covering, 32) <= size <= max(covering, at_least)]


def _panel(card: Card, a_tile_bytes: int, b_tile_bytes: int) -> int:
    """Returns the panel width at which one wave of blocks reads about as much of a as of b."""
    return 2 ** round(math.log2(max(1, card.sms * b_tile_bytes / a_tile_bytes)) / 2)


def _copy(size: int) -> Work:
    """Returns the work of XLA's rearranging an array of this many bytes."""
    return Work(hbm_bytes=2 * size)


def _xla_finish(plan: TiledPlan, stored_bytes: int, sums_columns: bool = False) -> list[Work]:
    """Returns the launches in which XLA turns what the kernel stored into the result."""
    moved = stored_bytes + plan.problem.out_bytes
    still_in_l2 = stored_bytes < plan.card.l2_bytes / 2
    finish = Work(l2_bytes=moved, hbm_bytes=0 if still_in_l2 else moved)
    return [finish, Work()] if sums_columns else [finish]


def _persistent_loop(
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


class _Matmul[P: TiledPlan](Kernel[Problem, MatmulConfig, P]):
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


class Wgmma(_Matmul[wgmma_plan.Plan]):
    """Hopper's kernel."""

    family = "sm90"
    fields = (*TILE_FIELDS, "pingpong", "swap", "multicast", "cluster_k")
    execute = staticmethod(wgmma.execute)

    # The tile sizes to try along `wgmma`'s rows, and along its columns.
    ROWS = (64, 128, 256)
    COLUMNS = (8, 16, 32, 64, 96, 128, 160, 192, 256)
    TIE = 1.05  # The cost model cannot tell apart times that are within this factor.
    # Ping-pong's smaller tiles lean on L2, of whose rate we know only a lower bound.
    ACTIVATION_TIE = 1.1
    # With more, too few of a thread's 232 registers may be left, and ptxas spills or serialises.
    MOST_ACCUMULATOR_REGISTERS = 128
    MOST_WITH_PARTIAL_SUMS = 192

    SINGLE_VALUES_PER_CYCLE = 8  # Loaded or stored without TMA.
    ARITHMETIC_PER_CYCLE = 128
    STAGING_INSTRUCTIONS = 1  # To round one value of the result and stage it.
    INPUT_INSTRUCTIONS = 2  # To read one value of the epilogue's input and apply it.
    STEP_CYCLES = 64  # For the barriers and the descriptors.
    FENCE_CYCLES = 128  # For `ldmatrix` and the fence, where no second warpgroup hides them.
    LONE_SLOWDOWN = 1.6  # The simulator's, for conversions on one warpgroup in place of two.

    def __init__(self) -> None:
        self.preferences = (self._fits_registers, self._has_busy_partner, self._loads_whole_lines)

    def candidates(
        self, problem: Problem, card: Card, given: MatmulConfig
    ) -> Iterator[wgmma_plan.Plan]:
        for draft in self._drafts(problem, card, given):
            yield self.with_stages(draft, given)

    def _drafts(
        self, problem: Problem, card: Card, given: MatmulConfig
    ) -> Iterator[wgmma_plan.Plan]:
        """Yields plans that lack only their stages and their panel."""
        line = LINE_BYTES // ITEMSIZE[problem.dtype]
        tile_ks = (line, 2 * line, 4 * line) if problem.thin else (line, 2 * line)
        # With few tiles, only splitting k can occupy the card.
        tiles = problem.batch * math.ceil(problem.m / 128) * math.ceil(problem.n / 256)
        for swap in options(given, "swap", *self._swaps(problem, given)):
            rows = useful_sizes(self.ROWS, problem.n if swap else problem.m, at_least=128)
            columns = useful_sizes(self.COLUMNS, problem.m if swap else problem.n, at_least=16)
            fields = {
                "tile_m": columns if swap else rows,
                "tile_n": rows if swap else columns,
                "tile_k": useful_sizes(tile_ks, problem.k, at_least=line),
                "pingpong": (False, True),
                "split_k": SPLITS if tiles < card.sms else (1,),
                "multicast": ("none", "b", "a"),
            }
            for chosen in combinations(given, fields):
                draft = wgmma_plan.Plan(
                    problem=problem, card=card, swap=swap, stages=1, panel=1, **chosen
                )
                if draft.split_k == 1 or not given.cluster_k:
                    yield draft
                possible = card.arch.distributed_smem and draft.multicast == "none"
                if draft.split_k > 1 and True in options(given, "cluster_k", possible):
                    yield dataclasses.replace(draft, cluster_k=True)

    def _swaps(self, problem: Problem, given: MatmulConfig) -> tuple[bool, ...]:
        if problem.format.in_registers:  # Only `wgmma`'s left operand can come from registers.
            return (True,)
        b = problem.format.operand(problem, self.ROWS[-1], LINE_BYTES // ITEMSIZE[problem.dtype])
        # A ragged (k, n) array is read without a copy only as `wgmma`'s left operand.
        saves_a_copy = b.ragged and b.axes[0] == "k"
        if problem.thin or saves_a_copy or (given.tile_m or WGMMA_M) % WGMMA_M:
            return False, True
        return (False,)

    def with_stages[P: wgmma_plan.Plan](self, draft: P, given: MatmulConfig) -> P:
        """Gives a draft as many stages as fit, and its panel."""
        if any(wgmma_plan.tile_errors(draft)):
            return draft
        room = draft.card.arch.smem_bytes - draft.smem_bytes - 2048  # Less alignment and barriers.
        if (
            draft.partials_reuse_stages
        ):  # More stages can use what the partial sums take beyond one.
            room += max(0, draft.partials_bytes - draft.stage_bytes)
        fitting = 1 + room // draft.stage_bytes
        stages = max(1, min(fitting, wgmma_plan.MOST_DEFAULT_STAGES, draft.k_tiles))
        a, b = draft.operands
        panel = _panel(draft.card, a.tile_bytes, b.tile_bytes)
        return dataclasses.replace(draft, stages=given.stages or stages, panel=given.panel or panel)

    def config_errors(self, plan: wgmma_plan.Plan) -> Iterator[str]:
        yield from wgmma_plan.tile_errors(plan)
        yield from wgmma_plan.stage_errors(plan)

    def distance(self, plan: wgmma_plan.Plan) -> tuple[int, ...]:
        if any(wgmma_plan.multiple_errors(plan)):
            return 2, not plan.pingpong  # Ping-pong allows more tile sizes.
        if any(wgmma_plan.limit_errors(plan)):
            return 1, plan.accumulator_registers
        return 0, plan.smem_bytes

    def _fits_registers(self, plan: wgmma_plan.Plan) -> bool:
        if plan.problem.format.scales_both and plan.columns > 192:  # Each column has a scale too.
            return False
        sums = plan.accumulator_registers
        # A long step's converted weights, and the addresses of stores without TMA, take the rest.
        long_step = plan.tile_k * ITEMSIZE[plan.problem.dtype] > LINE_BYTES
        crowded = plan.problem.format.in_registers and long_step and not plan.stores_by_tma
        if crowded and sums == self.MOST_ACCUMULATOR_REGISTERS:
            return False
        return (
            sums <= self.MOST_ACCUMULATOR_REGISTERS
            and sums + plan.partial_registers <= self.MOST_WITH_PARTIAL_SUMS
        )

    def _has_busy_partner(self, plan: wgmma_plan.Plan) -> bool:
        """Multicast helps only if the cluster's other block has a tile too."""
        problem = plan.problem
        busy = {"none": True, "a": problem.n > plan.tile_n, "b": problem.m > plan.tile_m}
        return busy[plan.multicast]

    def _loads_whole_lines(self, plan: wgmma_plan.Plan) -> bool:
        return all(
            x.tile[-1] * ITEMSIZE[x.dtype] % LINE_BYTES == 0 or x.tile[-1] >= x.shape[-1]
            for x in plan.operands
        )

    def reorder(self, plans: list[wgmma_plan.Plan]) -> list[wgmma_plan.Plan]:
        problem = plans[0].problem
        activates = not problem.thin and (problem.activation or problem.derivative)
        slowest = self.rank(plans[0])[0] * (self.ACTIVATION_TIE if activates else self.TIE)
        tied = itertools.takewhile(lambda plan: self.rank(plan)[0] <= slowest, plans)

        def merits(plan: wgmma_plan.Plan) -> tuple[bool, bool, int]:
            """One launch is a sure gain. A full card or a hidden activation is a likely one."""
            fills_the_card = problem.thin and plan.busy_sms >= 0.9
            likely_gain = plan.takes_turns if activates else fills_the_card
            return plan.stored_parts == 1, likely_gain, self.tokens_per_conversion(plan)

        return with_first(max(tied, key=merits), plans)

    def tokens_per_conversion(self, plan: wgmma_plan.Plan) -> int:
        """The more tokens share each converted weight, the less conversion there is to hide."""
        format = plan.problem.format
        converts = format.in_registers and format.dequantizes and not plan.problem.thin
        return min(plan.columns, 128) if converts else 0

    def variety(self, plan: wgmma_plan.Plan) -> Hashable:
        return plan.tile_m, plan.tile_n, plan.pingpong, plan.swap, plan.split_k, plan.cluster_k

    def costs(self, plan: wgmma_plan.Plan) -> Costs:
        problem = plan.problem
        copies = [
            problem.batch * math.prod(operand.shape) * ITEMSIZE[operand.dtype]
            for operand in plan.operands
            if operand.copied
        ]
        if problem.column_sums and not plan.sums_columns:
            copies.append(problem.b_bytes // 2)  # XLA's sum reads b, and writes next to nothing.
        return self.tile_costs(plan, problem.bytes, copies)

    def tile_costs(self, plan: wgmma_plan.Plan, hbm_bytes: int, copies: list[int]) -> Costs:
        """`copies` has the bytes of each array that XLA rearranges around the kernel."""
        problem, (step, stall) = plan.problem, self._step_cycles(plan)
        epilogue = self._epilogue_cycles(plan)
        if plan.cluster_k:  # The other blocks' partial sums must arrive first.
            epilogue += plan.partials_bytes / STORE_BYTES_PER_CYCLE
        loop = _persistent_loop(plan, step, stall, epilogue, plan.pingpong and not plan.cluster_k)
        results = problem.batch * problem.m * problem.n
        stored = plan.stored_parts * results * ITEMSIZE[plan.out_dtype]
        written = stored + problem.out_bytes * problem.saves_linear
        kernel = dataclasses.replace(
            loop,
            l2_bytes=plan.loaded_bytes + problem.epilogue_input_bytes + written,
            hbm_bytes=hbm_bytes,
            cluster_syncs=(plan.cluster_size > 1) + plan.partials_reuse_stages,
            restarts=plan.waves - 1 if plan.cluster_k else 0,  # Each wave is new blocks.
        )
        launches = [*map(_copy, copies), kernel]
        if plan.stored_parts > 1 or plan.out_columns != problem.n:
            launches += _xla_finish(plan, stored, plan.sums_columns)
        return Costs(launches=launches, slot_use=plan.slot_use)

    def _step_cycles(self, plan: wgmma_plan.Plan) -> tuple[dict[str, float], float]:
        """Returns what one stage costs one SM by resource, and the stall that nothing hides."""
        format, itemsize = plan.problem.format, ITEMSIZE[plan.problem.dtype]
        converts, left_values = format.in_registers, plan.rows * plan.tile_k
        left_itemsize = format.bits(plan.problem.dtype) / 8 if converts else itemsize
        left_bytes = len(plan.mma_columns) * left_values * left_itemsize
        right_bytes = plan.rows // WGMMA_M * sum(plan.mma_columns) * plan.tile_k * itemsize
        stall: float = self.FENCE_CYCLES * (converts and plan.pingpong)
        converting = converts * left_values / format.converted_per_cycle
        issued = self.STEP_CYCLES + converting * (self.LONE_SLOWDOWN if plan.pingpong else 1)
        if plan.promotion:
            # One consumer multiplies while the other scales its sums, unless they take turns.
            promoting = left_values * plan.columns / plan.promotion / self.ARITHMETIC_PER_CYCLE
            issued += promoting
            stall += (promoting + self.FENCE_CYCLES) * plan.pingpong
        flops = 2 * left_values * sum(plan.mma_columns)
        step = {
            "tensor cores": tensor_cycles(plan.card, flops * itemsize / 2),
            "shared memory": (plan.stage_bytes + left_bytes + right_bytes) / SMEM_BYTES_PER_CYCLE,
            "instructions": issued,
        }
        return step, stall

    def _epilogue_cycles(self, plan: wgmma_plan.Plan) -> float:
        """Stores are asynchronous, so a tile takes the longer of its stores and its arithmetic."""
        problem, values = plan.problem, plan.tile_m * plan.tile_n
        if plan.stores_by_tma:
            tile_bytes = min(plan.tile_m, problem.m) * plan.tile_n * ITEMSIZE[plan.out_dtype]
            storing = tile_bytes / STORE_BYTES_PER_CYCLE
        else:
            storing = values / self.SINGLE_VALUES_PER_CYCLE
        if not plan.finishes:
            return storing
        results = 1 + problem.saves_linear
        function, has_input = (
            problem.activation or problem.derivative,
            bool(problem.epilogue_input_dtype),
        )
        instructions = results * self.STAGING_INSTRUCTIONS + problem.bias + problem.format.scaled
        instructions += ACTIVATION_INSTRUCTIONS[function] * (2 if problem.derivative else 1)
        instructions += self.INPUT_INSTRUCTIONS * has_input
        transcendentals = 2 * (function in ("gelu", "silu"))
        arithmetic = max(
            instructions / self.ARITHMETIC_PER_CYCLE, transcendentals / TRANSCENDENTALS_PER_CYCLE
        )
        loading = (has_input and not plan.input_by_tma) / self.SINGLE_VALUES_PER_CYCLE
        return max(results * storing, values * (arithmetic + loading))


class MmaSync(_Matmul[mma_sync_plan.Plan]):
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
        panel = given.panel or _panel(card, a.bytes, b.bytes)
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
        launches = [*map(_copy, copies), kernel]
        if not plan.finishes:
            launches += _xla_finish(plan, stored, plan.sums_columns)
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


def even_splits(plan: TiledPlan, wanted: Iterator[int]) -> list[int]:
    """Lowers each wanted number of parts of k until none of the parts is empty."""
    steps = (math.ceil(plan.k_tiles / max(1, parts)) for parts in wanted)
    return sorted({math.ceil(plan.k_tiles / count) for count in steps})


class Tcgen05(_Matmul[tcgen05_plan.Plan]):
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
        least_k = tcgen05_plan.least_tile_k(problem)
        # With few tiles, only splitting k can occupy the card.
        tiles = problem.batch * math.ceil(problem.m / 256) * math.ceil(problem.n / LANES)
        fields = {
            "tile_m": useful_sizes(self.TILE_MS, problem.m, 128 if problem.transpose_a else 32),
            "tile_n": useful_sizes((LANES, 2 * LANES), problem.n, at_least=LANES),
            "tile_k": useful_sizes((least_k, 2 * least_k), problem.k, at_least=least_k),
            "split_k": SPLITS if tiles < card.sms else (1,),
            "multicast": ("none", "a"),
        }
        for chosen in combinations(given, fields):
            draft = tcgen05_plan.Plan(problem=problem, card=card, stages=1, panel=1, **chosen)
            yield self._with_stages(draft, given)

    def _with_stages(self, draft: tcgen05_plan.Plan, given: MatmulConfig) -> tcgen05_plan.Plan:
        """Gives a draft as many stages as fit, and its panel."""
        if any(tcgen05_plan.tile_errors(draft)):
            return draft
        room = draft.card.arch.dynamic_smem_bytes // SMEM_ALIGNMENT * SMEM_ALIGNMENT
        fitting = (room - tcgen05_plan.BARRIERS_BYTES) // draft.stage_bytes
        stages = max(1, min(fitting, self.MOST_DEFAULT_STAGES, draft.waves * draft.steps))
        a, b, *_ = draft.operands
        panel = _panel(draft.card, a.tile_bytes * draft.blocks, b.tile_bytes)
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
        """Of plans that the model cannot tell apart, one that hides its epilogue is the default."""
        slowest = self.rank(plans[0])[0] * Wgmma.TIE
        tied = itertools.takewhile(lambda plan: self.rank(plan)[0] <= slowest, plans)
        return with_first(max(tied, key=lambda x: x.waves == 1 or x.accumulators > 1), plans)

    def variety(self, plan: tcgen05_plan.Plan) -> Hashable:
        return plan.tile_m, plan.tile_n, plan.blocks, plan.split_k

    def costs(self, plan: tcgen05_plan.Plan) -> Costs:
        problem, (step, stall) = plan.problem, self._step_cycles(plan)
        epilogue = self._epilogue_cycles(plan)
        stored = problem.batch * plan.split_k * problem.m * problem.n * ITEMSIZE[plan.out_dtype]
        tiles_m, tiles_n = plan.cluster_tiles
        loaded = tiles_n * problem.a_bytes + tiles_m * problem.b_bytes
        kernel = dataclasses.replace(
            _persistent_loop(plan, step, stall, epilogue, overlapped=plan.accumulators > 1),
            l2_bytes=loaded + problem.epilogue_input_bytes + stored,
            hbm_bytes=problem.bytes,
            cluster_syncs=plan.blocks > 1,
        )
        copies = [
            _copy(problem.batch * math.prod(operand.shape) * ITEMSIZE[operand.dtype])
            for operand in plan.operands
            if operand.copied
        ]
        launches = [*copies, kernel]
        if problem.column_sums:
            launches.append(Work(hbm_bytes=problem.b_bytes))
        if not plan.finishes:
            launches += _xla_finish(plan, stored)
        return Costs(launches=launches, slot_use=plan.slot_use)

    def _step_cycles(self, plan: tcgen05_plan.Plan) -> tuple[dict[str, float], float]:
        """Returns what one stage costs one SM by resource, and the stall that nothing hides."""
        problem, (a, b, *_), weights = plan.problem, plan.operands, plan.tile_n * plan.tile_k
        flops = 2 * plan.tile_m * weights
        # TMA writes a stage once. In a pair, each SM reads only its own half of a.
        smem_bytes = plan.stage_bytes + b.tile_bytes + plan.strips * a.tile_bytes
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
        problem, values = plan.problem, min(plan.tile_m, plan.problem.m) * plan.tile_n
        storing = max(ITEMSIZE[plan.out_dtype] / STORE_BYTES_PER_CYCLE, 1 / self.VALUES_PER_CYCLE)
        if not plan.finishes:
            return values * storing
        transcendentals = 2 * ((problem.activation or problem.derivative) in ("gelu", "silu"))
        loading = bool(problem.epilogue_input_dtype) / self.VALUES_PER_CYCLE
        moving = storing * (1 + problem.saves_linear) + loading
        return values * max(moving, transcendentals / TRANSCENDENTALS_PER_CYCLE)


WGMMA, MMA_SYNC, TCGEN05 = Wgmma(), MmaSync(), Tcgen05()
MATMUL = Op[Problem, MatmulConfig, TiledPlan](
    name=lambda problem: "matmul",
    config_type=MatmulConfig,
    label=lambda problem, config: label(config),
    kernels=(WGMMA, TCGEN05, MMA_SYNC),
)


class OnMatmul[OwnProblem: Hashable, C: Config, Tiles: TiledPlan](
    Kernel[OwnProblem, C, PlanOnMatmul[OwnProblem, C, Tiles]]
):
    """The kernel of another op that runs on a dense matmul's main loop, and obeys its rules."""

    dense: _Matmul[Any]  # `Tiles` is its type of plan, or a subclass of that.

    def __init__(self) -> None:
        def on_tiles(preferred: Callable[[Tiles], bool]) -> Callable[[PlanOnMatmul], bool]:
            return lambda plan: preferred(plan.tiles)

        self.family = self.dense.family
        self.preferences = [on_tiles(preferred) for preferred in self.dense.preferences]

    def config_errors(self, plan: PlanOnMatmul[OwnProblem, C, Tiles]) -> Iterator[str]:
        return self.dense.config_errors(plan.tiles)

    def distance(self, plan: PlanOnMatmul[OwnProblem, C, Tiles]) -> tuple[int, ...]:
        return self.dense.distance(plan.tiles)
