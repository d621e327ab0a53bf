"""One small seeded call of each kernel, for compute-sanitizer and for the emulator."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import pallas_kernels as pk
from pallas_bench.measure import inputs
from pallas_kernels import hardware


@dataclasses.dataclass(frozen=True)
class Sample:
    fn: Callable[..., Any]
    specs: Sequence[jax.ShapeDtypeStruct]
    sms: int = 2  # So few that each block takes several tiles, as in a large problem.

    def run(self) -> list[np.ndarray]:
        """Runs the same program on the same inputs, on whichever card or emulator is current."""
        rng = np.random.default_rng(0)
        arrays = [inputs.normal(rng, spec) for spec in self.specs]
        with pk.target(dataclasses.replace(hardware.H100, sms=self.sms)):
            return [np.asarray(x) for x in jax.tree.leaves(jax.jit(self.fn)(*arrays))]


def _specs(*shapes: tuple[int, ...], dtype: str = "bfloat16") -> list[jax.ShapeDtypeStruct]:
    return [jax.ShapeDtypeStruct(shape, dtype) for shape in shapes]


def _matmul(m: int, n: int, k: int, dtype: str = "bfloat16", **config: Any) -> Sample:
    fn = functools.partial(pk.matmul, config=dataclasses.replace(_NO_MULTICAST, **config))
    return Sample(fn, _specs((m, k), (k, n), dtype=dtype))


def _with_gradients(fn: Callable[..., jax.Array]) -> Callable[..., Any]:
    def both(*arrays: jax.Array) -> Any:
        out, backward = jax.vjp(fn, *arrays)
        return out, backward(jnp.roll(out, 1))

    return both


def _cross_entropy(logits: jax.Array) -> jax.Array:
    return pk.cross_entropy(logits, np.arange(len(logits), dtype="int32") * 7)


def _quantized(**options: Any) -> Sample:
    def fn(x: jax.Array, w: jax.Array) -> jax.Array:
        return pk.matmul(x, pk.quantize(w, **options), config=_NO_MULTICAST)

    return Sample(fn, _specs((16, 1024), (1024, 384)))


def _block_scaled(a: jax.Array, b: jax.Array, of_a: jax.Array, of_b: jax.Array) -> jax.Array:
    return pk.matmul(a, b, transpose_b=True, scales=(of_a, of_b))


def _grouped(x: jax.Array, w: jax.Array) -> jax.Array:
    return pk.ragged_dot(x, w, np.array([70, 0, 125], "int32"))


def _masked(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
    segments = np.repeat(np.array([[0, 1]], "int32"), 100, axis=1)
    return _CAUSAL(q, k, v, local_window_size=(70, 0), segment_ids=segments)


_NO_MULTICAST = pk.MatmulConfig(multicast="none")  # A fault in multicast then fails one sample.
_INT8 = [*_specs((64, 640)), *_specs((640, 384), dtype="int8")]
_HEADS = _specs((1, 200, 2, 64), (1, 200, 1, 64), (1, 200, 1, 64))
_CAUSAL = functools.partial(pk.attention, is_causal=True)
_IMAGES = _specs((2, 7, 7, 64), (3, 3, 64, 64))
SAMPLES = {
    "matmul_bf16": _matmul(256, 256, 576, tile_m=128, tile_n=128, pingpong=False),
    "softmax": Sample(_with_gradients(pk.softmax), _specs((12, 1001))),
    "matmul_int8_packed": Sample(
        lambda x, w: pk.matmul(x, pk.quantize(w), config=_NO_MULTICAST), _INT8
    ),
    "matmul_int8": Sample(functools.partial(pk.matmul, config=_NO_MULTICAST), _INT8),
    "matmul_tf32": _matmul(128, 256, 320, "float32"),
    "matmul_pingpong": _matmul(256, 256, 256, "float16", tile_m=64, tile_n=128, pingpong=True),
    "matmul_multicast": _matmul(256, 256, 576, tile_m=128, tile_n=128, multicast="b"),
    "matmul_split_k": _matmul(64, 256, 1024, split_k=4, cluster_k=False),
    "matmul_cluster_k": _matmul(64, 256, 1024, split_k=4, cluster_k=True),
    "matmul_ragged_lines": _matmul(140, 200, 200, tile_m=64, tile_k=128, swap=True, split_k=1),
    "matmul_ragged_gelu": Sample(
        lambda a, b, bias: pk.matmul(a, b, config=_NO_MULTICAST, bias=bias, activation="gelu"),
        _specs((131, 203), (203, 267), (267,)),
    ),
    "matmul_int4": _quantized(dtype="int4", zeros=True),
    "matmul_fp8_weights": _quantized(dtype="float8_e4m3fn"),
    "matmul_fp8_blocks": Sample(
        _block_scaled,
        _specs((128, 512), (256, 512), dtype="float8_e4m3fn")
        + _specs((128, 4), (2, 4), dtype="float32"),
    ),
    "matmul_mma_sync": Sample(
        functools.partial(pk.matmul, config=pk.MatmulConfig(kernel="sm80", tma=False)),
        _specs((140, 320), (320, 200)),
    ),
    "ragged_dot": Sample(_with_gradients(_grouped), _specs((200, 128), (3, 128, 128))),
    "attention": Sample(_CAUSAL, _specs(*[(1, 384, 2, 128)] * 3)),
    "attention_decode": Sample(
        functools.partial(_CAUSAL, kv_length=300, config=pk.AttentionConfig(splits=2)),
        _specs((2, 1, 4, 64), (2, 512, 2, 64), (2, 512, 2, 64)),
    ),
    "attention_backward": Sample(_with_gradients(_CAUSAL), _HEADS),
    "attention_masked": Sample(_masked, _HEADS),
    "attention_mma_sync": Sample(_with_gradients(_CAUSAL), _specs(*[(1, 100, 1, 72)] * 3)),
    "conv": Sample(pk.conv2d, _IMAGES),
    "conv_backward": Sample(_with_gradients(pk.conv2d), _IMAGES),
    "sum": Sample(pk.sum, _specs((2**16 + 3,), dtype="float32")),
    "row_max": Sample(functools.partial(pk.max, axis=-1), _specs((70, 256))),
    "column_sum": Sample(functools.partial(pk.sum, axis=0), _specs((300, 256), dtype="float32")),
    "softmax_resident": Sample(pk.softmax, _specs((3, 50257))),
    "cross_entropy": Sample(_with_gradients(_cross_entropy), _specs((8, 5003))),
    "layer_norm_cluster": Sample(
        _with_gradients(pk.layer_norm), _specs((64, 1024), (1024,), (1024,)), hardware.H100.sms
    ),
    "rms_norm": Sample(_with_gradients(pk.rms_norm), _specs((35, 512), (512,))),
    "elementwise": Sample(
        functools.partial(pk.elementwise, lambda x, y: 2 * x + y), _specs((9001,), (9001,))
    ),
}
