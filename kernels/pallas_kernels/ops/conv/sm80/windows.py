"""The matrices that a convolution multiplies, as views of its arrays."""

import dataclasses
from typing import Any

from pallas_kernels.ops.conv.problem import Problem
from pallas_kernels.ops.conv.sm80.plan import window_channels
from pallas_kernels.sm80 import compat
from pallas_kernels.sm80.compat import Predicate, Register
from pallas_kernels.sm80.tiles import Matrix


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Windows(Matrix):
    """A row for each pixel, with its window's (tap, channel) values. `stride` is the channels."""

    problem: Problem

    def position(self, column: Register) -> Register:
        """In NHWC, the taps of one line of the window lie side by side."""
        size, line = self.problem.size, self.problem.width * self.stride
        down = column // (size * self.stride)
        corner = size // 2 * (line + self.stride)
        return column.wide() + down.wide() * (line - size * self.stride) - corner

    def holds(self, row: Register, below: int, column: Register) -> Predicate:
        problem, pixel, tap = self.problem, row + below, column // self.stride
        y, x = pixel // problem.width % problem.height, pixel % problem.width
        if problem.computes == "kernel_grad":  # A thread keeps its tap, and the pixels change.
            down, right = tap // problem.size, tap % problem.size
            in_lines = (y + (down - problem.size // 2)).within(problem.height)
            in_image = in_lines & (x + (right - problem.size // 2)).within(problem.width)
            return in_image & super().holds(row, below, column)
        # A thread keeps its pixels, so a mask for each is made once, before the main loop.
        taps = compat.constant(0)
        for index in range(problem.taps):
            dy, dx = (at - problem.size // 2 for at in divmod(index, problem.size))
            inside = (y + dy).within(problem.height) & (x + dx).within(problem.width)
            taps |= compat.select(inside, compat.constant(1 << index), 0)
        taps = compat.select(self.rows is None or pixel < self.rows, taps, 0)
        bit = compat.select(self.columns is None or column < self.columns, 1 << tap % 32, 0)
        return (compat.opaque(taps) & bit).differs(0)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Flipped(Matrix):
    """The kernel with a row for each input channel, and its taps from the last to the first."""

    problem: Problem

    def position(self, column: Register) -> Register:
        tap, plane = column // self.stride, self.problem.in_channels * self.stride
        return column.wide() - tap.wide() * (plane + self.stride) + (self.problem.taps - 1) * plane


def views(problem: Problem, a: Matrix, b: Matrix) -> tuple[Matrix, Matrix]:
    if problem.size == 1:
        return a, b
    gathered: dict[str, Any] = {"stride": window_channels(problem), "problem": problem}
    flips = problem.computes == "input_grad"
    return _Windows(**vars(a) | gathered), _Flipped(**vars(b) | gathered) if flips else b
