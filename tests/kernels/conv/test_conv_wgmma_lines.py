"""The "lines" tiling of Hopper's convolution, in which neighbouring pixels share their loads."""

import dataclasses
import functools

import pytest

import pallas_kernels as pk
from pallas_bench.emulator.context import Emulation, emulating
from pallas_kernels import hardware
from pallas_kernels.conv.problem import OPERANDS, Problem
from pallas_kernels.conv.search import CONV
from pallas_kernels.hardware import H100
from random_convs import arrays
from support import assert_close, interpret

LINES = functools.partial(pk.ConvConfig, tiling="lines", split_k=1)
TWO_SMS = dataclasses.replace(H100, sms=2)


def run(problem, card, config):
    given, answers = arrays(problem)
    got = CONV.run(CONV.plan(problem, card, config), *map(given.get, OPERANDS[problem.computes]))
    assert_close(got, answers[problem.computes], 2**-7)


@pytest.mark.compiles
@pytest.mark.parametrize(
    ("problem", "config"),
    [
        (Problem(70, 2, 5, 24, 64, 3, "bfloat16"), LINES(tile_m=64, tile_n=256, multicast=True)),
        (Problem(8, 2, 3, 32, 40, 3, "float16", "input_grad"), LINES(tile_m=128, stages=1)),
    ],
    ids=["forward", "input_grad"],
)
def test_compiled(problem, config):
    with emulating(Emulation(TWO_SMS, seed=1)):
        run(problem, TWO_SMS, config)


def test_interpreted():
    interpret(run, Problem(8, 1, 3, 8, 32, 3, "bfloat16"), hardware.INTERPRETER, LINES(tile_m=64))


def test_it_loads_less_and_is_refused_by_name_where_it_cannot_work():
    problem = Problem(512, 15, 15, 64, 64, 3, "bfloat16")
    default, by_pixel = (
        CONV.plan(problem, H100, pk.ConvConfig(tiling=x)) for x in (None, "images")
    )
    assert default.tiles.loaded_bytes < 0.75 * by_pixel.tiles.loaded_bytes
    with pytest.raises(pk.ConfigError, match="tiling='lines' is for 3x3 windows"):
        CONV.plan(dataclasses.replace(problem, out_channels=256), H100, LINES())
