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
    """One way to compute a `Case`. It becomes a row of the results.

    Attributes:
      name: The row's name. The `Impl` named "xla" is the baseline.
      fn: The function to check and time. It takes the case's inputs.
      kind: "xla" and "pallas" functions are jitted, and a "host" function is called as it is.
        Without a GPU, a "pallas" function is emulated. The default is "pallas" if the name starts
        with that word, and otherwise "xla".
      prepare: `prepare(*inputs)` returns the tuple of arguments for `fn`. It is not timed.
      finish: `finish(output, *inputs)` returns the value to check. It is not timed.
      carry: The number of leading arguments that are donated state. `fn` must return a tuple that
        starts with their next values.
      configs: Instances of one dataclass for `--mode=tune` to try, with the default first. `fn`
        receives one as `config=`.
      tunable: The built-in kernels use this in place of `configs`. Its type is private.
      config: Fixed values for some fields of the config.
      platform: The only platform to time it on: "cpu", "gpu", or "cuda" for NVIDIA's GPUs alone.
      interpret: Set it to False to skip the check on machines with no GPU, so that the run passes
        with the kernel unchecked. `--mode=verify` still checks the full size. A string instead
        says why JAX's interpreter cannot run the kernel, and leaves the emulator's check on.
      missing: A message that says what must be installed first. If it is set, the row is skipped.
      note: A footnote for the tables that show this row.
      tolerance: Replaces the case's `tolerance` for this row.
      bytes: Replaces the case's `bytes` for this row.
      describe: `describe(output, *inputs)` returns a dict of up to 16 MiB for the row's `extra`.
        Two keys go to TensorBoard instead. "image" is a uint8 array of shape (height, width, 3),
        and "curves" is a dict of lists with a value for each step.
      parts: Further functions to time, by name. They take the same arguments as `fn`, and each
        time is stored as `extra["<name>_ms"]`.
      compiler_options: XLA's flags for this row, as `jax.jit` takes them. The row must be of kind
        "xla", and cannot be the baseline or have `parts`.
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
    """A computation at one size, with the implementations to check and time.

    Attributes:
      name: The name that results and `--benchmark_filter` use.
      inputs: For each argument, an array, a `jax.ShapeDtypeStruct` or a pytree of those. A
        `ShapeDtypeStruct` of floats, int8 or int4 is filled with normally distributed values. Other
        types need `make_inputs`.
      impls: The `Impl`s to compare.
      reference: A JAX function that gives the right answer. It runs in float64, or in float32 if
        the case is large. The default is the baseline's function.
      expected: Replaces `reference` if JAX cannot trace the answer, or if the answer depends on
        the result. `expected(result, *inputs)` returns the right answer, and is not jitted.
      flops: The useful operations in one call. By default, the baseline's matmuls and convolutions
        are counted.
      counts: What one call processes. For example, `{"tokens": 10}` adds `tokens_per_s` to each
        row's `extra`. The key "steps" adds `step_ms` instead.
      once: Set it for a long job. The function is called once, and that call is checked and timed.
      bytes: The least memory traffic that one call needs. It gives the rate in GB/s.
      tolerance: The largest error allowed, relative to the reference's root mean square. A tuple
        gives one tolerance for each part of the output. The default depends on `precision` and on
        the baseline's output types.
      scale: A lower bound on that root mean square, for outputs that may be tiny by chance.
      make_inputs: `make_inputs(seed)` returns the inputs, if normal values are unsuitable.
      precision: The type that the tensor cores multiply in. It sets the peak rate, and can widen
        the default tolerance.
      clock: "device" measures kernel time, if the device reports it. "wall" waits once after many
        calls, and "wall_sync" waits after each call.
      stand_in: A smaller case for the emulator to check, under the full size's configs. It must
        have the same Pallas `Impl`s. A case of up to 2²⁸ FLOPs and 4 MiB needs none.
      on_cpu: A smaller case that a CPU times in place of this one. It may be the stand-in.
      data_parallel: The name of a case for one device. This case must do that work on every visible
        device at once, and runs only if there are several. Give `flops` and `counts` for one
        device.
      slowest_call: Without a GPU, a row is skipped if one call is estimated to take more than
        this many seconds.
      shape: The size as tables show it. The default lists the inputs' shapes.
      title: A short name for charts.
      cpu_title: Replaces `title` beside a CPU's times. Set it if `title` names a kernel's config.
      extra: Values to copy into each row's `extra`.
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
