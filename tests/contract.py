"""Every public op under each of JAX's transformations, on four host devices.

As a program, it reads lines of "target op setting", and answers each with a line of JSON.
"""

import concurrent.futures
import contextlib
import dataclasses
import functools
import json
import re
import sys
import traceback

import jax
import jax.numpy as jnp
import numpy as np
from jax import P, lax

import pallas_bench as pb
import pallas_kernels as pk
from pallas_bench.codegen import compiler
from pallas_kernels.hardware import H100, on_xla
from random_quantized import Checkpoint
from support import assert_close, normal, wide

DEVICES = 4
MOVES = re.compile(r" (?:all-gather|all-to-all|collective-permute)(?:-start)?\(.*")
AUTO, EXPLICIT = jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit


@dataclasses.dataclass
class Op:
    """Each operand is a shape or an array, and a spec over the mesh axes "x" and "y"."""

    ours: object
    plain: object
    operands: list
    result: P
    per_device: bool = True  # Whether each device's parts alone give its part of the result.
    dtype: str = "bfloat16"

    def arrays(self):
        def array(seed, x):
            return normal(seed, x, self.dtype) / 2 if isinstance(x, tuple) else jnp.asarray(x)

        return [array(seed, x) for seed, (x, _) in enumerate(self.operands)]

    @property
    def specs(self):
        return tuple(spec for _, spec in self.operands)


def _layer(multiply):
    return lambda x, w, b, r: jax.nn.gelu(multiply(x, w) + b) + r


def _fused(op):
    return lambda x, w, b, r: op(x, w, bias=b, activation="gelu", residual=r)


@functools.cache
def _int4():
    """Made in a thread of its own, and so outside the test's mesh and trace."""
    weights = np.random.default_rng(2).normal(0, 0.1, (128, 64)).astype("float32")
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        packed = thread.submit(pk.quantize, weights, dtype="int4", group_size=64).result()
    return jax.tree.map(np.asarray, packed)


def _stored(checkpoint, shape, ours, plain, x, result, per_device=True):
    """An op of `x` and a checkpoint's weights, whose tensors are operands too, and so traced."""
    (qweight, scales, *others), matrix = checkpoint.tensors(0, shape)

    def on_tensors(x, qweight, *others):
        return ours(x, checkpoint.read(qweight, scales, *others))

    operands = [x, *((tensor, P()) for tensor in (qweight, *others))]
    return Op(on_tensors, lambda x, *_: plain(x, matrix.astype("f")), operands, result, per_device)


def _fp8(x):
    return x.astype("float8_e4m3fn")


def _ragged_dot(x, w, sizes):
    group = (jnp.arange(len(x))[:, None] >= sizes.cumsum()).sum(axis=1)
    return jnp.einsum("mk,gkn,mg->mn", x, w, jax.nn.one_hot(group, len(w)))


def _conv(x, w):
    return lax.conv_general_dilated(
        x, w, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC")
    )


def _attention(fn):
    return lambda q, k, v, n: fn(q, k, v, is_causal=True, key_value_seq_lengths=n)


def _model_attention(fn):
    """A soft cap, sinks, a traced window, and values with a head size of their own."""
    return lambda q, k, v, sinks, left: fn(
        q, k, v, True, logits_soft_cap=0.5, sinks=sinks, local_window_size=(left, 0)
    )


def _rms_norm(x, scale):
    return x * lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6) * scale


def _cross_entropy(logits, labels):
    return -(jax.nn.log_softmax(logits) * jax.nn.one_hot(labels, logits.shape[-1])).sum(-1)


def _gated(x, y):
    return jax.nn.softplus(x) * y


def _layer_norm(x, scale, bias):
    return _rms_norm(x - x.mean(-1, keepdims=True), scale) + bias


def _swiglu(x):
    gate, up = jnp.split(x, 2, axis=-1)
    return jax.nn.silu(gate) * up


