"""FP8 (e4m3) weights for 16-bit activations, converted exactly in registers."""

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.hardware.arch import Arch
from pallas_kernels.ops.matmul.formats.packed import Converter, Packed
from pallas_kernels.sm90 import compat

EXPONENT_BITS, EXPONENT_BIAS = 4, 7


class Fp8(Packed):
    """Hopper converts e4m3 to float16 only, and slowly. So its fields are moved to their places in
    the wider float, and one multiplication corrects the exponent's bias.

    That reads NaN as 480, so `quantize` gives NaN to the scale of such a value.
    """

    family = "fp8"
    dtype = "float8_e4m3fn"
    largest = 448
    limits = (-448, 448)

    def rounded(self, x: jax.Array) -> jax.Array:
        return jnp.clip(x, *self.limits).astype(self.dtype)

    def encode(self, values: jax.Array) -> jax.Array:
        return lax.bitcast_convert_type(values, jnp.uint8)

    def decode(self, codes: jax.Array) -> jax.Array:
        return lax.bitcast_convert_type(codes, self.dtype)

    def converter(self, arch: Arch, dtype: str, zero: jax.Array) -> Converter:
        wide = jnp.finfo(dtype)
        gap, rebias = wide.nexp - EXPONENT_BITS, 2.0 ** (wide.maxexp - 1 - EXPONENT_BIAS)

        def convert(words: jax.Array, index: int) -> jax.Array:
            if not arch.inline_ptx:  # The interpreter's CPU would flush the subnormals below.
                return self.decode((words >> 8 * index).astype(jnp.uint8)).astype(dtype)
            up = 0 if index else 8
            sign = compat.shift_right(arch, words, -up) & 0x8000
            rest = compat.shift_right(arch, words, gap - up) & (0x7F00 >> gap)
            return lax.bitcast_convert_type(sign | rest, dtype) * rebias

        return convert
