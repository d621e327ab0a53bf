"""What a grouped matmul computes. The sizes of its groups are known only at run time."""

import dataclasses
import math
import statistics

from pallas_kernels.dtypes import ITEMSIZE
from pallas_kernels.matmul.problem import Problem


@dataclasses.dataclass(frozen=True)
class GroupedProblem:
    """An (m, k) array, whose rows are cut into `groups`, times (groups, k, n) weights.

    Attributes:
      matmul: The matmul of all the rows by one group's weights, which gives the sizes and types.
      weight_gradient: Whether to compute the weights' gradient instead, from the (m, k) rows and
        the (m, n) gradient of the result.
      all_groups: If set, the rows belong to this many groups, and the call computes `groups`
        consecutive ones. The kernel's sizes are then followed by the row at which those start.
    """

    matmul: Problem
    groups: int
    weight_gradient: bool = False
    all_groups: int | None = None

    @property
    def key(self) -> str:
        """The problem's name in tuning caches. Stored files depend on this spelling."""
        key = f"{self.matmul.key},groups={self.groups}"
        key += f"/{self.all_groups}" if self.all_groups else ""
        return f"{key},weight_gradient" if self.weight_gradient else key

    @property
    def rows(self) -> int:
        """The expected number of rows in the groups that the call computes."""
        return math.ceil(self.matmul.m * self.groups / (self.all_groups or self.groups))

    @property
    def busy_groups(self) -> float:
        """The expected number of groups that are not empty, if each row picks one at random."""
        return self.groups * (1 - (1 - 1 / self.groups) ** self.rows)

    def row_tiles(self, tile_m: int) -> float:
        """Returns the expected number of tiles along m, if each group starts a new one."""
        if self.groups == 1:
            return math.ceil(self.rows / tile_m)
        busy, rows = self.busy_groups, self.rows
        mean = rows / busy
        # Chance scatters the sizes, and so do a router's preferences, by a quarter of their mean.
        deviation = math.sqrt(mean + (mean / 4) ** 2)
        if deviation > tile_m:  # On average, each group's last tile is then half empty.
            return rows / tile_m + busy / 2
        sizes = statistics.NormalDist(mean, deviation)
        ends = range(tile_m, min(rows, math.ceil(mean + 4 * deviation)), tile_m)
        return busy * (1 + sum(1 - sizes.cdf(end + 0.5) for end in ends))

    @property
    def typical(self) -> Problem:
        """The dense matmul for which the tiles are chosen."""
        matmul = self.matmul
        if not self.weight_gradient:
            # Groups are uneven, so the tiles should suit one of twice the average size.
            rows = math.ceil(2 * self.rows / self.busy_groups)
            return dataclasses.replace(matmul, m=min(matmul.m, rows))
        # Each group has a matmul that sums over its rows. On average, half a stage is left over.
        half_a_stage = 64 // ITEMSIZE[matmul.dtype]
        return Problem(
            m=matmul.k,
            n=matmul.n,
            k=math.ceil(self.rows / self.groups) + half_a_stage,
            dtype=matmul.dtype,
            out_dtype=matmul.out_dtype,
            transpose_a=True,
            batch=self.groups,
        )

    @property
    def flops(self) -> int:
        return self.matmul.flops * self.rows // self.matmul.m

    def bytes(self, busy_groups: float) -> int:
        """Returns the least possible traffic, if that many groups are not empty."""
        matmul = self.matmul
        if self.weight_gradient:
            rows = matmul.m * (matmul.k + matmul.n) * ITEMSIZE[matmul.dtype]
            return rows + self.groups * matmul.k * matmul.n * ITEMSIZE[matmul.out_dtype]
        weights = matmul.b_bytes + matmul.format.scale_bytes(matmul)
        return matmul.a_bytes + matmul.out_bytes + round(busy_groups * weights)
