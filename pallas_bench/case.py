"""`Case` and `Impl`: the vocabulary that suites and users share."""

import dataclasses
import functools
import hashlib
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import jax
import numpy as np

from pallas_kernels.tuning import Config, Tunable, fields_of

# How a row was timed. A `Case` asks for the "device" clock, which on an NVIDIA card is CUPTI's.
type Clock = Literal["cupti", "wall", "wall_sync"]
type CacheState = Literal["cold", "warm"]

BASELINE = "xla"
JAX_PALLAS, TOKAMAX = "jax_pallas", "tokamax"  # The names of the suites' `Peer`s.
# The emulator and the interpreter can each run a case of this size in a few seconds.
SMALL_FLOPS, SMALL_BYTES = 2**28, 2**22
_INPUTS = (jax.ShapeDtypeStruct, jax.Array, np.ndarray, np.generic, int, float, complex)


@dataclasses.dataclass(frozen=True, eq=False)
class Given:
    """The `make_inputs` of a case that was given real arrays. They are the same for any seed."""

    inputs: Sequence[Any]

    def __call__(self, seed: int) -> Sequence[Any]:
        return self.inputs


@dataclasses.dataclass(frozen=True)
class Impl:
    """One way to compute a case. "xla" is the baseline.

    Attributes:
      fn: Takes the case's inputs, or what `prepare` made of them.
      kind: "xla" and "pallas" functions are jitted, and a "host" function is called as it is.
        Where no card can run a "pallas" function, it is compiled for `--card` and emulated. The
        default is "pallas" if the name starts with that word, and otherwise "xla".
      prepare: Turns the inputs into a tuple of arguments. It is not timed.
      finish: `finish(output, *inputs)` returns what gets checked. It is not timed.
      carry: This many leading arguments are donated, and `fn` returns a tuple that starts
        with their next values.
      configs: The configs for `--mode=tune` to try, with the default first. They are instances of
        one dataclass, which may be yours, ours or JAX's. `fn` is passed one as `config=`.
      tunable: In place of `configs`, the search space and cost model that a kernel of
        `pallas_kernels` offers. Its type is private.
      config: Fields of the config to fix.
      platform: The only platform to run on: "cpu", "gpu", or "cuda" for NVIDIA's GPUs alone.
      interpret: Set it to False to skip the check on machines with no card. The run then passes
        with the kernel unchecked, and `--mode=verify` still checks it at full size. Set it to a
        string to say why JAX's interpreter cannot run the kernel. The emulator still runs it.
      missing: What must be installed before it can run, if anything. Its rows are skipped.
      note: Shown under every table that has this row.
      tolerance: Replaces the case's tolerance, for an implementation that rounds more.
      bytes: Replaces the case's `bytes`, for an implementation whose weights are smaller.
      describe: `describe(output, *inputs)` returns a dict for the row's `extra`, and is not timed.
        Two keys go to TensorBoard instead: "image", a uint8 array of (height, width, 3), and
        "curves", a dict of lists with a value for each step.
      parts: Functions of the same arguments as `fn`, such as its first stage. They are timed in
        the same rounds, as `extra["<name>_ms"]`.
      compiler_options: XLA's flags for this row alone, as `jax.jit` takes them. If XLA then fails
        to compile it, the row is unsupported.
    """

    name: str
    fn: Callable[..., Any]
    _: dataclasses.KW_ONLY
    kind: Literal["xla", "pallas", "host"] | None = None
    prepare: Callable[..., tuple[Any, ...]] | None = None
    finish: Callable[..., Any] | None = None
    carry: int = 0
    configs: Sequence[Any] = ()
    tunable: Tunable | None = None
    config: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    platform: str | None = None
    interpret: bool | str = True
    missing: str | None = None
    note: str | None = None
    tolerance: float | None = None
    bytes: int | None = None
    describe: Callable[..., Mapping[str, Any]] | None = None
    parts: Mapping[str, Callable[..., Any]] = dataclasses.field(default_factory=dict)
    compiler_options: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        _check_name("an Impl", self.name)
        if not callable(self.fn):
            raise TypeError(f"Impl {self.name!r}: fn must be a function, not {self.fn!r}")
        if self.kind not in (None, "xla", "pallas", "host"):
            raise ValueError(f"Impl {self.name!r}: kind must be 'xla', 'pallas' or 'host'")
        if self.parts and self.carry:
            raise ValueError(f"Impl {self.name!r}: parts cannot share arguments that are carried")
        if self.config and not (self.configs or self.tunable):
            raise ValueError(f"Impl {self.name!r}: config fixes fields of configs, which is empty")
        if not all(dataclasses.is_dataclass(x) and not isinstance(x, type) for x in self.configs):
            raise TypeError(f"Impl {self.name!r}: configs must be dataclasses, as instances")
        if self.kind is None:
            object.__setattr__(self, "kind", "pallas" if self.name.startswith("pallas") else "xla")
        if self.compiler_options and (self.kind != "xla" or self.name == BASELINE or self.parts):
            raise ValueError(
                f"Impl {self.name!r}: compiler_options are for an XLA row without parts, "
                "beside the baseline"
            )


