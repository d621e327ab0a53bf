"""Flash attention beside XLA and cuDNN: forward, backward, and decoding over a cache."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import pallas_kernels as pk
from pallas_bench.case import JAX_PALLAS, Case, Impl, Peer, tree_bytes
from pallas_bench.errors import UsageError
from pallas_bench.measure import inputs
from pallas_bench.options import Options
from pallas_bench.predict.program import predict_cudnn_attention
from pallas_bench.suites import flag, own_shapes
from pallas_bench.suites.dtypes import PRECISION
from pallas_bench.suites.interpreter import INTERPRETS_REGISTER_OPERANDS
from pallas_bench.suites.peers import tokamax
from pallas_bench.suites.peers.jax_kernels import require_hopper, shipped
from pallas_bench.suites.peers.library import Library
from pallas_kernels import hardware
from pallas_kernels.attention import api, reference
from pallas_kernels.attention.problem import Problem
from pallas_kernels.attention.search import ATTENTION

UNFILLED_POSITIONS = 5  # At the end of a cache. They make its last tile ragged.
# A backward case has two matmuls forward and five backward, where a forward case has two.
BACKWARD_FLOP_RATIO = 3.5
DOCUMENT_LENGTH = 1024  # The mean length of a packed sequence's documents.

# A problem's sizes are the batch, queries, keys, heads, key-value heads and head size.
PROBLEMS = {
    "forward": [
        Problem(4, 4096, 4096, 16, 16, 128, causal=True),
        Problem(4, 4096, 4096, 16, 16, 128),
        Problem(1, 8192, 8192, 32, 8, 128, causal=True),
        Problem(16, 1024, 1024, 12, 12, 64, causal=True),  # GPT-2
        Problem(4, 4096, 4096, 16, 16, 64, dtype="float16"),
        Problem(4, 4096, 4096, 8, 8, 256, causal=True),
        Problem(4, 3001, 3001, 16, 16, 128, causal=True),
        Problem(16, 4096, 77, 10, 10, 64, dtype="float16"),  # An image attends to its caption.
        Problem(2, 8192, 8192, 16, 16, 128, causal=True, window=(1023, 0)),
        Problem(2, 8192, 8192, 16, 16, 128, causal=True, segmented=True),
    ],
    "backward": [
        Problem(16, 1024, 1024, 12, 12, 64, causal=True),
        Problem(4, 4096, 4096, 16, 4, 128, dtype="float16"),
    ],
    "decode": [
        Problem(1, 1, 1024, 12, 12, 64, causal=True, cached=True),  # GPT-2
        Problem(1, 1, 2048, 9, 3, 64, causal=True, cached=True),  # SmolLM2 135M
        Problem(1, 1, 4096, 32, 32, 128, causal=True, cached=True),  # Llama 7B
        Problem(32, 1, 8192, 32, 8, 128, causal=True, cached=True),
    ],
}


def cases(options: Options) -> Iterator[Case]:
    if not (shapes := own_shapes(options, "attention")):
        yield from (
            attention_case(kind, problem) for kind in PROBLEMS for problem in PROBLEMS[kind]
        )
        return
    if not (dtypes := [dtype for dtype in flag(options, "dtypes") if dtype in api.DTYPES]):
        raise UsageError("--suite=attention needs bf16 or f16 among --dtypes")
    for dtype, shape in itertools.product(dtypes, shapes):
        problem = _checked(Problem(*shape, dtype=dtype))
        if problem.queries == 1:
            yield attention_case("decode", dataclasses.replace(problem, causal=True, cached=True))
            continue
        masks = (False, True) if problem.queries == problem.keys else (False,)
        for kind, causal in itertools.product(("forward", "backward"), masks):
            yield attention_case(kind, dataclasses.replace(problem, causal=causal))


def _checked(problem: Problem) -> Problem:
    q, kv = _specs(problem)
    try:
        jax.eval_shape(api.check_operands, q, kv, kv)
    except ValueError as error:
        raise UsageError(f"--shapes={_shape(problem)}: {error}") from None
    return problem


def attention_case(kind: str, problem: Problem) -> Case:
    """Returns the case of one kind ("forward", "backward" or "decode"), with its stand-in."""
    name = "_".join([kind, PRECISION[problem.dtype], _shape(problem)])
    name += "_causal" if problem.causal and not problem.cached else ""
    name += f"_window{sum(problem.window) + 1}" if problem.window else ""
    name += "_packed" if problem.segmented else ""
    problem = dataclasses.replace(problem, gradients=kind == "backward")
    return dataclasses.replace(_case(name, problem), stand_in=_case(name, _stand_in(problem)))


def _shape(problem: Problem) -> str:
    sizes = problem.batch, problem.queries, problem.keys
    return "x".join(map(str, (*sizes, problem.heads, problem.kv_heads, problem.head_size)))


def _stand_in(problem: Problem) -> Problem:
    """Shrinks a problem to a few tiles each way, and keeps the size of its ragged last tile."""
    queries, keys = (min(n, 384 - -n % 128) for n in (problem.queries, problem.keys))
    heads = problem.group if problem.decoding else min(problem.group, 2)
    window = problem.window and (min(problem.window[0], keys // 3 - 1), problem.window[1])
    return dataclasses.replace(
        problem, batch=1, queries=queries, keys=keys, heads=heads, kv_heads=1, window=window
    )


def _segment_ids(problem: Problem) -> np.ndarray:
    """Returns documents of uneven lengths. They ignore the seed, since the FLOPs depend on them."""
    cuts = max(2, problem.keys // DOCUMENT_LENGTH - 1)
    starts = np.random.default_rng(0).integers(1, problem.keys, (problem.batch, 1, cuts))
    return (np.arange(problem.keys)[:, None] >= starts).sum(axis=2, dtype=np.int32)


def _pairs(problem: Problem, keys: int) -> int:
    """Counts the unmasked pairs of a query and a key, for one head over the whole batch."""
    if problem.cached:
        return problem.batch * problem.queries * keys
    position, (left, right) = np.arange(problem.queries), problem.reach
    start = np.zeros((problem.batch, 1), int) if left is None else np.maximum(position - left, 0)
    stop = keys if right is None else np.minimum(position + right + 1, keys)
    if problem.segmented:
        ids = _segment_ids(problem)
        start = np.maximum(start, [row.searchsorted(row, "left") for row in ids])
        stop = np.minimum(stop, [row.searchsorted(row, "right") for row in ids])
    return int(np.broadcast_to(stop - start, (problem.batch, problem.queries)).clip(0).sum())


def _specs(problem: Problem) -> list[jax.ShapeDtypeStruct]:
    """Returns the shape and type of q, and those that k and v share."""
    return [
        jax.ShapeDtypeStruct((problem.batch, length, heads, problem.head_size), problem.dtype)
        for length, heads in ((problem.queries, problem.heads), (problem.keys, problem.kv_heads))
    ]


def _case(name: str, problem: Problem) -> Case:
    (q, kv), backward = _specs(problem), problem.gradients
    arrays = [q, kv, kv, q] if backward else [q, kv, kv]
    keys = max(1, problem.keys - UNFILLED_POSITIONS) if problem.cached else problem.keys

    # After the arrays comes at most one more argument: a cache's length, or the segment ids.
    others: list[np.ndarray | np.int32] = [np.int32(keys)] if problem.cached else []
    others += [_segment_ids(problem)] if problem.segmented else []

    def make_inputs(seed: int) -> list[jax.typing.ArrayLike]:
        rng = np.random.default_rng(seed)
        return [*(inputs.normal(rng, spec) for spec in arrays), *others]

    def wrapped(attend: Callable[..., jax.Array], **fixed: Any) -> Callable[..., Any]:
        fn = functools.partial(attend, problem, **fixed)
        return functools.partial(_gradients, fn) if backward else fn

    def with_mask_if_packed(impl: Impl) -> Impl:
        if not problem.segmented:
            return impl
        note = "its public function takes no segment ids, so it gets a dense mask, made untimed"
        return dataclasses.replace(impl, prepare=_with_dense_mask, note=note)

    note = "backward rows include the forward pass" if backward else None
    cudnn = Library(
        "cudnn",
        wrapped(_jax_nn, implementation="cudnn"),
        platform="cuda",
        predict=functools.partial(predict_cudnn_attention, problem),
    )
    impls = [
        Impl("xla", wrapped(_jax_nn, implementation="xla")),
        with_mask_if_packed(cudnn),
        Impl(
            "pallas",
            wrapped(_ours),
            tunable=ATTENTION.tunable(problem),
            interpret=INTERPRETS_REGISTER_OPERANDS,
            note=note,
        ),
    ]
    if problem.dtype == "float16" and problem.keys % 128 == 0 and not (backward or others):
        note = "JAX's Hopper kernel at one fixed config; scaling q for it is untimed"
        fn = wrapped(_jax_pallas)
        impls.append(
            Peer(JAX_PALLAS, fn, kind="pallas", prepare=_scale_q, interpret=False, note=note)
        )
    if tokamax.installed() and not problem.cached:
        impls.append(with_mask_if_packed(tokamax.impl(wrapped(_tokamax))))

    flops = 4 * problem.heads * problem.head_size * _pairs(problem, keys)
    least_bytes = 2 * tree_bytes(q) + 2 * tree_bytes(kv) * keys // problem.keys
    return Case(
        name,
        [*arrays, *(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in others)],
        impls,
        reference=wrapped(_reference),
        flops=int(flops * BACKWARD_FLOP_RATIO) if backward else flops,
        bytes=2 * least_bytes if backward else least_bytes,
        # The attention weights are rounded to 16 bits, and so are their gradients.
        tolerance=float(jnp.finfo(problem.dtype).eps) * (2 if backward else 1),
        make_inputs=make_inputs if others else None,
        precision=PRECISION[problem.dtype],
        slowest_call=0.05,  # On a CPU, the softmax takes far longer than the products.
        shape=_shape(problem),
    )


def _gradients(
    attend: Callable[..., jax.Array], *arrays: jax.Array, **config: Any
) -> tuple[jax.Array, ...]:
    """Returns the output and the gradients of q, k and v, given the output's gradient last."""
    *operands, out_grad = arrays
    out, pull_back = jax.vjp(functools.partial(attend, **config), *operands)
    return out, *pull_back(out_grad)


