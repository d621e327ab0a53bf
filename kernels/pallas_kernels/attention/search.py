"""Attention's candidates and costs for each generation, and the `Op` that chooses among them.

The costs are rough estimates, in an SM's cycles, and none has been fitted to a card. They rank
configs, but they are not shown as predictions.
"""

import math
from collections.abc import Iterator, Sequence

from pallas_kernels.attention import (
    decoding,
    mma_sync,
    mma_sync_plan,
    wgmma_backward,
    wgmma_forward,
    wgmma_plan,
)
from pallas_kernels.attention.mma_sync_plan import THREADS
from pallas_kernels.attention.problem import TILE_SIZES, AttentionConfig, Problem, label
from pallas_kernels.attention.registers import WARPGROUP_ROWS
from pallas_kernels.hardware import Card
from pallas_kernels.hopper.warp_specialized import WGMMA_M
from pallas_kernels.op import Op
from pallas_kernels.search import SMEM_BYTES_PER_CYCLE, Kernel, combinations

TILE_CYCLES = 1500  # For a work tile's first loads, its first and last matmuls, and its store.


class Wgmma(Kernel[Problem, AttentionConfig, wgmma_plan.Plan]):
    """Hopper's kernels."""

    family = "sm90"
    execute = staticmethod(wgmma_forward.attend)
    backward = staticmethod(wgmma_backward.differentiate)
    predicts = False

    CLOCK_SHARE = 1700 / 1755  # We assume that attention holds this much of the sustained clock.
    FLOPS_PER_CYCLE = 4096
    SOFTMAX_CYCLES_PER_KEY = 7
    STEP_CYCLES = 250  # For barriers and to drain the tensor cores. Other warpgroups can hide it.
    ISSUE_CYCLES = 80  # The part of a step's fixed cost that nothing hides.
    CLUSTER_CYCLES = 25  # A step's wait for the other block of its cluster.
    FUSED_CYCLES = 500  # For the fused backward to stage the score gradients and its share of q's.
    MOST_BYTES_PER_CYCLE = 25  # What one SM can draw from memory.

    def problem_errors(self, problem: Problem, card: Card) -> Iterator[str]:
        if feature := wgmma_plan.unsupported_feature(problem):
            yield f"the sm90 kernel does not take {feature}"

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
        problem, card, scheduler = plan.problem, plan.card, plan.scheduler
        matmuls = 4 * WGMMA_M * plan.tile_kv * problem.head_size / self.FLOPS_PER_CYCLE
        softmax = self.SOFTMAX_CYCLES_PER_KEY * plan.tile_kv
        blocks = scheduler.clusters * plan.cluster
        gbps = card.sustained_gbps if problem.decoding else card.l2_gbps * plan.cluster
        bytes_per_cycle = gbps * 1e9 / (self.CLOCK_SHARE * card.sustained_hertz) / blocks
        if problem.decoding:
            bytes_per_cycle = min(bytes_per_cycle, self.MOST_BYTES_PER_CYCLE)
        step = max(
            plan.consumers * (matmuls + self.ISSUE_CYCLES) + self.CLUSTER_CYCLES * plan.multicast,
            matmuls / 2 + softmax + self.STEP_CYCLES,
            2 * problem.tile_bytes(plan.tile_kv) / bytes_per_cycle,
        )
        tiles = [steps * step + TILE_CYCLES for steps in scheduler.steps_by_rank]
        if len(set(tiles)) == 1:
            longest = tiles[0] * math.ceil(scheduler.tiles / scheduler.clusters)
        else:
            longest = max(tiles[0], sum(tiles) * scheduler.heads / scheduler.clusters)
        return (longest + decoding.merge_cycles(plan.splits),)

    def reorder(self, plans: list[wgmma_plan.Plan]) -> list[wgmma_plan.Plan]:
        """Keeps the better backward schedule, and the other only with the best forward config."""
        problem, card = plans[0].problem, plans[0].card
        if not problem.gradients:
            return plans
        schedules = dict.fromkeys(plan.fused_backward for plan in plans)
        fused = min(schedules, key=lambda fused: self._backward_cycles(problem, card, fused))
        better = [plan for plan in plans if plan.fused_backward == fused]
        worse = [plan for plan in plans if plan.fused_backward != fused]
        return [better[0], *worse[:1], *better[1:]]

    def _backward_cycles(self, problem: Problem, card: Card, fused: bool) -> float:
        scores = wgmma_backward.TILE_Q[problem.head_size] * wgmma_backward.TILE_KV
        matmul = 2 * scores * problem.head_size / self.FLOPS_PER_CYCLE
        tiles = wgmma_backward.key_tile_scheduler(problem, card, fused)
        if not fused:
            key_gradients = tiles.makespan * (4 * matmul + self.STEP_CYCLES)
            # The kernel for q's gradient has enough tiles to fill the card evenly.
            steps_per_sm = sum(tiles.steps_by_rank) * tiles.heads / card.sms
            return key_gradients + steps_per_sm * (3 * matmul + self.STEP_CYCLES)
        # XLA reads two arrays for `delta`. The float32 sums of q's gradient are written and read,
        # which is worth four more, and then the gradient itself is written.
        moved = 7 * problem.batch * problem.heads * problem.tile_bytes(problem.queries)
        hertz = self.CLOCK_SHARE * card.sustained_hertz
        by_xla = moved / (card.sustained_gbps * 1e9) * hertz + 2 * decoding.MERGE_CYCLES
        return tiles.makespan * (5 * matmul + self.STEP_CYCLES + self.FUSED_CYCLES) + by_xla


