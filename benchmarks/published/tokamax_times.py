"""Compiles the kernels whose times tokamax publishes, so that predictions can be checked.

tokamax ships its autotuner's winners: for each problem and card, a config and five times. CUPTI
took them, so each is the sum of a program's kernels, XLA's included, and the L2 was not flushed.

The points are chosen by `reason_to_drop` and a seeded sample, and neither looks at a prediction.
`collect` needs tokamax and writes one file for each point. `load` needs only those files.
"""

import collections
import dataclasses
import hashlib
import importlib
import importlib.metadata
import importlib.resources
import inspect
import math
import pickle
import re
import statistics
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from pallas_bench.codegen import compiler
from pallas_bench.predict import values
from pallas_kernels.hardware import CARDS

type Signature = tuple[tuple[int, ...], ...]

SEED = 0
# The first release with times for all three cards. Later ones keep these times, but change the
# Mosaic kernels and move the Triton ones out of Pallas.
RELEASE = "0.0.14"
# What the A100's Mosaic GLU in that release needs under JAX 0.12, as tokamax later changed it.
AMPERE_GLU_EDITS = {
    "out_smem.transforms[0]": "mgpu_lib.tiled_swizzled_smem(out_smem.shape, dtype).transforms[-1]",
    "out_gmem[ms, ns] = plgpu.layout_cast(out_smem[...], copy_layout)": (
        "plgpu.store(out_gmem.at[ms, ns], plgpu.layout_cast(out_smem[...], copy_layout), "
        "optimized=False)"
    ),
}

# Each family's ops, as modules under `tokamax._src.ops` and their classes.
FAMILIES = {
    "Mosaic GLU": ["gated_linear_unit.pallas_mosaic_gpu:PallasMosaicGpuGatedLinearUnit"],
    "Mosaic attention": ["attention.pallas_mosaic_gpu:PallasMosaicGpuFlashAttention"],
    "Mosaic attention, backward": [
        "attention.pallas_mosaic_gpu_vjp:PallasMosaicGpuFlashAttentionVjp"
    ],
    "Mosaic ragged_dot": ["ragged_dot.pallas_mosaic_gpu:PallasMosaicGpuRaggedDot"],
    "Triton GLU": ["gated_linear_unit.pallas_triton:PallasTritonGatedLinearUnit"],
    "Triton attention": ["attention.pallas_triton:PallasTritonFlashAttention"],
    "Triton attention, backward": ["attention.pallas_triton_vjp:PallasTritonFlashAttentionVjp"],
    "Triton ragged_dot": ["ragged_dot.pallas_triton:PallasTritonRaggedDot"],
    "Triton norm": [
        "normalization.pallas_triton:PallasTritonNormalization",
        "normalization.pallas_triton_vjp:PallasTritonNormalizationVjp",
    ],
}
# The most points to take for each card and family.
SAMPLE_SIZES = {
    ("h100", "Mosaic GLU"): 42,
    ("h100", "Mosaic attention"): 42,
    ("h100", "Mosaic attention, backward"): 32,
    ("h100", "Mosaic ragged_dot"): 42,
    ("h100", "Triton GLU"): 20,
    ("h100", "Triton attention"): 20,
    ("h100", "Triton attention, backward"): 14,
    ("h100", "Triton ragged_dot"): 20,
    ("h100", "Triton norm"): 16,
    ("a100-40gb", "Mosaic GLU"): 25,
    ("a100-40gb", "Triton GLU"): 15,
    ("a100-40gb", "Triton attention"): 20,
    ("a100-40gb", "Triton ragged_dot"): 10,
    ("a100-40gb", "Triton norm"): 15,
    ("b200", "Mosaic ragged_dot"): 16,
    ("b200", "Triton ragged_dot"): 19,
}


@dataclasses.dataclass(frozen=True)
class Point:
    """A time that tokamax measured, with the compiled program that it is the time of.

    Attributes:
      kernel: The family, which is held out of a fit as a whole.
      times_ms: Every measured time, in the order of the runs.
      flops: The useful FLOPs. Scores that a causal mask hides are left out.
      precision: The type that the tensor cores multiply, or None if they are not needed.
      least_bytes: The size of the inputs that must be read and of the outputs.
      operands: The values of each Pallas launch's small integer and boolean operands, by their
        index. A launch is known by the shapes of all its operands.
    """

    card: str
    kernel: str
    label: str
    times_ms: tuple[float, ...]
    flops: int
    precision: str | None
    least_bytes: int
    program: compiler.Program
    operands: dict[Signature, dict[int, np.ndarray]]

    @property
    def time_ms(self) -> float:
        """The median of the measured times."""
        return statistics.median(self.times_ms)


