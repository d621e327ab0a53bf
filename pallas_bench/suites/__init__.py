"""The built-in suites, and the loading of cases from a suite or from a user's file.

A suite is a module with a function `cases(options)`. It only declares cases, and never times or
prints anything. A suite with several jobs is a package, whose `suite.py` has that function.
"""

import dataclasses
import functools
import importlib
import pickle
import types
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from absl.flags import FlagValues

from pallas_bench.case import BASELINE, Case, Impl
from pallas_bench.errors import Unavailable, UsageError
from pallas_bench.options import Flag, Options
from pallas_bench.results import Row
from pallas_bench.suites import flags, shapes, user_cases
from pallas_models.io.errors import DownloadError, InputError

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from pallas_bench.results.figure import Heading

# A function that draws on a matplotlib figure.
type Drawing = Callable[["Figure"], None]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Suite:
    """What the harness knows about a suite without importing it, which can take seconds.

    The three module names are relative to this package. Plots and files have modules apart from
    the cases, so that a worker never imports matplotlib.

    Attributes:
      about: The suite's line in `--help`.
      cases_module: Defines `cases(options)`, which returns or yields the suite's `Case`s.
      plots_module: Defines `plots(heading, rows, card)`, for plots beyond those of every suite.
      files_module: Defines `files(rows)`, for files of the suite's own in the run folder.
      flags: The flags that the suite takes, beyond those in `Options`.
      source_flag: The flag that names the suite's weights or data. If the user gives it and they
        cannot be loaded, the run fails. Otherwise `--suite=all` goes on without the suite.
      case_flags: The flags that choose the suite's cases. The command that repeats one row passes
        that case's shape to the first of them.
      always_from_flags: The suite has no fixed cases, so that command always passes the shape.
      only_with_shapes: Flags that have no effect on the suite unless `--shapes` is given.
      plot_alias: A second name under which `--upload` copies the suite's plot.
    """

    about: str
    cases_module: str
    plots_module: str | None = None
    files_module: str | None = None
    flags: Mapping[str, Flag] = dataclasses.field(default_factory=dict)
    source_flag: str = "weights"
    case_flags: Sequence[str] = ()
    always_from_flags: bool = False
    only_with_shapes: Sequence[str] = ()
    plot_alias: str | None = None

    def cases(self, options: Options) -> list[Case]:
        return list(_import(self.cases_module).cases(options))

    def plots(
        self, heading: "Heading", rows: Sequence[Row], card: Mapping[str, Any] | None
    ) -> dict[str, Drawing]:
        """Returns the suite's own plots of its timed rows, by the suffix of each file's name.

        `heading` names the suite and the device. `card` is the run's stored description of it.
        """
        return _import(self.plots_module).plots(heading, rows, card) if self.plots_module else {}

    def files(self, rows: Sequence[Row]) -> dict[str, str]:
        """Returns the text of each of the suite's own files, by name."""
        return _import(self.files_module).files(rows) if self.files_module else {}


def _import(module: str) -> types.ModuleType:
    return importlib.import_module(f"{__name__}.{module}")


SUITES = {
    "matmul": Suite(
        about="dense, tf32 and bf16 x int8 matmuls at fixed sizes",
        cases_module="matmul.suite",
        plots_module="matmul.plots",
    ),
    "sweep": Suite(
        about="matmuls over a list of shapes, as mmperf does",
        cases_module="sweep.suite",
        plots_module="sweep.plots",
        flags=flags.SHAPES | flags.SIZES_FILE | flags.TYPES,
        case_flags=("shapes", "sizes_file"),
        always_from_flags=True,
        plot_alias="matmul",  # mmperf uploads its plot under this name.
    ),
    "quantized": Suite(
        about="int4, FP8 and int8 matmuls at real models' layers",
        cases_module="quantized.suite",
        plots_module="matmul.plots",
    ),
    "moe": Suite(
        about="grouped matmuls at real models' expert layers",
        cases_module="moe.suite",
        plots_module="matmul.plots",
    ),
    "gated": Suite(
        about="matmuls with a gate, as in SwiGLU, in bf16 and with int4 weights",
        cases_module="gated",
        plots_module="matmul.plots",
    ),
    "reduction": Suite(
        about="sums, softmax, norms and cross entropy, forward and backward, across widths",
        cases_module="reduction.suite",
        flags=flags.SHAPES | flags.TYPES,
        case_flags=("shapes",),
    ),
    "ops": Suite(
        about="dispatch rates, and common operations beside PyTorch",
        cases_module="ops",
    ),
    "attention": Suite(
        about="flash attention, forward, backward and over a cache, beside cuDNN",
        cases_module="attention",
        flags=flags.SHAPES | flags.TYPES,
        case_flags=("shapes",),
        only_with_shapes=("dtypes",),
    ),
    "gpt2": Suite(
        about="GPT-2: decoding, prefill and a training step",
        cases_module="language.gpt2",
        flags=flags.DECODING,
    ),
    "llama": Suite(
        about="Llama, Mistral, Qwen2 and Qwen3: decoding and prefill",
        cases_module="language.llama",
        flags=flags.DECODING,
    ),
    "cifar": Suite(
        about="CIFAR-10 training, with direct and Winograd convolutions",
        cases_module="cifar.suite",
        flags=flags.TRAINING,
        source_flag="data",
    ),
    "diffusion": Suite(
        about="Stable Diffusion 1.x: a UNet step and a whole image",
        cases_module="diffusion",
        flags=flags.MODEL | flags.STEPS,
    ),
    "onnx": Suite(
        about="ONNX models in JAX, beside ONNX Runtime",
        cases_module="onnx.suite",
        files_module="onnx.files",
        flags=flags.ONNX,
        source_flag="onnx_models",
    ),
}
FLAGS = {name: flag for suite in SUITES.values() for name, flag in suite.flags.items()}


