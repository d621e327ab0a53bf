"""The tiles and stages of Hopper's backward kernels. They follow from the problem, with no config.

Each kernel takes the widest step that its registers allow, and the most stages that then fit.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from typing import NamedTuple

from pallas_kernels.attention import wgmma_bias, wgmma_tiles
from pallas_kernels.attention.masks import Tiling
from pallas_kernels.attention.problem import Problem
from pallas_kernels.attention.scheduler import TileScheduler
from pallas_kernels.attention.wgmma_tiles import BARRIER_BYTES, BUFFER_ALIGNMENT
from pallas_kernels.dtypes import ITEMSIZE
from pallas_kernels.hardware import Card
from pallas_kernels.hopper.warp_specialized import WGMMA_M
from pallas_kernels.indexing import round_up

CONSUMERS = 2
STEP_WIDTHS = (128, 64)
# The most registers that a thread may spend on accumulators. With more, ptxas spills.
MOST_TILE_REGISTERS = 192
BIAS_REGISTERS = 32  # A bias and its row maxima leave this many fewer.
# The steps by which a key tile of the fused kernel runs behind the one before it, which signals
# each add a step late.
FUSED_LAG = 2


def _step_widths(problem: Problem, gradient_columns: int) -> list[int]:
    """Returns the columns of S and dP that fit beside those of the gradients, the most first."""
    free = MOST_TILE_REGISTERS - gradient_columns // 2
    if problem.biased:
        free -= BIAS_REGISTERS
    if problem.soft_cap:  # The tanh lives as long as P does, and ptxas spills with a wider step.
        free = min(free, WGMMA_M)
    return [width for width in STEP_WIDTHS if width <= free]


class DqStages(NamedTuple):
    queries: int  # For Q and dO, which a block keeps throughout a work tile.
    keys: int
    values: int
    bias: int


@dataclasses.dataclass(frozen=True, kw_only=True)
class DqPlan:
    """The plan of the kernel for dQ.

    Attributes:
      tile_kv: The keys in a step. It divides a block's queries, as O passes through V's pipeline.
      has_store_buffer: dQ leaves through a buffer of its own. Otherwise it overwrites Q, and the
        next work tile's queries must wait.
      score_grad_dtype: The type in which dS is stored for a bias's gradient, if it is.
    """

    problem: Problem
    card: Card
    consumers: int
    tile_kv: int
    stages: DqStages
    has_store_buffer: bool
    score_grad_dtype: str | None

    @property
    def tiling(self) -> Tiling:
        return Tiling(self.problem, self.consumers * WGMMA_M, self.tile_kv)

    @property
    def scheduler(self) -> TileScheduler:
        problem = self.problem
        return TileScheduler(
            card=self.card,
            heads=problem.batch * problem.heads,
            steps_by_rank=self.tiling.steps_by_rank,
            head_bytes=problem.kv_bytes_per_head,
            shares_rows=problem.has_bias_matrix,
        )

    @property
    def smem_bytes(self) -> int:
        problem, stages, queries = self.problem, self.stages, self.tiling.tile_rows
        kept = problem.pair_bytes(stages.queries * queries)
        streamed = problem.tile_bytes(stages.keys * self.tile_kv)
        streamed += problem.value_bytes(stages.values * self.tile_kv)
        store = problem.tile_bytes(self.has_store_buffer * queries)
        bias_bytes = wgmma_bias.smem_bytes(problem, stages.bias * self.consumers, self.tile_kv)
        if self.score_grad_dtype:
            bias_bytes += queries * self.tile_kv * ITEMSIZE[self.score_grad_dtype]
        return kept + streamed + store + bias_bytes + BARRIER_BYTES


@functools.lru_cache(maxsize=64)
def dq_plan(problem: Problem, card: Card, score_grad_dtype: str | None = None) -> DqPlan:
    """Returns the first plan that fits in shared memory, from the fastest to the smallest."""
    ample = DqStages(2, 4, 4, 3), DqStages(1, 3, 3, 2), DqStages(1, 2, 2, 2)
    scarce = DqStages(1, 2, 2, 1), DqStages(1, 2, 1, 1)
    # Beside a store of dS, ptxas often spills with a wider step.
    widths = [WGMMA_M] if score_grad_dtype else _step_widths(problem, problem.head_size)
    choices = [
        *itertools.product([CONSUMERS], widths, ample, [True]),
        *itertools.product([CONSUMERS, 1], [WGMMA_M], [ample[-1], *scarce], [True, False]),
    ]
    plans = (
        DqPlan(
            problem=problem,
            card=card,
            consumers=consumers,
            tile_kv=tile_kv,
            stages=stages,
            has_store_buffer=has_store_buffer,
            score_grad_dtype=score_grad_dtype,
        )
        for consumers, tile_kv, stages, has_store_buffer in choices
    )
    return next(plan for plan in plans if plan.smem_bytes <= card.arch.dynamic_smem_bytes)


class KeyStages(NamedTuple):
    keys: int  # For K and V, which a block keeps throughout a work tile.
    queries: int
    bias: int


@dataclasses.dataclass(frozen=True, kw_only=True)
class KeyPlan:
    """The plan of a kernel whose work tiles are keys: the one for dK and dV, or the fused one.

    Attributes:
      store_columns: How many of a gradient's columns pass through shared memory at a time.
    """

    problem: Problem
    card: Card
    fused: bool
    stages: KeyStages
    store_columns: int

    @property
    def _widths_beside_both(self) -> list[int]:
        return _step_widths(self.problem, self.problem.head_size + self.problem.value_size)

    @property
    def one_gradient_each(self) -> bool:
        """Whether the consumers share 64 keys, as dK and dV do not fit in the registers of one."""
        return not self._widths_beside_both

    @property
    def tile_kv(self) -> int:
        return WGMMA_M if self.one_gradient_each else CONSUMERS * WGMMA_M

    @property
    def tile_q(self) -> int:
        return max(self._widths_beside_both, default=WGMMA_M)

    @functools.cached_property
    def tiling(self) -> Tiling:
        problem = self.problem
        return Tiling(
            problem, self.tile_kv, self.tile_q, transposed=True, heads_per_list=problem.group
        )

    @functools.cached_property
    def scheduler(self) -> TileScheduler:
        problem = self.problem
        return TileScheduler(
            card=self.card,
            heads=problem.batch * problem.kv_heads,
            steps_by_rank=tuple(problem.group * steps for steps in self.tiling.steps_by_rank),
            head_bytes=problem.group * problem.pair_bytes(problem.queries),
            lag=FUSED_LAG if self.fused else 0,
            shares_rows=problem.has_bias_matrix,
        )

    @property
    def vectors_per_query(self) -> int:
        """Counts `delta`, the log-sum-exp, and with a bias its shift."""
        return 3 if self.problem.biased else 2

    @property
    def smem_bytes(self) -> int:
        """The shared memory of the kernel for dK and dV."""
        problem, stages = self.problem, self.stages
        kept = stages.keys * problem.pair_bytes(self.tile_kv)
        vector = round_up(stages.queries * self.tile_q * 4, BUFFER_ALIGNMENT)
        streamed = stages.queries * problem.pair_bytes(self.tile_q)
        streamed += self.vectors_per_query * vector
        bias = wgmma_bias.smem_bytes(problem, stages.bias * self.tile_kv // WGMMA_M, self.tile_q)
        stores = 2 * self.tile_kv * self.store_columns * ITEMSIZE[problem.dtype]
        return kept + streamed + bias + stores + BARRIER_BYTES


@functools.lru_cache(maxsize=64)
def key_plan(problem: Problem, card: Card, fused: bool) -> KeyPlan:
    """Returns the first plan that fits in shared memory, from the fastest to the smallest."""
    plan = functools.partial(KeyPlan, problem=problem, card=card, fused=fused)
    if fused:  # Its own buffers take the rest of shared memory.
        return plan(stages=KeyStages(1, 2, 0), store_columns=problem.head_size)
    stages = KeyStages(2, 3, 3), KeyStages(1, 3, 2), KeyStages(1, 2, 2), KeyStages(1, 2, 1)
    widths = wgmma_tiles.staging_widths(math.gcd(problem.head_size, problem.value_size))
    whole = (plan(stages=choice, store_columns=widths[0]) for choice in stages[:2])
    in_parts = (plan(stages=x, store_columns=width) for x in stages[1:] for width in widths)
    plans = itertools.chain(whole, in_parts)
    return next(plan for plan in plans if plan.smem_bytes <= card.arch.dynamic_smem_bytes)