def _with_skip(fn):
    """Uses both results of `fn`, in a product, where no terms can cancel."""

    def block(*arrays):
        out, skip = fn(*arrays)
        return out * jnp.square(skip).mean(-1, keepdims=True)

    return block


def _packed_attention(qkv):
    return jax.nn.dot_product_attention(*jnp.split(qkv, [2, 3], axis=2), is_causal=True)


def _append_kv_cache(qkv, k_cache, v_cache, start, cos, sin):
    (first, second), cos, sin = jnp.split(qkv, 2, axis=-1), cos[:, :, None], sin[:, :, None]
    turned = jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)
    is_new = (jnp.arange(k_cache.shape[1]) == start[:, None])[..., None, None]
    k_cache = jnp.where(is_new, turned[:, :, 1:2], k_cache)
    return turned[:, :, :1], k_cache, jnp.where(is_new, qkv[:, :, 2:], v_cache)


def _joined(fn):
    return lambda *arrays: jnp.concatenate(fn(*arrays), axis=1)


def _both(name, module, **keywords):
    return [functools.partial(getattr(one, name), **keywords) for one in (pk, module)]


ROWS = ((4, 8, 64), P("x", "y"))
WIDE_ROWS = ((32, 128), P("x"))
ACT_ORDER = Checkpoint("gptq", 64, act_order=True)
VECTOR = ((64,), P())
HEADS = P("x", None, "y")
LABELS = np.where(np.arange(32) % 5, np.arange(32), -100).reshape(4, 8).astype("int32")
INT8 = np.random.default_rng(0).integers(-128, 128, (64, 64), "int8")
SCALES = np.random.default_rng(1).uniform(0.002, 0.01, (64, 2)).astype("float32")
GROUP_SIZES = np.int32([7, 20, 0, 15])
OUTPUT_PROJECTION = (((2, 3), (0, 1)), ((), ()))
OPS = {
    "matmul": Op(
        _fused(pk.matmul),
        _layer(jnp.matmul),
        [((4, 8, 64), P("x")), ((64, 128), P(None, "y")), ((128,), P("y")), ((4, 8, 128), HEADS)],
        HEADS,
    ),
    "matmul_contraction": Op(
        _fused(pk.matmul),
        _layer(jnp.matmul),
        [((32, 128), P("x", "y")), ((128, 64), P("y")), VECTOR, ((32, 64), P("x"))],
        P("x"),
        per_device=False,
    ),
    "quantize": Op(
        lambda x, w: pk.matmul(x, pk.quantize(w, np.full(64, 0.01, "float32"))),
        lambda x, w: x @ (w * 0.01),
        [ROWS, (INT8, P())],
        P("x", "y"),
    ),
    "tensor_scales": Op(
        lambda a, b, *scales: pk.matmul(a, b, True, scales=scales),
        lambda a, b, s, t: (a * 1.0 @ (b * 1.0).T) * s * t,
        [(INT8, P("x")), (INT8, P("y")), (SCALES[0, :1], P()), (SCALES[1, :1], P())],
        P("x", "y"),
    ),
    "int4": Op(
        lambda x: pk.matmul(x, _int4()),
        lambda x: x @ _int4().dequantize(),
        [((32, 128), P("x"))],
        P("x"),
    ),
    "from_gptq": _stored(ACT_ORDER, (128, 64), pk.matmul, jnp.matmul, WIDE_ROWS, P("x")),
    "from_gptq_mlp": _stored(
        ACT_ORDER,
        (128, 128),
        lambda x, w: pk.mlp(x, w, w, norm=pk.RMSNorm()),
        lambda x, w: jax.nn.gelu(_rms_norm(x, 1) @ w) @ w,
        WIDE_ROWS,
        P("x"),
    ),
    "from_gptq_experts": _stored(
        ACT_ORDER,
        (4, 128, 64),
        lambda x, w: pk.ragged_dot(x, w, GROUP_SIZES),
        lambda x, w: _ragged_dot(x, w, GROUP_SIZES),
        ((48, 128), P()),
        P(),
    ),
    "from_awq": _stored(
        Checkpoint("awq", 64),
        (128, 64),
        lambda x, w: pk.dot_general(x, w, (((1,), (0,)), ((), ()))),
        jnp.matmul,
        WIDE_ROWS,
        P("x"),
    ),
    "row_scales": Op(
        lambda a, b, *scales: pk.matmul(a, b, True, scales=scales),
        lambda a, b, rows, columns: (a * 1.0 @ (b * 1.0).T) * rows[:, None] * columns,
        [(INT8, P("x")), (INT8, P("y")), (SCALES[:, 0], P("x")), (SCALES[:, 1], P("y"))],
        P("x", "y"),
    ),
    "block_scales": Op(
        lambda a, b, *scales: pk.matmul(_fp8(a), _fp8(b), True, scales=[*scales]),
        lambda a, b, s, t: (
            (_fp8(a).astype("f") * s.repeat(128, 1)) @ (_fp8(b).astype("f") * t.repeat(128, 1)).T
        ),
        [
            (np.tile(INT8, 4), P("x", "y")),
            (np.tile(INT8.T, 4), P(None, "y")),
            (SCALES, P("x", "y")),
            (SCALES[:1], P(None, "y")),
        ],
        P("x"),
        per_device=False,
    ),
    "gated_matmul": Op(
        lambda x, w, bias: pk.gated_matmul(x, w, bias=bias),
        lambda x, w, bias: jax.nn.silu(x @ w[:, 0] + bias[0]) * (x @ w[:, 1] + bias[1]),
        [((4, 8, 64), P("x")), ((64, 2, 128), P(None, None, "y")), ((2, 128), P(None, "y"))],
        HEADS,
    ),
    "gated_matmul_contraction": Op(
        lambda x, w, bias: pk.gated_matmul(x, w, bias=bias),
        lambda x, w, bias: _swiglu(x @ w + bias),
        [((32, 128), P("x", "y")), ((128, 64), P("y")), VECTOR],
        P("x"),
        per_device=False,
    ),
    "norm_matmul": Op(
        _with_skip(lambda x, scale, w: pk.norm_matmul(x, pk.RMSNorm(scale), w, return_skip=True)),
        _with_skip(lambda x, scale, w: (_rms_norm(x, scale) @ w, x)),
        [((2, 128), P("x")), ((128,), P()), ((128, 128), P(None, "y"))],  # A row for each device.
        P("x", "y"),
    ),
    "swiglu_matmul": Op(
        pk.swiglu_matmul,
        lambda x, w: _swiglu(x) @ w,
        [((2, 256), P("x")), ((128, 128), P(None, "y"))],
        P("x", "y"),
    ),
    "mlp": Op(
        lambda x, *layers: pk.mlp(x, *layers, residual=x, norm=pk.RMSNorm()),
        lambda x, up, down, b, c: jax.nn.gelu(_rms_norm(x, 1) @ up + b) @ down + c + x,
        [
            ((4, 8, 64), P("x")),
            ((64, 128), P(None, "y")),
            ((128, 64), P("y")),
            ((128,), P("y")),
            VECTOR,
        ],
        P("x"),
        per_device=False,
    ),
    "mlp_gated": Op(
        functools.partial(pk.mlp, activation="silu", gated=True, transpose_b=True),
        lambda x, up, down: (jax.nn.silu(x @ up[0].T) * (x @ up[1].T)) @ down.T,
        [((32, 64), P("x")), ((2, 128, 64), P(None, "y")), ((64, 128), P(None, "y"))],
        P("x"),
        per_device=False,
    ),
    "ragged_dot": Op(
        pk.ragged_dot,
        _ragged_dot,
        [((48, 64), P("x")), ((4, 64, 128), P(None, None, "y")), (GROUP_SIZES, P())],
        P("x", "y"),
        per_device=False,
    ),
    "ragged_dot_offset": Op(
        lambda x, w, sizes: pk.ragged_dot(x, w, sizes, "default", group_offset=1),
        lambda x, w, sizes: _ragged_dot(x, jnp.pad(w, [(1, 1), (0, 0), (0, 0)]), sizes),
        [((48, 64), P("x")), ((2, 64, 128), P(None, None, "y")), (GROUP_SIZES, P())],
        P("x", "y"),
        per_device=False,
    ),
    "ragged_dot_experts": Op(
        pk.ragged_dot,
        _ragged_dot,
        [((48, 128), P(None, "y")), ((4, 128, 64), P("x", "y")), (GROUP_SIZES, P())],
        P(),
        per_device=False,
    ),
    "dot_general": Op(
        *_both("dot_general", lax, dimension_numbers=OUTPUT_PROJECTION),
        [((4, 8, 2, 64), HEADS), ((2, 64, 64), P("y"))],
        P("x"),
        per_device=False,
    ),
    "conv2d": Op(
        _fused(pk.conv2d),
        _layer(_conv),
        [
            ((2, 4, 4, 16), P("x")),
            ((3, 3, 16, 32), P(None, None, None, "y")),
            ((32,), P("y")),
            ((2, 4, 4, 32), P("x", None, None, "y")),
        ],
        P("x", None, None, "y"),
    ),
    "conv2d_contraction": Op(
        pk.conv2d,
        _conv,
        [((2, 4, 4, 32), P("x", None, None, "y")), ((1, 1, 32, 16), P(None, None, "y"))],
        P("x"),
        per_device=False,
    ),
    "attention": Op(
        _attention(pk.attention),
        _attention(jax.nn.dot_product_attention),
        [((2, 24, 4, 64), HEADS), *[((2, 24, 2, 64), HEADS)] * 2, (np.int32([24, 9]), P("x"))],
        HEADS,
    ),
    "attention_options": Op(
        _model_attention(pk.attention),
        _model_attention(pk.reference.attention),
        [
            ((2, 24, 4, 48), HEADS),
            ((2, 24, 2, 48), HEADS),
            ((2, 24, 2, 32), HEADS),
            (np.float32([0.5, -1, 2, 1]), P("y")),
            (np.int32(9), P()),
        ],
        HEADS,
    ),
    "packed_attention": Op(
        functools.partial(pk.packed_attention, heads=2, is_causal=True),
        _packed_attention,
        [((2, 24, 4, 64), P("x"))],
        P("x"),
    ),
    "append_kv_cache": Op(
        _joined(lambda *xs: pk.append_kv_cache(*xs[:4], rotation=xs[4:])),
        _joined(_append_kv_cache),
        [
            ((2, 1, 3, 32), P("x")),
            *[((2, 8, 1, 32), P("x"))] * 2,
            (np.int32([5, 2]), P("x")),
            *[((2, 1, 16), P("x"))] * 2,
        ],
        P("x"),
    ),
    "flax_attention": Op(
        lambda q, k, mask: pk.flax_attention(q, k, k, mask=mask),
        lambda q, k, mask: jax.nn.dot_product_attention(q, k, k, mask=mask),
        [*[((2, 16, 2, 64), HEADS)] * 2, (np.arange(16) < [[[[16]]], [[[5]]]], P("x"))],
        HEADS,
    ),
    "softmax": Op(*_both("softmax", jax.nn, axis=1), [((4, 64, 8), HEADS)], HEADS),
    "cross_entropy": Op(
        functools.partial(pk.cross_entropy, ignore_index=-100),
        _cross_entropy,
        [ROWS, (LABELS, P("x", "y"))],
        P("x", "y"),
    ),
    "layer_norm": Op(pk.layer_norm, _layer_norm, [ROWS, VECTOR, VECTOR], P("x", "y")),
    "norm_with_skip": Op(
        _with_skip(lambda x, *vectors: pk.norm_with_skip(x, pk.LayerNorm(*vectors))),
        _with_skip(lambda x, *vectors: (_layer_norm(x, *vectors), x)),
        [ROWS, VECTOR, VECTOR],
        P("x", "y"),
    ),
    "rms_norm": Op(pk.rms_norm, _rms_norm, [ROWS, VECTOR], P("x", "y")),
    "elementwise": Op(
        functools.partial(pk.elementwise, _gated, in_place=True), _gated, [ROWS, ROWS], P("x", "y")
    ),
    "sum": Op(*_both("sum", jnp, axis=1), [ROWS], P("x"), per_device=False),
    "max": Op(*_both("max", jnp, axis=(1, 2), keepdims=True), [ROWS], P("x"), per_device=False),
}


