"""The plan of Hopper's forward kernel: a problem, a full config, and the sizes that follow."""

import dataclasses
import functools
import math
from collections.abc import Iterator

from pallas_kernels.attention import wgmma_bias, wgmma_tiles
from pallas_kernels.attention.masks import Tiling
from pallas_kernels.attention.problem import AttentionConfig, Problem
from pallas_kernels.attention.scheduler import TileScheduler
from pallas_kernels.dtypes import ITEMSIZE
from pallas_kernels.hardware import Card
from pallas_kernels.hopper.smem import rows_tile
from pallas_kernels.hopper.warp_specialized import WGMMA_M
from pallas_kernels.search import config_of

HEAD_SIZES = (16, 32, 48, 64, 80, 96, 128, 192, 256)
FUSED_HEAD_SIZES = (64, 128)
# The most registers that a thread may spend on S, P and O, by the number of consumers. With more,
# ptxas spills.
MOST_TILE_REGISTERS = {1: 176, 2: 176, 3: 128}
# From this many queries and keys on, the simulator predicts that `wgmma` saves more than it costs
# XLA to pad q, k and v to one of `HEAD_SIZES`.
LEAST_LENGTH_TO_PAD = 4096


def fastest_head_sizes(problem: Problem, card: Card) -> tuple[int, int]:
    """Returns the head sizes of k and v, or the next ones that `wgmma` takes if padding pays."""

    def padded(head_size: int) -> int:
        return min(size for size in HEAD_SIZES if size >= head_size)

    is_long = min(problem.queries, problem.keys) >= LEAST_LENGTH_TO_PAD and not problem.window
    if card.arch.family == "sm90" and is_long:
        return padded(problem.head_size), padded(problem.value_size)
    return problem.head_size, problem.value_size


