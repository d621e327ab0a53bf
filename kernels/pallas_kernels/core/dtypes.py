"""The types that the kernels take."""

import jax
import jax.numpy as jnp

FLOATS = ("bfloat16", "float16", "float32")
BITS = {"bfloat16": 16, "float16": 16, "float32": 32, "int8": 8, "uint16": 16}
BITS |= {"float8_e4m3fn": 8, "float8_e5m2": 8, "int4": 4}
ITEMSIZE = {name: bits // 8 for name, bits in BITS.items() if bits >= 8}


def at_least_float32(x: jax.Array) -> jax.Array:
    """A reference sums as the kernels do, and keeps float64 if it is given that."""
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))
