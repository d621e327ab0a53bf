"""Seeded calls of every kernel, over shapes, types, batch axes and configs, for the emulator.

benchmarks/fuzz_kernels.py runs thousands of them, and the tests a few.
"""

import dataclasses
import functools
import math
import random

import jax
import jax.numpy as jnp
import numpy as np

import pallas_kernels as pk
import random_attention
import random_convs
import random_quantized
import random_rows
from pallas_bench.emulator.context import Emulation, emulating
from pallas_kernels import hardware, op
from pallas_kernels.attention import problem as attention_problem
from pallas_kernels.attention.search import ATTENTION
from pallas_kernels.conv import problem as conv_problem
from pallas_kernels.conv.api import run_pass
from pallas_kernels.conv.search import CONV
from pallas_kernels.matmul import problem as matmul_problem
from pallas_kernels.matmul.search import MATMUL
from support import assert_close, normal, rounding_of, wide

FLOATS = ["bfloat16", "float16", "float32"]


def size(rng, most):
    """Narrow, aligned and ragged sizes are about equally likely."""
    narrow = rng.choice([1, 2, 3, 4, 7, 8, 9, 12, 16, 24, 32])
    aligned = rng.choice([16, 64, 128]) * rng.randint(1, 4)
    return min(
        most, rng.choice([narrow, aligned, aligned + rng.choice([-1, 1, 8]), rng.randint(1, most)])
    )


def any_config(rng, tunable):
    """The default for the card, or one that the tuner might try."""
    offered = tunable.search_space(hardware.current_card())
    return None if rng.random() < 0.4 else rng.choice(offered)


def matmul(rng, seed):
    weights = rng.choice(["dense", "dense", "int8", "packed"])
    dense = weights == "dense"
    dtype = rng.choice(FLOATS if dense else FLOATS[:2])
    m, n = size(rng, 300), size(rng, 300)
    k = rng.choice([1024, 4096]) if m * n <= 4096 and rng.random() < 0.5 else size(rng, 500)
    a_batch, b_batch = rng.choice([((), ()), ((), ()), ((2,), ()), ((3,), (3,)), ((2, 1), (2,))])
    transpose_b = weights != "packed" and rng.random() < 0.4
    activation, has_bias = rng.choice([None, None, "gelu", "silu", "relu"]), rng.random() < 0.5
    gradients = rng.random() < 0.12 and activation != "relu"  # Its step would amplify rounding.
    out_dtype = dtype if gradients else rng.choice(FLOATS)
    shift = 0 if gradients else rng.choice([0, 0, 8])
    a = (normal(seed, (*a_batch, m, k), dtype) + shift) / (math.sqrt(k) * (1 if dense else 64))
    if seed % 3 == 0 and dtype != "float16":  # Rows of very different sizes.
        a *= jnp.asarray(2.0 ** -(np.arange(m) % 4 * 5), dtype)[:, None]
    b = normal(seed + 1, (*b_batch, k, n), dtype if dense else "int8")
    bias, scales = normal(seed + 2, (n,), dtype), normal(seed + 3, (*b_batch, n), "float32")
    batch = math.prod(np.broadcast_shapes(a_batch, b_batch))
    residual_dtype = rng.choice([None, None, None, out_dtype, out_dtype, rng.choice(FLOATS)])
    residual = normal(
        seed + 4, (*np.broadcast_shapes(a_batch, b_batch), m, n), residual_dtype or dtype
    )
    problem = matmul_problem.Problem(
        batch=batch if b_batch else 1,
        m=m if b_batch else m * batch,
        n=n,
        k=k,
        dtype=dtype,
        out_dtype=out_dtype,
        weights=weights,
        transpose_b=transpose_b,
        bias=has_bias,
        activation=activation,
        residual=residual_dtype,
    )
    config = any_config(rng, MATMUL.tunable(problem))
    yield f"{problem.key} {a_batch} {b_batch} {gradients=} {shift=} {config}"

    def ours(a, b, bias, residual):
        right = pk.quantize(b, scales) if weights == "packed" else b.mT if transpose_b else b
        keywords = {"bias": bias if has_bias else None, "activation": activation}
        keywords["residual"] = residual if residual_dtype else None
        return pk.matmul(a, right, transpose_b, out_dtype, config, **keywords)

    def plain(a, b, bias, residual):
        out = a @ b * (scales[..., None, :] if weights == "packed" else 1) + bias * has_bias
        out = getattr(jax.nn, activation)(out) if activation else out
        return out + residual * bool(residual_dtype)

    def results(fn, *arrays):
        if a_batch == b_batch != () and weights != "packed" and seed % 2:
            fn = jax.vmap(fn, (0, 0, None, 0))
        if not gradients:
            return [fn(*arrays)]
        return random_rows.with_gradients(fn)(*arrays)

    with jax.enable_x64():
        widened = wide(a), wide(b) if dense else b, wide(bias), wide(residual)
        want = [*map(np.asarray, jax.jit(functools.partial(results, plain))(*widened))]
    errors = rounding_of(functools.partial(results, plain), *widened)
    summed = 2**-10 if dtype == "float32" else 2**-14
    outputs = jax.jit(functools.partial(results, ours))(a, b, bias, residual)
    for index, (got, expected) in enumerate(zip(outputs, want, strict=True)):
        tolerance = (summed + float(jnp.finfo(got.dtype).eps)) * (4 if gradients else 1)
        # The result of a long sum may be small by chance.
        assert_close(got, expected, tolerance, 1 + shift, errors(index))


