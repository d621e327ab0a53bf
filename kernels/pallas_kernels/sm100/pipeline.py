"""Places in a ring of buffers, whose mbarriers lie side by side in shared memory."""

import dataclasses

import jax

from pallas_kernels.sm80.compat import Integer, Register, select
from pallas_kernels.sm80.instructions import await_mbarrier

BARRIER_BYTES = 8


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Cursor:
    """A slot of a ring, and the parity of the laps before this one."""

    slot: Register
    parity: Register
    size: int = dataclasses.field(metadata={"static": True})

    @classmethod
    def at(cls, item: Register, size: int) -> "Cursor":
        return cls(item % size, item // size & 1, size)

    def advanced(self) -> "Cursor":
        following = self.slot + 1
        within = following.differs(self.size)
        parity = select(within, self.parity, self.parity ^ 1)
        return Cursor(select(within, following, 0), parity, self.size)

    def place(self, first: Integer, stride: int = BARRIER_BYTES) -> Register:
        return self.slot * stride + first

    def await_this_lap(self, barriers: Register) -> None:
        await_mbarrier(self.place(barriers), self.parity)

    def await_last_lap(self, barriers: Register) -> None:
        """Returns at once in the first lap."""
        await_mbarrier(self.place(barriers), self.parity ^ 1)