def with_gradients(fn):
    """The result, and the gradients of half its square."""

    def run(*arrays):
        out, pull_back = jax.vjp(fn, *arrays)
        return [out, *(x for x in pull_back(out) if x.dtype != jax.dtypes.float0)]

    return run


def _compare(got, plain, arrays):
    widened = [x.astype("float32") if jnp.issubdtype(x.dtype, jnp.floating) else x for x in arrays]
    for one, want in zip(got, jax.jit(with_gradients(plain))(*widened), strict=True):
        assert_close(one, wide(want), 0.03)


def _placed(op, types, arrays=None, specs=None):
    mesh = jax.make_mesh((2, 2), ("x", "y"), axis_types=types)
    shardings = [jax.NamedSharding(mesh, spec) for spec in specs or op.specs]
    return mesh, jax.device_put(arrays or op.arrays(), shardings)


def _stays_sharded(op, types):
    mesh, arrays = _placed(op, types)
    with jax.set_mesh(mesh):
        program = jax.jit(with_gradients(op.ours)).lower(*arrays).compile()
        got = jax.block_until_ready(program(*arrays))
    _compare(got, op.plain, op.arrays())
    # XLA's own `ragged_dot` gathers the four groups' sizes.
    lines = (x for x in program.as_text().splitlines() if not (on_xla() and "= s32[4]{" in x))
    assert not (moved := MOVES.findall("\n".join(lines))), moved
    assert got[0].sharding.is_equivalent_to(jax.NamedSharding(mesh, op.result), got[0].ndim)


