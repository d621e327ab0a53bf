"""The suites. Each is a module with `cases(options)`; it declares, and never times or prints."""

import dataclasses
import functools
import importlib
import pickle
from collections.abc import Mapping, Sequence
from typing import Any

from pallas_bench.case import BASELINE, Case, Impl
from pallas_bench.errors import Unavailable, UsageError
from pallas_bench.options import Flag, Options
from pallas_bench.suites import flags, user_cases
from pallas_bench.suites.common import shape_lists
from pallas_models.io.errors import DownloadError, InputError

# What each part of a config's label means, by a pattern that finds it.
type Legend = Mapping[str, str]
KERNELS = {"sm80": "sm80 the mma.sync kernel", "sm100": "sm100 the tcgen05 kernel"}
MATMUL_LEGEND = KERNELS | {
    r"\d+x\d+x\d+": "tile m x n x k",
    r" s\d": "s stages",
    r" w\d": "w warps along m x n",
    " tma": "tma loads by TMA",
    " pp": "pp ping-pong",
    " k/": "k/ split-K",
    " ck": "ck added in a cluster",
    " mc-": "mc- multicast",
}
ATTENTION_LEGEND = KERNELS | {
    r"\d+x\d+": "tile queries x keys",
    r" s\d": "s stages",
    " pp": "pp ping-pong",
    " mc": "mc multicast",
    " kv/": "kv/ parts of the keys",
    " fb": "fb fused backward",
}
ROW_LEGEND = {
    " thr": "threads that share a row x the columns that they hold in registers",
    " res": "res the row stays in shared memory",
    " cluster": "cluster blocks that share a row or their column sums",
}
MATMULS = dict.fromkeys(
    ("MatmulConfig", "ConvConfig", "PeerConfig", "GroupedPeerConfig"), MATMUL_LEGEND
)
ROWS = {"RowConfig": ROW_LEGEND}


@dataclasses.dataclass(frozen=True)
class Suite:
    """What is known of a suite without importing it, which may take seconds."""

    about: str
    flags: Mapping[str, Flag] = dataclasses.field(default_factory=dict)
    legends: Mapping[str, Legend] = dataclasses.field(default_factory=dict)  # By `config_type`.
    source_flag: str = "weights"  # If it is given, `--suite=all` may not leave the suite out.
    case_flags: Sequence[str] = ()  # These choose its cases; the first takes one case's shape.
    always_from_flags: bool = False  # Even by default, it makes its cases from those flags.
    only_with_shapes: Sequence[str] = ()  # Flags that do not bear on its own cases.
    plot_alias: str | None = None  # Another name that uploads give its plot.
    # Functions in `outputs.py`, which workers never import.
    plots: str | None = None
    files: str | None = None


SUITES = {
    "matmul": Suite(
        "dense, tf32 and bf16 x int8 matmuls at fixed sizes", legends=MATMULS, plots="matmul_plots"
    ),
    "sweep": Suite(
        "matmuls over a list of shapes, as mmperf does",
        flags.SHAPES | flags.SIZES_FILE | flags.TYPES,
        MATMULS,
        case_flags=("shapes", "sizes_file"),
        always_from_flags=True,
        plot_alias="matmul",  # As mmperf names it.
        plots="sweep_plots",
    ),
    "quantized": Suite(
        "int4, FP8 and int8 matmuls at real models' layers", legends=MATMULS, plots="matmul_plots"
    ),
    "moe": Suite(
        "grouped matmuls at real models' expert layers", legends=MATMULS, plots="matmul_plots"
    ),
    "reduction": Suite(
        "sums, softmax, norms and cross entropy, forward and backward, across widths",
        flags.SHAPES | flags.TYPES,
        ROWS,
        case_flags=("shapes",),
        plots="reduction_plots",
    ),
    "ops": Suite("dispatch rates, and common operations beside PyTorch", legends=MATMULS | ROWS),
    "attention": Suite(
        "flash attention, forward, backward and over a cache, beside cuDNN",
        flags.SHAPES | flags.TYPES,
        {"AttentionConfig": ATTENTION_LEGEND},
        case_flags=("shapes",),
        only_with_shapes=("dtypes",),
    ),
    "gpt2": Suite("GPT-2: decoding, prefill and a training step", flags.DECODING),
    "llama": Suite("Llama: decoding and prefill", flags.DECODING),
    "cifar": Suite(
        "CIFAR-10 training, with direct and Winograd convolutions", flags.TRAINING, MATMULS, "data"
    ),
    "diffusion": Suite(
        "Stable Diffusion 1.x: a UNet step and a whole image", flags.MODEL | flags.STEPS
    ),
    "onnx": Suite(
        "ONNX models in JAX, beside ONNX Runtime", flags.ONNX, {}, "onnx_models", files="onnx_files"
    ),
}
FLAGS = {name: flag for suite in SUITES.values() for name, flag in suite.flags.items()}
# A user's case may borrow a suite's kernel, and then needs its legend too.
LEGENDS = {kind: one for suite in SUITES.values() for kind, one in suite.legends.items()}