def _ours(
    problem: Problem,
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    other: jax.Array | None = None,
    **config: Any,
) -> jax.Array:
    options: dict[str, Any] = {"kv_length" if problem.cached else "segment_ids": other, **config}
    return pk.attention(q, k, v, problem.causal, local_window_size=problem.window, **options)


def _jax_nn(
    problem: Problem,
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    other: jax.Array | None = None,
    **options: Any,
) -> jax.Array:
    return reference.attention(q, k, v, **_jax_options(problem, other), **options)


def _tokamax(
    problem: Problem, q: jax.Array, k: jax.Array, v: jax.Array, other: jax.Array | None = None
) -> jax.Array:
    return tokamax.attention(q, k, v, **_jax_options(problem, other))


def _jax_options(problem: Problem, other: jax.Array | None) -> dict[str, Any]:
    if problem.cached:  # The one query is the last position, and sees them all.
        assert other is not None
        return {"key_value_seq_lengths": jnp.full(problem.batch, other)}
    # XLA keeps the ids, since it can compare them inside its softmax.
    mask = other if other is None or other.dtype == bool else _same_segment(other)
    return {"is_causal": problem.causal, "local_window_size": problem.window, "mask": mask}


def _same_segment(ids: jax.Array) -> jax.Array:
    return ids[:, None, :, None] == ids[:, None, None, :]