@dataclasses.dataclass(frozen=True)
class Failure:
    """A sampled entry that did not compile."""

    card: str
    kernel: str
    label: str
    error: str


@dataclasses.dataclass(frozen=True)
class Work:
    """What a problem asks of any kernel. Problems with the same `shapes` are the same."""

    shapes: str
    flops: int
    precision: str | None
    least_bytes: int


@dataclasses.dataclass(frozen=True)
class Entry:
    """One config for one problem in tokamax's files. `op` has that config set."""

    card: str
    kernel: str
    op: Any
    arguments: Mapping[str, Any]
    times_ms: tuple[float, ...]
    peak_memory_mb: float
    work: Work

    @property
    def label(self) -> str:
        config = dataclasses.asdict(self.op.config)
        settings = (f"{name}={value}" for name, value in config.items() if value not in (None, 0))
        return f"{self.work.shapes}: {' '.join(settings)}"

    @property
    def name(self) -> str:
        """A hash of the entry and the seed, which names its file and places it in the sample."""
        text = f"{SEED} {self.card} {self.kernel} {self.label}"
        return hashlib.sha256(text.encode()).hexdigest()[:16]


def load(folder: Path) -> list[Point]:
    """Returns the points that `collect` has written so far."""
    return [found for found in _read(folder) if isinstance(found, Point)]


def failures(folder: Path) -> list[Failure]:
    """Returns the sampled entries that `collect` could not compile."""
    return [found for found in _read(folder) if isinstance(found, Failure)]


def _read(folder: Path) -> Iterator[Point | Failure]:
    return (pickle.loads(path.read_bytes()) for path in sorted(folder.glob("*.pickle")))


def collect(folder: Path) -> None:
    """Compiles each sampled entry that has no file in `folder` yet, and prints its progress."""
    if (installed := importlib.metadata.version("tokamax")) != RELEASE:
        raise SystemExit(f"this needs tokamax {RELEASE}, but {installed} is installed")
    _edit_ampere_glu()
    folder.mkdir(parents=True, exist_ok=True)
    samples = []
    for (card, kernel), size in SAMPLE_SIZES.items():
        kept, dropped = sift(read_entries(card, kernel))
        samples.append(sorted(kept, key=lambda entry: entry.name)[:size])
        print(f"{card}, {kernel}: took {len(samples[-1])} of {len(kept)}; dropped {dict(dropped)}")
    for entry in interleave(samples):
        path = folder / f"{entry.name}.pickle"
        if path.exists():
            continue
        result: Point | Failure
        try:
            result = compile_entry(entry)
        except Exception as error:  # tokamax, Mosaic and XLA each have their own kinds.
            result = Failure(entry.card, entry.kernel, entry.label, repr(error))
        # An interrupted run must not leave half a file.
        partial = path.with_suffix(".partial")
        partial.write_bytes(pickle.dumps(result))
        partial.replace(path)
        print(f"{type(result).__name__}: {entry.card}, {entry.kernel}, {entry.label}", flush=True)
        jax.clear_caches()  # tokamax's jitted functions do not have the card in their keys.


def _edit_ampere_glu() -> None:
    from tokamax._src.ops.gated_linear_unit import pallas_mosaic_gpu_kernel_sm80 as module

    source = inspect.getsource(module)
    for old, new in AMPERE_GLU_EDITS.items():
        source = source.replace(old, new)
    exec(compile(source, module.__file__, "exec"), vars(module))


def interleave[T](samples: Sequence[Sequence[T]]) -> list[T]:
    """Merges the samples so that any start of the result has the same share of each."""
    placed = [(i / len(sample), item) for sample in samples for i, item in enumerate(sample)]
    return [item for _, item in sorted(placed, key=lambda pair: pair[0])]


