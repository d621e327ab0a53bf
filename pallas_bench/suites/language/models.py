"""What the cases of GPT-2 and Llama share: weights, rows, FLOP counts and the reference."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pallas_bench.case import Impl
from pallas_bench.errors import Unsupported
from pallas_bench.options import Options
from pallas_bench.suites import flag, weights_for
from pallas_bench.suites.dtypes import SHORT_NAMES
from pallas_bench.suites.interpreter import INTERPRETS_REGISTER_OPERANDS
from pallas_kernels.attention.api import LARGEST_HEAD
from pallas_kernels.attention.kv_cache import HEAD_MULTIPLE
from pallas_models.lm import layers
from pallas_models.lm import weights as weights_module
from pallas_models.lm.weights import Arrays, Family, Weights
from pallas_models.ops import CUDNN, PALLAS, XLA, Ops

HALF = "bfloat16"
LENGTH, TINY_LENGTH = 1024, 128
SLOWEST_CALL = 30.0


def find(family: Family, options: Options) -> Weights:
    """Returns the weights that `--weights` names. Merely listing the cases downloads nothing."""
    source = weights_for(options, family.name)
    names_suffice = options.benchmark_list_tests and flag(options, "prompt") is None
    return weights_module.find(family, source, download=not names_suffice)


@functools.lru_cache(maxsize=1)  # A case's rows share one copy.
def load(weights: Weights, dtype: str, seed: int) -> Arrays:
    return weights.load(dtype, seed)


def require_support(weights: Weights, ops: Ops) -> None:
    size = weights.config.head_size
    if ops.pallas and (size % HEAD_MULTIPLE or size > LARGEST_HEAD):
        wanted = f"a multiple of {HEAD_MULTIPLE} up to {LARGEST_HEAD}"
        raise Unsupported(f"our kernels need a model's head size to be {wanted}, not {size}")


def model(
    weights: Weights, arrays: Arrays, dtype: str, ops: Ops, quantized: bool = False
) -> layers.LanguageModel:
    """Builds the model from its flat list of arrays."""
    require_support(weights, ops)
    return weights.outline(dtype, ops if quantized else None).merge(arrays)


def shape(weights: Weights, dtype: str, tokens: str) -> str:
    """Returns the text of a case's `shape`."""
    return f"{'tiny,' if weights.size == 'tiny' else ''}{SHORT_NAMES[dtype]},{tokens}"


def tolerance(weights: Weights, dtype: str) -> float:
    """Allows three times the error seen in XLA's own logits. Trained models amplify rounding."""
    return 1e-3 if dtype == "float32" else 0.15 if weights.folder else 0.06


def forward_flops(config: layers.Sizes, length: int, predictions: int) -> int:
    """Counts the FLOPs of one sequence. Attention counts only the pairs that the mask keeps."""
    attention = 4 * config.heads * config.head_size * keys_seen(config, 0, length)
    blocks = 2 * config.layers * config.block_weights * length + attention
    return blocks + 2 * config.vocabulary * config.width * predictions


def keys_seen(config: layers.Sizes, start: int, stop: int) -> int:
    """Counts the keys that the queries at positions `start` to `stop` see, over all layers."""
    so_far = np.arange(start, stop) + 1
    windows = (config.window(layer) or stop for layer in range(config.layers))
    return sum(int(np.minimum(so_far, window).sum()) for window in windows)


def centred(logits: jax.Array) -> jax.Array:
    """Removes the logits' mean. It changes no probability, and GPT-2's would hide any error."""
    return logits - logits.mean(axis=-1, keepdims=True)


@jax.jit(static_argnums=(0, 1, 2))
def plain_logits(
    weights: Weights,
    last: int,
    weight_type: str | None,
    arrays: Arrays,
    tokens: jax.typing.ArrayLike,
) -> jax.Array:
    """Computes the last `last` positions' reference logits: float32, no cache, no Pallas."""
    plain = weights.outline("float32").merge([array.astype(jnp.float32) for array in arrays])
    if weight_type and not weights.comes_as(weight_type):
        layers.quantize(plain, Ops(weight_type=weight_type))
    return centred(plain.vocabulary.logits(plain(jnp.asarray(tokens), XLA)[0][:, -last:], XLA))


def impls(build: Callable[[Ops], Callable[..., Any]], **fields: Any) -> list[Impl]:
    """Returns the XLA, cuDNN and Pallas rows of the function that `build` makes from an `Ops`."""
    note = "XLA with cuDNN's attention, which JAX does not choose by default"
    return [
        Impl("xla", build(XLA), **fields),
        Impl("xla_cudnn", build(CUDNN), platform="cuda", note=note, **fields),
        Impl("pallas", build(PALLAS), interpret=INTERPRETS_REGISTER_OPERANDS, **fields),
    ]


def random_tokens(weights: Weights, seed: int, shape: tuple[int, int]) -> np.ndarray:
    return np.random.default_rng(seed).integers(
        weights.config.vocabulary, size=shape, dtype="int32"
    )
