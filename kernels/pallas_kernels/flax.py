"""Our matmul and attention with the signatures that Flax's layers call. Flax is not imported."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from pallas_kernels.attention.api import attention
from pallas_kernels.dtypes import using_precision
from pallas_kernels.matmul.api import matmul
from pallas_kernels.matmul.formats import QuantizedWeights
from pallas_kernels.op import on_one_device, public
from pallas_kernels.sharding import Rule, numbered

type Pair = tuple[Sequence[int], Sequence[int]]


def dot_general(
    lhs: ArrayLike,
    rhs: ArrayLike | QuantizedWeights,
    dimension_numbers: tuple[Pair, Pair],
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    *,
    out_sharding: jax.NamedSharding | jax.P | None = None,
) -> jax.Array:
    """Computes `lax.dot_general` with `matmul`'s kernel, for a Flax layer's `dot_general=`.

    The arguments and the result are as in `lax.dot_general`, and the types are as in `matmul`.
    `rhs` may be (..., k, n) quantised weights, if only k is contracted and n is not a batch axis. A
    layer that holds such weights also needs `promote_dtype`.
    """
    lhs, rhs = jnp.asarray(lhs), rhs if isinstance(rhs, QuantizedWeights) else jnp.asarray(rhs)
    numbers = tuple(tuple(tuple(map(int, axes)) for axes in pair) for pair in dimension_numbers)
    with using_precision(precision):
        out = _contract(lhs, rhs, numbers, preferred_element_type)
    return out if out_sharding is None else jax.reshard(out, out_sharding)


def promote_dtype(*args: Any, dtype: DTypeLike | None = None, inexact: bool = True) -> list[Any]:
    """Casts a Flax layer's arrays as Flax does, but leaves quantised weights as they are.

    Pass it as the layer's `promote_dtype=`.

    Args:
      args: Arrays, quantised weights or None. NNX passes them as one tuple, and Linen one by one.
      dtype: The layer's type. The default is the type that the arrays promote to. With quantised
        weights it is the first array's type, so that a float32 bias does not widen the activations.
      inexact: Whether the type must be a float.

    Returns:
      The arguments as a list, with each array cast.
    """
    given = args[0] if len(args) == 1 and isinstance(args[0], tuple | list) else args
    kept = [x is None or isinstance(x, QuantizedWeights) for x in given]
    arrays = [jnp.asarray(x) for x, is_kept in zip(given, kept, strict=True) if not is_kept]
    if dtype is None and arrays:
        quantized = any(isinstance(x, QuantizedWeights) for x in given)
        dtype = arrays[0].dtype if quantized else jnp.result_type(*arrays)
        if inexact and not jnp.issubdtype(dtype, jnp.inexact):
            dtype = jnp.promote_types(dtype, jnp.float32)
    if inexact and dtype is not None and not jnp.issubdtype(dtype, jnp.inexact):
        raise ValueError(f"the layer's dtype must be a float, not {jnp.dtype(dtype)}")
    return [x if is_kept else jnp.asarray(x, dtype) for x, is_kept in zip(given, kept, strict=True)]


def _free(ndim: int, *named: Sequence[int]) -> list[int]:
    return [axis for axis in range(ndim) if not any(axis in axes for axes in named)]


def _grouped(x: jax.Array, *groups: Sequence[int]) -> jax.Array:
    """Merges each group of axes into one."""
    sizes = [math.prod(x.shape[axis] for axis in group) for group in groups]
    return x.transpose([axis for group in groups for axis in group]).reshape(sizes)


def _as_matmul(
    lhs: jax.Array, rhs: jax.Array | QuantizedWeights, numbers: Any, out_dtype: Any
) -> jax.Array:
    # JAX judges the shapes, so its errors are ours.
    types: Any = (jax.ShapeDtypeStruct(x.shape, jnp.float32) for x in (lhs, rhs))
    shape = jax.eval_shape(lambda x, y: lax.dot_general(x, y, numbers), *types).shape
    (left_k, right_k), (left_batch, right_batch) = numbers
    rows, columns = _free(lhs.ndim, left_k, left_batch), _free(rhs.ndim, right_k, right_batch)
    left = _grouped(lhs, left_batch, rows, left_k)
    if isinstance(rhs, QuantizedWeights):
        return _by_quantized(left, rhs, right_k, right_batch, out_dtype).reshape(shape)
    k_last = bool(columns and right_k) and columns[-1] < min(right_k)  # Then it needs no copy.
    right = _grouped(rhs, right_batch, *((columns, right_k) if k_last else (right_k, columns)))
    return on_one_device(matmul)(left, right, k_last, out_dtype).reshape(shape)


def _by_quantized(
    left: jax.Array,
    weights: QuantizedWeights,
    contracted: tuple[int, ...],
    batch: tuple[int, ...],
    out_dtype: DTypeLike | None,
) -> jax.Array:
    """Returns (batch, rows, matrices, n), where `matrices` merges the other leading axes."""
    k_axis = weights.ndim - 2
    if contracted != (k_axis,) or k_axis + 1 in batch:
        raise ValueError(
            f"dot_general: quantised weights are (..., k, n), here {weights.shape}, so axis "
            f"{k_axis} alone must be contracted, and the last cannot be a batch axis. These "
            f"contract {contracted}, with the batch {batch}; quantize the weights as a matrix"
        )

    def with_two_leading_axes(x: jax.Array) -> jax.Array:
        own = ([axis] for axis in range(k_axis, x.ndim))
        return _grouped(x, batch, _free(k_axis, batch), *own)

    right = jax.tree.map(with_two_leading_axes, weights)
    return on_one_device(matmul)(left[:, None], right, out_dtype=out_dtype).swapaxes(1, 2)


def _rule(lhs: Any, rhs: Any, numbers: Any, **_: Any) -> Rule:
    contracted, batch = numbered(len(numbers[0][0]), "k"), numbered(len(numbers[1][0]))
    operands, result = {}, list(batch)
    for name, x, k_axes, batch_axes in zip(("lhs", "rhs"), (lhs, rhs), *numbers, strict=True):
        free = _free(x.ndim, k_axes, batch_axes)
        result += (own := numbered(len(free), name))
        names = dict(zip((*k_axes, *batch_axes, *free), (*contracted, *batch, *own), strict=True))
        operands[name] = tuple(names[axis] for axis in range(x.ndim))
    # A slice of quantised weights along k or n is not a matrix.
    whole = operands["rhs"][-2:] if isinstance(rhs, QuantizedWeights) else ()
    return Rule(operands, tuple(result), _summed, frozenset(filter(None, whole)))


def _summed(over: tuple[str, ...], out_dtype: Any, **given: Any) -> jax.Array:
    return lax.psum(_as_matmul(**given, out_dtype=jnp.float32), over)


_contract = public(_rule, ["lhs", "rhs"])(_as_matmul)


def flax_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    is_causal: bool = False,
    dtype: DTypeLike | None = None,
    dropout_rate: float = 0.0,
    deterministic: bool = False,
    dropout_rng: Any = None,
    broadcast_dropout: bool = True,
    precision: lax.PrecisionLike = None,
    module: Any = None,
    qk_attn_weights_einsum: Any = None,
    attn_weights_value_einsum: Any = None,
    **options: Any,
) -> jax.Array:
    """Computes `attention`, for a Flax layer's `attention_fn=`.

    The arguments that are not listed here are as in Flax's `dot_product_attention`.

    Args:
      query: (..., T, N, H), with any number of batch axes.
      mask: An array of any type, which is nonzero where a query sees a key.
      dtype: The layer's type, which must be bfloat16 or float16.
      options: Other arguments of `attention`. Bind them with `functools.partial`.

    Returns:
      An array of shape (..., T, N, H).

    Raises:
      NotImplementedError: The layer asks for dropout, `sow_weights` or its own einsums. These need
        the attention weights, which the kernels never store.
    """
    refused = {
        "dropout": dropout_rate > 0 and not deterministic,
        "sow_weights": module is not None,
        "einsums of your own": qk_attn_weights_einsum or attn_weights_value_einsum,
    }
    for what, wanted in refused.items():
        if wanted:
            raise NotImplementedError(f"flax_attention never forms the weights, so has no {what}")
    q, k, v = (jnp.asarray(x, dtype) for x in (query, key, value))
    if q.dtype not in (jnp.bfloat16, jnp.float16):
        raise TypeError(f"flax_attention cannot take {q.dtype}; give the layer dtype=jnp.bfloat16")

    def attend(q: jax.Array, k: jax.Array, v: jax.Array, *scores: Any) -> jax.Array:
        if q.ndim <= 4:
            return attention(q, k, v, is_causal, bias=scores[0], mask=scores[1], **options)
        mapped = [x is not None and x.ndim == q.ndim and len(x) > 1 for x in scores]
        pairs = zip(scores, mapped, strict=True)
        scores = tuple(x if m or x is None or x.ndim < q.ndim else x[0] for x, m in pairs)
        return jax.vmap(attend, (0, 0, 0, *(0 if m else None for m in mapped)))(q, k, v, *scores)

    bias = None if bias is None else jnp.asarray(bias)
    with using_precision(precision):
        return attend(q, k, v, bias, None if mask is None else jnp.asarray(mask, bool))