def sift(entries: Sequence[Entry]) -> tuple[list[Entry], collections.Counter[str]]:
    """Returns the entries that may be sampled, and how many were dropped for each reason."""
    kept: dict[str, Entry] = {}
    dropped: collections.Counter[str] = collections.Counter()
    for entry in entries:
        if reason := reason_to_drop(entry):
            dropped[reason] += 1
        elif entry.label in kept or any(entry.times_ms == e.times_ms for e in kept.values()):
            dropped["duplicate"] += 1
        else:
            kept[entry.label] = entry
    return list(kept.values()), dropped


def is_among_the_oldest(peak_memory_mb: float) -> bool:
    """Knows the oldest times by a peak memory in MiB, which has more decimals than one in MB.

    They were measured with uneven and empty groups, and their keys were later made uniform.
    """
    return round(peak_memory_mb, 6) != peak_memory_mb


def reason_to_drop(entry: Entry) -> str | None:
    """Says why an entry's time cannot be taken for that of the problem in its key, if so."""
    card, work = CARDS[entry.card], entry.work
    if is_among_the_oldest(entry.peak_memory_mb):
        return "its group sizes were replaced after it was measured"
    # This catches the keys that were rewritten to have as many groups as rows.
    if entry.peak_memory_mb * 1e6 < 0.99 * work.least_bytes:
        return "its arrays exceed the recorded peak memory"
    seconds = work.flops / (card.datasheet_tflops * 1e12 * card.rate(work.precision))
    # The L2 was warm, so it may have held as many bytes as fit.
    seconds = max(seconds, (work.least_bytes - card.l2_bytes) / (card.datasheet_gbps * 1e9))
    if statistics.median(entry.times_ms) < seconds * 1e3:
        return "it is faster than the datasheet allows"
    return None


def read_entries(card: str, kernel: str) -> list[Entry]:
    """Returns every timed config of a family on a card, in the order of tokamax's files."""
    from tokamax._src.autotuning import cache

    device = CARDS[card].device_kind.lower().replace(" ", "_")
    folder = importlib.resources.files("tokamax") / cache.CACHE_PATH / device
    entries = []
    for path in FAMILIES[kernel]:
        module, _, name = path.partition(":")
        op = getattr(importlib.import_module(f"tokamax._src.ops.{module}"), name)()
        snake_case = re.sub(r"(?<!^)([A-Z])", r"_\1", name).lower()
        text = (folder / f"{snake_case}.json").read_text()
        # The public loader turns the arguments into keys, which for some ops lose the shapes.
        for arguments, timed in cache._get_cache_adapter(op).validate_json(text).items():
            for config, data in timed.items():
                times, peak = data.evaluation_times_ms, data.peak_memory_mb
                configured = op.replace(config=config)
                work = _work(arguments)
                entries.append(Entry(card, kernel, configured, arguments, times, peak, work))
    return entries


def compile_entry(entry: Entry) -> Point:
    """Compiles the function that tokamax's autotuner timed, with the values that it passed."""
    from tokamax._src import benchmarking

    bound = entry.op.bind(**entry.arguments)
    fn, inputs = benchmarking.standardize_function(
        entry.op, *bound.args, kwargs=bound.kwargs, seed=None
    )
    program = compiler.compile_for(CARDS[entry.card], fn, inputs, sass=False)
    assert program.jaxpr is not None
    return Point(
        card=entry.card,
        kernel=entry.kernel,
        label=entry.label,
        times_ms=entry.times_ms,
        flops=entry.work.flops,
        precision=entry.work.precision,
        least_bytes=entry.work.least_bytes,
        program=dataclasses.replace(program, jaxpr=None),  # A jaxpr cannot be pickled.
        operands=values.Operands(program.jaxpr, lambda: _known_inputs(inputs)).all_known(),
    )


def _known_inputs(inputs: Sequence[Any]) -> list[np.ndarray | None]:
    """Returns the group sizes and masks as the autotuner filled them, and None for the rest."""
    from tokamax._src import numerics

    def is_data(x: Any) -> bool:
        return jax.dtypes.issubdtype(x.dtype, np.floating)

    # An array's seed depends on its position, so a scalar keeps the place of each large one.
    scalar = jax.ShapeDtypeStruct((), np.float32)
    filled = numerics.random_initialize([scalar if is_data(x) else x for x in inputs])
    return [None if is_data(x) else np.asarray(x) for x in filled]


