"""A problem and a full config: every size that the forward kernel needs."""

import dataclasses
import functools
import math
from collections.abc import Iterator

from pallas_kernels.attention.masks import Tiling
from pallas_kernels.attention.problem import AttentionConfig, Problem
from pallas_kernels.attention.scheduler import TileScheduler
from pallas_kernels.hardware import Card
from pallas_kernels.hopper.smem import rows_tile
from pallas_kernels.hopper.warp_specialized import WGMMA_M
from pallas_kernels.search import config_of

BARRIER_BYTES = 1024
# Scores, weights and output, by the number of consumers. With more, ptxas spills.
MOST_TILE_REGISTERS = {1: 176, 2: 176, 3: 128}


def unsupported_feature(problem: Problem) -> str | None:
    """What in a problem only the `mma.sync` kernels take."""
    reasons = {
        f"heads of {problem.head_size}": problem.head_size not in (64, 128),
        "a bias": problem.biased,
        "a dense mask": problem.masked,
        "segment_ids with kv_length": problem.segmented and problem.cached,
    }
    return next((reason for reason, holds in reasons.items() if holds), None)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Plan:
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
        """The blocks of a cluster walk over the same keys."""
        rows, problem = self.tile_q * self.cluster, self.problem
        return Tiling(problem, rows, self.tile_kv, rows_per_query=problem.rows_per_query)

    @property
    def out_dtype(self) -> str:
        return "float32" if self.splits > 1 else self.problem.dtype

    @property
    def masks_first_step(self) -> bool:
        return self.splits > 1 or self.tiling.needs_mask or self.problem.has_extra_masks

    @property
    def masks_later_steps(self) -> bool:
        """Whether a tile's rows can have more than one key tile that needs the mask."""
        problem = self.problem
        if problem.window or problem.needs_tile_lists:
            return True
        aligned = not problem.cached and self.tile_kv % (self.tile_q * self.cluster) == 0
        return problem.causal and problem.queries > 1 and not aligned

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
        )

    @property
    def query_stages(self) -> int:
        """With room for two, the next tile's queries arrive during this tile."""
        with_two = self.smem_bytes + self.problem.tile_bytes(self.tile_q)
        return 2 if with_two <= self.card.arch.dynamic_smem_bytes else 1

    @property
    def smem_bytes(self) -> int:
        """With one stage of queries."""
        staging = self.tile_q * (2 if self.splits > 1 else 1)
        rows = self.tile_q + staging + 2 * self.stages * self.tile_kv
        return self.problem.tile_bytes(rows) + BARRIER_BYTES

    def config_errors(self) -> Iterator[str]:
        problem = self.problem
        if self.tile_kv < WGMMA_M or self.stages < 2:
            yield "tile_kv=32 and stages=1 are for the sm80 kernel"
        if self.splits > 1 and not problem.decoding:
            yield f"splits is for decoding, not for {problem.queries} queries"
        if self.multicast and (problem.decoding or problem.cached):
            yield "multicast does not apply to decoding, or with kv_length"
        lengths_tile = rows_tile(problem.queries) and rows_tile(problem.keys)
        if self.fused_backward and (problem.cached or not lengths_tile):
            yield "fused_backward needs lengths that are multiples of 8, and no kv_length"
        if self.fused_backward and problem.has_extra_masks:
            yield "fused_backward takes no window, sequence lengths or segment_ids"
        if self.pingpong and self.consumers == 1:
            yield f"pingpong needs two warpgroups, and tile_q={self.tile_q} is one"
        registers = (3 * self.tile_kv + 2 * problem.head_size) // 4
        if registers > (most := MOST_TILE_REGISTERS[self.consumers]):
            need = f"tile_kv={self.tile_kv} with heads of {problem.head_size} takes {registers}"
            yield f"{need} registers a thread, and tile_q={self.tile_q} leaves {most}"
        if self.smem_bytes > (most := self.card.arch.dynamic_smem_bytes):
            need = f"{self.stages} stages of {self.tile_kv} keys take {self.smem_bytes:,} bytes"
            yield f"{need} of shared memory, and a block has {most:,}"
