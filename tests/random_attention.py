"""Attention problems with their float64 answers, for the interpreter, the emulator and a card."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np

import pallas_kernels as pk
from pallas_kernels.attention.problem import Problem
from pallas_kernels.attention.search import ATTENTION
from pallas_kernels.attention.wgmma_plan import HEAD_SIZES
from pallas_kernels.hardware import H100
from support import assert_close, compile_clean, interpret, spec, wide

FLAGS = ("causal", "cached", "padded_keys", "padded_queries", "segmented", "masked", "biased")
einsum = functools.partial(np.einsum, optimize=True)


def draw(seed, longest=300):
    """Returns a random problem for the `wgmma` kernel, one of its configs, and any `kv_length`."""
    rng = np.random.default_rng(seed)
    batch, kv_heads = (int(size) for size in rng.permutation([1, rng.integers(1, 3)]))
    queries = int(rng.integers(1, 17 if seed % 3 == 0 else longest))
    keys = int(rng.integers(1, longest))
    problem = Problem(
        batch,
        queries,
        keys,
        kv_heads * int(rng.integers(1, 6 if queries <= 16 else 3)),
        kv_heads,
        int(rng.choice([64, 128])),
        dtype=str(rng.choice(["bfloat16", "float16"])),
        causal=bool(rng.integers(2)),
        cached=bool(rng.integers(2)),
    )
    offered = ATTENTION.tunable(problem).search_space(H100)
    lengths = rng.integers(0, keys + 1, batch) if problem.cached else None
    return problem, offered[rng.integers(len(offered))], lengths


def draw_masked(seed, card=H100, longest=200):
    """Returns a problem with any head size and any masks, and one of its configs on `card`."""
    rng = np.random.default_rng(seed)
    batch, kv_heads = (int(size) for size in rng.permutation([1, rng.integers(1, 3)]))
    flags = {name: bool(rng.random() < 0.3) for name in FLAGS}
    flags["padded_keys"] &= not flags["cached"]
    sizes = [32, 40, 64, 80, 96, 128, 192, 256]
    if card.arch.family == "sm90" and rng.random() < 0.7:  # What the wgmma kernels take.
        sizes = HEAD_SIZES
    problem = Problem(
        batch,
        int(rng.integers(1, 17 if seed % 4 == 0 else longest)),
        int(rng.integers(1, longest)),
        kv_heads * int(rng.integers(1, 3)),
        kv_heads,
        int(rng.choice(sizes)),
        dtype=str(rng.choice(["bfloat16", "float16"])),
        window=tuple(rng.integers(0, longest // 2, 2).tolist()) if rng.random() < 0.4 else None,
        **flags,
    )
    offered = ATTENTION.tunable(problem).search_space(card)
    return problem, offered[rng.integers(len(offered))]


def arrays_for(problem, seed=0):
    """Returns random values for the arguments that a problem's flags stand for."""
    rng = np.random.default_rng(seed)
    batch, queries, keys = problem.batch, problem.queries, problem.keys

    def like_scores():
        return [n if rng.random() < 0.7 else 1 for n in (batch, problem.heads, queries, keys)]

    def length(most):
        return rng.integers(-1, most + 3, batch) if seed % 2 else np.full(batch, most * 3 // 4)

    def blocks():
        """Makes a dense mask that hides some tiles wholly, some partly and some not at all."""
        shape = like_scores()
        shares = rng.choice([0, 0.5, 1], [*shape[:2], *(-(-n // 64) for n in shape[2:])])
        return rng.random(shape) < shares.repeat(64, 2).repeat(64, 3)[..., : shape[2], : shape[3]]

    def segments():
        ids = (rng.random((batch, max(queries, keys))) < 0.012).cumsum(axis=1)
        ids = ids % 2 if rng.random() < 0.3 else ids  # An id may come back.
        return ids[:, :queries], ids[:, :keys]

    def bias():
        """Makes a bias. With every third seed it is also an additive mask that hides whole rows."""
        dtype, values = ["float32", problem.dtype][seed % 2], rng.normal(size=like_scores())
        if seed % 3 == 2:
            rows, shares = (*values.shape[:3], 1), np.random.default_rng([seed, 1])
            hidden = shares.random(values.shape) < shares.choice([0, 0.5, 1], rows)
            huge = shares.choice([-1e4, -1e9, -1e30, -np.inf])
            values = np.where(hidden, max(huge, float(jnp.finfo(dtype).min)), values)
        return jnp.asarray(values, dtype)

    makers = {
        "kv_length": problem.cached and (lambda: length(keys)),
        "key_value_seq_lengths": problem.padded_keys and (lambda: length(keys)),
        "query_seq_lengths": problem.padded_queries and (lambda: length(queries)),
        "segment_ids": problem.segmented and segments,
        "mask": problem.masked and blocks,
        "bias": problem.biased and bias,
    }
    return {name: make() for name, make in makers.items() if make}


def check(problem, config=None, seed=0, gradients=True, **given):
    """Runs a problem on the current target, and compares every result with its float64 answer."""
    given = arrays_for(problem, seed) | given
    lengths, window = given.pop("kv_length", None), {"local_window_size": problem.window}
    arrays = operands(problem, lengths, seed)
    if seed % 3 == 1:  # An offset in all keys changes no result.
        arrays[1] += 16
    got = call(problem, gradients, config=config, **window)(*arrays, lengths, **given)
    assert len(got) == (4 + problem.biased if gradients else 1)
    wanted = expected(*arrays, problem.causal, lengths, **window, **given)
    assert_all_close(got, wanted, problem.dtype)


def check_interpreted(problem, lengths=None, gradients=False, **options):
    """Runs a problem in JAX's interpreter, and compares every result with its float64 answer."""
    arrays = operands(problem, lengths)
    results = interpret(call(problem, gradients, **options), *arrays, lengths)
    assert_all_close(results, expected(*arrays, problem.causal, lengths, options.get("scale")))


def compile_problem(problem, gradients=False, **options):
    """Compiles a problem for an H100, and requires that no kernel spills or is serialised."""
    q = spec((problem.batch, problem.queries, problem.heads, problem.head_size), problem.dtype)
    kv = spec((problem.batch, problem.keys, problem.kv_heads, problem.head_size), problem.dtype)
    lengths = spec((problem.batch,), "int32") if problem.cached else None
    return compile_clean(call(problem, gradients, **options), q, kv, kv, q, lengths)


def xla_launches(program):
    """Lists the kinds of the launches that XLA adds to a compiled program's own kernels."""
    entry = program.hlo[program.hlo.index("\nENTRY") :]
    return re.findall(r" (fusion|copy|transpose|pad|slice)\(", entry)


def operands(problem, lengths=None, seed=0):
    """Returns q, k, v and the output's gradient. A cache holds NaN and infinity past its length."""
    rng = np.random.default_rng(seed)
    q_shape = (problem.batch, problem.queries, problem.heads, problem.head_size)
    kv_shape = (problem.batch, problem.keys, problem.kv_heads, problem.head_size)
    q, k, v, grad = (rng.standard_normal(s) for s in (q_shape, kv_shape, kv_shape, q_shape))
    if lengths is not None:
        for row, length in enumerate(np.broadcast_to(lengths, problem.batch).clip(0)):
            k[row, length:], v[row, length:] = np.nan, np.inf
    return [jnp.asarray(x, problem.dtype) for x in (q, k, v, grad)]


def _allowed(
    position,
    key,
    local_window_size=None,
    query_seq_lengths=None,
    key_value_seq_lengths=None,
    segment_ids=None,
    mask=True,
):
    if local_window_size:
        left, right = local_window_size
        mask = mask & (position - left <= key) & (key <= position + right)
    if query_seq_lengths is not None:
        query = np.arange(position.shape[-2])[:, None]
        mask = mask & (query < np.reshape(query_seq_lengths, (-1, 1, 1, 1)))
    if key_value_seq_lengths is not None:
        mask = mask & (key < np.reshape(key_value_seq_lengths, (-1, 1, 1, 1)))
    if segment_ids is not None:
        mask = mask & (segment_ids[0][:, None, :, None] == segment_ids[1][:, None, None])
    return mask


class Expected(tuple):
    """Float64 results, and in `term_sizes` how large each value's terms are before they cancel."""

    def __new__(cls, results, term_sizes):
        self = super().__new__(cls, results)
        self.term_sizes = term_sizes
        return self


def expected(q, k, v, grad, causal=False, lengths=None, scale=None, bias=None, **masks):
    """Returns the output and the gradients of q, k, v and any bias, in float64."""
    (batch, queries, heads, size), (_, keys, kv_heads, _) = q.shape, k.shape
    scale, group = scale or size**-0.5, heads // kv_heads
    q, grad = wide(q), wide(grad)
    k, v = (np.repeat(np.nan_to_num(wide(x), posinf=0), group, axis=2) for x in (k, v))
    length = np.clip(keys if lengths is None else lengths, 0, keys).reshape(-1, 1, 1, 1)
    position = np.arange(queries)[:, None] + (0 if lengths is None else length - queries)
    visible = (np.arange(keys) < length) & ((np.arange(keys) <= position) | (not causal))
    visible = visible & _allowed(position, np.arange(keys), **masks)

    scores = einsum("btnh,bsnh->bnts", q, k) * scale
    if bias is not None:  # In float32, as in JAX, so that a huge bias leaves nothing of a score.
        scores = wide((scores + wide(bias)).astype(np.float32))
    scores = np.where(visible, scores, -1e300)
    weights = np.exp(scores - scores.max(-1, keepdims=True)) * visible
    weights /= np.maximum(weights.sum(-1, keepdims=True), 1e-300)
    weight_grads = einsum("btnh,bsnh->bnts", grad, v)
    centred = weight_grads - (weights * weight_grads).sum(-1, keepdims=True)
    score_grads = weights * centred * scale

    def per_key(factors, x):
        return einsum("bnts,btnh->bsnh", factors, x).reshape(batch, keys, -1, group, size).sum(3)

    out, q_grad = einsum("bnts,bsnh->btnh", weights, v), einsum("bnts,bsnh->btnh", score_grads, k)
    results = out, q_grad, per_key(score_grads, q), per_key(weights, grad)
    # A score's gradient is the difference of two sums over a head, each of which is rounded.
    spread = einsum("btnh,bsnh->bnts", grad**2, v**2)
    spread = (weights * scale) ** 2 * (spread + (weights * spread).sum(-1, keepdims=True))
    # A sound kernel's error does not grow with the keys' mean. The 1 is a key's usual variance.
    centred_k = k - k.mean(axis=1, keepdims=True)
    squares = [
        einsum("bnts,bsnh->btnh", weights**2, v**2),
        einsum("bnts,bsnh->btnh", spread, centred_k**2 + 1),
        per_key(spread, q**2),
        per_key(weights**2, grad**2),
    ]
    if bias is not None:
        shared = tuple(axis for axis, size in enumerate(bias.shape) if size == 1)
        results = *results, (score_grads / scale).sum(shared, keepdims=True)
        squares.append((spread / scale**2).sum(shared, keepdims=True))
    return Expected(results, [*map(np.sqrt, squares)])


def call(problem, gradients, **options):
    """Returns a jitted function of q, k, v, the output's gradient and `kv_length`.

    That function returns a tuple of the output and, with `gradients`, those of its operands.
    """

    def run(q, k, v, grad, lengths, bias=None, **masks):
        def attend(q, k, v, bias):
            return pk.attention(
                q, k, v, problem.causal, bias=bias, kv_length=lengths, **masks, **options
            )

        if not gradients:
            return (attend(q, k, v, bias),)
        out, pull_back = jax.vjp(attend, q, k, v, bias)
        return out, *jax.tree.leaves(pull_back(grad))

    return jax.jit(run)


def assert_all_close(results, wanted, dtype=None):
    sizes = getattr(wanted, "term_sizes", [None] * len(wanted))
    for got, want, size in zip(results, wanted, sizes, strict=False):
        error = None if size is None else functools.partial(np.multiply, size)
        # With one key a gradient is 0, less the rounding of terms that are near 1.
        assert_close(got, want, 2 * float(jnp.finfo(dtype or got.dtype).eps), 0.1, error)
