"""ONNX models in JAX, jitted and not, beside ONNX Runtime on each of its providers."""

import contextlib
import functools
import importlib.util
import pathlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from pallas_bench.case import Case, Impl
from pallas_bench.errors import Unavailable, Unsupported
from pallas_bench.measure import device
from pallas_bench.options import Options
from pallas_bench.suites import flag

DEFAULT_MODEL = "Xenova/all-MiniLM-L6-v2"
PACKAGES = ("onnx", "onnxruntime", "jaxonnxruntime")
TOLERANCE = 0.01  # On a GPU, both JAX and ONNX Runtime multiply float32 as tf32.


def cases(options: Options) -> list[Case]:
    if missing := [name for name in PACKAGES if not importlib.util.find_spec(name)]:
        raise Unavailable(f'{missing[0]} is not installed: pip install ".[onnx]"')
    sources = flag(options, "onnx_models") or (DEFAULT_MODEL,)
    short = [pathlib.PurePath(source).name.removesuffix(".onnx") for source in sources]
    return [
        _case(name if name.strip() and short.count(name) == 1 else source, source)
        for name, source in zip(short, sources, strict=True)
    ]


def _case(name: str, source: str) -> Case:
    from pallas_models.onnx import backends, files

    path = files.find(source)
    inputs = files.read_inputs(path)

    def draw(seed: int) -> dict[str, np.ndarray]:
        rng = np.random.default_rng(seed)
        return {one.name: one.draw(rng) for one in inputs}

    def on_host(*given: jax.Array) -> tuple[dict[str, np.ndarray]]:
        return ({one.name: np.array(x, one.dtype) for one, x in zip(inputs, given, strict=True)},)

    @functools.cache
    def session(provider: str, optimize: bool = True) -> Callable[..., Any]:
        # The worker is already confined to its cores, and XLA has a thread for each.
        return backends.in_onnx_runtime(files.load(path), provider, device.cores(), optimize)

    @functools.cache
    def in_jax() -> Callable[..., Any]:
        # Rows are checked on other inputs, so a value that the conversion froze is noticed.
        return backends.in_jax(files.load(path), draw(0))

    @contextlib.contextmanager
    def as_unsupported() -> Iterator[None]:
        """Makes a back end's failure cost only its own row."""
        try:
            yield
        except backends.CannotRun as error:
            raise Unsupported(str(error)) from None

    @as_unsupported()
    def convert(*given: jax.Array) -> tuple[jax.Array, ...]:
        in_jax()
        return given

    @as_unsupported()
    def expected(_: object, *given: jax.Array) -> list[np.ndarray]:
        """Runs without graph optimisations, so that ONNX Runtime's own CPU row can fail too."""
        return session(backends.CPU, optimize=False)(*on_host(*given))

    def provider_row(provider: str) -> Impl:
        @as_unsupported()
        def prepare(*given: jax.Array) -> tuple[Any, ...]:
            session(provider)(*on_host(*given))
            return on_host(*given)

        return Impl(
            f"onnxruntime_{provider.removesuffix('ExecutionProvider').lower()}",
            lambda feed: session(provider)(feed),
            kind="host",
            prepare=prepare,
            note=None if provider == backends.CPU else "includes copies from and to the host",
        )

    def run(*given: jax.Array) -> Any:
        return in_jax()(*given)

    return Case(
        "".join(c if c.isprintable() else "?" for c in name),
        [jax.ShapeDtypeStruct(x.shape, jax.dtypes.canonicalize_dtype(x.dtype)) for x in inputs],
        [
            Impl("xla", run, prepare=convert),
            Impl("unjitted", run, kind="host", prepare=convert),
            *map(provider_row, backends.providers()),
        ],
        make_inputs=lambda seed: list(draw(seed).values()),
        expected=expected,
        tolerance=TOLERANCE,
        clock="wall_sync",
        extra={"model": source},
    )
