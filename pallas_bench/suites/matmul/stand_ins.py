"""Small matmuls that take the same paths through a kernel as large ones."""

import contextlib
import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

import pallas_kernels as pk
from pallas_kernels import tuning
from pallas_kernels.hardware import Card
from pallas_kernels.matmul.problem import Problem
from pallas_kernels.matmul.search import MATMUL

TILE = 128
MIN_K_TILES = 9  # Enough for the stages to wrap around.


def matmul(problem: Problem, card: Card, given: Iterable[Mapping[str, Any]] = ({},)) -> Problem:
    """Returns the smallest problem that can run under the configs which `problem` gets on `card`.

    Each item of `given` fixes some fields of one such config. Each size keeps its remainder modulo
    `TILE`, so that a ragged or misaligned edge stays so.
    """
    m, n = _shrunk(problem.m, 2), _shrunk(problem.n, 3)
    if problem.gated:  # It is each half whose remainder decides the path.
        n = 2 * _shrunk(problem.out_n, 2)
    full_depth = dataclasses.replace(problem, batch=min(problem.batch, 2), m=m, n=n)
    configs: list[Any] = []
    for fields in given:
        with contextlib.suppress(ValueError):  # The full-size row says why it has no config.
            configs.append(tuning.choose(MATMUL.tunable(problem), card, fields)[0])
    for k in range(_shrunk(problem.k, MIN_K_TILES), problem.k, TILE):
        small = dataclasses.replace(full_depth, k=k)
        if all(_takes(small, card, config) for config in configs):
            return small
    return full_depth


def _shrunk(size: int, tiles: int) -> int:
    """Cuts a size down to at most `tiles` tiles, and keeps the size of its last tile."""
    return min(size, tiles * TILE - -size % TILE)


def _takes(problem: Problem, card: Card, config: pk.MatmulConfig) -> bool:
    """Returns whether a config can run, and fills all its stages. Both may need a long k."""
    try:
        plan = MATMUL.plan(problem, card, config)
    except pk.ConfigError:
        return False
    return plan.k_tiles >= plan.stages
