"""The multi-stage main loop: `cp.async` runs stages ahead, and `ldmatrix` one `mma` ahead."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from pallas_kernels.sm80 import compat, instructions
from pallas_kernels.sm80.compat import Predicate, Register


@dataclasses.dataclass(frozen=True, kw_only=True)
class Pipeline:
    """All warps both load and multiply, and meet at one barrier in each step.

    Attributes:
      start: The address of the first of `stages` slots, each of `stage_bytes`. At least 2.
      slices: How many parts of a stage are read into registers in turn. At least 2.
      copies: `(slot, step, live)` to this thread's copies for that step's stage, not yet issued.
      fetch: `(slot, slice, last)` to a slice's fragments. `last` are those of the slice before, or
        None for slice 0.
      multiply: `(slice, fragments, sums)` to the new sums.
      inspect: `(slot, sums)` to the new sums, once for each whole stage.
    """

    start: Register
    stages: int
    stage_bytes: int
    slices: int
    copies: Callable[[Register, Register, Predicate], Sequence[Callable[[], None]]]
    fetch: Callable[[Register, int, Any], Any]
    multiply: Callable[[int, Any, Any], Any]
    inspect: Callable[[Register, Any], Any] = lambda slot, sums: sums

    def run[T](self, steps: int, sums: T) -> T:
        """When this returns, the block is done with the slots."""
        ahead, last_slot = self.stages - 1, (self.stages - 1) * self.stage_bytes

        def fill(step: Register, _: None) -> None:
            live = ahead <= steps or step < steps
            for copy in self.copies(self.start + step * self.stage_bytes, step, live):
                copy()
            instructions.commit_copies()

        def one_step(step: Register, carry: Any) -> Any:
            # Every warp read the last of the slot before this one ahead of the last barrier.
            reading, writing, fragments, sums = carry
            copies = self.copies(self.start + writing, step + ahead, step < steps - ahead)
            sums = self.inspect(self.start + reading, sums)
            for index in range(self.slices - 1):
                following = self.fetch(self.start + reading, index + 1, fragments)
                for copy in copies[index :: self.slices - 1]:
                    copy()
                sums, fragments = self.multiply(index, fragments, sums), following
            instructions.commit_copies()
            instructions.await_copies(ahead - 1)
            after = compat.select(reading < last_slot, reading + self.stage_bytes, 0)
            following = self.fetch(self.start + after, 0, None)
            return after, reading, following, self.multiply(self.slices - 1, fragments, sums)

        compat.loop(ahead, fill, None)
        instructions.await_copies(ahead - 1)
        first = compat.constant(0), compat.constant(last_slot), self.fetch(self.start, 0, None)
        *_, sums = compat.loop(steps, one_step, (*first, sums))
        instructions.await_copies(0)  # Those past the end write zeros.
        return sums
