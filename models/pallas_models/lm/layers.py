"""The layers that GPT-2 and Llama have in common."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from flax import nnx

from pallas_models.ops import Ops, Pair, Rows

VOCABULARY_MULTIPLE = 128
NEVER = -3e4  # The logit of a padding token. float16 can hold it.

type KeysAndValues = tuple[jax.Array, jax.Array]  # Each (batch, positions, heads, head size).


class Take(Protocol):
    """Gives the tensor of that name in a checkpoint. Random weights use the statistics."""

    def __call__(
        self, name: str, shape: tuple[int, ...], spread: float, mean: float = 0.0
    ) -> jax.Array: ...


@dataclasses.dataclass(frozen=True, kw_only=True)
class Sizes:
    layers: int
    width: int
    hidden: int
    heads: int
    kv_heads: int
    head_size: int
    vocabulary: int
    context: int
    epsilon: float
    tied: bool
    first_token: int | None  # The token that an empty prompt becomes.

    @property
    def block_weights(self) -> int:
        """The number of values in one block's matrices."""
        raise NotImplementedError


class Linear(nnx.Module):
    """A matrix as its checkpoint has it: (in, out), or (out, in) if `transposed`."""

    def __init__(
        self, weight: jax.Array, bias: jax.Array | None = None, transposed: bool = False
    ) -> None:
        self.weight = nnx.Param(weight)
        self.bias = None if bias is None else nnx.Param(bias)
        self.transposed = transposed

    def __call__(self, x: Rows, ops: Ops, **options: Any) -> jax.Array:
        weight, bias = self.arrays
        return ops.matmul(x, weight, self.transposed, **{"bias": bias} | options)

    @property
    def arrays(self) -> tuple[Any, jax.Array | None]:
        return self.weight.get_value(), None if self.bias is None else self.bias[...]

    def quantize(self, ops: Ops) -> None:
        weight = self.weight[...]
        self.weight = nnx.Param(ops.quantize(weight.T if self.transposed else weight))
        self.transposed = False


class Vocabulary(nnx.Module):
    """The embedding and the head. Both are padded once, here, so that no call has to."""

    def __init__(self, sizes: Sizes, take: Take, table_name: str) -> None:
        def padded(name: str) -> jax.Array:
            table = take(name, (sizes.vocabulary, sizes.width), 1.0)
            return jnp.pad(table, [(0, -sizes.vocabulary % VOCABULARY_MULTIPLE), (0, 0)])

        self.size = sizes.vocabulary
        self.table = nnx.Param(padded(table_name))
        self.head = nnx.data(None if sizes.tied else Linear(padded("lm_head.weight"), None, True))

    def embed(self, tokens: jax.Array) -> jax.Array:
        return self.table[...][tokens]

    def logits(self, x: jax.Array, ops: Ops) -> jax.Array:
        """In float32: GPT-2's lie near -100, where bfloat16 has steps of 0.5."""
        wide = jnp.promote_types(x.dtype, jnp.float32)
        return self.output_layer()(x, ops, out_dtype=wide)[..., : self.size]

    def losses(self, x: jax.Array, labels: jax.Array, ops: Ops) -> jax.Array:
        """A bias rules out the padding, since a slice would copy the largest activation."""
        columns = jnp.arange(len(self.table[...]))
        never = jnp.where(columns < self.size, 0, NEVER).astype(x.dtype)
        return ops.cross_entropy(self.output_layer()(x, ops, bias=never), labels)

    def output_layer(self) -> Linear:
        return Linear(self.table[...], None, True) if self.head is None else self.head


def take_scale(take: Take, name: str, width: int, last: bool) -> jax.Array:
    """A norm's scale. Random signs in the last keep a tied head from repeating its input."""
    return take(name, (width,), width**-0.5) if last else take(name, (width,), 0.1, mean=1.0)


def attend(
    qkv: jax.Array,
    sizes: Sizes,
    ops: Ops,
    cached: KeysAndValues | None,
    start: jax.Array | int,
    rotation: Pair | None = None,
) -> tuple[jax.Array, KeysAndValues]:
    """Causal attention with the heads merged again, and all the keys and values so far."""
    heads = qkv.reshape(*qkv.shape[:2], -1, sizes.head_size)
    attended, cached = ops.self_attention(heads, sizes.heads, cached, start, rotation)
    return attended.reshape(*qkv.shape[:2], -1), cached


class LanguageModel(nnx.Module):
    vocabulary: Vocabulary
    blocks: nnx.List[Any]
    norm: Any

    def embed(self, tokens: jax.Array, start: jax.Array | int) -> tuple[Any, ...]:
        """The first block's input, and then whatever else every block takes."""
        raise NotImplementedError

    def __call__(
        self,
        tokens: jax.Array,
        ops: Ops,
        cache: Sequence[KeysAndValues] | None = None,
        start: jax.Array | int = 0,
    ) -> tuple[jax.Array, list[KeysAndValues]]:
        """The head's input for (batch, length) tokens that begin at `start`, and the new cache."""
        x, *shared = self.embed(tokens, start)
        updated, ops = [], dataclasses.replace(ops, decoding=bool(cache))
        for index, block in enumerate(self.blocks):
            x, cached = block(x, ops, *shared, cache[index] if cache else None, start)
            updated.append(cached)
        return self.norm(x, ops), updated


def quantize(model: Any, ops: Ops) -> None:
    """Quantises every matrix, in place. The embedding stays: a token reads one row of it."""
    model.vocabulary.head = model.vocabulary.output_layer()  # No longer tied.
    # An error in the head goes straight into the logits, so it keeps 8 bits.
    model.vocabulary.head.quantize(dataclasses.replace(ops, weight_type="int8"))
    for _, node in list(nnx.iter_graph(model.blocks)):
        if isinstance(node, Linear):
            node.quantize(ops)
