"""What the three generations' matmul kernels share: their plan, tile order and launch path.

A generation subclasses `TiledPlan`, takes its tiles from a `TileScheduler`, and gives `execute` the
function that launches its kernel.
"""

from __future__ import annotations

import abc
import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Iterator
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.hardware import Card
from pallas_kernels.launch import CLUSTER, GRID
from pallas_kernels.matmul.epilogue import Epilogue
from pallas_kernels.matmul.formats import Scales
from pallas_kernels.matmul.problem import MatmulConfig, Problem
from pallas_kernels.search import config_of

# More parts of a split k than this are added by a reduction, which keeps XLA's program small.
MOST_CHAINED_PARTS = 16


@dataclasses.dataclass(frozen=True, kw_only=True)
class TiledPlan(abc.ABC):
    """A problem cut into tiles, on a card.

    Each generation adds its own fields of `MatmulConfig`, and the sizes that follow from them.
    """

    problem: Problem
    card: Card
    stages: int
    tile_m: int
    tile_n: int
    tile_k: int
    split_k: int
    panel: int

    @property
    @abc.abstractmethod
    def waves(self) -> int:
        """The most work tiles that one SM gets."""

    @property
    @abc.abstractmethod
    def smem_bytes(self) -> int:
        """The shared memory that one block needs."""

    @abc.abstractmethod
    def arrange_operands(self, a: jax.Array, b: jax.Array) -> list[jax.Array]:
        """Pads or transposes a and b where the kernel cannot load them as they are."""

    def split_scales(self, scales: Scales) -> tuple[list[jax.Array], tuple[jax.Array, ...]]:
        """Returns the scales that the main loop applies, and those that the epilogue applies."""
        in_main_loop, by_column = self.problem.format.split_scales(self.problem.dtype, scales)
        return in_main_loop, () if by_column is None else (by_column,)

    def kernel_inputs(
        self,
        a: jax.Array,
        b: jax.Array,
        scales: Scales = None,
        bias: jax.Array | None = None,
        epilogue_input: jax.Array | None = None,
    ) -> tuple[list[jax.Array], Epilogue[jax.Array]]:
        """Returns the arrays that the main loop reads, and the epilogue with its own arrays."""
        operands = self.arrange_operands(a, b)
        in_main_loop, in_epilogue = self.split_scales(scales)
        return [*operands, *in_main_loop], self.problem.epilogue(in_epilogue, bias, epilogue_input)

    @property
    def config(self) -> MatmulConfig:
        return config_of(self, MatmulConfig)

    @property
    def k_tiles(self) -> int:
        return math.ceil(self.problem.k / self.tile_k)

    @property
    def steps(self) -> int:
        """The stages that the main loop multiplies for one work tile."""
        return math.ceil(self.k_tiles / self.split_k)

    @property
    def slot_use(self) -> float:
        """The share of SM time slots that hold real work, after ragged edges and the last wave."""
        slots = self.waves * self.card.sms * self.steps
        return self.problem.flops / (slots * 2 * self.tile_m * self.tile_n * self.tile_k)

    @property
    def stored_parts(self) -> int:
        """The partial results that the kernel stores for each matrix. XLA adds up several."""
        return self.split_k

    @property
    def can_gate(self) -> bool:
        """Whether a tile can take half of its columns from each half of a gated problem's b."""
        return False

    @property
    def finishes(self) -> bool:
        """Whether the kernel applies the epilogue. If not, XLA does, to float32 sums."""
        return self.stored_parts == 1 and (not self.problem.gated or self.can_gate)

    @property
    def gates(self) -> bool:
        """Whether the kernel applies the gate."""
        return self.problem.gated and self.finishes

    @functools.cached_property
    def halves(self) -> int:
        """The ranges of b's columns that a tile has: two if the kernel gates, and otherwise one."""
        return 2 if self.gates else 1

    @property
    def stored_tile_n(self) -> int:
        """The columns that a block stores for one tile."""
        return self.tile_n // self.halves

    @property
    def stored_n(self) -> int:
        """The columns that the kernel stores, without any padding."""
        return self.problem.out_n if self.gates else self.problem.n

    @property
    def out_dtype(self) -> str:
        """The type that the kernel stores: partial sums stay in float32."""
        return self.problem.out_dtype if self.finishes else "float32"

    @property
    def column_sums_type(self) -> jax.ShapeDtypeStruct:
        """The array in which a kernel that computes the problem's `column_sums` stores them."""
        problem = self.problem
        dtype = problem.column_sums if self.stored_parts == 1 else "float32"
        return jax.ShapeDtypeStruct((problem.batch * self.stored_parts, problem.n), dtype)

    def smem_errors(self) -> Iterator[str]:
        if self.smem_bytes > (most := self.card.arch.dynamic_smem_bytes):
            tiles = f"stages={self.stages} of {self.tile_m}x{self.tile_n}x{self.tile_k} tiles"
            yield f"{tiles} need {self.smem_bytes:,} bytes of shared memory; a block has {most:,}"


@dataclasses.dataclass(frozen=True)
class PlanOnMatmul[OwnProblem, Config, Tiles: TiledPlan]:
    """The plan of another op that runs on a matmul's kernel: a convolution or a grouped matmul.

    Attributes:
      problem: What that op computes.
      tiles: The matmul's plan that it runs on.
      config: The same choices, as that op's own type of config.
    """

    problem: OwnProblem
    tiles: Tiles
    config: Config

    @property
    def card(self) -> Card:
        return self.tiles.card


class WorkTile(NamedTuple):
    """A block's unit of work: the `m`-th by `n`-th tile of a matrix, over one `part` of k."""

    batch: jax.Array
    part: jax.Array
    m: jax.Array
    n: jax.Array


