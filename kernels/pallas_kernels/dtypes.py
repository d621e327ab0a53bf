"""The types that the kernels take, and the matmul precisions that they can meet."""

from contextlib import AbstractContextManager

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from pallas_kernels import hardware

FLOATS = ("bfloat16", "float16", "float32")
BITS = {"bfloat16": 16, "float16": 16, "float32": 32, "int8": 8, "uint16": 16}
BITS |= {"float8_e4m3fn": 8, "float8_e5m2": 8, "int4": 4}
ITEMSIZE = {name: bits // 8 for name, bits in BITS.items() if bits >= 8}


def at_least_float32(x: jax.Array) -> jax.Array:
    """Widens an array, so that a reference sums in float32 as the kernels do. float64 is kept."""
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))


# The values of `jax.default_matmul_precision` that one pass in tf32 satisfies. On a GPU, XLA too
# takes "high" to mean tf32. Any value that is not listed here is taken to ask for more.
_MET_BY_TF32 = {
    None,
    *("default", "bfloat16", "high", "tensorfloat32", "TF32_TF32_F32"),
    *("BF16_BF16_BF16", "BF16_BF16_F32", "F16_F16_F16", "F16_F16_F32"),
    *("ANY_F8_ANY_F8_F32", "ANY_F8_ANY_F8_F32_FAST_ACCUM"),
    *("ANY_F8_ANY_F8_ANY", "ANY_F8_ANY_F8_ANY_FAST_ACCUM"),
}


def check_precision(op: str, *dtypes: DTypeLike) -> None:
    """Refuses a `jax.default_matmul_precision` that the tensor cores cannot meet for these types.

    Products of types narrower than float32 are exact, and are summed in float32. Under
    `target("xla")`, XLA honours the setting itself.

    Call this from an op's public function, and not from its gradient rules. As in JAX, the setting
    that counts is the one in force at the call, while a rule may be traced under any other.
    """
    asked = jax.default_matmul_precision.value
    if asked in _MET_BY_TF32 or hardware.on_xla():
        return
    if asked == "F64_F64_F64":
        cause = "sums in float32"
    elif any(jnp.dtype(dtype) == jnp.float32 for dtype in dtypes):
        cause = "multiplies float32 as tf32"
    else:
        return
    raise ValueError(
        f"{op} {cause}, so it cannot give the matmul precision {asked!r}; call it under "
        'jax.default_matmul_precision("default"), or under pallas_kernels.target("xla")'
    )


def using_precision(precision: lax.PrecisionLike) -> AbstractContextManager[object]:
    """Makes a `precision=` argument JAX's default inside a context, unless it is None."""
    if precision is None:
        return jax.default_matmul_precision(jax.default_matmul_precision.value)
    if isinstance(precision, lax.DotAlgorithmPreset):
        is_default = precision is lax.DotAlgorithmPreset.DEFAULT
        return jax.default_matmul_precision("default" if is_default else precision.name)
    each = precision if isinstance(precision, list | tuple) else [precision]
    try:
        highest = max(map(lax.Precision, each), key=lambda one: one.value)
    except ValueError:
        raise ValueError(f"precision must be a lax.Precision, not {precision!r}") from None
    return jax.default_matmul_precision(highest.name.lower())