def fusions(rng, seed):
    """A public fusion around a matmul. Half of the calls have the one row that a prologue takes."""
    name = ["gated_matmul", "mlp", "norm_matmul", "gated_matmul", "swiglu_matmul"][seed % 5]
    storage = rng.choice(["dense", "dense", "int8", "packed", "int4"])
    dtype = rng.choice(FLOATS if storage == "dense" else FLOATS[:2])
    m = rng.choice([1, size(rng, 200)])
    k = 64 * rng.randint(2, 6) if storage == "int4" or rng.random() < 0.7 else 8 + size(rng, 400)
    n = 64 * rng.randint(1, 3) if storage == "int4" or rng.random() < 0.6 else size(rng, 200)
    gated = name == "gated_matmul" or (name == "mlp" and rng.random() < 0.5)
    norms = {"norm_matmul": ["rms", "layer"], "swiglu_matmul": [None]}
    norm = rng.choice(norms.get(name, [None, "rms", "layer"]))
    activation = None if name == "swiglu_matmul" else rng.choice(["silu", "gelu", None])
    transpose_b = storage in ("dense", "int8") and rng.random() < 0.4
    has_bias, gradients, mapped = rng.random() < 0.5, rng.random() < 0.25, rng.random() < 0.15
    yield (
        f"{name} {m}x{n}x{k} {dtype} {storage} {norm=} {activation} {gated=} {transpose_b=} "
        f"{has_bias=} {gradients=} {mapped=}"
    )

    def matrix(seed, rows, columns):
        """Returns the weights as a kernel takes them, and their values."""
        w = normal(seed, (rows, columns), dtype) / math.sqrt(rows)
        if storage == "int8":  # These have no scales, so most are 0 to keep the results small.
            w = jnp.round(w * math.sqrt(rows) / 4).astype("int8")
        if storage in ("dense", "int8"):
            return w.T if transpose_b else w, wide(w)
        packed = (
            pk.quantize(w, dtype="int4", group_size=64) if storage == "int4" else pk.quantize(w)
        )
        return packed, wide(packed.dequantize())

    columns = 2 * n if gated else n
    x = normal(seed, (*[2] * mapped, m, 2 * k if name == "swiglu_matmul" else k), dtype)
    (up, up_values), (down, down_values) = matrix(seed + 1, k, columns), matrix(seed + 2, n, k)
    vectors = [normal(seed + 3 + i, (length,), dtype) for i, length in enumerate([k, k, columns])]
    trained = [up, down] if storage == "dense" else []

    def ours(x, scale, shift, bias, *trained):
        (first, second), bias = trained or (up, down), bias if has_bias else None
        given = {None: None, "rms": pk.RMSNorm(scale), "layer": pk.LayerNorm(scale, shift)}[norm]
        if name == "swiglu_matmul":
            return pk.swiglu_matmul(x, first, bias=bias, transpose_b=transpose_b)
        options = {"norm": given, "activation": activation, "transpose_b": transpose_b}
        if name == "mlp":
            return pk.mlp(x, first, second, bias, residual=x, gated=gated, **options)
        return getattr(pk, name)(x, w=first, bias=bias, **options)

    def plain(x, scale, shift, bias, *trained):
        first, second = [w.T if transpose_b else w for w in trained] or (up_values, down_values)
        act = getattr(jax.nn, activation) if activation else lambda y: y
        y = jax.nn.silu(x[:, :k]) * x[:, k:] if name == "swiglu_matmul" else x
        if norm:
            y = y - y.mean(axis=1, keepdims=True) if norm == "layer" else y
            y = y / jnp.sqrt((y * y).mean(axis=1, keepdims=True) + 1e-6) * scale
            y = y + shift if norm == "layer" else y
        y = y @ first + bias * has_bias
        y = act(y[:, :n]) * y[:, n:] if gated else act(y)
        return y @ second + x if name == "mlp" else y

    def results(fn, *arrays):
        fn = jax.vmap(fn, (0, *[None] * (len(arrays) - 1))) if mapped else fn
        return random_rows.with_gradients(fn)(*arrays) if gradients else [fn(*arrays)]

    widened = [wide(array) for array in (x, *vectors, *trained)]
    with jax.enable_x64():
        want = [*map(np.asarray, jax.jit(functools.partial(results, plain))(*widened))]
    errors = rounding_of(functools.partial(results, plain), *widened)
    outputs = jax.jit(functools.partial(results, ours))(x, *vectors, *trained)
    # The rows that go into each matmul are rounded, and so is the result.
    tolerance = max(float(jnp.finfo(dtype).eps), 2**-10) * (4 if gradients else 2)
    for index, (got, expected) in enumerate(zip(outputs, want, strict=True)):
        assert_close(got, expected, tolerance, 1, errors(index))


