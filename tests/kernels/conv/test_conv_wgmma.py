"""Hopper's convolution: its compiled values, its machine code and its default configs."""

import pytest
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.conv.api import conv2d, problem_of
from pallas_kernels.conv.problem import OPERANDS, ConvConfig
from pallas_kernels.conv.search import CONV
from pallas_kernels.conv.wgmma import execute
from pallas_kernels.hardware import H100
from pallas_kernels.matmul import wgmma
from random_convs import arrays, draw
from random_matmuls import tiered
from random_quantized import emulated
from support import assert_close, compile_clean, spec


def operands(batch, side, in_channels, out_channels):
    return spec((batch, side, side, in_channels)), spec((3, 3, in_channels, out_channels))


@pytest.mark.compiles
@pytest.mark.parametrize("seed", tiered(12, quick=[1, 2], slow=range(12)))
def test_each_pass_and_tiling_gives_the_right_values(seed):
    plan = draw(seed, H100)
    given, answers = arrays(plan.problem, seed)
    with emulated(seed=seed):
        got = execute(plan, *(given[name] for name in OPERANDS[plan.problem.computes]))
        tf32_precision = 2**-10 if plan.problem.dtype == "float32" else None
        assert_close(got, answers[plan.problem.computes], tf32_precision)


@pytest.mark.compiles
def test_a_large_batch_is_one_kernel_with_no_copy():
    program = compile_clean(conv2d, *operands(512, 7, 256, 256))
    (kernel,) = program.kernels
    assert kernel.count("HGMMA") and kernel.count("UTMALDG") and kernel.count("UTMASTG")
    assert not any(op in program.hlo for op in (" copy(", " pad(", " transpose(", " fusion("))


@pytest.mark.compiles
def test_the_producer_of_a_whole_line_of_pixels_does_not_spill():
    compile_clean(conv2d, *operands(512, 31, 24, 64))


@pytest.mark.parametrize(("side", "channels"), [(64, 320), (32, 640), (16, 1280)])
def test_a_batch_of_two_fills_its_tiles(side, channels):
    problem = problem_of(*operands(2, side, channels, channels))
    plan = CONV.plan(problem, H100, ConvConfig())
    assert plan.config.tiling == "pixels"
    assert plan.tiles.covered[0] <= 1.5 * 2 * side * side


@pytest.mark.parametrize("tile_n", [64, 128])
def test_a_piece_past_a_one_tile_output_is_not_stored_through_a_tiled_view(tile_n):
    """Mosaic would drop its column offset, and a card would store it over the real piece."""
    plan = CONV.plan(
        problem_of(*operands(128, 3, 64, 64)),
        H100,
        ConvConfig(tile_n=tile_n, split_k=1, tiling="images"),
    )
    transforms = wgmma.staging_buffers(plan.tiles).transforms
    assert [type(transform) for transform in transforms] == [plgpu.SwizzleTransform]