def _work(arguments: Mapping[str, Any]) -> Work:
    if "q" in arguments:
        return _attention_work(arguments)
    if "group_sizes" in arguments:
        return _ragged_dot_work(arguments)
    if "weights" in arguments:
        return _glu_work(arguments)
    return _norm_work(arguments)


def _attention_work(arguments: Mapping[str, Any]) -> Work:
    q, k, v, bias, mask = (arguments[name] for name in ("q", "k", "v", "bias", "mask"))
    *batch, queries, heads, head_size = _shape(q)
    keys, key_heads, value_size = v.shape[-3:]
    scores = math.prod(batch) * heads * queries * keys
    if mask.is_causal:
        scores = math.prod(batch) * heads * sum(min(row + 1, keys) for row in range(queries))
    shapes = f"{q.dtype} b={math.prod(batch)} q={queries} k={keys} h={heads}/{key_heads}"
    shapes += f" d={head_size}/{value_size}"
    shapes += " causal" if mask.is_causal else ""
    shapes += f" bias={_text(bias)}" if bias is not None else ""
    shapes += f" mask={_text(mask.bool_mask)}" if mask.bool_mask is not None else ""
    shapes += " residuals" if arguments["return_residuals"] else ""
    if "dout" in arguments:  # The scores again, and the gradients of the scores, q, k and v.
        flops = 2 * scores * (3 * head_size + 2 * value_size)
        written = _bytes(q, k, v, bias)
    else:
        flops = 2 * scores * (head_size + value_size)
        written = _bytes(q) // head_size * value_size
    return Work(shapes, flops, "bf16", _bytes(dict(arguments)) + written)


def _ragged_dot_work(arguments: Mapping[str, Any]) -> Work:
    lhs, rhs = arguments["lhs"], arguments["rhs"]
    sizes = arguments["group_sizes"].value
    rows, used_groups = int(sizes.sum()), int(np.count_nonzero(sizes))
    m, k = lhs.shape
    out_type = np.dtype(arguments["preferred_element_type"] or lhs.dtype)
    (_, (rhs_axis,)), _ = arguments["ragged_dot_dimension_numbers"].dot_dimension_numbers
    if rhs_axis == 0:  # The gradient of the weights, which sums over each group's rows.
        n, layout = rhs.shape[1], "mk,mn"
        read, outputs = _bytes(lhs, rhs) * rows // m, sizes.size * k * n
    else:
        n, layout = (rhs.shape[2], "mk,gkn") if rhs_axis == 1 else (rhs.shape[1], "mk,gnk")
        read = _bytes(lhs) * rows // m + _bytes(rhs) * used_groups // sizes.size
        outputs = rows * n
    shapes = f"{rhs.dtype} {layout} m={m} k={k} n={n} g={sizes.size} rows={rows}"
    shapes += f" largest={sizes.max()} out={out_type}"
    return Work(shapes, 2 * rows * k * n, "bf16", read + outputs * out_type.itemsize)


def _glu_work(arguments: Mapping[str, Any]) -> Work:
    x, weights = arguments["x"], arguments["weights"]
    k, _, n = weights.shape
    m = math.prod(_shape(x)) // k
    shapes = f"{x.dtype} m={m} k={k} n={n} {arguments['activation'].__name__}"
    return Work(shapes, 4 * m * k * n, "bf16", _bytes(x, weights) + m * n * x.dtype.itemsize)


def _norm_work(arguments: Mapping[str, Any]) -> Work:
    x, backward = arguments["x"], "dout" in arguments
    shapes = f"{x.dtype} {_text(x)} axis={arguments['axis']}"
    shapes += " backward" if backward else ""
    shapes += " residuals" if arguments["return_residuals"] else ""
    return Work(shapes, 0, None, (3 if backward else 2) * _bytes(x))


def _arrays(tree: Any) -> list[Any]:
    return [leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.ShapeDtypeStruct)]


def _shape(x: Any) -> tuple[int, ...]:
    """Returns an argument's shape, with the axes of any `vmap` around the op."""
    return tuple(getattr(x, "vmap_shape", x.shape))


def _bytes(*trees: Any) -> int:
    return sum(math.prod(_shape(x)) * x.dtype.itemsize for x in _arrays(trees))


def _text(x: Any) -> str:
    return "x".join(map(str, _shape(x)))
