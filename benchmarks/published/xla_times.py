"""Reads the times that tokamax publishes for plain XLA and for cuDNN's attention.

CUPTI took them, so each is the sum of a program's kernels, and the L2 was not flushed.
"""

import importlib
import importlib.resources
import json
import math
import random
import re
import statistics
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax

from pallas_bench.codegen import compiler, launches
from pallas_bench.codegen.products import Attention
from pallas_kernels.hardware import CARDS

SEED = 0
CARD_NAMES = ("h100", "a100-40gb")
# For each family, its ops as modules under `tokamax._src.ops` and their classes.
FAMILIES = {
    "norms": ["normalization.base:Normalization", "normalization.base:NormalizationVjp"],
    "gated linear units": ["gated_linear_unit.base:GatedLinearUnit"],
    "attention": ["attention.base:DotProductAttention"],
}
SAMPLE_SIZE = 16  # The most programs of one family on one card.
# One entry is a norm of four values, with a time of 23 µs and a peak memory of 64 MB.
LEAST_BYTES = 1024


class Measured(NamedTuple):
    """A program's launches, as XLA compiles it here, and its published time."""

    family: str
    launches: list[launches.Launch]
    seconds: float


class MeasuredAttention(NamedTuple):
    product: Attention
    bytes: int
    seconds: float


def programs(card: str) -> list[Measured]:
    """Compiles a seeded sample of each family's programs."""
    from tokamax._src import benchmarking

    found = []
    for family, paths in FAMILIES.items():
        entries = [entry for path in paths for entry in _entries(card, path)]
        random.Random(SEED).shuffle(entries)
        for op, arguments, seconds in entries[:SAMPLE_SIZE]:
            bound = op.bind(**arguments)
            fn, inputs = benchmarking.standardize_function(
                op, *bound.args, kwargs=bound.kwargs, seed=None
            )
            program = compiler.compile_for(CARDS[card], fn, inputs, sass=False)
            listed = launches.listed(program.hlo)
            if sum(launch.bytes for launch in listed) >= LEAST_BYTES:
                found.append(Measured(family, listed, seconds))
        jax.clear_caches()  # tokamax's jitted functions do not have the card in their keys.
    return found


def _entries(card: str, path: str) -> Iterator[tuple[Any, Any, float]]:
    """Yields the op, the arguments and the median seconds of each problem that has a time."""
    from tokamax._src.autotuning import cache
    from tokamax._src.ops import op as op_module

    module, _, name = path.partition(":")
    op = getattr(importlib.import_module(f"tokamax._src.ops.{module}"), name)()
    text = _text(card, op_module.snake_case_name(op))
    for arguments, timed in cache._get_cache_adapter(op).validate_json(text).items():
        for config, data in timed.items():
            seconds = statistics.median(data.evaluation_times_ms) / 1e3
            yield op.replace(config=config), arguments, seconds


def cudnn_attention(card: str) -> list[MeasuredAttention]:
    """Returns the times of cuDNN's forward pass, with no mask or a causal one.

    The file does not say which implementation of `jax.nn.dot_product_attention` ran. tokamax only
    ever asks it for cuDNN's, and the recorded peak memory has no room for the scores. Entries with
    a bias, a dense mask or heads that need padding are left out, since XLA prepares those first.
    """
    found = []
    for key, timed in json.loads(_text(card, "jax_nn_dot_product_attention")).items():
        problem = json.loads(key)
        q, k, v = ([*map(int, re.findall(r"\d+", problem[x].partition("[")[2]))] for x in "qkv")
        if not timed or problem["bias"] or problem["mask"]["bool_mask"] or q[-1] != v[-1]:
            continue
        *batch, queries, heads, head_size = q
        causal = bool(problem["mask"].get("causal_mask"))
        product = Attention(math.prod(batch) * heads, queries, k[-3], head_size, causal)
        moved = 2 * sum(map(math.prod, (q, k, v, q)))
        for data in timed.values():
            seconds = statistics.median(data["evaluation_times_ms"]) / 1e3
            found.append(MeasuredAttention(product, moved, seconds))
    return found


def _text(card: str, name: str) -> str:
    device = CARDS[card].device_kind.lower().replace(" ", "_")
    folder = importlib.resources.files("tokamax") / "data" / "autotuning" / device
    return (folder / f"{name}.json").read_text()
