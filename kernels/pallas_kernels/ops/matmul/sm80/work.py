"""The part of a matmul that one block computes, and each warp's place in it."""

from typing import Any, NamedTuple

from pallas_kernels.hardware.arch import WARP
from pallas_kernels.ops.matmul.sm80.plan import Plan
from pallas_kernels.sm80 import compat
from pallas_kernels.sm80.compat import Register


class Work(NamedTuple):
    """Its fields are int32 scalars, which become registers inside `compat.per_thread`.

    Attributes:
      batch: Picks the matrix of each array that has more than one.
      part: Of a split k.
      m: The tile's first row.
      n: Its first column.
      m_end: Rows from here on are neither read nor written. With it, `m` may be any row.
      k_range: Only these values of k are summed. It needs `cp.async`, no split, and operands whose
        rows run along m and n.
      a_batch: Picks a's matrix, in place of `batch`.
    """

    batch: Any
    part: Any
    m: Any
    n: Any
    m_end: Any = None
    k_range: tuple[Any, Any] | None = None
    a_batch: Any = None

    def batch_of(self, operand: int) -> Any:
        return self.batch if operand or self.a_batch is None else self.a_batch


def warp_corner(plan: Plan) -> tuple[Register, Register]:
    """Where this warp's part lies in the block's tile."""
    warp = compat.thread() // WARP
    return warp % plan.warps_m * plan.warp_m, warp // plan.warps_m % plan.warps_n * plan.warp_n
