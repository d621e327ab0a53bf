"""The CIFAR-10 network, its training, and the suite's cases."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from pallas_bench.case import impl_named
from pallas_bench.measure import accuracy, inputs
from pallas_bench.options import Options
from pallas_bench.suites import Origin, load
from pallas_bench.suites.cifar.convolution import CONVOLUTIONS
from pallas_bench.suites.cifar.training import accuracy_case, steps_case
from pallas_models.cifar import data, training
from pallas_models.cifar import network as cifar
from pallas_models.cifar.convolutions import xla_direct
from random_convs import plain, value_and_gradients
from support import assert_close, compile_clean, interpret, normal, options_with, wide

CASES = load(Origin("cifar"), Options(mode="inspect"))
HALF = CASES["train_bf16_batch=512,steps=10"]
TINY = cifar.Config(widths=(32,), side=6)


def run_and_judge(case, impl, run=lambda fn, *args: fn(*args)):
    """What the harness does with a row."""
    given = inputs.make(case, 0)
    output = run(jax.jit(impl.fn), *(impl.prepare(*given) if impl.prepare else given))
    result = impl.finish(output, *given)
    verdict = accuracy.judge(case, result, accuracy.expected_output(case, result, given))
    return verdict, impl.describe(output, *given)


def stripes(seed, count):
    """Two classes that survive mirroring and shifting: stripes down, and stripes across."""
    rng = np.random.default_rng(seed)
    labels = rng.integers(2, size=count, dtype=np.int32)
    lines = rng.integers(200, size=(count, 1, TINY.side, 1))
    images = np.where(labels[:, None, None, None], lines, lines.swapaxes(1, 2))
    noise = rng.integers(50, size=(count, TINY.side, TINY.side, 3))
    return data.Split((images + noise).astype(np.uint8), labels)


@pytest.mark.slow
@pytest.mark.weekly
def test_a_whole_run_learns_and_reports_its_test_accuracy(monkeypatch):
    monkeypatch.setattr("pallas_bench.suites.cifar.training.NARROW", TINY)
    train, test = stripes(0, 400), stripes(1, 90)
    wrongly_labelled = test._replace(labels=np.where(np.arange(90) < 18, 9, test.labels))
    case = accuracy_case(2, data.Dataset(train, wrongly_labelled), 600).on_cpu
    verdict, described = run_and_judge(case, impl_named(case, "xla"))
    assert verdict.problem is None
    assert 0.75 <= described["accuracy"] <= 0.8
    loss, rate = described["curves"]["loss"], described["curves"]["learning_rate"]
    assert len(loss) == len(rate) == case.counts["steps"] == 40
    assert loss[-1] < 0.6 * loss[0] and 0 < rate[-1] < rate[0] / 20


@pytest.mark.slow
def test_the_pallas_step_passes_its_check_in_the_interpreter():
    verdict, _ = run_and_judge(HALF.stand_in, impl_named(HALF.stand_in, "pallas"), interpret)
    assert verdict.problem is None


@pytest.mark.parametrize("factors", [(1, 1), (1.1, 1), (1, 0.9)])
@pytest.mark.slow
def test_the_check_fails_a_convolution_whose_gradient_is_a_tenth_off(monkeypatch, factors):
    faulty = jax.custom_vjp(plain)
    faulty.defvjp(
        lambda x, kernel: jax.vjp(plain, x, kernel),
        lambda pull_back, grad: tuple(f * x for f, x in zip(factors, pull_back(grad), strict=True)),
    )
    monkeypatch.setitem(CONVOLUTIONS, "pallas", faulty)
    case = steps_case("bfloat16", 512, 1, None).stand_in
    problem = run_and_judge(case, impl_named(case, "pallas"))[0].problem
    assert problem is None if factors == (1, 1) else "_grad']" in problem


@pytest.mark.slow
def test_the_check_fails_a_step_whose_gradient_has_its_taps_turned():
    faulty = jax.custom_vjp(plain)
    faulty.defvjp(
        lambda x, kernel: jax.vjp(plain, x, kernel),
        lambda pull_back, grad: (pull_back(grad)[0], pull_back(grad)[1][::-1, ::-1]),
    )
    step = functools.partial(training.train, arithmetic=cifar.Arithmetic(faulty))
    impl = dataclasses.replace(impl_named(HALF.stand_in, "xla"), fn=step)
    assert "relative error" in run_and_judge(HALF.stand_in, impl)[0].problem


@pytest.mark.slow
@pytest.mark.compiles
@pytest.mark.weekly
def test_the_full_size_pallas_step_compiles_with_no_spill_and_no_xla_convolution():
    impl = impl_named(HALF, "pallas")
    program = compile_clean(impl.fn, *jax.eval_shape(impl.prepare, *HALF.inputs))
    assert program.hlo.count('custom_call_target="mosaic_gpu') == 3 * 6 - 1
    assert "convolution(" not in program.hlo and "cudnn$conv" not in program.hlo


def test_the_cases_have_the_networks_own_layers_and_flops():
    seen = []

    def convolve(x, kernel):
        seen.append((x.shape[1], *kernel.shape[2:]))
        return plain(x, kernel)

    def forward(images):
        network = cifar.Network(cifar.Config(), images, nnx.Rngs(0))
        return network(images, cifar.Arithmetic(convolve), training=False)

    assert jax.eval_shape(forward, HALF.inputs[0]).shape == (5120, 10)
    flops = 0
    for side, before, after in seen:
        layer = f"_512x{side}x{side}x{before}x{after}"
        flops += sum(case.flops for name, case in CASES.items() if name.endswith(layer))
    assert HALF.flops == 10 * flops
    assert [impl.name for impl in HALF.impls] == list(CONVOLUTIONS)
    assert HALF.extra == {"data": "synthetic"}


def test_winograd_passes_a_layers_check():
    case = CASES["conv_forward_bf16_512x7x7x256x256"].stand_in
    impl, given = impl_named(case, "xla_winograd"), inputs.make(case, 0)
    case = dataclasses.replace(case, tolerance=impl.tolerance)
    assert not accuracy.judge(case, impl.fn(*given), accuracy.reference_output(case, given)).problem


def test_listing_the_cases_reads_no_data():
    options = options_with(data="absent", epochs=3, steps=2, benchmark_list_tests=True)
    names = set(load(Origin("cifar"), options))
    assert {"time_to_accuracy_epochs=3", "train_f32_batch=512,steps=2"} <= names


def test_the_baselines_gradients_on_a_cpu_are_those_of_lax():
    shapes = (2, 5, 4, 3), (3, 3, 3, 6), (2, 5, 4, 6)
    operands = [normal(seed, shape, "float32") for seed, shape in enumerate(shapes)]
    both = jax.jit(lambda *xs: [value_and_gradients(fn, *xs) for fn in (xla_direct, plain)])
    for got, want in zip(*both(*operands), strict=True):
        assert_close(got, wide(want))


def test_whitened_patches_are_uncorrelated():
    patches = np.random.default_rng(0).standard_normal((500, 12), np.float32).cumsum(axis=1)
    whitened = patches @ wide(jax.jit(cifar._fit_whitening)(patches))
    np.testing.assert_allclose(whitened[:, :12].T @ whitened[:, :12] / 500, np.eye(12), atol=0.01)
    np.testing.assert_array_equal(whitened[:, 12:], -whitened[:, :12])


def test_each_epoch_has_every_image_once_and_mirrors_the_others():
    draw = jax.jit(training.draw_steps, static_argnums=(1, 2, 3))(jax.random.key(0), 60, 20, 6)
    index, mirrored = (np.reshape(x, (2, 60)) for x in draw[:2])
    np.testing.assert_array_equal(np.sort(index), [np.arange(60)] * 2)
    first, second = np.take_along_axis(mirrored, np.argsort(index), axis=1)
    assert (first != second).all() and 15 < first.sum() < 45 and (index[0] != index[1]).any()
    assert set(np.unique(draw.shift)) == {-2, -1, 0, 1, 2}


def test_augmenting_is_mirroring_padding_and_cropping():
    rng = np.random.default_rng(0)
    images = rng.integers(256, size=(5, 8, 8, 3), dtype=np.uint8)
    draw = training.Draw(
        rng.integers(5, size=40), rng.random(40) < 0.5, rng.integers(-2, 3, (40, 2))
    )
    batch = jax.jit(training.augment)(jnp.asarray(images), draw)
    for got, index, mirrored, (down, right) in zip(np.asarray(batch), *draw, strict=True):
        image = images[index, :, ::-1] if mirrored else images[index]
        padded = np.pad(image, [(2, 2), (2, 2), (0, 0)], mode="reflect")
        np.testing.assert_array_equal(got, padded[2 + down :, 2 + right :][:8, :8])