class TilePosition(Protocol):
    """Anything that has the fields of a `WorkTile`, such as the tile of a grouped matmul."""

    @property
    def batch(self) -> jax.Array: ...
    @property
    def part(self) -> jax.Array | int: ...
    @property
    def m(self) -> jax.Array: ...
    @property
    def n(self) -> jax.Array: ...


@dataclasses.dataclass(frozen=True, kw_only=True)
class TileScheduler:
    """Gives each block its work tiles.

    Blocks that run at the same time take neighbouring tiles, so that they share operands in L2.
    The tiles are numbered in panels of a few tile rows, which snake over the output.

    Attributes:
      clusters: The clusters in the grid. They take the items in turn.
      cluster: A cluster's blocks along m and along n.
      tiles: One matrix's tiles along m and along n, where a whole cluster's tile counts as one.
      items: The tiles of all the matrices. Without `cluster_k`, each part of k counts as one.
      cluster_k: Whether a cluster's blocks take the parts of one tile.
    """

    clusters: int
    cluster: tuple[int, int]
    tiles: tuple[int, int]
    items: int
    split_k: int
    cluster_k: bool
    panel: int

    def count(self) -> jax.Array:
        """Returns how many work tiles this block takes."""
        return lax.div(self.items - 1 - lax.axis_index(GRID), jnp.int32(self.clusters)) + 1

    def work_tile(self, index: jax.Array) -> WorkTile:
        """Returns this block's work tile of that index."""
        item = lax.axis_index(GRID) + index * self.clusters
        tiles = jnp.int32(math.prod(self.tiles))
        matrix, tile = lax.div(item, tiles), lax.rem(item, tiles)
        width = min(math.ceil(self.panel / self.cluster[0]), self.tiles[0])
        corner = plgpu.planar_snake(tile, self.tiles, 0, width)
        m, n = (
            start if blocks == 1 else blocks * start + lax.axis_index(CLUSTER)
            for start, blocks in zip(corner, self.cluster, strict=True)
        )
        if self.cluster_k:
            return WorkTile(matrix, lax.axis_index(CLUSTER), m, n)
        parts = jnp.int32(self.split_k)
        return WorkTile(lax.div(matrix, parts), lax.rem(matrix, parts), m, n)


class Stored(NamedTuple):
    """What a kernel wrote. The first axis of each array has `batch * stored_parts` entries.

    Attributes:
      matrices: The epilogue's results, as (..., m, n). Their rows may be padded.
      column_sums: The (..., n) sums of b along k, if the kernel computed them.
    """

    matrices: list[jax.Array]
    column_sums: jax.Array | None = None


# Launches one generation's kernel, on the arrays that `TiledPlan.kernel_inputs` returns.
type Launch[Plan] = Callable[[Plan, list[jax.Array], Epilogue[jax.Array]], Stored]


# With a `jit` of its own, the many equal calls in a model are traced and compiled only once.
@functools.partial(jax.jit, static_argnums=(0, 1))
def execute[Plan: TiledPlan](
    launch: Launch[Plan],
    plan: Plan,
    a: jax.Array,
    b: jax.Array,
    scales: Scales,
    bias: jax.Array | None,
    epilogue_input: jax.Array | None = None,
    *prologue_vectors: jax.Array,
) -> jax.Array | tuple[jax.Array, ...]:
    """Runs a matmul: the copies that its kernel needs, the kernel, and whatever is left for XLA.

    Every input but the prologue's vectors starts with a batch axis, which is shared if its size
    is 1. Returns the (batch, m, n) result, or a tuple if the problem has several.
    """
    problem = plan.problem
    operands, epilogue = plan.kernel_inputs(a, b, scales, bias, epilogue_input)
    results, sums = launch_and_finish(launch, plan, [*operands, *prologue_vectors], epilogue)
    if problem.column_sums:
        sums = b.sum(axis=1, dtype=jnp.float32) if sums is None else sums
        sums = jnp.broadcast_to(sums, (problem.batch, problem.n))
        results.append(sums.astype(problem.column_sums))
    return results[0] if len(results) == 1 else tuple(results)


def launch_and_finish[Plan: TiledPlan](
    launch: Launch[Plan], plan: Plan, operands: list[jax.Array], epilogue: Epilogue[jax.Array]
) -> tuple[list[jax.Array], jax.Array | None]:
    """Returns the finished (batch, m, n) matrices, and any column sums that the kernel computed.

    If the kernel stores partial sums, XLA adds them up and then applies the epilogue.
    """
    problem = plan.problem
    matrices, sums = launch(plan, operands, epilogue if plan.finishes else Epilogue())
    matrices = [matrix[..., : plan.stored_n] for matrix in matrices]
    if not plan.finishes:
        unpadded = epilogue.with_row_axis().map_vectors(lambda x: x[..., : problem.n])
        results = unpadded.apply(sum_parts(matrices[0], plan.stored_parts))
        matrices = [result.astype(problem.out_dtype) for result in results]
    return matrices, None if sums is None else sum_parts(sums, plan.stored_parts)


def sum_parts(stored: jax.Array, parts: int) -> jax.Array:
    """Adds up the parts of a split k, which are each `parts` neighbours along the first axis."""
    if parts == 1:
        return stored
    by_part = stored.reshape(-1, parts, *stored.shape[1:])
    if parts > MOST_CHAINED_PARTS:
        return by_part.sum(axis=1)
    # A chain of additions fixes their order, which a reduction leaves to the compiler.
    return functools.reduce(operator.add, jnp.unstack(by_part, axis=1))
