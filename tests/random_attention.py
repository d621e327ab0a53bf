"""Attention problems with their float64 answers, for the interpreter, the emulator and a card."""

import dataclasses
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np

import pallas_kernels as pk
from pallas_kernels.attention.problem import WIDEST_WINDOW, Problem
from pallas_kernels.attention.search import ATTENTION
from pallas_kernels.attention.wgmma_plan import HEAD_SIZES
from pallas_kernels.hardware import H100, current_card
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


def with_model_options(problem, seed, share=0.5):
    """Adds a soft cap, sinks, a traced window and a value head size, each with this chance."""
    rng = np.random.default_rng([seed, 2])
    capped, sinks, traced, own_size = (bool(x) for x in rng.random(4) < share)
    # The small caps bend scores of the usual size, and the largest takes tanh's series.
    cap = float(rng.choice([1, 3, 50, 1e6])) if capped else None
    problem = dataclasses.replace(problem, soft_cap=cap, sinks=sinks)
    if traced:
        problem = dataclasses.replace(problem, window=WIDEST_WINDOW, traced_window=True)
    if own_size:
        problem = problem.with_head_sizes(problem.head_size, int(rng.choice([*HEAD_SIZES, 24])))
    return problem


def draw_masked(seed, card=H100, longest=200, model_options=0):
    """Returns a problem with any head size and any masks, and one of its configs on `card`.

    `model_options` is the chance of each of those that `with_model_options` adds.
    """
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
    problem = with_model_options(problem, seed, model_options)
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

    def sinks():
        """Makes sinks that take anything from no weight to most of it."""
        values = rng.normal(np.log(keys) / 2, 2, problem.heads)
        values[rng.random(problem.heads) < 0.1] = -np.inf
        return jnp.asarray(values, ["float32", problem.dtype][seed // 2 % 2])

    def window():
        """Makes a traced window. A side may be negative, or set no limit."""
        sides = [rng.integers(keys), rng.integers(keys), 0, -3, np.iinfo(np.int32).max]
        return tuple(
            jnp.int32(side) for side in rng.choice(sides, 2, p=[0.35, 0.35, 0.1, 0.1, 0.1])
        )

    makers = {
        "kv_length": problem.cached and (lambda: length(keys)),
        "key_value_seq_lengths": problem.padded_keys and (lambda: length(keys)),
        "query_seq_lengths": problem.padded_queries and (lambda: length(queries)),
        "segment_ids": problem.segmented and segments,
        "mask": problem.masked and blocks,
        "bias": problem.biased and bias,
        "sinks": problem.sinks and sinks,
        "local_window_size": problem.traced_window and window,
    }
    return {name: make() for name, make in makers.items() if make}


def check(problem, config=None, seed=0, gradients=True, **given):
    """Runs a problem on the current target, and compares every result with its float64 answer."""
    given = arrays_for(problem, seed) | given
    lengths = given.pop("kv_length", None)
    options = static_options(problem)
    arrays = operands(problem, lengths, seed)
    if seed % 3 == 1:  # An offset in all keys must not add to the error of any result.
        arrays[1] += 16
        # If the offset moved the scores, a sink or a cap would leave some rows only underflow.
        if problem.sinks or problem.soft_cap:
            arrays[0] -= arrays[0].mean(axis=3, keepdims=True)
    got = call(problem, gradients, config=config, **options)(*arrays, lengths, **given)
    assert len(got) == (4 + problem.biased + problem.sinks if gradients else 1)
    wanted = expected(*arrays, problem.causal, lengths, **options, **given)
    assert_all_close(got, wanted, problem.dtype)


def call_with_options(rng, seed):
    """A family of `random_calls`: masks with a soft cap, sinks, a traced window or a value size."""
    problem, config = draw_masked(seed, current_card(), model_options=0.7)
    gradients = rng.random() < 0.6
    yield f"{problem.key} cap={problem.soft_cap} {gradients=} {config}"
    check(problem, config, seed, gradients)


def check_interpreted(problem, lengths=None, gradients=False, **options):
    """Runs a problem in JAX's interpreter, and compares every result with its float64 answer."""
    arrays = operands(problem, lengths)
    results = interpret(call(problem, gradients, **options), *arrays, lengths)
    assert_all_close(results, expected(*arrays, problem.causal, lengths, options.get("scale")))


def compile_problem(problem, gradients=False, **options):
    """Compiles a problem for an H100, and requires that no kernel spills or is serialised."""
    arrays = [spec(shape, problem.dtype) for shape in shapes_of(problem)]
    lengths = spec((problem.batch,), "int32") if problem.cached else None
    given = {"sinks": spec((problem.heads,), "float32")} if problem.sinks else {}
    if problem.traced_window:
        given["local_window_size"] = (spec((), "int32"),) * 2
    fn = call(problem, gradients, **static_options(problem), **options)
    return compile_clean(lambda *xs: fn(*xs[:-1], **xs[-1]), *arrays, lengths, given)


def static_options(problem):
    """Returns the arguments of a problem that must be known while tracing."""
    window = {} if problem.traced_window else {"local_window_size": problem.window}
    return {"logits_soft_cap": problem.soft_cap, **window}


def shapes_of(problem):
    """Returns the shapes of q, k, v and the output."""
    queries = problem.batch, problem.queries, problem.heads
    keys = problem.batch, problem.keys, problem.kv_heads
    size, value_size = problem.head_size, problem.value_size
    return (*queries, size), (*keys, size), (*keys, value_size), (*queries, value_size)


def xla_launches(program):
    """Lists the kinds of the launches that XLA adds to a compiled program's own kernels."""
    entry = program.hlo[program.hlo.index("\nENTRY") :]
    return re.findall(r" (fusion|copy|transpose|pad|slice)\(", entry)


def operands(problem, lengths=None, seed=0):
    """Returns q, k, v and the output's gradient. A cache holds NaN and infinity past its length."""
    rng = np.random.default_rng(seed)
    q, k, v, grad = (rng.standard_normal(shape) for shape in shapes_of(problem))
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
        left, right = map(int, local_window_size)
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

    def __new__(cls, results, term_sizes, has_sinks):
        self = super().__new__(cls, results)
        self.term_sizes, self.has_sinks = term_sizes, has_sinks
        return self


def expected(
    q,
    k,
    v,
    grad,
    causal=False,
    lengths=None,
    scale=None,
    bias=None,
    logits_soft_cap=None,
    sinks=None,
    **masks,
):
    """Returns the output and the gradients of q, k, v, any bias and any sinks, in float64."""
    (batch, queries, heads, size), (_, keys, kv_heads, _) = q.shape, k.shape
    scale, group = scale or size**-0.5, heads // kv_heads
    q, grad = wide(q), wide(grad)
    k, v = (np.repeat(np.nan_to_num(wide(x), posinf=0), group, axis=2) for x in (k, v))
    length = np.clip(keys if lengths is None else lengths, 0, keys).reshape(-1, 1, 1, 1)
    position = np.arange(queries)[:, None] + (0 if lengths is None else length - queries)
    visible = (np.arange(keys) < length) & ((np.arange(keys) <= position) | (not causal))
    visible = visible & _allowed(position, np.arange(keys), **masks)

    scores = einsum("btnh,bsnh->bnts", q, k) * scale
    slope = scale  # The derivative of a logit by the product of its query and its key.
    if logits_soft_cap:
        tanh = np.tanh(scores / logits_soft_cap)
        scores, slope = logits_soft_cap * tanh, scale * (1 - tanh**2)
    if bias is not None:  # In float32, as in JAX, so that a huge bias leaves nothing of a score.
        scores = wide((scores + wide(bias)).astype(np.float32))
    scores = np.where(visible, scores, -1e300)
    sink = -np.inf if sinks is None else wide(sinks)[:, None, None]
    largest = np.maximum(scores.max(-1, keepdims=True), sink)
    weights, sink_weights = np.exp(scores - largest) * visible, np.exp(sink - largest)
    total = np.maximum(weights.sum(-1, keepdims=True) + sink_weights, 1e-300)
    weights, sink_weights = weights / total, sink_weights / total
    weight_grads = einsum("btnh,bsnh->bnts", grad, v)
    delta = (weights * weight_grads).sum(-1, keepdims=True)
    logit_grads = weights * (weight_grads - delta)
    score_grads = logit_grads * slope

    def per_key(factors, x):
        per_head = einsum("bnts,btnh->bsnh", factors, x)
        return per_head.reshape(batch, keys, kv_heads, group, -1).sum(3)

    out, q_grad = einsum("bnts,bsnh->btnh", weights, v), einsum("bnts,bsnh->btnh", score_grads, k)
    results = out, q_grad, per_key(score_grads, q), per_key(weights, grad)
    # A score's gradient is the difference of two sums over a head, each of which is rounded.
    spread = einsum("btnh,bsnh->bnts", grad**2, v**2)
    delta_spread = (weights * spread).sum(-1, keepdims=True)
    logit_spread = weights**2 * (spread + delta_spread)
    spread = logit_spread * slope**2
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
        results = *results, logit_grads.sum(shared, keepdims=True)
        squares.append(logit_spread.sum(shared, keepdims=True))
    if sinks is not None:
        results = *results, -(sink_weights * delta).sum((0, 2, 3))
        squares.append((sink_weights**2 * delta_spread).sum((0, 2, 3)))
    return Expected(results, [*map(np.sqrt, squares)], sinks is not None)


def call(problem, gradients, **options):
    """Returns a jitted function of q, k, v, the output's gradient and `kv_length`.

    That function returns a tuple of the output and, with `gradients`, those of its operands.
    """

    def run(q, k, v, grad, lengths, bias=None, sinks=None, **masks):
        def attend(q, k, v, bias, sinks):
            return pk.attention(
                q,
                k,
                v,
                problem.causal,
                bias=bias,
                sinks=sinks,
                kv_length=lengths,
                **masks,
                **options,
            )

        if not gradients:
            return (attend(q, k, v, bias, sinks),)
        out, pull_back = jax.vjp(attend, q, k, v, bias, sinks)
        return out, *jax.tree.leaves(pull_back(grad))

    return jax.jit(run)


def assert_all_close(results, wanted, dtype=None):
    sizes = getattr(wanted, "term_sizes", [None] * len(wanted))
    for got, want, size in zip(results, wanted, sizes, strict=False):
        error = None if size is None else functools.partial(np.multiply, size)
        # With one key a gradient is 0, less the rounding of terms that are near 1.
        least_scale = 0.1
        # Beside a faint sink it is nearly 0, but the output is no longer an exact copy of a value.
        if getattr(wanted, "has_sinks", False):
            least_scale = max(least_scale, size.max() / 4)
        assert_close(got, want, 2 * float(jnp.finfo(dtype or got.dtype).eps), least_scale, error)
