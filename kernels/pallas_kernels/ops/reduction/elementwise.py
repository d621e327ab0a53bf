"""One kernel for any elementwise function."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from pallas_kernels.core import varying_alike
from pallas_kernels.core.transforms import lenient_promotion
from pallas_kernels.ops.reduction import arguments, primitives
from pallas_kernels.ops.reduction.arguments import Call
from pallas_kernels.ops.reduction.config import RowConfig
from pallas_kernels.ops.reduction.geometry import THREADS
from pallas_kernels.ops.reduction.operation import Inputs, RowOp


@functools.lru_cache(maxsize=256)
def operation(fn: Callable[..., jax.Array]) -> RowOp:
    return RowOp(
        name="elementwise",
        emit=lambda values: (primitives.lowerable(fn, *values.matrices),),
        writes_matrix=True,
        values_per_thread=16,
        approximate=False,
    )


def elementwise(
    fn: Callable[..., jax.Array],
    *arrays: jax.typing.ArrayLike,
    in_place: bool = False,
    config: RowConfig | None = None,
) -> jax.Array:
    """`fn(*arrays)` in one pass, computed in float32 and returned in the first array's type.

    Args:
      fn: Elementwise JAX operations, such as `jax.nn`'s activations. It may close over numbers.
      arrays: Of one shape.
      in_place: Write over the first array's buffer. To save the copy that would otherwise keep
        the original intact, donate that array to the enclosing `jit`.
    """
    xs = [arguments.floats("elementwise", "each array", x) for x in arrays]
    if not callable(fn) or not xs:
        raise TypeError("elementwise takes a function and then at least one array")
    if len(shapes := {x.shape for x in xs}) > 1:
        raise ValueError(f"elementwise does not broadcast, and got shapes {sorted(shapes)}")
    primitives.check(fn, len(xs))
    if not xs[0].size:
        return xs[0]
    if (call := arguments.call(config)).on_xla:
        return _in_float32(fn, *xs)
    return _elementwise(fn, call, in_place, *varying_alike(xs))


def _in_float32(fn: Callable[..., jax.Array], *xs: jax.Array) -> jax.Array:
    out = jnp.asarray(fn(*(x.astype(jnp.float32) for x in xs)), xs[0].dtype)
    return out if out.shape == xs[0].shape else jnp.full_like(xs[0], out)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1, 2))
def _elementwise(fn: Any, call: Call, in_place: bool, *xs: jax.Array) -> jax.Array:
    @jax.custom_batching.custom_vmap
    def run(*xs: jax.Array) -> jax.Array:
        size = xs[0].size
        rows = [jnp.pad(x.reshape(1, -1), [(0, 0), (0, max(0, THREADS - size))]) for x in xs]
        (out,) = call(operation(fn), Inputs(rows), in_place=in_place).matrices
        return out[0, :size].reshape(xs[0].shape)

    @run.def_vmap
    def _(size: int, mapped: Any, *xs: jax.Array) -> tuple[jax.Array, bool]:
        pairs = zip(xs, mapped, strict=True)
        return run(*(x if m else jnp.broadcast_to(x, (size, *x.shape)) for x, m in pairs)), True

    return run(*xs)


@_elementwise.defjvp
@lenient_promotion()
def _(fn: Any, call: Call, in_place: bool, primals: Any, tangents: Any) -> Any:
    _, tangent = jax.jvp(functools.partial(_in_float32, fn), primals, tangents)
    return _elementwise(fn, call, in_place, *primals), tangent
