"""int4 weights, four to a word, with a scale and perhaps a zero point for each group along k."""

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.hardware.arch import Arch
from pallas_kernels.ops.matmul.formats.packed import Converter, Packed
from pallas_kernels.sm90 import compat

# Floats with a unit last place, as bits and as a value. A nibble goes into the mantissa.
BASES = {"bfloat16": (0x4300, 128), "float16": (0x6400, 1024)}


class Int4(Packed):
    """A nibble holds its value plus 8. One subtraction removes that, the base and the zero."""

    family = dtype = "int4"
    per_word = 4
    largest = 7.5  # Halfway, since rounding reaches both -8 and 7 within half a step.
    limits = (-8, 7)
    takes_zeros = True
    default_group_size = 128
    converted_per_cycle = 48

    def encode(self, values: jax.Array) -> jax.Array:
        return (values + 8).astype(jnp.uint8)

    def decode(self, codes: jax.Array) -> jax.Array:
        return codes.astype(jnp.int8) - 8

    def excess(self, dtype: str) -> int:
        return BASES[dtype][1] + 8

    def converter(self, arch: Arch, dtype: str, zero: jax.Array) -> Converter:
        base = (zero + BASES[dtype][0]).astype(jnp.uint16)
        return lambda words, index: lax.bitcast_convert_type(
            (compat.shift_right(arch, words, 4 * index) & 0xF) | base, dtype
        )
