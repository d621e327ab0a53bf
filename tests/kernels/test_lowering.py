"""Counts that keep tracing and lowering short, and proof that the caches change no code."""

import jax
import pytest
from jax._src.pallas.mosaic_gpu import lowering as pallas_lowering
from jax.experimental.pallas import mosaic_gpu as plgpu

import pallas_kernels as pk
from pallas_kernels._jax import lowering
from support import spec


def lower(fn, *args):
    with pk.target("h100"):
        traced = jax.jit(lambda *xs: fn(*xs)).trace(*args)
        traced.lower(lowering_platforms=("cuda",))


def results_of(monkeypatch, name):
    """Returns a list that gets the result of each call of a function of Pallas's lowering."""
    results, function = [], getattr(pallas_lowering, name)

    def counting(*args, **kwargs):
        results.append(function(*args, **kwargs))
        return results[-1]

    monkeypatch.setattr(pallas_lowering, name, counting)
    return results


@pytest.mark.parametrize("remat", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_more_layers_lower_no_more_kernels(monkeypatch, remat):
    def layer(x, w):
        heads = pk.matmul(pk.rms_norm(x), w).reshape(1, -1, 1, 64)
        return pk.attention(heads, heads, heads, True).reshape(x.shape)

    def loss(x, weights):
        for w in weights:
            x = (jax.checkpoint(lambda *xs: layer(*xs)) if remat else layer)(x, w)
        return (x * x).sum()

    kernels, counts = results_of(monkeypatch, "lower_jaxpr_to_module"), []
    for layers in (1, 3):
        lower(jax.value_and_grad(loss, (0, 1)), spec((128, 64)), [spec((64, 64))] * layers)
        counts.append(len(kernels) - sum(counts))
    assert 0 < counts[0] == counts[1] <= 8


def with_source_lines(kernel):
    """Returns a kernel's MLIR, less the first line, where JAX numbers the kernels."""
    text = kernel.module.operation.get_asm(enable_debug_info=True, use_local_scope=True)
    return text.partition("\n")[2]


WEIGHTS = jax.eval_shape(pk.quantize, spec((512, 256)))
PROGRAMS = {
    "matmul": (lambda a, b: pk.matmul(a, b, residual=a), spec((1024, 1024)), spec((1024, 1024))),
    "quantised": (pk.matmul, spec((37, 512)), WEIGHTS),
    "conv2d": (pk.conv2d, spec((8, 16, 16, 64)), spec((3, 3, 64, 64))),
    "attention": (jax.grad(lambda x: pk.attention(x, x, x, True).sum()), spec((1, 512, 2, 64))),
}


@pytest.mark.parametrize(
    "name", ["matmul", *(pytest.param(x, marks=pytest.mark.slow) for x in list(PROGRAMS)[1:])]
)
def test_the_caches_save_work_and_change_no_code(monkeypatch, name):
    moves, counts = results_of(monkeypatch, "_commute_transform"), []
    kernels, texts = results_of(monkeypatch, "lower_jaxpr_to_module"), set()
    for replacements in ([], lowering._REPLACEMENTS, lowering._REPLACEMENTS):
        monkeypatch.setattr(lowering, "_REPLACEMENTS", replacements)
        lower(*PROGRAMS[name])
        texts.add(tuple(map(with_source_lines, kernels)))
        kernels.clear()
        counts.append(len(moves) - sum(counts))
    assert len(texts) == 1
    assert texts.pop()
    assert counts[2] < counts[0] / 2


def test_another_kernel_is_lowered_by_jax_as_it_is():
    def jax_is_untouched():
        return all(
            getattr(owner, name) is usual for owner, name, usual, _ in lowering._REPLACEMENTS
        )

    def kernel(params):
        def body(out):
            plgpu.inline_mgpu()(lambda _: untouched.append(jax_is_untouched()))()

        lane = params(lowering_semantics=plgpu.LoweringSemantics.Lane)
        return plgpu.kernel(body, out_type=spec((128,)), compiler_params=lane)

    untouched = []
    for params in (plgpu.CompilerParams, lowering.CompilerParams, plgpu.CompilerParams):
        lower(kernel(params))
    assert untouched == [True, False, True]
