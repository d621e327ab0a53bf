"""The reasons to refuse a problem or a plan."""

import dataclasses
from collections.abc import Iterator

from pallas_kernels.hardware.cards import Card
from pallas_kernels.ops.matmul.formats.eight_bit import FP8
from pallas_kernels.ops.matmul.problem import Problem
from pallas_kernels.ops.matmul.sm80.plan import Plan
from pallas_kernels.ops.matmul.sm80.weights import READERS
from pallas_kernels.sm80.instructions import MMA_M

MOST_TILE, MOST_WARP_M, MOST_WARP_N, MOST_ACCUMULATOR_REGISTERS = 256, 128, 64, 128
MOST_BLOCKS = 2**31 - 1
_SHAPE = ("m", "n", "k", "batch", "dtype", "out_dtype", "weights", "transpose_a", "transpose_b")
_FUSED = ("bias", "activation", "residual", "derivative", "saves_linear", "column_sums", "prologue")


def problem_faults(problem: Problem, card: Card) -> Iterator[str]:
    where = f"the sm80 kernel, which runs this on {card.name},"
    if not card.arch.inline_ptx:
        yield "JAX's interpreter cannot run the sm80 kernel; use pallas_bench.emulate"
    if type(problem.format) not in READERS:
        yield f"{where} takes no {problem.weights} weights"
    if problem.dtype in FP8 and not card.arch.fp8:
        yield (
            f"{card.name} is {card.arch.name}, whose tensor cores have no {problem.dtype}: "
            "FP8 by FP8 needs sm_89 or later. FP8 weights from quantize work here"
        )
    if problem.format.scales_both and problem.transpose_a:
        yield f"{where} cannot transpose {problem.dtype} activations"
    for field in dataclasses.fields(problem):
        if field.name not in (*_SHAPE, *_FUSED) and getattr(problem, field.name) != field.default:
            yield f"{where} has no {field.name}"


def tma_faults(problem: Problem, card: Card) -> Iterator[str]:
    if not card.arch.tma:
        yield f"tma=True needs sm_90 or later, and {card.name} is {card.arch.name}"
    if problem.dtype == "float32" and (problem.transpose_a or not problem.transpose_b):
        # Read down their columns, TMA's swizzled tiles would have bank conflicts.
        yield "tma=True needs float32 operands to have k contiguous, as with transpose_b=True"
    if problem.prologue:
        yield "tma=True cannot load a row that the same block has just written"


def tile_faults(plan: Plan) -> Iterator[str]:
    """`tiles` has a meaning only if this finds none."""
    for name in ("tile_m", "tile_n", "tile_k"):
        if (value := getattr(plan, name)).bit_count() != 1 or value > MOST_TILE:
            yield f"{name}={value} must be a power of two up to {MOST_TILE} for the sm80 kernel"
    if plan.tile_k < (least := plan.weights.least_tile_k):
        yield f"tile_k={plan.tile_k} must be at least {least} for these operands"
    if plan.warps not in (4, 8):
        yield f"warps_m={plan.warps_m} and warps_n={plan.warps_n} must make 4 or 8 warps"
    limits = {"m": (MMA_M, MOST_WARP_M), "n": (plan.weights.least_warp_n, MOST_WARP_N)}
    for axis, (least, most) in limits.items():
        tile, warps = (getattr(plan, f"{name}_{axis}") for name in ("tile", "warps"))
        if not least <= tile // warps <= most:
            yield f"tile_{axis}={tile} over warps_{axis}={warps} must be from {least} to {most}"
    if plan.tma and (fault := next(tma_faults(plan.problem, plan.card), None)):
        yield fault
    if (
        registers := plan.accumulator_registers * (2 if plan.promotion else 1)
    ) > MOST_ACCUMULATOR_REGISTERS:
        tile = f"a {plan.tile_m}x{plan.tile_n} tile on {plan.warps} warps"
        limit = f"the limit is {MOST_ACCUMULATOR_REGISTERS}"
        yield f"{tile} needs {registers} accumulator registers a thread; {limit}"


def stage_faults(plan: Plan) -> Iterator[str]:
    if plan.stages < 2:
        yield f"stages={plan.stages} must be at least 2 for the sm80 kernel"
    yield from plan.smem_faults()
    if plan.split_k > plan.problem.k:
        yield f"split_k={plan.split_k} is more than k={plan.problem.k}"
    if plan.blocks > MOST_BLOCKS:
        yield f"{plan.tile_m}x{plan.tile_n} tiles need {plan.blocks:,} blocks, too many for a grid"