def _outside_set_mesh(op):
    """Only the arrays know of the Auto mesh."""
    _, arrays = _placed(op, (AUTO, AUTO))
    _compare(jax.jit(with_gradients(op.ours))(*arrays), op.plain, op.arrays())


def _in_shardings(op):
    """Only `jit` knows of it."""
    shardings = [x.sharding for x in _placed(op, (AUTO, AUTO))[1]]
    got = jax.jit(with_gradients(op.ours), in_shardings=shardings)(*op.arrays())
    _compare(got, op.plain, op.arrays())


def _partly_manual(op):
    mesh, arrays = _placed(op, (AUTO, AUTO), specs=[P()] * len(op.specs))
    mapped = jax.shard_map(op.ours, mesh=mesh, in_specs=P(), out_specs=P(), axis_names={"x"})
    with jax.set_mesh(mesh):
        got = jax.block_until_ready(jax.jit(with_gradients(mapped))(*arrays))
    _compare(got, op.plain, op.arrays())


def _compiles_for_cards(op, types):
    devices = np.reshape(compiler._devices(H100, DEVICES), (2, 2))
    mesh = jax.sharding.Mesh(devices, ("x", "y"), types)
    operands = [
        jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=jax.NamedSharding(mesh, spec))
        for x, spec in zip(op.arrays(), op.specs, strict=True)
    ]
    with compiler.tracing_for(H100), jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        traced = jax.jit(with_gradients(op.ours)).trace(*operands)
        hlo = traced.lower(lowering_platforms=("cuda",)).compile().as_text()
    assert 'custom_call_target="mosaic_gpu' in hlo and "num_partitions=4" in hlo
    assert not (moved := MOVES.findall(hlo)), moved