def conv(rng, seed):
    side = rng.choice([2, 4, 9])
    problem = conv_problem.Problem(
        batch=size(rng, 600 // side**2),
        height=rng.randint(1, side),
        width=rng.randint(1, side),
        in_channels=size(rng, 80),
        out_channels=rng.choice([size(rng, 140), size(rng, 140), 32, 64]),
        size=rng.choice([1, 3, 3]),
        dtype=rng.choice(FLOATS),
        computes=rng.choice(list(conv_problem.OPERANDS)),
    )
    config = any_config(rng, CONV.tunable(problem)) or pk.ConvConfig()
    shift = rng.choice([0, 0, 4])
    yield f"{problem.key} {shift=} {config}"
    given, answers = random_convs.arrays(problem, seed, shift)
    call = op.Call(problem, hardware.current_card(), config)
    operands = (given[name] for name in conv_problem.OPERANDS[problem.computes])
    got = jax.jit(functools.partial(run_pass, call))(*operands)
    grad, x, kernel = map(wide, given.values())
    passes = functools.partial(random_convs.value_and_gradients, random_convs.plain)
    error = rounding_of(passes, x, kernel, grad)(list(answers).index(problem.computes))
    assert_close(got, answers[problem.computes], 2**-7, 1, error)


def attention(rng, seed):
    decoding, kv_heads = rng.random() < 0.4, rng.choice([1, 1, 2])
    problem = attention_problem.Problem(
        batch=rng.choice([1, 1, 2]),
        queries=rng.randint(1, 16) if decoding else size(rng, 260),
        keys=size(rng, 700 if decoding else 260),
        heads=kv_heads * rng.choice([1, 2, 3, 5, 8] if decoding else [1, 1, 2]),
        kv_heads=kv_heads,
        head_size=rng.choice([64, 128]),
        dtype=rng.choice(FLOATS[:2]),
        causal=rng.random() < 0.5,
        cached=rng.random() < 0.4,
    )
    config, gradients = any_config(rng, ATTENTION.tunable(problem)), rng.random() < 0.25
    hopper = hardware.current_card().arch.family == "sm90"
    if gradients and not problem.cached and rng.random() < 0.6 and hopper:
        whole = {name: 8 * math.ceil(getattr(problem, name) / 8) for name in ("queries", "keys")}
        problem, config = (
            dataclasses.replace(problem, **whole),
            pk.AttentionConfig(fused_backward=True),
        )
    lengths = np.array([rng.randint(0, problem.keys) for _ in range(problem.batch)])
    lengths = lengths if problem.cached else None
    shift, mapped = rng.choice([0, 0, 16 if gradients else 4]), seed % 4 == 1
    yield f"{problem.key} {lengths=} {gradients=} {shift=} {mapped=} {config}"
    q, k, v, grad = random_attention.operands(problem, lengths, seed)
    arrays = q, k + shift, v if gradients else v + 8 * shift, grad
    fn = random_attention.call(problem, gradients, config=config)
    if mapped:
        got = jax.vmap(fn)(*jax.tree.map(lambda x: x[:, None], (*arrays, lengths)))
        got = [x[:, 0] for x in got]
    else:
        got = fn(*arrays, lengths)
    want = random_attention.expected(*arrays, problem.causal, lengths)
    random_attention.assert_all_close(got, want)


def rows(rng, seed):
    name, dtype = rng.choice(list(random_rows.OPERATIONS)), rng.choice(FLOATS)
    width = rng.choice([size(rng, 130), size(rng, 600), 8 * size(rng, 600), rng.randint(1, 40_000)])
    count = size(rng, max(2, min(600, 2**17 // width)))
    fields = {}
    if rng.random() < 0.4 and name not in ("sum", "elementwise"):
        fields = {
            "threads": rng.choice([None, 1, 2, 4, 8, 16, 32, 128, 128]),
            "segment": rng.choice([None, 256, 1024, 4096]),
            "resident": rng.choice([None, None, True, False]),
            "cluster": rng.choice([None, None, None, 2, 8]),
        }
    ours, _, _ = random_rows.OPERATIONS[name]
    args = random_rows.operands(name, count, width, dtype, rng, seed)
    try:
        configured = functools.partial(ours, config=pk.RowConfig(**fields))
        jax.eval_shape(configured, *args)
        # Past this a thread's values spill, and compiling takes minutes.
        held = min(fields.get("segment") or width, width) // (fields.get("threads") or width)
        ours, fields = (configured, fields) if held <= 128 else (ours, {})
    except pk.ConfigError:
        fields = {}
    gradients = rng.random() < 0.5
    yield f"{name} {dtype} {count}x{width} {gradients=} {fields}"
    fn = random_rows.with_gradients(ours) if gradients else lambda *args: [ours(*args)]
    random_rows.check(name, fn, args, run=lambda fn, *args: fn(*args), gradients=gradients)


def ragged(rng, seed):
    """`ragged_dot` on some or all of its groups, and in a third of the calls its gradients."""
    m, n, k = size(rng, 300), size(rng, 200), size(rng, 200)
    groups, before, after = (
        rng.choice([1, 2, 5, 30, 31]),
        rng.choice([0, 1, 40]),
        rng.choice([0, 3]),
    )
    sizes, dtype = random_quantized.draw_sizes(rng, m, before + groups + after), rng.choice(FLOATS)
    offset, precision = before if before or after else None, rng.choice([None, "default"])
    gradients = groups < 30 and rng.random() < 1 / 3
    yield f"ragged_dot {dtype} {m}x{n}x{k} {groups=} {offset=} {gradients=} sizes={list(sizes)}"
    x, w, grad = (
        normal(seed + i, x, dtype) for i, x in enumerate([(m, k), (groups, k, n), (m, n)])
    )

    def ours(x, w):
        return pk.ragged_dot(x, w, sizes, precision, group_offset=offset)

    every_w = np.pad(wide(w), [(before, after), (0, 0), (0, 0)])
    got, wanted = [ours(x, w)], [random_quantized.grouped(x, every_w, sizes)]
    if gradients:
        dx, dw = random_quantized.grouped(x, every_w, sizes, grad)
        got, wanted = [*got, *jax.vjp(ours, x, w)[1](grad)], [*wanted, dx, dw[before:][:groups]]
    for result, want in zip(got, wanted, strict=True):
        assert_close(
            result, want, 2**-10 * (dtype == "float32") + 2e-5 + float(jnp.finfo(dtype).eps)
        )


FAMILIES = {
    "matmul": matmul,
    "conv": conv,
    "attention": attention,
    "attention_options": random_attention.call_with_options,
    "rows": rows,
    "fusions": fusions,
    "checkpoints": random_quantized.checkpoint_call,
    "ragged": ragged,
}
# A card of each generation but Hopper.
OTHER_CARDS = ("a100", "a10", "l4", "b200", "rtx5090")


def check(family, seed, announce=print, card=hardware.H100):
    """Raises if the call is wrong or has a hazard. Returns how many kernels it launched.

    A family yields what it has drawn before it runs it, so that a failure says what failed.
    """
    rng = random.Random(f"{family} {seed}")
    # With four SMs, a block takes several tiles, as it would of a large problem.
    card = dataclasses.replace(card, sms=rng.choice([card.sms, card.sms, 4]))
    with emulating(emulation := Emulation(card, seed)):
        for drawn in FAMILIES[family](rng, seed):
            announce(f"{drawn} on {card.sms} SMs of {card.name}")
    assert emulation.launches, "no kernel ran"
    return emulation.launches
