"""What every generation's plan has: a problem, cut into tiles, on a card."""

import abc
import dataclasses
import functools
import math
import operator
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.hardware import Card
from pallas_kernels.launch import CLUSTER, GRID
from pallas_kernels.matmul.problem import MatmulConfig, Problem
from pallas_kernels.search import config_of

# What every generation's plan has: a problem, cut into tiles, on a card.


@dataclasses.dataclass(frozen=True, kw_only=True)
class TiledPlan(abc.ABC):
    """Each generation adds its own fields of `MatmulConfig`, and the sizes that follow."""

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
    def smem_bytes(self) -> int: ...

    @property
    def config(self) -> MatmulConfig:
        return config_of(self, MatmulConfig)

    @property
    def k_tiles(self) -> int:
        return math.ceil(self.problem.k / self.tile_k)

    @property
    def steps(self) -> int:
        return math.ceil(self.k_tiles / self.split_k)

    @property
    def slot_use(self) -> float:
        """The share of SM time slots that hold real work, after ragged edges and the last wave."""
        slots = self.waves * self.card.sms * self.steps
        return self.problem.flops / (slots * 2 * self.tile_m * self.tile_n * self.tile_k)

    @property
    def finishes(self) -> bool:
        """Whether the kernel applies the epilogue. If not, XLA does, to float32 sums."""
        return self.split_k == 1

    @property
    def out_dtype(self) -> str:
        """The type that the kernel stores: partial sums stay in float32."""
        return self.problem.out_dtype if self.finishes else "float32"

    def smem_errors(self) -> Iterator[str]:
        if self.smem_bytes > (most := self.card.arch.dynamic_smem_bytes):
            tiles = f"stages={self.stages} of {self.tile_m}x{self.tile_n}x{self.tile_k} tiles"
            yield f"{tiles} need {self.smem_bytes:,} bytes of shared memory; a block has {most:,}"


def sum_parts(parts: jax.Array) -> jax.Array:
    """Adds up the parts of a split k, which lie along axis 1."""
    # A chain of additions fixes the order, which a reduction leaves to the compiler.
    return functools.reduce(operator.add, jnp.unstack(parts, axis=1))


# The tile scheduler: which output tiles each block of a persistent grid takes.


class WorkTile(NamedTuple):
    """`m` and `n` count tiles, and `part` the parts of a split k."""

    batch: jax.Array
    part: jax.Array
    m: jax.Array
    n: jax.Array


@dataclasses.dataclass(frozen=True, kw_only=True)
class TileScheduler:
    """Blocks that run together take neighbouring tiles, in panels that snake over the output."""

    clusters: int
    cluster: tuple[int, int]  # Its blocks along m and along n.
    tiles: tuple[int, int]  # Of one matrix, each the size of a cluster's.
    items: int  # What the clusters share out: tiles of every matrix, or each part of those.
    split_k: int
    cluster_k: bool  # Whether a cluster's blocks take the parts of one tile.
    panel: int

    def count(self) -> jax.Array:
        """How many work tiles this block takes."""
        return lax.div(self.items - 1 - lax.axis_index(GRID), jnp.int32(self.clusters)) + 1

    def work_tile(self, index: jax.Array) -> WorkTile:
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
