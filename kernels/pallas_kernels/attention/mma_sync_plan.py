"""A problem and a full config: every size that the kernels need."""

import dataclasses
import functools
from collections.abc import Iterator

from pallas_kernels.attention.masks import Tiling
from pallas_kernels.attention.problem import AttentionConfig, Problem
from pallas_kernels.attention.registers import WARPGROUP_ROWS
from pallas_kernels.dtypes import ITEMSIZE
from pallas_kernels.hardware import Card
from pallas_kernels.indexing import round_up
from pallas_kernels.search import config_of

THREADS = 128
BUFFER_COLUMNS = 64  # A head lies in shared memory as panels of this many columns.
LARGEST_HEAD_FOR_DKDV = 128  # With a larger head, dK and dV do not fit in registers together.
TILE_Q, TILE_KV = (128, 64), (128, 64, 32)
QUERY_STAGES = 2  # A step of the key gradients needs q and out_grad from its start to its end.
HOPPER_FIELDS = ("pingpong", "multicast", "fused_backward")
# Of 255. The rest hold addresses and the operands of `mma`. Above the first limit, ptxas may spill
# a few in the forward kernel.
SAFE_TILE_REGISTERS, MOST_TILE_REGISTERS = 176, 208
DECODING_REGISTERS = 16  # For the folded heads' positions, and a split's bounds.
# The most that a backward kernel's tiles may take, by its columns.
BACKWARD_TILE_REGISTERS = {64: 168, 32: 192, 16: 192}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Plan:
    problem: Problem
    card: Card
    tile_q: int
    tile_kv: int
    stages: int
    splits: int
    pingpong: bool = False
    multicast: bool = False
    fused_backward: bool = False
    kernel: str = "sm80"

    @property
    def config(self) -> AttentionConfig:
        return config_of(self, AttentionConfig)

    @functools.cached_property
    def tiling(self) -> Tiling:
        problem = self.problem
        return Tiling(problem, self.tile_q, self.tile_kv, rows_per_query=problem.rows_per_query)

    @property
    def query_gradient_tiling(self) -> Tiling:
        return Tiling(
            self.problem, WARPGROUP_ROWS, self._backward_columns(self.problem.mma_head_size // 2, 1)
        )

    @property
    def key_gradient_tiling(self) -> Tiling:
        size = self.problem.mma_head_size
        columns = self._backward_columns(size if size <= 128 else size // 2, QUERY_STAGES)
        return Tiling(self.problem, WARPGROUP_ROWS, columns, transposed=True)

    def _backward_columns(self, sums: int, stages: int) -> int:
        """The most that fit beside the `sums`' registers and two tiles of the block's own rows."""
        most = self.card.arch.dynamic_smem_bytes
        return next(
            columns
            for columns, registers in BACKWARD_TILE_REGISTERS.items()
            if sums + columns * (3 + self.problem.biased) // 2 <= registers
            and self._bytes(2 * WARPGROUP_ROWS + 2 * stages * columns) <= most
        )

    def _bytes(self, rows: int) -> int:
        return (
            rows * round_up(self.problem.head_size, BUFFER_COLUMNS) * ITEMSIZE[self.problem.dtype]
        )

    @property
    def smem_bytes(self) -> int:
        return self._bytes(self.tile_q + 2 * self.stages * self.tile_kv)

    @property
    def tile_registers(self) -> int:
        """For the output and the scores, and for what a bias or a mask needs beside the scores."""
        problem = self.problem
        loaded = problem.biased + problem.needs_tile_lists / 2
        columns = problem.mma_head_size + self.tile_kv * (1 + loaded) + 16 * self.tiling.needs_mask
        return int(self.tile_q * columns / THREADS) + DECODING_REGISTERS * problem.decoding

    @property
    def excess_registers(self) -> int:
        """Over what is safe from spills. On a B200, ptxas takes more beside the tiles."""
        safe = SAFE_TILE_REGISTERS - 16 * (self.card.arch.family == "sm100")
        return max(0, self.tile_registers - safe)

    def config_errors(self) -> Iterator[str]:
        problem = self.problem
        for name in HOPPER_FIELDS:
            if getattr(self, name):
                yield f"{name} is for the sm90 kernel, and this call runs on the sm80 kernel"
        for name, sizes in (("tile_q", TILE_Q), ("tile_kv", TILE_KV)):
            if getattr(self, name) not in sizes:
                yield f"the sm80 kernel has no {name}={getattr(self, name)}"
        if self.splits > 1 and not problem.decoding:
            yield f"splits is for decoding, not for {problem.queries} queries"
        if self.tile_registers > MOST_TILE_REGISTERS:
            need = f"{self.tile_q} by {self.tile_kv} with heads of {problem.head_size}"
            yield f"{need} takes {self.tile_registers} registers, of {MOST_TILE_REGISTERS}"
        if self.smem_bytes > (most := self.card.arch.dynamic_smem_bytes):
            need = f"{self.stages} stages of {self.tile_kv} keys take {self.smem_bytes:,} bytes"
            yield f"{need} of shared memory, and a block has {most:,}"
