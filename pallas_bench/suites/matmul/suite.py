"""The cases of JAX's `matmul_bench.py`, under its names, and then packed weights and squares."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from pallas_bench.case import Case
from pallas_bench.options import Options
from pallas_bench.suites.matmul.case import matmul_case
from pallas_kernels.dtypes import ITEMSIZE
from pallas_kernels.matmul.problem import Problem

MIXED_SHAPES = [(m, n, 6144) for m in (7040, 64) for n in (12160, 5760)]


def cases(options: Options) -> Iterator[Case]:
    about_kernels = not options.impls or any("pallas" in name for name in options.impls)

    def case(prefix: str, problem: Problem, **config: int) -> Case:
        sizes = {"m": problem.m, "n": problem.n, "k": problem.k, **config}
        name = f"{prefix}_matmul_{','.join(f'{key}={value}' for key, value in sizes.items())}"
        small = _stand_in(problem, dict(options.config))
        full = matmul_case(name, problem, options, named_config=config, stand_in=small)
        tile = "x".join(str(config[key]) for key in ("tile_m", "tile_n") if key in config)
        assert full.stand_in
        stand_in = dataclasses.replace(full.stand_in, title=f"{prefix} {full.stand_in.shape}")
        return dataclasses.replace(
            full,
            title=f"{prefix} {full.shape}" + (f" (tile {tile})" if tile else ""),
            cpu_title=f"{prefix} {full.shape}" if tile else "",
            stand_in=stand_in,
            # A CPU takes seconds to check and time these weights, which says nothing of a kernel.
            on_cpu=stand_in if problem.format.dtype and about_kernels else None,
        )

    mixed = [Problem(*shape, "bfloat16", "float32", "int8") for shape in MIXED_SHAPES]
    for problem in mixed:
        yield case("bf16_i8", problem, stages=4, tile_m=min(problem.m, 128))
    tf32 = Problem(m=1024, n=1024, k=1024, dtype="float32", out_dtype="float32", transpose_b=True)
    for tile_m, tile_n in ((128, 256), (128, 128), (64, 128)):
        yield case("f32", tf32, stages=4, tile_m=tile_m, tile_n=tile_n)
    for problem in mixed:
        yield case("bf16_i8_packed", dataclasses.replace(problem, weights="packed"))
    squares = (("bf16", "bfloat16", 4096), ("bf16", "bfloat16", 8192), ("f16", "float16", 4096))
    for prefix, dtype, size in squares:
        yield case(prefix, Problem(m=size, n=size, k=size, dtype=dtype, out_dtype=dtype))


def _stand_in(problem: Problem, swept: dict[str, tuple[Any, ...]]) -> Problem:
    """Shrinks a problem so that the stages still wrap around and a block takes several tiles.

    If n was ragged, it stays so. `swept` holds the values of `--config`, which may need a longer k.
    """
    per_line = 128 // ITEMSIZE[problem.dtype]
    k = per_line * (25 if problem.m <= 64 else 10 if problem.dtype == "float32" else 9)
    if swept:
        largest = {
            name: max((v for v in swept[name] if type(v) is int), default=1) for name in swept
        }
        tiles = max(largest.get("stages", 8) + 1, largest.get("split_k", 1) ** 2)
        k = min(problem.k, max(k, tiles * largest.get("tile_k", 2 * per_line)))
    return dataclasses.replace(
        problem, m=min(problem.m, 256), n=384 if problem.n % 256 else 512, k=k
    )