def _shard_map(op):
    specs, result = op.specs, op.result
    if op.operands[-1][0] is GROUP_SIZES:  # They count every device's rows.
        specs, result = (P(), P(None, None, "y"), P()), P(None, "y")
    elif not op.per_device:  # Only the rows stay split.
        specs = tuple(P("x") if "x" in spec else P() for spec in specs)
    mesh, arrays = _placed(op, None, specs=specs)
    mapped = jax.shard_map(op.ours, mesh=mesh, in_specs=specs, out_specs=result)
    for fixed in (lambda fn: fn), _with_the_first_fixed:
        _compare(jax.jit(with_gradients(fixed(mapped)))(*arrays), fixed(op.plain), op.arrays())


def _with_the_first_fixed(fn):
    """Then only replicated weights have gradients, and a misplaced `psum` is not hidden."""
    return lambda first, *others: fn(lax.stop_gradient(first), *others)


def _vmap_over_a_sharded_axis(op, types):
    first, *others = op.arrays()
    arrays, axes = [jnp.stack([first, first[::-1]]), *others], (0, *[None] * len(others))
    mesh, placed = _placed(op, types, arrays, [P("y"), *[P()] * len(others)])
    with jax.set_mesh(mesh):
        got = jax.block_until_ready(jax.jit(with_gradients(jax.vmap(op.ours, axes)))(*placed))
    _compare(got, jax.vmap(op.plain, axes), arrays)
    assert got[0].sharding.is_equivalent_to(placed[0].sharding, got[0].ndim)


