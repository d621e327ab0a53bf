"""A convolution's pass as a matmul, with the images' windows for its left operand.

| Pass | m | n | k |
|---|---|---|---|
| forward | pixels | output channels | taps × input channels |
| input_grad | pixels | input channels | taps × output channels |
| kernel_grad | taps × input channels | output channels | pixels |
"""

import dataclasses

from pallas_kernels.core import ITEMSIZE, round_up
from pallas_kernels.hardware.cards import Card
from pallas_kernels.ops.conv.config import ConvConfig
from pallas_kernels.ops.conv.problem import Problem, summed_and_produced
from pallas_kernels.ops.matmul import problem as matmul_problem
from pallas_kernels.ops.matmul.sm80 import plan as matmul_plan
from pallas_kernels.sm80.instructions import CHUNK
from pallas_kernels.tuning.ranking import config_of


@dataclasses.dataclass(frozen=True)
class Plan:
    problem: Problem
    tiles: matmul_plan.Plan

    @property
    def card(self) -> Card:
        return self.tiles.card

    @property
    def config(self) -> ConvConfig:
        return config_of(self.tiles, ConvConfig)


def window_channels(problem: Problem) -> int:
    """Of the images that are read through windows, padded so that no chunk spans two taps."""
    channels = problem.out_channels if problem.computes == "input_grad" else problem.in_channels
    return round_up(channels, CHUNK // ITEMSIZE[problem.dtype])


def as_matmul(problem: Problem) -> matmul_problem.Problem:
    pixels = problem.batch * problem.height * problem.width
    window, dtype = problem.taps * window_channels(problem), problem.dtype
    if problem.computes == "kernel_grad":
        sizes = window, problem.out_channels, pixels
        return matmul_problem.Problem(*sizes, dtype, dtype, transpose_a=True)
    return matmul_problem.Problem(
        *(pixels, summed_and_produced(problem)[1], window, dtype, dtype),
        transpose_b=problem.computes == "input_grad",
        bias=problem.bias,
        activation=problem.activation,
        residual=problem.residual,
    )