@dataclasses.dataclass(frozen=True, kw_only=True)
class Plan:
    """`AttentionConfig` describes the fields."""

    problem: Problem
    card: Card
    tile_q: int
    tile_kv: int
    stages: int
    pingpong: bool
    multicast: bool
    splits: int
    fused_backward: bool = False
    kernel: str = "sm90"

    @property
    def config(self) -> AttentionConfig:
        return config_of(self, AttentionConfig)

    @property
    def consumers(self) -> int:
        return self.tile_q // WGMMA_M

    @property
    def cluster(self) -> int:
        return 2 if self.multicast else 1

    @functools.cached_property
    def tiling(self) -> Tiling:
        """The blocks of a cluster visit the same keys, so their queries count as one tile."""
        rows, problem = self.tile_q * self.cluster, self.problem
        return Tiling(problem, rows, self.tile_kv, rows_per_query=problem.rows_per_query)

    @property
    def out_dtype(self) -> str:
        """The splits' outputs stay in float32 until XLA has merged them."""
        return "float32" if self.splits > 1 else self.problem.dtype

    @property
    def masks_first_step(self) -> bool:
        """Whether a work tile's first key tile can need the mask."""
        return self.splits > 1 or self.tiling.needs_mask or self.problem.has_extra_masks

    @property
    def masks_later_steps(self) -> bool:
        """Whether a work tile can have more than one key tile that needs the mask."""
        problem = self.problem
        if problem.window or problem.needs_tile_lists:
            return True
        diagonal_in_one_tile = not problem.cached and self.tile_kv % self.tiling.tile_rows == 0
        return problem.causal and problem.queries > 1 and not diagonal_in_one_tile

    @property
    def window_can_start_in_stale_tile(self) -> bool:
        """Whether one query's window can start in a cache's last tile, and another's before it."""
        problem = self.problem
        if not (problem.cached and problem.window and problem.queries > 1):
            return False
        return problem.traced_window or problem.window[0] < self.tile_kv

    @functools.cached_property
    def scheduler(self) -> TileScheduler:
        problem, steps = self.problem, self.tiling.steps_by_rank
        if problem.decoding:
            steps = (math.ceil(max(steps) / self.splits),) * len(steps)
        return TileScheduler(
            card=self.card,
            heads=problem.batch * problem.folded_heads * self.splits,
            steps_by_rank=steps,
            head_bytes=problem.kv_bytes_per_head,
            cluster=self.cluster,
            shares_rows=problem.has_bias_matrix,
        )

    # Shared memory. A block needs `smem_bytes`. What is left goes first to more stages of the bias,
    # then to a wider buffer for the output, and then to a second stage of Q.

    @property
    def smem_bytes(self) -> int:
        """The least shared memory that a block needs."""
        return self._smem_bytes(1, self._out_widths[-1], 1)

    @property
    def bias_stages(self) -> int:
        counts = range(2, wgmma_bias.MOST_STAGES + 1)
        return max((n for n in counts if self._fits(n, self._out_widths[-1], 1)), default=1)

    @property
    def out_columns(self) -> int:
        """How many of the output's columns pass through shared memory at a time."""
        return next(width for width in self._out_widths if self._fits(self.bias_stages, width, 1))

    @property
    def query_stages(self) -> int:
        """If two stages of Q fit, the next work tile's queries load during this one."""
        return 2 if self._fits(self.bias_stages, self.out_columns, 2) else 1

    @property
    def _out_widths(self) -> list[int]:
        """A store in parts waits for each, so it is only for calls that are short of room."""
        widths = wgmma_tiles.staging_widths(self.problem.value_size)
        return widths if self.problem.larger_head_size > 128 or self.problem.biased else widths[:1]

    def _fits(self, bias_stages: int, out_columns: int, query_stages: int) -> bool:
        needed = self._smem_bytes(bias_stages, out_columns, query_stages)
        return needed <= self.card.arch.dynamic_smem_bytes

    def _smem_bytes(self, bias_stages: int, out_columns: int, query_stages: int) -> int:
        problem = self.problem
        q_bytes = query_stages * problem.tile_bytes(self.tile_q)
        kv_bytes = self.stages * problem.pair_bytes(self.tile_kv)
        bias_bytes = wgmma_bias.smem_bytes(problem, bias_stages * self.consumers, self.tile_kv)
        out_bytes = self.tile_q * out_columns * ITEMSIZE[self.out_dtype]
        return q_bytes + kv_bytes + bias_bytes + out_bytes + wgmma_tiles.BARRIER_BYTES

    @property
    def tile_registers(self) -> int:
        """The registers of a thread that hold S and O in float32, and P in 16 bits."""
        scores, probs, out = self.tile_kv // 2, self.tile_kv // 4, self.problem.value_size // 2
        # Only three consumers are so short of registers that a dense mask's bits count.
        mask_words = self.tile_kv // 16 if self.problem.masked and self.consumers == 3 else 0
        return scores + probs + out + mask_words

    def config_errors(self) -> Iterator[str]:
        """Yields each reason why this plan cannot run."""
        problem = self.problem
        if self.tile_kv < WGMMA_M or self.stages < 2:
            yield "tile_kv=32 and stages=1 are for the sm80 kernel"
        if self.splits > 1 and not problem.decoding:
            yield f"splits is for decoding, not for {problem.queries} queries"
        if self.multicast and (problem.decoding or problem.cached):
            yield "multicast does not apply to decoding, or with kv_length"
        lengths_fit_tma = rows_tile(problem.queries) and rows_tile(problem.keys)
        if self.fused_backward and (problem.cached or not lengths_fit_tma):
            yield "fused_backward needs lengths that are multiples of 8, and no kv_length"
        if self.fused_backward and (problem.has_extra_masks or problem.biased):
            yield "fused_backward takes no bias, mask, window, sequence lengths or segment_ids"
        if self.fused_backward and (problem.soft_cap or problem.sinks or problem.own_value_size):
            yield "fused_backward takes no logits_soft_cap or sinks, and v must have k's head size"
        if self.fused_backward and problem.head_size not in FUSED_HEAD_SIZES:
            yield f"fused_backward takes heads of 64 and 128, not of {problem.head_size}"
        if self.pingpong and self.consumers == 1:
            yield f"pingpong needs two warpgroups, and tile_q={self.tile_q} is one"
        registers = self.tile_registers
        if registers > (most := MOST_TILE_REGISTERS[self.consumers]):
            need = f"tile_kv={self.tile_kv} with heads of {problem.value_size} takes {registers}"
            yield f"{need} registers a thread, and tile_q={self.tile_q} leaves {most}"
        if self.smem_bytes > (most := self.card.arch.dynamic_smem_bytes):
            need = f"{self.stages} stages of {self.tile_kv} keys take {self.smem_bytes:,} bytes"
            yield f"{need} of shared memory, and a block has {most:,}"
