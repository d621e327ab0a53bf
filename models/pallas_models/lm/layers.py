"""The layers that GPT-2 and Llama have in common."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Protocol, Self

import jax
import jax.numpy as jnp
from flax import nnx

from pallas_models.lm.packing import Packing
from pallas_models.ops import Norm, Ops, Pair

VOCABULARY_MULTIPLE = 128
PADDING_LOGIT = -3e4  # The logit of a padding token. float16 can hold it.

type KeysAndValues = tuple[jax.Array, jax.Array]  # Each (batch, positions, heads, head size).


class GetTensor(Protocol):
    """Returns a checkpoint's tensor by name. Random weights are drawn with `std` and `mean`."""

    def __call__(
        self, name: str, shape: tuple[int, ...], std: float, mean: float = 0.0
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
    # For each layer, how many keys a query sees, its own among them. Without one, it sees all.
    windows: tuple[int | None, ...] = ()
    packing: Packing | None = None  # For a checkpoint whose blocks are int4.

    @property
    def block_weights(self) -> int:
        """The number of values in one block's matrices."""
        raise NotImplementedError

    def window(self, layer: int) -> int | None:
        return self.windows[layer] if layer < len(self.windows) else None

    def with_layers_like(self, other: Self) -> Self:
        """Returns a config of these sizes whose layers have the optional parts of `other`'s."""
        return self


class Linear(nnx.Module):
    """A linear layer whose matrix is as in its checkpoint: (in, out), or (out, in) if `transposed`.

    `quantize` replaces the matrix with quantised weights. `projections` has the checkpoint's name
    and the number of outputs of each layer that was joined into this one.
    """

    def __init__(
        self,
        weight: jax.Array,
        bias: jax.Array | None = None,
        transposed: bool = False,
        projections: tuple[tuple[str, int], ...] = (),
    ) -> None:
        self.projections = projections
        self.weight: nnx.Param[Any] = nnx.Param(weight)
        self.bias = None if bias is None else nnx.Param(bias)
        self.transposed = transposed

    def __call__(self, x: jax.Array, ops: Ops, **options: Any) -> jax.Array:
        weight, bias = self.arrays
        return ops.matmul(x, weight, self.transposed, **{"bias": bias} | options)

    def after_norm(self, x: jax.Array, norm: Norm, ops: Ops) -> Pair:
        """Returns this layer's result for the norm of x, and x again for a skip connection."""
        weight, bias = self.arrays
        return ops.norm_matmul(x, norm, weight, transpose_b=self.transposed, bias=bias)

    @property
    def arrays(self) -> tuple[Any, jax.Array | None]:
        return self.weight.get_value(), None if self.bias is None else self.bias[...]

    def quantize(self, ops: Ops) -> None:
        weight = self.weight[...]
        self.set_quantized(ops.quantize(weight.T if self.transposed else weight))

    def set_quantized(self, weight: Any) -> None:
        self.weight, self.transposed = nnx.Param(weight), False


class Vocabulary(nnx.Module):
    """The embedding and the head. Both are padded once, here, so that no call has to."""

    def __init__(self, sizes: Sizes, get_tensor: GetTensor, table_name: str) -> None:
        def padded(name: str) -> jax.Array:
            table = get_tensor(name, (sizes.vocabulary, sizes.width), 1.0)
            return jnp.pad(table, [(0, -sizes.vocabulary % VOCABULARY_MULTIPLE), (0, 0)])

        self.size = sizes.vocabulary
        self.table = nnx.Param(padded(table_name))
        self.head = nnx.data(None if sizes.tied else Linear(padded("lm_head.weight"), None, True))

    def embed(self, tokens: jax.Array) -> jax.Array:
        return self.table[...][tokens]

    def logits(self, x: jax.Array, ops: Ops) -> jax.Array:
        """Returns float32 logits. GPT-2's lie near -100, where bfloat16 has steps of 0.5."""
        wide = jnp.promote_types(x.dtype, jnp.float32)
        return self.output_layer()(x, ops, out_dtype=wide)[..., : self.size]

    def losses(self, x: jax.Array, labels: jax.Array, ops: Ops) -> jax.Array:
        """Returns each position's cross entropy.

        A bias rules out the padding tokens, since a slice would copy the largest activation.
        """
        columns = jnp.arange(len(self.table[...]))
        padding_bias = jnp.where(columns < self.size, 0, PADDING_LOGIT).astype(x.dtype)
        return ops.cross_entropy(self.output_layer()(x, ops, bias=padding_bias), labels)

    def output_layer(self) -> Linear:
        return Linear(self.table[...], None, True) if self.head is None else self.head


def norm_scale(get_tensor: GetTensor, name: str, width: int, last: bool) -> jax.Array:
    """Returns a norm's scale.

    With random weights, the last norm's scale has random signs. Otherwise a tied head would always
    predict its own input.
    """
    return (
        get_tensor(name, (width,), width**-0.5)
        if last
        else get_tensor(name, (width,), 0.1, mean=1.0)
    )


def attend(
    qkv: jax.Array,
    sizes: Sizes,
    ops: Ops,
    cached: KeysAndValues | None,
    start: jax.Array | int,
    rotation: Pair | None = None,
    window: int | None = None,
) -> tuple[jax.Array, KeysAndValues]:
    """Returns causal attention with its heads merged, and all the keys and values so far."""
    heads = qkv.reshape(*qkv.shape[:2], -1, sizes.head_size)
    attended, cached = ops.self_attention(heads, sizes.heads, cached, start, rotation, window)
    return attended.reshape(*qkv.shape[:2], -1), cached


def add_mlp(
    x: jax.Array,
    norm: Norm,
    up: Linear,
    down: Linear,
    ops: Ops,
    activation: str,
    gated: bool = False,
) -> jax.Array:
    """Returns `x + down(activation(up(norm(x))))`. If `gated`, half of `up` gates the rest."""
    (up_weight, up_bias), (down_weight, down_bias) = up.arrays, down.arrays
    layers = up_weight, down_weight, up_bias, down_bias, activation
    return ops.mlp(x, *layers, residual=x, norm=norm, gated=gated, transpose_b=up.transposed)


class LanguageModel(nnx.Module):
    vocabulary: Vocabulary
    blocks: nnx.List[Any]
    norm: Any

    def embed(self, tokens: jax.Array, start: jax.Array | int) -> tuple[Any, ...]:
        """Returns the first block's input, followed by any arguments that every block takes."""
        raise NotImplementedError

    def __call__(
        self,
        tokens: jax.Array,
        ops: Ops,
        cache: Sequence[KeysAndValues] | None = None,
        start: jax.Array | int = 0,
    ) -> tuple[jax.Array, list[KeysAndValues]]:
        """Runs (batch, length) tokens from position `start`.

        Returns the input of the head, and the new cache.
        """
        x, *shared = self.embed(tokens, start)
        updated = []
        for index, block in enumerate(self.blocks):
            x, cached = block(x, ops, *shared, cache[index] if cache else None, start)
            updated.append(cached)
        return ops.norm(x, self.norm.arguments), updated


def quantize(model: LanguageModel, ops: Ops) -> None:
    """Quantises every matrix in place, except the embedding, of which a token reads one row."""
    model.vocabulary.head = model.vocabulary.output_layer()  # No longer tied.
    # An error in the head goes straight into the logits, so it keeps 8 bits.
    model.vocabulary.head.quantize(dataclasses.replace(ops, weight_type="int8"))
    for layer in linear_layers(model):
        layer.quantize(ops)


def linear_layers(model: LanguageModel) -> list[Linear]:
    """Returns the linear layers of the model's blocks."""
    return [node for _, node in nnx.iter_graph(model.blocks) if isinstance(node, Linear)]
