"""Finds the one published time that each problem is compared with.

For a dense matmul it is the median of cuBLAS's times. For the other ops it is the best of the times
that tokamax ships. tokamax's files are read as plain JSON, which is much quicker than importing it.
"""

import collections
import functools
import importlib.metadata
import json
import math
import re
import statistics
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from pallas_bench.errors import UsageError
from pallas_kernels.hardware import CARDS
from published import cublas_times, tokamax_times
from published.library_fit import WARM_SOURCE
from published.problems import Attention, Gated, Matmul, Problem, Published, Ragged, Shape

MOSAIC, TRITON = "tokamax (Mosaic)", "tokamax (Triton)"
CUBLAS, CUDNN, XLA = "cuBLAS", "cuDNN", "XLA"
# Attention's arguments that none of our problems sets.
OTHER_ATTENTION_ARGUMENTS = (
    "logits_soft_cap",
    "dropout_mask",
    "paging_info",
    "q_indices",
    "k_indices",
)

type Key = Mapping[str, Any]  # The arguments of one of tokamax's calls.


class Times(NamedTuple):
    """One time for each problem, and how many of the published problems were skipped, by reason."""

    best: list[Published]
    skipped: Mapping[str, int] = {}


@functools.cache
def matmuls(card: str) -> Times:
    try:
        times = cublas_times.read(card)
    except ModuleNotFoundError:
        raise UsageError("cuBLAS's times need aiconfigurator-core and pyarrow") from None
    by_shape = collections.defaultdict(list)
    for m, n, k, seconds, source in zip(*(column.tolist() for column in times), strict=True):
        if source != WARM_SOURCE:
            by_shape[Matmul(m, n, k)].append(seconds)
    found = [
        Published(
            card, shape, statistics.median(runs), CUBLAS, warm=False, fastest_seconds=min(runs)
        )
        for shape, runs in by_shape.items()
    ]
    return Times(found)


@functools.cache
def attention(card: str, backward: bool) -> Times:
    suffix = "_vjp" if backward else ""
    files = {
        MOSAIC: f"pallas_mosaic_gpu_flash_attention{suffix}",
        TRITON: f"pallas_triton_flash_attention{suffix}",
        XLA: f"dot_product_attention{suffix}",
    }
    if not backward:  # tokamax has no times for cuDNN's backward pass.
        files[CUDNN] = "jax_nn_dot_product_attention"
    return _best(card, files, _attention_problem)


@functools.cache
def gated(card: str) -> Times:
    files = {
        MOSAIC: "pallas_mosaic_gpu_gated_linear_unit",
        TRITON: "pallas_triton_gated_linear_unit",
        XLA: "gated_linear_unit",
    }
    return _best(card, files, _gated_problem)


@functools.cache
def ragged(card: str) -> Times:
    """Leaves out the problems that only Triton's kernel has a time for, since it is far slower."""
    return _best(card, {MOSAIC: "pallas_mosaic_gpu_ragged_dot"}, _ragged_problem)


def _best(card: str, files: Mapping[str, str], parse: Callable[[Key], Problem | str]) -> Times:
    """`parse` returns a call's problem, or the reason why it is skipped."""
    best: dict[Problem, Published] = {}
    skipped = collections.defaultdict(set)
    for source, name in files.items():
        for key, configs in tokamax_file(card, name).items():
            problem = parse(json.loads(key))
            for record in configs.values():
                seconds = statistics.median(record["evaluation_times_ms"]) / 1e3
                if isinstance(problem, str):
                    skipped[problem].add(key)
                elif doubt := _doubt(card, problem, seconds, record["peak_memory_mb"]):
                    skipped[doubt].add(key)
                elif problem not in best or seconds < best[problem].seconds:
                    best[problem] = Published(card, problem, seconds, source, warm=True)
    return Times(list(best.values()), {reason: len(keys) for reason, keys in skipped.items()})


def tokamax_file(card: str, name: str) -> dict[str, dict[str, Any]]:
    """Returns the record of each timed config, by the JSON of the call and then of the config."""
    release = tokamax_times.RELEASE
    found = next(iter(importlib.metadata.distributions(name="tokamax")), None)
    if not found or found.version != release:
        installed = f"{found.version} is" if found else "it is not"
        raise UsageError(f"these times need tokamax {release}, but {installed} installed")
    device = CARDS[card].device_kind.lower().replace(" ", "_")
    path = found.locate_file(f"tokamax/data/autotuning/{device}/{name}.json")
    return json.loads(path.read_text())


def _doubt(card: str, problem: Problem, seconds: float, peak_memory_mb: float) -> str | None:
    """Says why a time cannot be taken for that of the problem in its key, if so."""
    if isinstance(problem, Ragged) and tokamax_times.is_among_the_oldest(peak_memory_mb):
        return "group sizes that were replaced after they were timed"
    if problem.flops / seconds > CARDS[card].datasheet_tflops * 1e12:
        return "a time that is faster than the datasheet allows"
    return None


def _attention_problem(key: Key) -> Attention | str:
    masks = dict(key["mask"])
    causal, dense = bool(masks.pop("is_causal")), masks.pop("bool_mask")
    if any(masks.values()) or any(key[name] for name in OTHER_ATTENTION_ARGUMENTS):
        return "an option that pk.attention lacks"
    q, k, v, bias, mask = map(_four_axes, (key["q"], key["k"], key["v"], key["bias"], dense))
    if any(len(shape) > 4 for shape in (q, k, bias, mask)):
        return "two batch axes"
    if k != v:
        return "values with a head size of their own"
    dtype = {"bf16": "bfloat16", "f16": "float16"}.get(_dtype(key["q"]))
    if dtype is None:
        return "float32 operands"
    return Attention(dtype, q, k, causal, bias or None, mask or None, backward="dout" in key)


def _gated_problem(key: Key) -> Gated | str:
    if _dtype(key["x"]) != "bf16":
        return "float32 operands"
    if not key["activation"].endswith(".silu"):
        return "a sigmoid gate"
    (*rows, k), n = _shape(key["x"]), _shape(key["weights"])[-1]
    return Gated(math.prod(rows), n, k)


def _ragged_problem(key: Key) -> Ragged | str:
    (m, k), weights, sizes = _shape(key["lhs"]), _shape(key["rhs"]), key["group_sizes"]
    (_, (contracted_axis,)), _ = key["ragged_dot_dimension_numbers"]["dot_dimension_numbers"]
    if len(weights) != 3 or sizes != {"num_groups": weights[0], "total_size": m}:
        return "a weight gradient, or groups that are not drawn evenly"
    transposed = contracted_axis == 2
    return Ragged(m, weights[1 if transposed else 2], k, weights[0], transposed)


def _dtype(array: str) -> str:
    return array.partition("[")[0]


def _shape(array: str) -> Shape:
    """Reads the shape from an array's description, such as "bf16[4,128]"."""
    return tuple(map(int, re.findall(r"\d+", array.partition("[")[2])))


def _four_axes(array: str | None) -> Shape:
    """Returns a shape without any leading ones before its last four axes. None has no axes."""
    shape = _shape(array or "")
    while len(shape) > 4 and shape[0] == 1:
        shape = shape[1:]
    return shape