def declaration(suite: str, run_flags: Mapping[str, Any]) -> Suite:
    """A user's file may have a suite's name, and declares nothing."""
    return SUITES[suite] if suite in SUITES and suite in run_flags.get("suite", ()) else Suite("")


def takers(name: str) -> list[str]:
    return [suite for suite in SUITES if name in SUITES[suite].flags]


def flag(options: Options, name: str) -> Any:
    """The value of a flag that a suite declares."""
    return dict(options.suite_flags).get(name, FLAGS[name].parse(FLAGS[name].default))


def own_shapes(options: Options, suite: str) -> list[tuple[int, ...]]:
    """Those of `--shapes` that have this suite's form."""
    length = shape_lists.FORMS[suite].length
    return [shape for shape in dict.fromkeys(flag(options, "shapes")) if len(shape) == length]


def weights_for(options: Options, suite: str) -> str | None:
    return dict(flag(options, "weights") or ()).get(suite)


def parse_flags(values: Any, chosen: Sequence[str]) -> tuple[tuple[str, Any], ...]:
    """From absl's values to `Options.suite_flags`."""
    for name in (name for name in FLAGS if values[name].present):
        if not set(takers(name)) & set(chosen):
            raise UsageError(f"--{name} is for --suite={' or '.join(takers(name))}")
        if name in ("weights", "data", "onnx_models", "shapes") and not any(values[name].value):
            raise UsageError(f"--{name} is empty")
    given = {name: one.parse(values[name].value) for name, one in FLAGS.items()}
    if given["epochs"] and not given["data"]:
        raise UsageError("--epochs trains on real images; add --data=download or --data=PATH")
    text = given["weights"]
    if (
        values["dtypes"].present
        and not {"sweep", "reduction"} & set(chosen)
        and not given["shapes"]
    ):
        raise UsageError("--dtypes applies to --suite=attention only with --shapes")
    given["weights"] = flags.parse_weights(text, chosen, takers("weights")) if text else ()
    shape_lists.resolve(given, chosen)
    return tuple(given.items())


@dataclasses.dataclass(frozen=True)
class Source:
    """Where a worker finds a case again: a built-in suite, a user's file, or pickled cases."""

    suite: str
    file: str | None = None
    text: str = ""  # The file's, so that a worker on another host needs no copy.
    pickled: bytes | None = None

    @property
    def built_in(self) -> bool:
        return not self.file and self.pickled is None

    @property
    def flag(self) -> str | None:
        """What chooses it on a command line."""
        if self.file:
            return f"--cases={self.file}"
        return f"--suite={self.suite}" if self.built_in else None


class LeftOut(Case):
    """Stands for a whole suite that `--suite=all` goes on without."""


@functools.lru_cache(maxsize=32)
def load(source: Source, options: Options) -> dict[str, Case]:
    if source.pickled:
        cases = pickle.loads(source.pickled)
    elif source.file:
        cases = user_cases.load(source.file, source.text)
    else:
        cases = _built_in(source.suite, options)
    named: dict[str, Case] = {}
    for case in cases:
        if named.setdefault(case.name, case) is not case:
            raise UsageError(f"{source.file or source.suite} has two cases named {case.name!r}")
    return named


def _built_in(suite: str, options: Options) -> list[Case]:
    try:
        return list(importlib.import_module(f"{__name__}.{suite}").cases(options))
    except (Unavailable, DownloadError) as error:
        name = SUITES[suite].source_flag
        named = weights_for(options, suite) if name == "weights" else flag(options, name)
        if not options.all_suites or named:
            raise UsageError(str(error)) from None
        left_out = Impl(BASELINE, lambda: None, missing=f"left out: {error}")
        return [LeftOut(suite, [], [left_out], shape="none")]
    except InputError as error:
        raise UsageError(str(error)) from None
