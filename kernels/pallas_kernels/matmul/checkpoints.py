"""`from_gptq` and `from_awq` read one layer's tensors as those checkpoints store them.

Both formats stand for `(values - zeros) * scales`, with (groups, n) scales, and pack unsigned
values into int32 words from the low bits up. With 4 bits:

| Format | `qweight` | `qzeros` | A word of `qweight` holds | A word of `qzeros` holds |
|---|---|---|---|---|
| GPTQ | (k / 8, n) | (groups, n / 8) | Rows 0 to 7 | Columns 0 to 7 |
| AWQ | (k, n / 8) | (groups, n / 8) | Columns 0, 2, 4, 6, 1, 3, 5, 7 | The same columns |

The values of `qzeros` and `g_idx` decide which kernel is needed. So unless they are traced, they
are read with NumPy, which also works inside a trace.
"""

import dataclasses
import functools
import math
import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from pallas_kernels import _jax
from pallas_kernels.matmul.formats import QuantizedWeights
from pallas_kernels.matmul.quantize import LEAST_GROUP, infer_group_size, quantize

type Tensor = jax.Array | np.ndarray

WORD_BITS = 32
AWQ_SHIFTS = (0, 16, 4, 20, 8, 24, 12, 28)  # The bit at which each of a word's columns starts.


def from_gptq(
    qweight: ArrayLike,
    scales: ArrayLike,
    qzeros: ArrayLike,
    g_idx: ArrayLike | None = None,
    *,
    checkpoint_format: str = "gptq",
    group_size: int | None = None,
) -> QuantizedWeights:
    """Reads the tensors of a GPTQ layer, as the checkpoint stores them.

    It takes 4-bit weights, and 8-bit weights if they are symmetric. Leading axes are for stacked
    layers or experts. If the tensors are traced, invalid values give NaN products and no error.

    Args:
      qweight: (..., k * bits / 32, n) in int32.
      scales: (..., groups, n) floats.
      qzeros: (..., groups, n * bits / 32) in int32.
      g_idx: (..., k) or (k,), the group of each row. An act-order checkpoint needs it.
      checkpoint_format: "gptq" or "gptq_v2", as in the checkpoint's config.
      group_size: As in the checkpoint's config, where -1 is a whole column. It is needed only if
        the last group may be partial, and `g_idx` is missing or traced.

    Returns:
      The (..., k, n) weights.
    """
    if checkpoint_format not in ("gptq", "gptq_v2"):
        raise ValueError(
            f'from_gptq reads the checkpoint_format "gptq" or "gptq_v2", not {checkpoint_format!r}'
        )
    qweight, scales, qzeros = _checked_tensors("from_gptq", qweight, scales, qzeros)
    *batch, groups, n = scales.shape
    bits = WORD_BITS * qzeros.shape[-1] // n
    k = qweight.shape[-2] * WORD_BITS // bits
    with _jax.lenient_promotion():
        if g_idx is not None:
            g_idx = _checked_g_idx(g_idx, (*batch, k))
        size = _gptq_group_size(group_size, g_idx, k, groups, n)
        order, valid = (None, True) if g_idx is None else _row_order(g_idx, size, (*batch, k))
        zeros = _gptq_zeros(qzeros, bits, checkpoint_format)
        if bits == 8:
            valid &= _check_symmetric(zeros)
        weights = _packed(
            _gptq_values(qweight, order, bits),
            jnp.where(valid, scales, jnp.nan),
            zeros if bits == 4 else None,
            size,
            f"int{bits}",
        )
    return dataclasses.replace(weights, _row_order=order)