class Peer(Impl):
    """Someone else's Pallas kernel in a built-in suite. It is shown, but no gate judges it."""


@dataclasses.dataclass(frozen=True)
class Case:
    """A computation to check and time. Every worker makes it again, so that should be quick.

    Attributes:
      inputs: For each argument an array, a `jax.ShapeDtypeStruct` that gets random values, or a
        pytree of those.
      reference: The right answer in JAX ops; it is given inputs in float64, or in float32 if
        they are large. By default, the baseline's `fn`.
      expected: In place of `reference`, for an answer that JAX cannot trace or that depends on
        choices in the result. `expected(result, *inputs)` is called as it is.
      flops: Useful operations in one call.
      counts: What one call processes, such as {"tokens": 10}. Each count is reported as a rate.
      once: Set it for a long job. It is called only once, and that call is checked and timed.
      bytes: The least memory traffic in one call.
      tolerance: The largest error allowed, relative to the reference's root mean square; or
        a tuple with one for each part of the output. By default it follows from `precision` and
        the baseline's output types.
      scale: A lower bound on that root mean square, for outputs that may be tiny by chance.
      make_inputs: Makes the inputs from a seed, where normally distributed values won't do.
      precision: The tensor-core type whose peak bounds the rate, if any.
      clock: "device" is kernel time where the device reports it. "wall" waits once after many
        calls, and "wall_sync" after each.
      stand_in: A smaller case, which the emulator checks under the full-size case's configs. It
        must have the same Pallas `Impl`s. A case that is small itself needs no stand-in.
      on_cpu: A smaller case that a CPU times in place of this one. It may be the stand-in.
      data_parallel: The name of a case whose work this one does on every visible device at once.
        `flops` and `counts` are one device's. It has rows only where there are several devices.
      slowest_call: A device that would need more seconds than this for one call skips the case.
      shape: The size, for people to read. By default, the inputs' shapes.
      title: A short name for charts.
      cpu_title: The title beside a CPU's times. Set it if `title` names a kernel's config, which
        has no effect on a CPU.
      extra: Copied into each row.
    """

    name: str
    inputs: Sequence[Any]
    impls: Sequence[Impl]
    _: dataclasses.KW_ONLY
    reference: Callable[..., Any] | None = None
    expected: Callable[..., Any] | None = None
    flops: int = 0
    counts: Mapping[str, int] = dataclasses.field(default_factory=dict)
    once: bool = False
    bytes: int = 0
    tolerance: float | tuple[float, ...] | None = None
    scale: float = 0.0
    make_inputs: Callable[[int], Sequence[Any]] | None = None
    precision: Literal["bf16", "f16", "tf32", "fp8", "int8"] | None = None
    clock: Literal["device", "wall", "wall_sync"] = "device"
    stand_in: "Case | None" = None
    on_cpu: "Case | None" = None
    data_parallel: str = ""
    slowest_call: float = 1.0
    shape: str = ""
    title: str = ""
    cpu_title: str = ""
    extra: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        _check_name("a Case", self.name)
        if error := self._first_error():
            raise ValueError(f"Case {self.name!r}: {error}")
        if not all(isinstance(x, jax.ShapeDtypeStruct) for x in jax.tree.leaves(self.inputs)):
            object.__setattr__(self, "make_inputs", self.make_inputs or Given(tuple(self.inputs)))
            object.__setattr__(self, "inputs", jax.tree.map(_spec, self.inputs))
        object.__setattr__(self, "impls", [_with_tunable(i, self.name) for i in self.impls])
        if not self.shape:
            shapes = ("x".join(map(str, x.shape)) or "1" for x in jax.tree.leaves(self.inputs))
            object.__setattr__(self, "shape", "+".join(dict.fromkeys(shapes)))

    def _first_error(self) -> str | None:
        if not isinstance(self.inputs, list | tuple) or not all(
            isinstance(x, _INPUTS) for x in jax.tree.leaves(self.inputs)
        ):
            return "inputs must be a list of arrays or jax.ShapeDtypeStruct"
        if not self.impls or not all(isinstance(impl, Impl) for impl in self.impls):
            return "impls must be a list of at least one Impl"
        names = [impl.name for impl in self.impls]
        if len(set(names)) < len(names):
            return f"two Impls have the same name: {names}"
        if not (self.reference or self.expected) and BASELINE not in names:
            return f"it needs a reference, or an Impl named {BASELINE!r}"
        if self.clock not in ("device", "wall", "wall_sync"):
            return f"clock must be 'device', 'wall' or 'wall_sync', not {self.clock!r}"
        needed = [impl.name for impl in self.impls if impl.kind == "pallas"]
        if self.stand_in and set(needed) - {impl.name for impl in self.stand_in.impls}:
            return f"its stand_in must have the same Pallas Impls: {needed}"
        small, on_cpu = self.stand_in, self.on_cpu
        if small and on_cpu and small is not on_cpu and small.shape == on_cpu.shape:
            return f"its stand_in and on_cpu need different shapes, not both {on_cpu.shape}"
        return None


