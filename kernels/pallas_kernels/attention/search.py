"""Attention's candidates and costs for each generation, and the `Op` that chooses among them.

The costs are amounts of work, which `search.predict` turns into a time. The counts of cycles here
are estimates. They count the tiles that a causal mask or a window leaves. They assume that every
sequence has its full length, and that dense masks and segment ids skip no tile.
"""

import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence

from pallas_kernels.attention import (
    decoding,
    mma_sync,
    mma_sync_plan,
    wgmma_backward,
    wgmma_backward_plan,
    wgmma_forward,
    wgmma_plan,
)
from pallas_kernels.attention.masks import Tiling
from pallas_kernels.attention.mma_sync_plan import THREADS
from pallas_kernels.attention.problem import TILE_SIZES, AttentionConfig, Problem, label
from pallas_kernels.attention.registers import WARPGROUP_ROWS
from pallas_kernels.hardware import Card
from pallas_kernels.hopper.warp_specialized import WGMMA_M
from pallas_kernels.op import Op
from pallas_kernels.search import (
    SMEM_BYTES_PER_CYCLE,
    Costs,
    Kernel,
    Work,
    combinations,
    tensor_cycles,
    with_first,
)

# For the first loads, the first and last matmuls, and the store of a work tile of up to 128 rows.
TILE_CYCLES = 1500


def _query_bytes(problem: Problem) -> int:
    """Returns the size of q, which is also that of its gradient."""
    return problem.batch * problem.heads * problem.tile_bytes(problem.queries)


def _out_bytes(problem: Problem) -> int:
    """Returns the size of the output, which is also that of its gradient."""
    return problem.batch * problem.heads * problem.value_bytes(problem.queries)


def _operand_bytes(problem: Problem) -> int:
    """Returns the bytes of q, the output, and the keys and values that some query sees."""
    before, _ = problem.reach
    unseen = 0 if before is None else max(0, problem.first_query_position - before)
    keys = problem.batch * problem.kv_heads * problem.pair_bytes(problem.keys - unseen)
    return _query_bytes(problem) + _out_bytes(problem) + keys


def _merge(problem: Problem, splits: int) -> list[Work]:
    """Returns the launches in which XLA merges the splits' float32 outputs."""
    if splits == 1:
        return []
    merge = Work(l2_bytes=(2 * splits + 1) * _out_bytes(problem))
    return [merge] if splits <= decoding.MOST_SPLITS_IN_ONE_MERGE else [merge, Work()]


def _delta(problem: Problem) -> Work:
    """Returns the launch in which XLA reads the output and its gradient for `delta`."""
    return Work(hbm_bytes=2 * _out_bytes(problem))


def _slot_use(problem: Problem, tiling: Tiling, sm_steps: float, card: Card, rows: int) -> float:
    """Returns the share of the SMs' steps that hold queries. A step of an SM has `rows` rows."""
    tiles = problem.batch * problem.folded_heads * sum(tiling.steps_by_rank)
    rows_per_tile = problem.queries * problem.rows_per_query / tiling.row_tiles
    return min(1, tiles * rows_per_tile / (sm_steps * card.sms * rows))


