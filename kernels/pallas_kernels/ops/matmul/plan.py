"""What every generation's plan has: a problem, cut into tiles, on a card."""

import abc
import dataclasses
import functools
import math
import operator
from collections.abc import Iterator

import jax
import jax.numpy as jnp

from pallas_kernels.hardware.cards import Card
from pallas_kernels.ops.matmul.config import MatmulConfig
from pallas_kernels.ops.matmul.problem import Problem
from pallas_kernels.tuning.ranking import config_of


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

    def smem_faults(self) -> Iterator[str]:
        if self.smem_bytes > (most := self.card.arch.dynamic_smem_bytes):
            tiles = f"stages={self.stages} of {self.tile_m}x{self.tile_n}x{self.tile_k} tiles"
            yield f"{tiles} need {self.smem_bytes:,} bytes of shared memory; a block has {most:,}"


def sum_parts(parts: jax.Array) -> jax.Array:
    """Adds up the parts of a split k, which lie along axis 1."""
    # A chain of additions fixes the order, which a reduction leaves to the compiler.
    return functools.reduce(operator.add, jnp.unstack(parts, axis=1))