def _under(op, setting=contextlib.nullcontext, transform=lambda fn: fn):
    arrays = op.arrays()
    with setting():
        got = jax.block_until_ready(jax.jit(with_gradients(transform(op.ours)))(*arrays))
    _compare(got, op.plain, arrays)
    assert {x.dtype.name for x in got} <= {op.dtype, "float32"}


@contextlib.contextmanager
def _strict():
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        yield


def _empty_vmap(op):
    empty = [jnp.zeros((0, *x.shape), x.dtype) for x in op.arrays()]
    got = jax.jit(jax.vmap(with_gradients(op.ours)))(*empty)
    want = jax.eval_shape(with_gradients(op.ours), *op.arrays())
    assert [(x.shape, x.dtype) for x in got] == [((0, *x.shape), x.dtype) for x in want]


SETTINGS = {
    "shard_map": _shard_map,
    "explicit": functools.partial(_stays_sharded, types=(EXPLICIT, EXPLICIT)),
    "auto": functools.partial(_stays_sharded, types=(AUTO, AUTO)),
    "mixed": functools.partial(_stays_sharded, types=(EXPLICIT, AUTO)),
    "outside_set_mesh": _outside_set_mesh,
    "in_shardings": _in_shardings,
    "partly_manual": _partly_manual,
    "vmap_explicit": functools.partial(_vmap_over_a_sharded_axis, types=(EXPLICIT, EXPLICIT)),
    "vmap_auto": functools.partial(_vmap_over_a_sharded_axis, types=(AUTO, AUTO)),
    "checkpoint": functools.partial(_under, transform=jax.checkpoint),
    "x64": functools.partial(_under, setting=functools.partial(jax.enable_x64, True)),
    "strict": functools.partial(_under, setting=_strict),
    "empty_vmap": _empty_vmap,
}
ON_CARDS = {
    "explicit": functools.partial(_compiles_for_cards, types=(EXPLICIT, EXPLICIT)),
    "auto": functools.partial(_compiles_for_cards, types=(AUTO, AUTO)),
}


def attempt(target, op, setting):
    """What went wrong, or None. The target "cards" only compiles, for four H100s."""
    try:
        if target == "cards":
            return ON_CARDS[setting](OPS[op])
        with pk.target(target) if target in ("xla", "interpreter") else pb.emulate(target):
            SETTINGS[setting](OPS[op])
    except Exception:
        return traceback.format_exc()
    return None


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", DEVICES)
    for line in sys.stdin:
        print("\n" + json.dumps({"failure": attempt(*line.split())}), flush=True)