class Wgmma(Kernel[Problem, AttentionConfig, wgmma_plan.Plan]):
    """Hopper's kernels."""

    family = "sm90"
    execute = staticmethod(wgmma_forward.attend)
    backward = staticmethod(wgmma_backward.differentiate)

    SOFTMAX_CYCLES_PER_KEY = 7
    # The cycles that a warpgroup takes to issue a softmax's instructions, and those that a bias
    # and a dense mask add. With either, the warpgroups together can run short of issue slots.
    ISSUE_CYCLES_PER_KEY, BIAS_CYCLES_PER_KEY, MASK_CYCLES_PER_KEY = 4.5, 2, 1.5
    CAP_CYCLES_PER_KEY = 6  # A soft cap's two special functions and its arithmetic.
    STEP_CYCLES = 250  # For barriers and to drain the tensor cores. Other warpgroups can hide it.
    ISSUE_CYCLES = 80  # The part of a step's fixed cost that nothing hides.
    CLUSTER_CYCLES = 25  # A step's wait for the other block of its cluster.
    FUSED_CYCLES = 500  # For the fused backward to stage the score gradients and its share of q's.
    MOST_BYTES_PER_CYCLE = 25  # What one SM can draw from HBM.

    def problem_errors(self, problem: Problem, card: Card) -> Iterator[str]:
        for size in sorted({problem.head_size, problem.value_size} - set(wgmma_plan.HEAD_SIZES)):
            yield f"the sm90 kernel does not take heads of {size}"

    def candidates(
        self, problem: Problem, card: Card, given: AttentionConfig
    ) -> Iterator[wgmma_plan.Plan]:
        fields = {
            "tile_q": (WGMMA_M,) if problem.decoding and not given.pingpong else TILE_SIZES,
            "tile_kv": TILE_SIZES,
            "stages": (4, 3, 2),
            "pingpong": (True, False),
            "multicast": (False, True),
            "splits": decoding.split_counts(problem, card),
            "fused_backward": (False, True) if problem.gradients else (False,),
        }
        for chosen in combinations(given, fields):
            yield wgmma_plan.Plan(problem=problem, card=card, **chosen)

    def config_errors(self, plan: wgmma_plan.Plan) -> Iterator[str]:
        return plan.config_errors()

    def distance(self, plan: wgmma_plan.Plan) -> tuple[int, ...]:
        return plan.pingpong + plan.multicast + plan.fused_backward, plan.smem_bytes

    def rank(self, plan: wgmma_plan.Plan) -> tuple[float, ...]:
        """Of plans that are as fast, it prefers one that stores its output in fewer parts."""
        return *super().rank(plan), -plan.out_columns

    def costs(self, plan: wgmma_plan.Plan) -> Costs:
        problem, card, scheduler = plan.problem, plan.card, plan.scheduler
        steps, tiles = self._busiest_block(plan)
        both_sizes = problem.head_size + problem.value_size
        matmuls = tensor_cycles(card, 2 * WGMMA_M * plan.tile_kv * both_sizes)
        extra = self._extra_cycles_per_key(problem)
        softmax = (self.SOFTMAX_CYCLES_PER_KEY + extra) * plan.tile_kv
        stall = plan.consumers * self.ISSUE_CYCLES + self.CLUSTER_CYCLES * plan.multicast
        step_bytes = problem.pair_bytes(plan.tile_kv)
        if problem.has_bias_matrix:
            step_bytes += plan.tiling.tile_rows * plan.tile_kv * problem.bias_bytes
            stall += self.STEP_CYCLES * (plan.bias_stages == 1)
        cycles = {
            # Unless they take turns, the warpgroups fall into step, and nothing hides the softmax.
            "tensor cores": steps * (plan.consumers * matmuls + (0 if plan.pingpong else softmax)),
            # One warpgroup's step, if no other one delays it.
            "instructions": steps * (matmuls + softmax + self.STEP_CYCLES),
        }
        if extra:
            # The more warpgroups there are, the better they fill each other's stalls.
            issue = (
                (plan.consumers + 1) * 3 / 4 * (self.ISSUE_CYCLES_PER_KEY + extra) * plan.tile_kv
            )
            cycles["instructions"] = max(cycles["instructions"], steps * issue)
        if problem.decoding:
            cycles["one SM's loads"] = steps * step_bytes / self.MOST_BYTES_PER_CYCLE
        forward = Work(
            cycles=cycles,
            idle_cycles=steps * stall + tiles * TILE_CYCLES * max(1, plan.consumers / 2),
            softmax_cycles=steps * plan.consumers * softmax if plan.pingpong else 0,
            sm_bytes=steps * step_bytes,
            l2_bytes=scheduler.heads * sum(scheduler.steps_by_rank) * step_bytes,
            hbm_bytes=_operand_bytes(problem),
            cluster_syncs=plan.multicast,
        )
        launches = [forward, *_merge(problem, plan.splits)]
        if problem.gradients:
            launches += self._backward(problem, card, plan.fused_backward)
        slot_use = _slot_use(problem, plan.tiling, steps, card, plan.tile_q)
        return Costs(launches=launches, slot_use=slot_use)

    @classmethod
    def _extra_cycles_per_key(cls, problem: Problem) -> float:
        return (
            problem.biased * cls.BIAS_CYCLES_PER_KEY
            + problem.masked * cls.MASK_CYCLES_PER_KEY
            + bool(problem.soft_cap) * cls.CAP_CYCLES_PER_KEY
        )

    def _busiest_block(self, plan: wgmma_plan.Plan) -> tuple[float, float]:
        """Returns the steps and the work tiles of the block that ends last."""
        scheduler = plan.scheduler
        steps, tiles = scheduler.steps_by_rank, scheduler.tiles / scheduler.clusters
        if len(set(steps)) == 1:
            return steps[0] * math.ceil(tiles), math.ceil(tiles)
        # The scheduler evens out tiles of different lengths.
        return max((steps[0], 1), (sum(steps) / len(steps) * tiles, tiles))

    @classmethod
    @functools.lru_cache(maxsize=256)
    def _backward(cls, problem: Problem, card: Card, fused: bool) -> tuple[Work, ...]:
        per_key = cls.SOFTMAX_CYCLES_PER_KEY + cls._extra_cycles_per_key(problem)

        def kernel(tiling: Tiling, steps: float, matmuls: int, softmaxes: int, stall: int) -> Work:
            scores = tiling.tile_rows * tiling.tile_columns
            matmul = tensor_cycles(card, scores * (problem.head_size + problem.value_size))
            softmax = softmaxes * scores / WGMMA_M * per_key
            return Work(
                cycles={"tensor cores": steps * matmuls * matmul},
                idle_cycles=steps * stall,
                softmax_cycles=steps * softmax,
                hbm_bytes=_operand_bytes(problem),
            )

        keys = wgmma_backward_plan.key_plan(problem, card, fused)
        key_steps = keys.tiling, keys.scheduler.makespan
        if not fused:
            # The kernel for q's gradient has enough tiles to fill the card evenly.
            tiling = wgmma_backward_plan.dq_plan(problem, card).tiling
            steps_per_sm = problem.batch * problem.heads * sum(tiling.steps_by_rank) / card.sms
            # With a bias, the correction for the keys' mean visits every tile again.
            query_work = (5, 2) if problem.biased else (3, 1)
            key_work = (5, 2) if keys.one_gradient_each else (4, 1)
            return (
                kernel(tiling, steps_per_sm, *query_work, cls.STEP_CYCLES),
                kernel(*key_steps, *key_work, cls.STEP_CYCLES),
            )
        gradients = kernel(*key_steps, 5, 1, cls.STEP_CYCLES + cls.FUSED_CYCLES)
        # The float32 sums of q's gradient are written and read, and then the gradient is written.
        return _delta(problem), gradients, Work(hbm_bytes=5 * _query_bytes(problem))

    def reorder(self, plans: list[wgmma_plan.Plan]) -> list[wgmma_plan.Plan]:
        """Keeps the better backward schedule, and the other only with the best forward config."""
        better = [plan for plan in plans if plan.fused_backward == plans[0].fused_backward]
        worse = [plan for plan in plans if plan.fused_backward != plans[0].fused_backward]
        return [better[0], *worse[:1], *better[1:]]


