"""A language model's `prefill` case: one pass over a long prompt."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax

from pallas_bench.case import Case
from pallas_bench.options import Options
from pallas_bench.suites.language import models
from pallas_models.lm import generation
from pallas_models.lm.weights import Weights
from pallas_models.ops import Ops


def prefill_case(weights: Weights, options: Options) -> Case:
    length = min(models.LENGTH, weights.config.context)
    return dataclasses.replace(
        _prefill(weights, options, length, models.HALF),
        on_cpu=_prefill(weights, options, length, "float32"),
        stand_in=_prefill(weights.tiny, options, models.TINY_LENGTH, models.HALF),
    )


def _prefill(weights: Weights, options: Options, length: int, dtype: str) -> Case:
    def build(ops: Ops) -> Callable[..., Any]:
        return lambda arrays, tokens: generation.prefill(
            models.model(weights, arrays, dtype, ops), tokens, ops
        )

    return Case(
        f"prefill_{weights.size}",
        [weights.outline(dtype).specs, jax.ShapeDtypeStruct((1, length), "int32")],
        models.impls(build, finish=lambda output, *_: models.centred(output[0])),
        expected=lambda _, *given: models.plain_logits(weights, 1, None, *given)[:, 0],
        flops=models.forward_flops(weights.config, length, 1),
        counts={"tokens": length},
        tolerance=models.tolerance(weights, dtype),
        make_inputs=lambda seed: [
            models.load(weights, dtype, options.seed),
            models.random_tokens(weights, seed, (1, length)),
        ],
        precision="bf16" if dtype == models.HALF else None,
        clock="wall",
        slowest_call=models.SLOWEST_CALL,
        shape=models.shape(weights, dtype, f"1x{length}"),
        extra={"weights": weights.name},
    )
