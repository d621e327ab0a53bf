"""The plan of the `mma.sync` kernels: a problem, a full config, and the sizes that follow."""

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
MOST_DKDV_COLUMNS = 256  # With more columns, dK and dV do not fit in registers together.
TILE_Q = (128, 64)
TILE_KV = (128, 64, 32)
# A step of the kernel for dK and dV reads Q and dO from its start to its end, so the next step's
# must load into a second stage.
QUERY_STAGES = 2
HOPPER_FIELDS = ("pingpong", "multicast", "fused_backward")

# Limits on how many of a thread's 255 registers the tiles may take. The rest hold addresses and the
# operands of `mma.sync`.
SAFE_TILE_REGISTERS = 176  # With more, ptxas may spill a few in the forward kernel.
MOST_TILE_REGISTERS = 208
BACKWARD_TILE_REGISTERS = {64: 168, 32: 192, 16: 192}  # By the columns of a backward kernel's tile.

DECODING_REGISTERS = 16  # These hold the positions of the folded heads, and a split's bounds.
MASK_COLUMNS = 16  # A mask's row and column indices take as many registers as this many scores.
B200_EXTRA_REGISTERS = 16  # On a B200, ptxas takes this many more beside the tiles.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Plan:
    """`AttentionConfig` describes the fields."""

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
    def smem_bytes(self) -> int:
        """The shared memory of a block of the forward kernel."""
        problem, keys = self.problem, self.stages * self.tile_kv
        q_and_k = self._buffer_bytes(self.tile_q + keys, problem.head_size)
        return q_and_k + self._buffer_bytes(keys, problem.value_size)

    @property
    def tile_registers(self) -> int:
        """The registers of a thread that hold O and S, and what a bias or a mask adds to S."""
        problem = self.problem
        columns: float = problem.mma_value_size + self.tile_kv
        if problem.biased:
            columns += self.tile_kv
        if problem.needs_tile_lists:
            columns += self.tile_kv / 2
        if self.tiling.needs_mask:
            columns += MASK_COLUMNS
        registers = int(self.tile_q * columns / THREADS)
        return registers + DECODING_REGISTERS if problem.decoding else registers

    @property
    def excess_registers(self) -> int:
        """By how many registers the tiles exceed what is safe from spills."""
        safe = SAFE_TILE_REGISTERS
        if self.card.arch.family == "sm100":
            safe -= B200_EXTRA_REGISTERS
        return max(0, self.tile_registers - safe)

    @property
    def query_gradient_tiling(self) -> Tiling:
        columns = self._backward_columns(self.problem.mma_head_size, stages=1)
        return Tiling(self.problem, WARPGROUP_ROWS, columns)

    @property
    def dkdv_together(self) -> bool:
        """Whether one launch sums both dK and dV."""
        return self.problem.mma_head_size + self.problem.mma_value_size <= MOST_DKDV_COLUMNS

    @property
    def key_gradient_tiling(self) -> Tiling:
        sizes = self.problem.mma_head_size, self.problem.mma_value_size
        gradient_columns = sum(sizes) if self.dkdv_together else max(sizes)
        columns = self._backward_columns(gradient_columns, QUERY_STAGES)
        return Tiling(self.problem, WARPGROUP_ROWS, columns, transposed=True)

    def _backward_columns(self, gradient_columns: int, stages: int) -> int:
        """Returns the widest tile that fits a backward kernel beside its gradients' columns.

        In shared memory, such a kernel keeps its own rows of two arrays, and streams two others.
        """
        gradient_registers = gradient_columns // 2
        score_tiles = 4 if self.problem.biased else 3  # Each takes half a register per column.

        def fits(columns: int) -> bool:
            registers = gradient_registers + score_tiles * columns // 2
            rows = 2 * WARPGROUP_ROWS + 2 * stages * columns
            smem_bytes = self._buffer_bytes(rows, self.problem.larger_head_size)
            return (
                registers <= BACKWARD_TILE_REGISTERS[columns]
                and smem_bytes <= self.card.arch.dynamic_smem_bytes
            )

        return max(filter(fits, BACKWARD_TILE_REGISTERS))

    def _buffer_bytes(self, rows: int, head_size: int) -> int:
        columns = round_up(head_size, BUFFER_COLUMNS)
        return rows * columns * ITEMSIZE[self.problem.dtype]

    def config_errors(self) -> Iterator[str]:
        """Yields each reason why this plan cannot run."""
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
            need = f"{self.tile_q} by {self.tile_kv} with heads of {problem.value_size}"
            yield f"{need} takes {self.tile_registers} registers, of {MOST_TILE_REGISTERS}"
        if self.smem_bytes > (most := self.card.arch.dynamic_smem_bytes):
            need = f"{self.stages} stages of {self.tile_kv} keys take {self.smem_bytes:,} bytes"
            yield f"{need} of shared memory, and a block has {most:,}"