class MmaSync(Kernel[Problem, AttentionConfig, mma_sync_plan.Plan]):
    """Ampere's kernels, which also run on every later card."""

    family = "sm80"
    execute = staticmethod(mma_sync.attend)
    backward = staticmethod(mma_sync.differentiate)

    TIE = 1.05  # The cost model cannot tell apart times that are within this factor.
    SCORES_PER_CYCLE = 16  # In the softmax.
    STEP_CYCLES = 150  # For two barriers, and the softmax's shuffles.
    L2_LATENCY_SHARE = 0.55  # Keys that many blocks read come from L2, and so sooner than from HBM.
    OTHER_REGISTERS = 96  # What ptxas takes beside the tiles, if it has the room.

    def candidates(
        self, problem: Problem, card: Card, given: AttentionConfig
    ) -> Iterator[mma_sync_plan.Plan]:
        fields = {
            "tile_q": (WARPGROUP_ROWS,) if problem.decoding else mma_sync_plan.TILE_Q,
            "tile_kv": mma_sync_plan.TILE_KV,
            "stages": (1, 2, 3),
            "splits": decoding.split_counts(problem, card),
            **dict.fromkeys(mma_sync_plan.HOPPER_FIELDS, (False,)),
        }
        for chosen in combinations(given, fields):
            yield mma_sync_plan.Plan(problem=problem, card=card, **chosen)

    def config_errors(self, plan: mma_sync_plan.Plan) -> Iterator[str]:
        return plan.config_errors()

    def distance(self, plan: mma_sync_plan.Plan) -> tuple[int, ...]:
        return (plan.tile_registers + plan.smem_bytes,)

    def rank(self, plan: mma_sync_plan.Plan) -> tuple[float, ...]:
        return plan.excess_registers, *super().rank(plan)

    def reorder(self, plans: list[mma_sync_plan.Plan]) -> list[mma_sync_plan.Plan]:
        """Takes the fewest stages that are about as fast, which leaves the most memory to L1."""
        best, slowest = plans[0], self.TIE * self.prediction(plans[0]).seconds
        alike = (x for x in plans if dataclasses.replace(x, stages=best.stages) == best)
        tied = (plan for plan in alike if self.prediction(plan).seconds <= slowest)
        return with_first(min(tied, key=lambda plan: plan.stages), plans)

    def tuning_order(self, plans: Sequence[mma_sync_plan.Plan]) -> list[mma_sync_plan.Plan]:
        """Only a card can tell whether a larger tile repays its spills, so tuning tries them."""
        return [plans[0], *sorted(plans[1:], key=super().rank)]

    def costs(self, plan: mma_sync_plan.Plan) -> Costs:
        problem, card = plan.problem, plan.card
        steps = [math.ceil(count / plan.splits) for count in plan.tiling.steps_by_rank]
        blocks = problem.batch * problem.folded_heads * plan.splits * len(steps)
        registers = min(plan.tile_registers + self.OTHER_REGISTERS, 255)
        fitting = min(card.arch.block_limits(THREADS, registers, plan.smem_bytes).values())
        per_sm = math.ceil(blocks / card.sms)
        resident, mean_steps = min(fitting, per_sm), sum(steps) / len(steps)
        sm_steps = max(per_sm * mean_steps, max(steps))
        serial_steps = max(sm_steps / resident, max(steps))  # These run one after another.

        flops = 2 * plan.tile_q * plan.tile_kv * (problem.mma_head_size + problem.mma_value_size)
        matmuls = tensor_cycles(card, flops, mma_sync=True)
        # The keys and values are written once, and then each of four warps reads them all.
        smem_bytes = problem.tile_bytes(plan.tile_q) + problem.pair_bytes(5 * plan.tile_kv)
        smem = smem_bytes / SMEM_BYTES_PER_CYCLE
        columns = plan.tile_kv * self._special_functions(problem) + problem.mma_value_size / 8
        softmax = plan.tile_q * columns / self.SCORES_PER_CYCLE
        # Only other blocks on the SM can hide a block's softmax and its waits.
        alone = max(matmuls, smem) + softmax + self.STEP_CYCLES
        step_bytes = problem.pair_bytes(plan.tile_kv)
        loads = 2 * serial_steps / (2 * plan.stages - 1)  # Keys and values load in turn.
        forward = Work(
            cycles={
                "tensor cores": sm_steps * matmuls,
                "shared memory": sm_steps * smem,
                "instructions": serial_steps * alone,
            },
            idle_cycles=per_sm / resident * TILE_CYCLES,
            softmax_cycles=sm_steps * softmax if resident > 1 else 0,
            loads=loads if problem.decoding else self.L2_LATENCY_SHARE * loads,
            sm_bytes=sm_steps * step_bytes,
            l2_bytes=blocks * mean_steps * step_bytes,
            hbm_bytes=_operand_bytes(problem),
        )
        launches = [forward, *_merge(problem, plan.splits)]
        if problem.gradients:
            launches += self._backward(plan)
        slot_use = _slot_use(problem, plan.tiling, sm_steps, card, plan.tile_q)
        return Costs(launches=launches, slot_use=slot_use)

    def _special_functions(self, problem: Problem) -> int:
        """Counts those of one score: the softmax's `exp2`, and two more for a soft cap."""
        return 3 if problem.soft_cap else 1

    def _backward(self, plan: mma_sync_plan.Plan) -> list[Work]:
        problem, card = plan.problem, plan.card

        def kernel(tiling: Tiling, matmuls: int) -> Work:
            """The blocks are many and short, so we take them to fill the card evenly."""
            steps = problem.batch * problem.heads * sum(tiling.steps_by_rank) / card.sms
            scores = tiling.tile_rows * tiling.tile_columns
            flops = matmuls * scores * (problem.mma_head_size + problem.mma_value_size)
            softmax = scores * self._special_functions(problem) / self.SCORES_PER_CYCLE
            # In each matmul, each of four warps reads the whole of one streamed tile.
            smem_bytes = problem.pair_bytes((1 + 2 * matmuls) * tiling.tile_columns)
            return Work(
                cycles={
                    "tensor cores": steps * tensor_cycles(card, flops, mma_sync=True),
                    "shared memory": steps * smem_bytes / SMEM_BYTES_PER_CYCLE,
                },
                softmax_cycles=steps * (softmax + self.STEP_CYCLES),
                hbm_bytes=_operand_bytes(problem),
            )

        # With a large head, the gradients of k and of v have a kernel each.
        key_matmuls = (4,) if plan.dkdv_together else (3, 2)
        return [
            _delta(problem),
            kernel(plan.query_gradient_tiling, 3),
            *(kernel(plan.key_gradient_tiling, matmuls) for matmuls in key_matmuls),
        ]


ATTENTION = Op[Problem, AttentionConfig, wgmma_plan.Plan | mma_sync_plan.Plan](
    name=lambda problem: "attention",
    config_type=AttentionConfig,
    label=lambda problem, config: label(config),
    kernels=(Wgmma(), MmaSync()),
)
