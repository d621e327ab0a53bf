"""A language model's `decode` case: continue the prompt, a token at a time."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pallas_bench.case import Case, Impl
from pallas_bench.errors import Unsupported, UsageError
from pallas_bench.options import Options
from pallas_bench.suites import FLAGS, flag
from pallas_bench.suites.interpreter import INTERPRETS_REGISTER_OPERANDS
from pallas_bench.suites.language import models
from pallas_kernels.dtypes import BITS
from pallas_kernels.matmul.formats import GROUP_SIZES
from pallas_models.lm import generation, text
from pallas_models.lm.weights import Arrays, Weights
from pallas_models.ops import PALLAS, XLA, Ops

PROMPT = "Hello."
TINY_PROMPT, TINY_COUNT = 4, 3
AS_STORED = (
    "the int4 values as stored, and a float head; the other rows start from them dequantised"
)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Generated:
    """A row's result. Only the logits are judged, given the tokens that this row itself chose."""

    logits: jax.Array
    tokens: tuple[int, ...] = dataclasses.field(metadata={"static": True})
    weight_type: str | None = dataclasses.field(metadata={"static": True})


def decode_case(weights: Weights, options: Options) -> Case:
    given, count = flag(options, "prompt"), flag(options, "count")
    prompt_text = PROMPT if given is None else given
    codec = text.codec(weights)
    prompt = codec.encode(prompt_text)
    if len(prompt) + count - 1 > weights.config.context:
        raise UsageError(
            f"--prompt has {len(prompt):,} tokens and --count asks for {count:,} more, "
            f"but the context of {weights.name} holds {weights.config.context:,}"
        )
    tiny_codec = text.codec(weights.tiny)
    short = tiny_codec.encode(prompt_text)[-TINY_PROMPT:]
    full = functools.partial(_case, weights, codec, options, prompt, count)
    small = _case(weights.tiny, tiny_codec, options, short, min(count, TINY_COUNT), models.HALF)
    small = dataclasses.replace(small, impls=[i for i in small.impls if i.kind != "host"])
    # Other work gets another name, so that no gate or chart takes it for a change of speed.
    name = f"decode_{weights.size}"
    name += "" if given is None else f",prompt={len(prompt)}"
    name += "" if count == FLAGS["count"].default else f",count={count}"
    name += ",sampled" if flag(options, "temperature") else ""
    return dataclasses.replace(full(models.HALF), name=name, on_cpu=full("float32"), stand_in=small)


def _case(
    weights: Weights, codec: text.Codec, options: Options, prompt: list[int], count: int, dtype: str
) -> Case:
    config = weights.config

    def impl(name: str, ops: Ops, weight_type: str | None = None, **fields: Any) -> Impl:
        ops = dataclasses.replace(ops, weight_type=weight_type) if weight_type else ops
        scan = generation.python_scan if fields.get("kind") == "host" else jax.lax.scan

        def generate(arrays: Arrays, prompt: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
            model = models.model(weights, arrays, dtype, ops, bool(weight_type))
            sampling = flag(options, "temperature"), options.seed
            return generation.generate(model, prompt, ops, count, *sampling, scan=scan)

        def quantize(arrays: Arrays, prompt: jax.Array) -> tuple[Arrays, jax.Array]:
            widths = config.width, config.hidden, config.heads * config.head_size
            if weight_type == "int4" and (odd := [x for x in widths if x % GROUP_SIZES[0]]):
                raise Unsupported(f"int4 needs widths in multiples of 32, not {odd[0]}")
            return weights.quantize(arrays, ops, options.seed), prompt

        def finish(output: tuple[jax.Array, jax.Array], *_: object) -> Generated:
            return Generated(models.centred(output[1][:, 0]), tokens_of(output), weight_type)

        head_bytes = itemsize if weights.comes_as(weight_type) else 1
        return Impl(
            name,
            functools.partial(generate, count=count),
            prepare=quantize if weight_type else None,
            finish=finish,
            describe=lambda output, *_: {"text": codec.decode(tokens_of(output))},
            note=AS_STORED if weights.comes_as(weight_type) else None,
            parts={"first_token": functools.partial(generate, count=1)},
            interpret=INTERPRETS_REGISTER_OPERANDS if ops.pallas else True,
            bytes=traffic(BITS[weight_type] / 8, head_bytes) if weight_type else None,
            **fields,
        )

    def tokens_of(output: tuple[jax.Array, jax.Array]) -> tuple[int, ...]:
        return tuple(np.asarray(output[0])[:, 0].tolist())

    def traffic(block_bytes: float, head_bytes: int) -> int:
        """Counts the bytes read. Each token reads every matrix, and the cache that it sees."""
        keys = models.keys_seen(config, len(prompt) - 1, len(prompt) - 1 + count)
        cache = 2 * config.kv_heads * config.head_size * keys
        blocks, head = config.layers * config.block_weights, config.vocabulary * config.width
        return count * int(blocks * block_bytes + head * head_bytes) + cache * itemsize

    def expected(result: Generated, arrays: Arrays, _: jax.Array) -> jax.Array:
        tokens = np.array([[*prompt, *result.tokens[:-1]]], np.int32)
        return models.plain_logits(weights, count, result.weight_type, arrays, tokens)[0]

    itemsize = jnp.dtype(dtype).itemsize
    impls = [
        impl("unjitted", XLA, kind="host"),
        impl("xla", XLA),
        impl("xla_int8", XLA, "int8"),
        impl("xla_int4", XLA, "int4"),
        impl("pallas", PALLAS),
        impl("pallas_int8", PALLAS, "int8"),
        impl("pallas_int4", PALLAS, "int4"),
    ]
    return Case(
        "decode",
        [weights.outline(dtype).specs, jax.ShapeDtypeStruct((1, len(prompt)), "int32")],
        impls,
        expected=expected,
        flops=models.forward_flops(config, len(prompt) + count - 1, count),
        bytes=traffic(itemsize, itemsize),
        counts={"tokens": count},
        tolerance=models.tolerance(weights, dtype),
        make_inputs=lambda _: [
            models.load(weights, dtype, options.seed),
            np.array([prompt], np.int32),
        ],
        clock="wall_sync",
        slowest_call=models.SLOWEST_CALL,
        shape=models.shape(weights, dtype, f"{len(prompt)}+{count}"),
        extra={"weights": weights.name},
    )
