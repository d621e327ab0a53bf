"""Rows for tokamax's Mosaic GPU kernels, at its default configs. It is imported only to run."""

import functools
import importlib.util
from collections.abc import Callable
from typing import Any

import jax

from pallas_bench import compat
from pallas_bench.case import TOKAMAX, Impl, Peer
from pallas_bench.errors import Unsupported
from pallas_kernels import hardware


@functools.cache
def installed() -> bool:
    return importlib.util.find_spec("tokamax") is not None


def impl(fn: Callable[..., Any]) -> Impl:
    def call(*args: Any) -> Any:
        try:
            with compat.core_count(hardware.current_card().sms):
                return fn(*args)
        except NotImplementedError as error:
            raise Unsupported(f"tokamax does not take this: {error}") from None

    note = "tokamax's Mosaic GPU kernel, at the config that it chooses"
    return Peer(TOKAMAX, call, kind="pallas", interpret=False, note=note)


def attention(q: jax.Array, k: jax.Array, v: jax.Array, **options: Any) -> jax.Array:
    import tokamax

    return tokamax.dot_product_attention(q, k, v, implementation="mosaic", **options)


def gated_linear_unit(x: jax.Array, weights: jax.Array) -> jax.Array:
    """Computes SwiGLU, with weights of shape (k, 2, n)."""
    import tokamax

    return tokamax.gated_linear_unit(x, weights, activation=jax.nn.silu, implementation="mosaic")


def norm(x: jax.Array, scale: jax.Array, bias: jax.Array | None = None) -> jax.Array:
    """Computes a layer norm, or an RMS norm if there is no bias."""
    import tokamax

    centred = bias is not None
    return tokamax.layer_norm(x, scale, bias, subtract_mean=centred, implementation="mosaic")