class MmaSync(Kernel[Problem, AttentionConfig, mma_sync_plan.Plan]):
    """Ampere's kernels, which also run on every later card."""

    family = "sm80"
    execute = staticmethod(mma_sync.attend)
    backward = staticmethod(mma_sync.differentiate)
    predicts = False

    MOST_FLOPS_PER_CYCLE = 2560  # For cards whose datasheet gives `wgmma`'s or `tcgen05`'s rate.
    SCORES_PER_CYCLE = 16  # In the softmax.
    STEP_CYCLES = 150  # For two barriers, and the softmax's shuffles.
    LOAD_CYCLES = 700  # The latency of global memory.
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
        return plan.excess_registers, self._cycles(plan)

    def tuning_order(self, plans: Sequence[mma_sync_plan.Plan]) -> list[mma_sync_plan.Plan]:
        """Only a card can tell whether a larger tile repays its spills, so tuning tries them."""
        return [plans[0], *sorted(plans[1:], key=self._cycles)]

    def _cycles(self, plan: mma_sync_plan.Plan) -> float:
        problem, card = plan.problem, plan.card
        steps = [math.ceil(count / plan.splits) for count in plan.tiling.steps_by_rank]
        blocks = problem.batch * problem.folded_heads * plan.splits * len(steps)
        registers = min(plan.tile_registers + self.OTHER_REGISTERS, 255)
        fitting = min(card.arch.block_limits(THREADS, registers, plan.smem_bytes).values())
        per_sm = math.ceil(blocks / card.sms)
        resident = min(fitting, per_sm)

        datasheet_flops = card.datasheet_tflops * 1e3 / card.boost_ghz / card.sms
        flops = min(datasheet_flops, self.MOST_FLOPS_PER_CYCLE)
        matmuls = 4 * plan.tile_q * plan.tile_kv * problem.mma_head_size / flops
        # The keys and values are written once, and then each of four warps reads them all.
        smem = problem.tile_bytes(plan.tile_q + 10 * plan.tile_kv) / SMEM_BYTES_PER_CYCLE
        softmax = plan.tile_q * (plan.tile_kv + problem.mma_head_size / 8) / self.SCORES_PER_CYCLE
        gbps = card.sustained_gbps if problem.decoding else card.l2_gbps
        bytes_per_cycle = gbps * 1e9 / card.sustained_hertz / min(blocks, card.sms)
        loads = problem.tile_bytes(2 * plan.tile_kv) / bytes_per_cycle
        latency = 2 * self.LOAD_CYCLES / (2 * plan.stages - 1)
        alone = max(max(matmuls, smem) + softmax + self.STEP_CYCLES, latency)
        # Blocks on one SM hide most of each other's softmax and waits.
        step = max(resident * (max(matmuls, smem, loads) + softmax / 4), alone)
        mean = sum(steps) / len(steps) * step + TILE_CYCLES
        longest = max(mean * per_sm / resident, max(steps) * alone + TILE_CYCLES)
        return longest + decoding.merge_cycles(plan.splits)


ATTENTION = Op[Problem, AttentionConfig, wgmma_plan.Plan | mma_sync_plan.Plan](
    name=lambda problem: "attention",
    config_type=AttentionConfig,
    label=lambda problem, config: label(config),
    kernels=(Wgmma(), MmaSync()),
)