def from_awq(qweight: ArrayLike, scales: ArrayLike, qzeros: ArrayLike) -> QuantizedWeights:
    """Reads the tensors of an AWQ layer, as the checkpoint stores them.

    It takes 4-bit weights in the layout that the checkpoint's config calls version "gemm". Leading
    axes are for stacked layers or experts.

    Args:
      qweight: (..., k, n / 8) in int32.
      scales: (..., groups, n) floats.
      qzeros: (..., groups, n / 8) in int32.

    Returns:
      The (..., k, n) weights.
    """
    qweight, scales, qzeros = _checked_tensors("from_awq", qweight, scales, qzeros)
    k, groups = qweight.shape[-2], scales.shape[-2]
    if k % groups:
        raise ValueError(f"from_awq: {groups} rows of scales do not divide k={k} into equal groups")
    with _jax.lenient_promotion():
        zeros = _signed(_fields(qzeros, AWQ_SHIFTS, 4), 4)
        return _packed(_awq_values(qweight), scales, zeros, k // groups, "int4")


def _packed(
    values: jax.Array, scales: Tensor, zeros: Tensor | None, group_size: int, dtype: str
) -> QuantizedWeights:
    """Packs signed values. Zero points that are all 0 are dropped, so no kernel loads them."""
    if isinstance(zeros, np.ndarray) and not zeros.any():
        zeros = None
    if scales.shape[-2] > 1 and group_size % LEAST_GROUP:
        raise ValueError(
            f"these tensors have groups of {group_size}, but the kernels need a multiple of "
            f"{LEAST_GROUP}"
        )
    size = group_size if scales.shape[-2] > 1 else None
    return quantize(values, scales, dtype=dtype, group_size=size, zeros=zeros)


# Unpacking words.


def _fields(words: Tensor, shifts: tuple[int, ...], bits: int) -> Tensor:
    """Replaces each word along the last axis with the fields that start at these bits."""
    fields = (words[..., None] >> np.array(shifts, words.dtype)) & (2**bits - 1)
    return fields.reshape(*words.shape[:-1], words.shape[-1] * len(shifts)).astype(np.int16)


def _signed(fields: Tensor, bits: int) -> Tensor:
    """Centres unsigned fields on 0. Values and zero points move alike, so no weight changes."""
    return (fields - 2 ** (bits - 1)).astype(np.int8)


def _in_order(bits: int) -> tuple[int, ...]:
    return tuple(range(0, WORD_BITS, bits))


@jax.jit
def _awq_values(qweight: jax.Array) -> Tensor:
    return _signed(_fields(qweight, AWQ_SHIFTS, 4), 4)


@functools.partial(jax.jit, static_argnames="bits")
def _gptq_values(qweight: jax.Array, order: jax.Array | None, bits: int) -> Tensor:
    values = _signed(_fields(qweight.mT, _in_order(bits), bits), bits).mT
    return values if order is None else jnp.take_along_axis(values, order[..., None], axis=-2)


# GPTQ's zero points and groups.


def _gptq_zeros(qzeros: Tensor, bits: int, checkpoint_format: str) -> Tensor:
    """Returns the signed (..., groups, n) zero points."""
    stored = _fields(qzeros, _in_order(bits), bits)
    if isinstance(stored, np.ndarray):
        _warn_of_doubtful_zeros(stored, bits, checkpoint_format)
    # Taking 1 off a zero point of 0 wraps around, so adding it back must wrap too.
    return _signed((stored + 1) % 2**bits if checkpoint_format == "gptq" else stored, bits)


def _warn_of_doubtful_zeros(stored: np.ndarray, bits: int, checkpoint_format: str) -> None:
    middle = 2 ** (bits - 1)
    other, symmetric = ("gptq_v2", middle) if checkpoint_format == "gptq" else ("gptq", middle - 1)
    # What a writer does to a wrapped field can reach only the fields above it in the same word.
    below_another = stored.reshape(-1, WORD_BITS // bits)[:, :-1]
    if stored.size and (stored == symmetric).all():
        warnings.warn(
            f"from_gptq: every zero point is stored as {symmetric}, as symmetric weights have it "
            f'with checkpoint_format="{other}". As "{checkpoint_format}", each is off by one step',
            stacklevel=4,
        )
    elif checkpoint_format == "gptq" and bits == 4 and (below_another == 15).any():
        warnings.warn(
            "from_gptq: some zero points are stored as 15, which is read as 0. Some writers also "
            "change the zero points after it in its word; see 'Zero points' in docs/quantized.md",
            stacklevel=4,
        )


def _check_symmetric(zeros: Tensor) -> Any:
    """Raises unless 8-bit zero points are all 0. For traced ones, returns whether they are."""
    if isinstance(zeros, np.ndarray) and zeros.any():
        raise ValueError(
            "from_gptq takes 8 bits only if they are symmetric (sym=true), but these zero points "
            "are not all 128"
        )
    return ~zeros.any()


def _checked_g_idx(given: ArrayLike, shape: tuple[int, ...]) -> Tensor:
    g_idx = _on_the_host(given)
    if not jnp.issubdtype(g_idx.dtype, jnp.integer):
        raise TypeError(f"from_gptq: g_idx must be integers, not {g_idx.dtype}")
    if g_idx.shape not in (shape, shape[-1:]):
        raise ValueError(
            f"from_gptq: g_idx must have shape {shape}, with a group for each row, "
            f"not {g_idx.shape}"
        )
    return g_idx


def _gptq_group_size(given: int | None, g_idx: Tensor | None, k: int, groups: int, n: int) -> int:
    if given is not None:
        size = k if given == -1 else given
        if type(size) is not int or size <= 0 or math.ceil(k / size) != groups:
            raise ValueError(
                f"from_gptq: group_size={given!r} does not fit {groups} rows of scales over k={k}"
            )
        return size
    if isinstance(g_idx, np.ndarray) and g_idx.size:
        size = int((g_idx.reshape(-1, k)[0] == 0).sum())
        if size and size % LEAST_GROUP == 0 and math.ceil(k / size) == groups:
            return size
    if groups * LEAST_GROUP > k and k % groups == 0:  # Such small groups are refused later.
        return k // groups
    return infer_group_size((groups, n), (k, n), None) or k


def _row_order(g_idx: Tensor, size: int, shape: tuple[int, ...]) -> tuple[jax.Array | None, Any]:
    """Returns the rows sorted by group, or None if they are so, and whether the groups are whole.

    If `g_idx` is not traced, groups that are not whole are refused.
    """
    in_order = np.arange(shape[-1], dtype=np.int32) // size
    library: Any = np if isinstance(g_idx, np.ndarray) else jnp
    valid = (library.sort(g_idx, axis=-1) == in_order).all()
    if isinstance(g_idx, np.ndarray):
        if not valid:
            raise ValueError(
                f"from_gptq: g_idx must put {size} rows in each group from 0 to {in_order[-1]}, "
                "and only the last group may have fewer"
            )
        if (g_idx == in_order).all():
            return None, valid
    order = library.argsort(g_idx, axis=-1, stable=True).astype(np.int32)
    return jnp.broadcast_to(order, shape), valid


# Telling the layouts apart.


def _gathered(x: Any) -> Tensor:
    """Packing interleaves an array's axes, which JAX refuses if its type says that it is split."""
    if not isinstance(x, jax.Array):
        return np.asarray(x)
    mesh = jax.typeof(x).sharding.mesh
    return jax.reshard(x, jax.NamedSharding(mesh, jax.P())) if mesh.explicit_axes else x


def _on_the_host(x: Any) -> Tensor:
    return _gathered(x) if isinstance(x, jax.core.Tracer) else np.asarray(x)


def _checked_tensors(
    function: str, qweight: Any, scales: Any, qzeros: Any
) -> tuple[Tensor, Tensor, Tensor]:
    """Raises unless the tensors have the layout that `function` reads."""
    if qzeros is None:
        raise ValueError(
            f"{function} needs qzeros. Marlin's layout has none, and is not supported. For "
            "symmetric values that are unpacked, use quantize"
        )
    qweight, scales, qzeros = _gathered(qweight), _gathered(scales), _on_the_host(qzeros)
    if qweight.dtype == np.int16 and jnp.issubdtype(qzeros.dtype, jnp.floating):
        raise ValueError(f"{function}: this is AWQ's GEMVFast layout, which is not supported")
    if not jnp.issubdtype(scales.dtype, jnp.floating):
        raise TypeError(
            f"{function}: scales must be floats, not {scales.dtype}; the order of the arguments is "
            "qweight, scales, qzeros"
        )
    for name, x in (("qweight", qweight), ("qzeros", qzeros)):
        if x.dtype not in (np.int32, np.uint32):
            raise TypeError(f"{function}: {name} must be packed in int32 words, not {x.dtype}")
    if reason := _wrong_layout(function, qweight.shape, scales.shape, qzeros.shape):
        raise ValueError(
            f"{function}: qweight {qweight.shape}, scales {scales.shape} and qzeros {qzeros.shape} "
            f"{reason}"
        )
    return qweight, scales, qzeros


def _wrong_layout(
    function: str, qweight: tuple[int, ...], scales: tuple[int, ...], qzeros: tuple[int, ...]
) -> str | None:
    """Says what tensors of these shapes are, unless they are what `function` reads."""
    if len(qweight) < 2 or not len(qweight) == len(scales) == len(qzeros):
        return "must all be matrices, or stacks of them"
    if not qweight[:-2] == scales[:-2] == qzeros[:-2]:
        return "must have the same leading axes"
    if 0 in (*qweight[-2:], *scales[-2:], *qzeros[-2:]):
        return "must not be empty matrices"
    (rows, width), (groups, n) = qweight[-2:], scales[-2:]
    if rows == groups:
        return "have a row for each output, as in AWQ's GEMV layout, which is not supported"
    if width == 2 * n:
        return "have Marlin's layout, which is not supported"
    bits, remainder = divmod(WORD_BITS * qzeros[-1], n)
    if qzeros[-2] == groups and not remainder:
        if width == n and bits < WORD_BITS:
            if function != "from_gptq":
                return "have GPTQ's layout; use from_gptq"
            return None if bits in (4, 8) else f"have {bits} bits; only 4 and 8 are supported"
        if width == qzeros[-1]:
            if function != "from_awq":
                return "have AWQ's layout; use from_awq"
            return None if bits == 4 else f"have {bits} bits; only 4 are supported"
    packed = "(k / 8, n)" if function == "from_gptq" else "(k, n / 8)"
    return f"do not fit; with 4 bits they must be {packed}, (groups, n) and (groups, n / 8)"