def declaration(suite: str, run_flags: Mapping[str, Any]) -> Suite | None:
    """Returns the built-in suite that a stored run ran under this name, if it ran one.

    A user's file of cases can have the name of a built-in suite, so the name alone does not tell.
    """
    return SUITES.get(suite) if suite in run_flags.get("suite", ()) else None


def suites_taking(name: str) -> list[str]:
    """Returns the names of the suites that take this flag."""
    return [suite for suite in SUITES if name in SUITES[suite].flags]


def flag(options: Options, name: str) -> Any:
    """Returns the parsed value of a flag that a suite declares, or its default."""
    return dict(options.suite_flags).get(name, FLAGS[name].parse(FLAGS[name].default))


def own_shapes(options: Options, suite: str) -> list[tuple[int, ...]]:
    """Returns the shapes in `--shapes` and `--sizes_file` that have this suite's form."""
    length = shapes.FORMS[suite].length
    return [shape for shape in dict.fromkeys(flag(options, "shapes")) if len(shape) == length]


def weights_for(options: Options, suite: str) -> str | None:
    """Returns what `--weights` names for this suite, if anything."""
    return dict(flag(options, "weights") or ()).get(suite)


def parse_flags(values: FlagValues, chosen: Sequence[str]) -> tuple[tuple[str, Any], ...]:
    """Checks the suites' flags against the chosen suites, and returns `Options.suite_flags`."""
    for name in (name for name in FLAGS if values[name].present):
        if not set(suites_taking(name)) & set(chosen):
            raise UsageError(f"--{name} is for --suite={' or '.join(suites_taking(name))}")
        if name in ("weights", "data", "onnx_models", "shapes") and not any(
            values[name].value or ()
        ):
            raise UsageError(f"--{name} is empty")
    given = {name: one.parse(values[name].value) for name, one in FLAGS.items()}
    if given["epochs"] and not given["data"]:
        raise UsageError("--epochs trains on real images; add --data=download or --data=PATH")
    if (
        values["dtypes"].present
        and not {"sweep", "reduction"} & set(chosen)
        and not given["shapes"]
    ):
        raise UsageError("--dtypes applies to --suite=attention only with --shapes")
    weights = given["weights"]
    model_suites = suites_taking("weights")
    given["weights"] = flags.parse_weights(weights, chosen, model_suites) if weights else ()
    given["shapes"], given["shape_lists"] = shapes.parse_flags(
        given["shapes"], given["sizes_file"], chosen
    )
    return tuple(given.items())


@dataclasses.dataclass(frozen=True)
class Origin:
    """Where a worker finds a case again: a built-in suite, a user's file, or pickled cases."""

    suite: str
    file: str | None = None
    text: str = ""  # The file's text, so that a worker on another host needs no copy of it.
    pickled: bytes | None = None

    @property
    def built_in(self) -> bool:
        return not self.file and self.pickled is None

    @property
    def flag(self) -> str | None:
        """The flag that chooses these cases on a command line, if one can."""
        if self.file:
            return f"--cases={self.file}"
        return f"--suite={self.suite}" if self.built_in else None


class LeftOut(Case):
    """A placeholder case for a whole suite that `--suite=all` could not load and left out."""


@functools.lru_cache(maxsize=32)
def load(origin: Origin, options: Options) -> dict[str, Case]:
    """Returns an origin's cases by name."""
    if origin.pickled:
        cases = pickle.loads(origin.pickled)
    elif origin.file:
        cases = user_cases.load(origin.file, origin.text)
    else:
        cases = _built_in(origin.suite, options)
    named: dict[str, Case] = {}
    for case in cases:
        if named.setdefault(case.name, case) is not case:
            raise UsageError(f"{origin.file or origin.suite} has two cases named {case.name!r}")
    return named


def _built_in(suite: str, options: Options) -> list[Case]:
    try:
        return SUITES[suite].cases(options)
    except (Unavailable, DownloadError) as error:
        name = SUITES[suite].source_flag
        named = weights_for(options, suite) if name == "weights" else flag(options, name)
        if not options.all_suites or named:
            raise UsageError(str(error)) from None
        left_out = Impl(BASELINE, lambda: None, missing=f"left out: {error}")
        return [LeftOut(suite, [], [left_out], shape="none")]
    except InputError as error:
        raise UsageError(str(error)) from None
