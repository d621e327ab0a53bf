"""Arrays as the bytes that a card holds. NumPy gives a 4-bit value a byte, and a card does not."""

import math

import jax
import numpy as np


def describe(spec: jax.ShapeDtypeStruct | np.ndarray) -> str:
    return f"{spec.dtype.name}[{','.join(map(str, spec.shape))}]"


def size(spec: jax.ShapeDtypeStruct) -> int:
    return math.ceil(math.prod(spec.shape) * _bits(spec.dtype) / 8)


def pack(array: np.ndarray) -> np.ndarray:
    data = np.ravel(array).view(np.uint8)
    if (bits := _bits(array.dtype)) >= 8:
        return data
    fields = np.unpackbits(data[:, None], axis=1, count=bits, bitorder="little")
    return np.packbits(fields, bitorder="little")


def unpack(data: np.ndarray, spec: jax.ShapeDtypeStruct) -> np.ndarray:
    if (bits := _bits(spec.dtype)) < 8:
        fields = np.unpackbits(data, count=math.prod(spec.shape) * bits, bitorder="little")
        data = np.packbits(fields.reshape(-1, bits), axis=1, bitorder="little")
    return data.view(spec.dtype).reshape(spec.shape)


def _bits(dtype: np.dtype) -> int:
    return 8 if dtype == np.bool_ else jax.dtypes.itemsize_bits(dtype)