def _spec(x: Any) -> jax.ShapeDtypeStruct:
    if isinstance(x, jax.ShapeDtypeStruct):
        return x
    aval = jax.typeof(x)
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype, weak_type=aval.weak_type)


def _with_tunable(impl: Impl, case_name: str) -> Impl:
    """Gives an `Impl` that lists `configs` the `Tunable` that the tuner and its cache need."""
    if impl.tunable or not impl.configs:
        return impl
    fn = impl.fn
    while isinstance(fn, functools.partial):
        fn = fn.func
    try:  # The function's helpers decide its speed too, so hash its whole file if it has one.
        source = "".join(inspect.findsource(inspect.unwrap(fn))[0])
    except (OSError, TypeError):
        source = ""
    kernel = f"{getattr(fn, '__name__', 'kernel')}/{impl.name}"
    digest = hashlib.sha256(source.encode()).hexdigest()[:16]
    tunable = Tunable(
        kernel, case_name, lambda *_: digest, type(impl.configs[0]), lambda _: impl.configs
    )
    label = functools.partial(_what_varies, impl.configs)
    return dataclasses.replace(impl, tunable=dataclasses.replace(tunable, label=label))


def _what_varies(listed: Sequence[Config], config: Config) -> str:
    """Labels a config with only those fields in which the listed configs differ."""
    others = [fields_of(other) for other in listed]
    own = fields_of(config).items()
    return " ".join(f"{k}={x}" for k, x in own if any(other.get(k) != x for other in others))


def impl_named(case: Case, name: str) -> Impl:
    return next(impl for impl in case.impls if impl.name == name)


def tree_bytes(tree: Any) -> int:
    arrays = (x for x in jax.tree.leaves(tree) if hasattr(x, "shape"))
    return sum(math.prod(x.shape) * x.dtype.itemsize for x in arrays)


def inputs_hash(case: Case) -> str:
    """Hashes the inputs' shapes and types, so that a gate can tell when a case has changed."""
    types = [(tuple(map(int, x.shape)), str(x.dtype)) for x in jax.tree.leaves(case.inputs)]
    return hashlib.sha256(repr(types).encode()).hexdigest()[:8]


def footprint(case: Case) -> int:
    """Returns the least memory that a case needs, in bytes.

    A model may read the same memory many times, so its traffic says nothing about its size.
    """
    return max(0 if case.counts else case.bytes, tree_bytes(case.inputs))


def is_small(case: Case) -> bool:
    """Whether a case is small enough to be checked whole without a card."""
    return case.flops <= SMALL_FLOPS and footprint(case) <= SMALL_BYTES


def named_after(case: Case, small: Case | None) -> Case | None:
    """Returns a case's `stand_in` or `on_cpu` under the name that its rows have: `case@shape`."""
    if not small:
        return None
    says_its_shape = small.name != case.name and str(small.shape) in small.name
    title = small.name if says_its_shape else f"{small.shape}, for {case.name}"
    return dataclasses.replace(small, name=f"{case.name}@{small.shape}", title=small.title or title)


def stand_in_of(case: Case) -> Case | None:
    return named_after(case, case.stand_in)


def sized(case: Case, name: str) -> Case:
    """Returns the case itself, or its smaller form, whichever has this name."""
    sizes = case, stand_in_of(case), named_after(case, case.on_cpu)
    return next(one for one in sizes if one and one.name == name)


def _check_name(what: str, name: object) -> None:
    if not isinstance(name, str) or not name.strip() or not name.isprintable():
        raise ValueError(f"{what} needs a name that is one line of text, not {name!r}")
