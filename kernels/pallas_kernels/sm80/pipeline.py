"""The multi-stage main loop: copies run stages ahead, and `ldmatrix` one `mma` ahead."""

import dataclasses
from collections.abc import Callable
from typing import Any

from pallas_kernels.sm80 import compat
from pallas_kernels.sm80.compat import Integer, Register
from pallas_kernels.sm80.loaders import Loader


@dataclasses.dataclass(frozen=True, kw_only=True)
class Pipeline:
    """All warps multiply, and meet at one barrier in each step.

    Attributes:
      loader: Owns the slots, at least 2, and fills them.
      slices: How many parts of a stage are read into registers in turn. At least 2.
      fetch: `(slot's address, slice, last)` to a slice's fragments. `last` are those of the slice
        before, or None for slice 0.
      multiply: `(step, slice, fragments, sums)` to the new sums.
      inspect: `(slot's address, sums)` to the new sums, once for each whole stage.
    """

    loader: Loader
    slices: int
    fetch: Callable[[Register, int, Any], Any]
    multiply: Callable[[Register, int, Any, Any], Any]
    inspect: Callable[[Register, Any], Any] = lambda slot, sums: sums

    def run[T](self, steps: Integer, sums: T) -> T:
        """When this returns, the block is done with the slots."""
        loader, start, zero = self.loader, self.loader.start, compat.constant(0)
        ahead, last_slot = loader.stages - 1, (loader.stages - 1) * loader.stage_bytes

        def fill(step: Register, _: None) -> None:
            live = (isinstance(steps, int) and ahead <= steps) or step < steps
            for copy in loader.copies(step * loader.stage_bytes, step, live):
                copy()
            loader.commit()

        def one_step(step: Register, carry: Any) -> Any:
            # Every warp finished reading the slot `writing` before the last barrier.
            reading, writing, parity, fragments, sums = carry
            copies = loader.copies(writing, step + ahead, step < steps - ahead)
            sums = self.inspect(start + reading, sums)
            for index in range(self.slices - 1):
                following = self.fetch(start + reading, index + 1, fragments)
                for copy in copies[index :: self.slices - 1]:
                    copy()
                sums, fragments = self.multiply(step, index, fragments, sums), following
            loader.commit()
            after = compat.select(reading < last_slot, reading + loader.stage_bytes, 0)
            parity = compat.select(reading < last_slot, parity, parity ^ 1)
            loader.wait(after, parity, step < steps - 1)
            following = self.fetch(start + after, 0, None)
            sums = self.multiply(step, self.slices - 1, fragments, sums)
            return after, reading, parity, following, sums

        loader.open()
        compat.loop(ahead, fill, None)
        loader.wait(zero, zero, steps > 0)
        first = zero, compat.constant(last_slot), zero, self.fetch(start, 0, None)
        *_, sums = compat.loop(steps, one_step, (*first, sums))
        loader.close()
        return sums
