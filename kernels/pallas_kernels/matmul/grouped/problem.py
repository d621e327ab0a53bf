"""What a grouped matmul computes. The sizes of its groups are known only at run time."""

import dataclasses
import math

from pallas_kernels.dtypes import ITEMSIZE
from pallas_kernels.matmul.problem import Problem


@dataclasses.dataclass(frozen=True)
class GroupedProblem:
    """(m, k) rows in `groups`, times (groups, k, n) weights.

    Attributes:
      matmul: That of all the rows by one group's weights.
      weight_gradient: It computes the weights' gradient instead, from the (m, k) rows and the
        (m, n) gradient of the result.
    """

    matmul: Problem
    groups: int
    weight_gradient: bool = False

    @property
    def key(self) -> str:
        """The problem's name in tuning caches. Stored files depend on this spelling."""
        return f"{self.matmul.key},groups={self.groups}" + ",weight_gradient" * self.weight_gradient

    @property
    def busy_groups(self) -> float:
        """How many have a row, if each row picks one at random."""
        return self.groups * (1 - (1 - 1 / self.groups) ** self.matmul.m)

    @property
    def typical(self) -> Problem:
        """What tiles are chosen for: a group of twice the average, since groups are uneven.

        The gradient has a matmul for each group, whose k is an average one's rows and half a stage.
        """
        one = self.matmul
        if not self.weight_gradient:
            return dataclasses.replace(one, m=min(one.m, math.ceil(2 * one.m / self.busy_groups)))
        rows = math.ceil(one.m / self.groups) + 64 // ITEMSIZE[one.dtype]
        return Problem(
            one.k, one.n, rows, one.dtype, one.out_dtype, transpose_a=True, batch=self.groups
        )

    @property
    def flops(self) -> int:
        return self.matmul.flops

    def bytes(self, busy_groups: float) -> int:
        """The least traffic, if so many groups have a row."""
        one = self.matmul
        if self.weight_gradient:
            rows = one.m * (one.k + one.n) * ITEMSIZE[one.dtype]
            return rows + self.groups * one.k * one.n * ITEMSIZE[one.out_dtype]
        weights = one.b_bytes + one.format.scale_bytes(one)
        return one.a_bytes + one.out_bytes + round(busy_groups * weights)
