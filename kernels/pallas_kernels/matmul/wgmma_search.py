"""The candidate configs of Hopper's matmul kernel, and what each of them costs."""

import dataclasses
import itertools
import math
from collections.abc import Hashable, Iterator

import jax

from pallas_kernels.dtypes import ITEMSIZE
from pallas_kernels.hardware import SMEM_ALIGNMENT, Card
from pallas_kernels.hopper.warp_specialized import WGMMA_M
from pallas_kernels.matmul import (
    wgmma,
    wgmma_plan,
)
from pallas_kernels.matmul.costs import (
    ACTIVATION_INSTRUCTIONS,
    LINE_BYTES,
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
    combinations,
    options,
    tensor_cycles,
    with_first,
)


def _tiles(problem: Problem, tile_m: int, tile_n: int) -> int:
    return problem.batch * math.ceil(problem.m / tile_m) * math.ceil(problem.n / tile_n)


class Wgmma(MatmulSearch[wgmma_plan.Plan]):
    """Hopper's kernel."""

    family = "sm90"
    fields = (*TILE_FIELDS, "pingpong", "swap", "multicast", "cluster_k")
    execute = staticmethod(wgmma.execute)

    # The tile sizes to try along `wgmma`'s rows, and along its columns.
    ROWS = (64, 128, 256)
    COLUMNS = (8, 16, 32, 64, 96, 128, 160, 192, 256)
    MOST_SPLIT_WAVES = 3  # Splitting k any further fills the card no better.
    # Ping-pong's smaller tiles lean on L2, of whose rate we know only a lower bound.
    ACTIVATION_TIE = 1.1
    # With more, too few of a thread's 232 registers may be left, and ptxas spills or serialises.
    MOST_ACCUMULATOR_REGISTERS = 128
    MOST_SUMS = 192  # With a plain epilogue, or together with the sums that await promotion.

    FLOPS_PER_CYCLE = 4096
    POWER_SHARE = 0.375  # In the simulator, this share of a busy card's time follows its MMAs.
    SINGLE_VALUES_PER_CYCLE = 8  # Loaded or stored without TMA.
    ARITHMETIC_PER_CYCLE = 128
    STAGING_INSTRUCTIONS = 1  # To round one value of the result and stage it.
    INPUT_INSTRUCTIONS = 2  # To read one value of the epilogue's input and apply it.
    STEP_CYCLES = 64  # For the barriers and the descriptors.
    TILE_CYCLES = 200  # To find a tile, and to wait for its last `wgmma`.
    FENCE_CYCLES = 128  # For `ldmatrix` and the fence, where no second warpgroup hides them.
    # The simulator's, for conversions on one warpgroup in place of two.
    LONE_SLOWDOWN = 2.0
    LONE_PAIRED_SLOWDOWN = 1.6

    def __init__(self) -> None:
        self.preferences = (
            self._fits_registers,
            self._has_busy_partner,
            self._loads_whole_lines,
            self._can_gate,
            self._shares_sm,
        )

    def candidates(
        self, problem: Problem, card: Card, given: MatmulConfig
    ) -> Iterator[wgmma_plan.Plan]:
        for draft in self._drafts(problem, card, given):
            yield self.with_stages(draft, given)
        sixteen_bits = ITEMSIZE[problem.dtype] == ITEMSIZE[problem.out_dtype] == 2
        if sixteen_bits and not (problem.thin or given.tile_m or given.tile_n):
            for fitted in self._fitted_tiles(problem, card, given):
                for draft in self._drafts(problem, card, fitted):
                    yield self.with_stages(draft, given)

    def _fitted_tiles(
        self, problem: Problem, card: Card, given: MatmulConfig
    ) -> Iterator[MatmulConfig]:
        """Yields tiles whose width is chosen so that the last wave is as full as it can be.

        A `wgmma` may have any multiple of 8 columns. Swapped, those lie along m, so 2,049 rows
        become 11 tiles of 192, and not 17 of 128. Ranking every width would take too long, so this
        picks one for each kind of tile and cluster.
        """
        kinds = {
            "swap": (True,) if problem.format.in_registers else (False, True),
            "multicast": ("none", "a", "b"),
            "split_k": (1, 2, 3, 4),
            "tile_k": (LINE_BYTES // ITEMSIZE[problem.dtype],),
        }
        for kind, rows in itertools.product(combinations(given, kinds), (128, 256)):
            swap, multicast, split_k = kind["swap"], kind["multicast"], kind["split_k"]
            if split_k > 1 and multicast != "none":
                continue
            cluster = (2 if multicast == "b" else 1, 2 if multicast == "a" else 1)
            places = card.resident_clusters(split_k * math.prod(cluster))
            step = 32 if not swap else 16 if multicast == "a" or problem.transpose_a else 8
            most = 256 if rows == 128 else 192 if self._has_plain_epilogue(problem) else 128
            found = []
            for columns in range(64, most + 1, step):
                tile_m, tile_n = (columns, rows) if swap else (rows, columns)
                tiles = _tiles(problem, tile_m * cluster[0], tile_n * cluster[1])
                waves = math.ceil(tiles / places)
                found.append((waves * self._rough_cycles(rows, columns), waves, tile_m, tile_n))
            _, waves, tile_m, tile_n = min(found)
            if waves == 1 or split_k == 1:
                yield dataclasses.replace(given, tile_m=tile_m, tile_n=tile_n, **kind)

    def _rough_cycles(self, rows: int, columns: int) -> float:
        """Returns the cycles of a tile's MMAs or of its shared memory, for one value along k."""
        written, read = rows + columns, rows + rows // WGMMA_M * columns
        smem_cycles = (written + read) * ITEMSIZE["bfloat16"] / SMEM_BYTES_PER_CYCLE
        return max(2 * rows * columns / self.FLOPS_PER_CYCLE, smem_cycles)

    def _has_plain_epilogue(self, problem: Problem) -> bool:
        """Says whether a consumer needs few registers beside its sums, so that 192 of those fit."""
        reads_more = problem.bias or problem.epilogue_input_dtype or problem.column_sums
        # A gate's activation has only half as many values.
        computes_more = problem.saves_linear or (problem.activation and not problem.gated)
        by_tma = ITEMSIZE[problem.out_dtype] == 2 and problem.out_n % 8 == 0
        return problem.weights == "dense" and by_tma and not (reads_more or computes_more)

    def _drafts(
        self, problem: Problem, card: Card, given: MatmulConfig
    ) -> Iterator[wgmma_plan.Plan]:
        """Yields plans that lack only their stages and their panel."""
        line = LINE_BYTES // ITEMSIZE[problem.dtype]
        tile_ks = (line, 2 * line, 4 * line) if problem.thin else (line, 2 * line)
        # With few tiles, only splitting k can occupy the card.
        tiles = _tiles(problem, 128, 256)
        for swap in options(given, "swap", *self._swaps(problem, given)):
            rows = useful_sizes(self.ROWS, problem.n if swap else problem.m, at_least=128)
            columns = useful_sizes(self.COLUMNS, problem.m if swap else problem.n, at_least=16)
            # Three accumulators fill the card at n = 12,288. Converting for them takes too many
            # registers to share an SM.
            if swap and problem.thin and problem.n >= 1024 and not problem.format.in_registers:
                rows.append(3 * WGMMA_M)
            if problem.gated and problem.format.paired:  # A consumer then needs four accumulators.
                rows.append(2 * self.ROWS[-1])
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
                if draft.split_k > 1 and draft.waves > self.MOST_SPLIT_WAVES and not given.split_k:
                    continue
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
        room = draft.card.arch.smem_bytes // (2 if draft.shares_sm else 1)
        room -= draft.smem_bytes + 2048  # That leaves some for alignment and barriers.
        if draft.partials_reuse_stages:  # More stages can use what those take beyond one stage.
            room += max(0, draft.partials_bytes - draft.stage_bytes)
        fitting = 1 + room // draft.stage_bytes
        stages = max(1, min(fitting, wgmma_plan.MOST_DEFAULT_STAGES, draft.useful_stages))
        a, b = draft.operands
        panel = panel_for(draft.card, a.tile_bytes, b.tile_bytes)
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
        # As JAX 0.11 lowers a swapped tile, 192 sums leave too few registers for a gate.
        tight = plan.swap and plan.problem.gated and jax.__version_info__ < (0, 12)
        plain = self._has_plain_epilogue(plan.problem) and not tight
        if plain and plan.line_staging and not plan.pingpong:
            return sums <= self.MOST_SUMS
        most = self.MOST_SUMS // 2 if plan.promotion else self.MOST_ACCUMULATOR_REGISTERS
        return sums <= most and sums + plan.partial_registers <= self.MOST_SUMS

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

    def _can_gate(self, plan: wgmma_plan.Plan) -> bool:
        return not plan.problem.gated or plan.gates

    def _shares_sm(self, plan: wgmma_plan.Plan) -> bool:
        """The cost model sees one launch alone, and so not what its overlap with the next gains."""
        return (
            plan.shares_sm and 2 * (plan.smem_bytes + SMEM_ALIGNMENT) <= plan.card.arch.smem_bytes
        )

    def reorder(self, plans: list[wgmma_plan.Plan]) -> list[wgmma_plan.Plan]:
        problem = plans[0].problem
        activates = not problem.thin and (problem.activation or problem.derivative)
        slowest = self.rank(plans[0])[0] * (self.ACTIVATION_TIE if activates else TIE)
        tied = itertools.takewhile(lambda plan: self.rank(plan)[0] <= slowest, plans)

        def merits(plan: wgmma_plan.Plan) -> tuple[bool, bool, int]:
            """Prefers one launch, then a full card or an overlapped activation."""
            fills_the_card = problem.thin and plan.busy_sms >= 0.9
            likely_gain = plan.takes_turns if activates else fills_the_card
            return plan.stored_parts == 1, likely_gain, self.tokens_per_conversion(plan)

        return with_first(max(tied, key=merits), plans)

    def tokens_per_conversion(self, plan: wgmma_plan.Plan) -> int:
        """The more tokens share each converted weight, the less conversion there is to hide."""
        converts = plan.problem.format.in_registers
        return min(plan.columns, plan.problem.m, 128) if converts else 0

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
        epilogue = self.TILE_CYCLES + self._epilogue_cycles(plan)
        if plan.cluster_k:  # The other blocks' partial sums must arrive first.
            epilogue += plan.partials_bytes / STORE_BYTES_PER_CYCLE
        loop = persistent_loop(plan, step, stall, epilogue, plan.pingpong and not plan.cluster_k)
        results = problem.batch * problem.m * plan.stored_n
        stored = plan.stored_parts * results * ITEMSIZE[plan.out_dtype]
        written = stored + problem.out_bytes * (problem.epilogue().results - 1)
        kernel = dataclasses.replace(
            loop,
            idle_cycles=loop.idle_cycles - epilogue,
            tail_cycles=max(step.values()) + epilogue,
            l2_bytes=plan.loaded_bytes + problem.epilogue_input_bytes + written,
            hbm_bytes=hbm_bytes,
            cluster_syncs=(plan.cluster_size > 1) + plan.partials_reuse_stages,
            restarts=plan.waves - 1 if plan.cluster_k else 0,  # Each wave is new blocks.
        )
        launches = [*map(xla_copy, copies), kernel]
        if plan.stored_parts > 1 or plan.out_columns != problem.out_n:
            launches += xla_finish(plan, stored, plan.sums_columns)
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
        if plan.pingpong:
            converting *= self.LONE_PAIRED_SLOWDOWN if plan.paired else self.LONE_SLOWDOWN
        issued = self.STEP_CYCLES + converting
        if plan.promotion:
            # One consumer multiplies while the other scales its sums, unless they take turns.
            promoting = left_values * plan.columns / plan.promotion / self.ARITHMETIC_PER_CYCLE
            issued += promoting
            stall += (promoting + self.FENCE_CYCLES) * plan.pingpong
        flops = 2 * left_values * sum(plan.mma_columns)
        tensor = tensor_cycles(plan.card, flops * itemsize / 2)
        smem = (plan.stage_bytes + left_bytes + right_bytes) / SMEM_BYTES_PER_CYCLE
        # The sustained rate is that of a card whose power limit has lowered its clock. With less
        # tensor work, whether from idle SMs or from waiting for shared memory, the clock rises.
        powered = self.POWER_SHARE * tensor * plan.busy_sms
        slowed = (1 - self.POWER_SHARE) * tensor / (flops * itemsize / 2 / self.FLOPS_PER_CYCLE)
        step = {
            "tensor cores": powered + (1 - self.POWER_SHARE) * tensor,
            "shared memory": powered + slowed * smem,
            "instructions": issued,
        }
        return step, stall

    def _epilogue_cycles(self, plan: wgmma_plan.Plan) -> float:
        """Stores are asynchronous, so a tile takes the longer of its stores and its arithmetic."""
        problem, values = plan.problem, plan.tile_m * plan.stored_tile_n
        if plan.stores_by_tma:
            tile_bytes = min(plan.tile_m, problem.m) * plan.stored_tile_n * ITEMSIZE[plan.out_dtype]
            storing = tile_bytes / STORE_BYTES_PER_CYCLE
        else:
            storing = values / self.SINGLE_VALUES_PER_CYCLE
        if not plan.finishes:
            return storing
        results = problem.epilogue().results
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
