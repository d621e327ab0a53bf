"""GPT-2: decoding, prefill, and a training step on one device and on all."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

from pallas_bench.case import Case
from pallas_bench.options import Options
from pallas_bench.suites.language import models
from pallas_bench.suites.language.decode import decode_case
from pallas_bench.suites.language.prefill import prefill_case
from pallas_models.lm import gpt2, training
from pallas_models.lm.weights import Arrays, Weights
from pallas_models.ops import XLA, Ops

# XLA's attention keeps a score matrix for each sequence, layer and head. The batch is cut so that
# a step has at most this many.
SCORE_MATRICES = 16 * 12 * 12
GRADIENT_TOLERANCE = 0.06


def cases(options: Options) -> Iterator[Case]:
    weights = models.find(gpt2.FAMILY, options)
    yield decode_case(weights, options)
    yield prefill_case(weights, options)
    config = weights.config
    batch = min(16, max(1, SCORE_MATRICES // (config.layers * config.heads)))
    # Pretraining starts from noise. Trained logits lie near -100, too coarse in bfloat16 to judge.
    fresh = dataclasses.replace(weights, folder=None)
    for parallel in (False, True):
        yield dataclasses.replace(
            _train(fresh, options, batch, min(models.LENGTH, config.context), parallel),
            stand_in=_train(weights.tiny, options, 1, models.TINY_LENGTH, parallel),
        )


def _train(weights: Weights, options: Options, batch: int, length: int, parallel: bool) -> Case:
    """Returns the case of one training step. If `parallel`, `batch` is each device's share."""
    take_step = training.parallel_step if parallel else training.step

    def tokens_of_all_devices(tokens: jax.Array) -> jax.Array:
        """Gives each device other tokens, so that the check would notice a missing sum."""
        shifts = range(jax.local_device_count() if parallel else 1)
        return jnp.concatenate([(tokens + i) % weights.config.vocabulary for i in shifts])

    def prepare(arrays: Arrays, tokens: jax.Array) -> tuple[training.State, jax.Array]:
        state = training.initial_state(arrays)
        return training.shard(state, tokens_of_all_devices(tokens)) if parallel else (state, tokens)

    def build(ops: Ops) -> Callable[..., Any]:
        def step(state: training.State, tokens: jax.Array) -> tuple[training.State, jax.Array]:
            models.require_support(weights, ops)
            return take_step(state, tokens, weights.outline(models.HALF), ops)

        return step

    shape, name = (batch, length + 1), f"train_{weights.size}"
    return Case(
        f"data_parallel_{weights.size}" if parallel else name,
        [weights.outline("float32").specs, jax.ShapeDtypeStruct(shape, "int32")],
        models.impls(
            build,
            prepare=prepare,
            finish=lambda output, *_: (output[1], training.first_gradients(output[0])),
            describe=lambda output, *_: {"loss": output[1]},
            carry=1,
        ),
        expected=lambda _, arrays, tokens: _loss_and_gradients(
            weights, arrays, tokens_of_all_devices(tokens)
        ),
        flops=3 * batch * models.forward_flops(weights.config, length, length),
        counts={"tokens": batch * length},
        tolerance=GRADIENT_TOLERANCE,
        make_inputs=lambda seed: [
            models.load(weights, "float32", options.seed),
            models.random_tokens(weights, seed, shape),
        ],
        precision="bf16",
        clock="wall",
        data_parallel=name if parallel else "",
        shape=models.shape(weights, models.HALF, f"{batch}x{length}"),
        extra={"weights": "random"},
    )


@jax.jit(static_argnums=0)
def _loss_and_gradients(
    weights: Weights, arrays: Arrays, tokens: jax.Array
) -> tuple[jax.Array, Arrays]:
    """Computes the reference in float32, one sequence at a time so that it fits in memory."""
    loss = functools.partial(training.loss, outline=weights.outline("float32"), ops=XLA)

    def add(total: Any, sequence: jax.Array) -> Any:
        own = jax.value_and_grad(loss)(arrays, sequence[None])
        return jax.tree.map(lambda a, b: a + b / len(tokens), total, own), None

    return jax.lax.scan(add, jax.tree.map(jnp.zeros_like, (0.0, arrays)), tokens)[0]