def _with_dense_mask(*arrays: jax.Array) -> tuple[jax.Array, ...]:
    return *arrays[:-1], _same_segment(arrays[-1])


def _scale_q(q: jax.Array, k: jax.Array, v: jax.Array) -> tuple[jax.Array, ...]:
    return q * q.shape[-1] ** -0.5, k, v


def _jax_pallas(problem: Problem, q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
    require_hopper(hardware.current_card())
    theirs, causal = shipped("attention_mgpu"), problem.causal
    config = theirs.TuningConfig(block_q=64, block_kv=128, max_concurrent_steps=2, causal=causal)
    return theirs.attention(q, k, v, config)


def _reference(
    problem: Problem, q: jax.Array, k: jax.Array, v: jax.Array, other: jax.Array | None = None
) -> jax.Array:
    """Computes attention one head at a time, so that the scores fit in memory at any size."""
    group = q.shape[2] // k.shape[2]
    query, key = jnp.arange(q.shape[1])[:, None], jnp.arange(k.shape[1])
    if problem.cached:
        assert other is not None
        visible = key < other
    else:
        visible = (key <= query) | (not problem.causal)
    if problem.window:
        visible &= (query - problem.window[0] <= key) & (key <= query + problem.window[1])
    if problem.segmented:
        assert other is not None
        visible &= _same_segment(other)[:, 0]

    @jax.checkpoint
    def one_head(head: jax.Array) -> jax.Array:
        scores = q[:, :, head] @ k[:, :, head // group].mT * q.shape[-1] ** -0.5
        return jax.nn.softmax(scores, where=visible) @ v[:, :, head // group]

    return jnp.moveaxis(lax.map(one_head, jnp.arange(q.shape[2])), 0, 2)
