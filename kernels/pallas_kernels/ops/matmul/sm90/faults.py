"""The reasons to refuse a matmul's plan."""

import math
from collections.abc import Iterator

from pallas_kernels.core import ITEMSIZE
from pallas_kernels.ops.matmul.sm90.mainloop import CONSUMERS
from pallas_kernels.ops.matmul.sm90.plan import Plan, a_k_major

MAX_STAGES = 16  # Ping-pong needs two barriers a stage, and Mosaic groups at most 32.


def stage_faults(plan: Plan) -> Iterator[str]:
    has = f"{plan.k_tiles} tiles that k={plan.problem.k} has at tile_k={plan.tile_k}"
    if plan.stages > plan.k_tiles:
        yield f"stages={plan.stages} is more than the {has}"
    if (plan.split_k - 1) * plan.steps >= plan.k_tiles:
        yield f"split_k={plan.split_k} leaves a part empty, with the {has}"
    yield from plan.smem_faults()
    if plan.stages > MAX_STAGES:
        yield f"stages={plan.stages} is over the limit of {MAX_STAGES}"


def _wgmma_fields(plan: Plan) -> tuple[str, str]:
    """The fields that give wgmma's rows and columns."""
    return ("tile_n", "tile_m") if plan.swap else ("tile_m", "tile_n")


def multiple_faults(plan: Plan) -> Iterator[str]:
    """`operands` has a meaning only if neither this nor `limit_faults` finds one."""
    problem, (rows, columns) = plan.problem, _wgmma_fields(plan)
    if problem.format.in_registers and not plan.swap:
        yield f"{problem.format.dtype} weights need swap=True"
    line = 32 // ITEMSIZE[problem.dtype]
    multiples = [
        (rows, plan.row_group * (1 if plan.pingpong else CONSUMERS)),
        (columns, 8),
        ("tile_k", problem.format.k_multiple(problem.dtype)),
        ("tile_m", 1 if a_k_major(problem) else line),
        ("tile_n", 1 if problem.format.k_major(problem) else line),
    ]
    if plan.multicast != "none":  # Each block loads half of the 8-row tiles.
        multiples.append(("tile_m" if plan.multicast == "a" else "tile_n", 16))
    for name, multiple in multiples:
        if (value := getattr(plan, name)) % multiple:
            how = f"pingpong={plan.pingpong}, swap={plan.swap} and multicast={plan.multicast!r}"
            yield f"{name}={value} must be a multiple of {multiple} here, with {how}"


def limit_faults(plan: Plan) -> Iterator[str]:
    rows, columns = _wgmma_fields(plan)
    for name, most in ((columns, 256), (rows, 512), ("tile_k", 512)):
        if (value := getattr(plan, name)) > most:
            yield f"{name}={value} is over the limit of {most}"
    format = plan.problem.format
    if plan.tile_n > 256 and format.staged_scales(plan.problem, plan.tile_n, plan.tile_k):
        yield f"tile_n={plan.tile_n} is over the limit of 256 for weights with group scales"
    if format.scale_block and format.scale_block % plan.columns:
        yield f"{columns}={plan.columns} must divide the scales' blocks of {format.scale_block}"
    if (registers := plan.accumulator_registers + plan.partial_registers) > 256:
        tile = f"a {plan.tile_m}x{plan.tile_n} tile with pingpong={plan.pingpong}"
        yield f"{tile} needs {registers} accumulator registers a thread; the limit is 256"
    if math.prod(plan.cluster) > plan.card.sms:
        yield f"multicast needs 2 SMs; the target has {plan.card.sms}"
    if plan.cluster_k:
        if plan.split_k > (most := plan.card.arch.max_cluster):
            yield f"cluster_k=True needs a split_k of at most {most}, not {plan.split_k}"
        if plan.multicast != "none":
            yield f"cluster_k=True needs multicast='none', not {plan.multicast!r}"
