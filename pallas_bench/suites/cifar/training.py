"""The `Case`s that train the CIFAR-10 network: for a few steps, and to a test accuracy."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from pallas_bench.case import Case, Impl
from pallas_bench.measure.inputs import normal
from pallas_bench.suites.cifar.convolution import CONVOLUTIONS
from pallas_bench.suites.dtypes import PRECISION, SHORT_NAMES
from pallas_kernels.conv.winograd import tile_for
from pallas_models.cifar import training
from pallas_models.cifar.data import Dataset, Split
from pallas_models.cifar.network import CLASSES, Arithmetic, Config, Network

HALF = "bfloat16"
# A CPU times the narrow network, and the emulator checks the stand-in.
NARROW, NARROW_BATCH = Config(widths=(32, 64, 64)), 16
STAND_IN, STAND_IN_BATCH = Config(widths=(16,), side=6), 8
TRAINING_IMAGES = 50_000
CHECKED_IMAGES = 64
# Rounding changes which value wins a pooling window, and so moves a gradient by far more than
# it moves a sum. So the step's convolutions are also checked alone, at the same sizes.
GRADIENT_TOLERANCE = {"float32": 0.25, HALF: 0.5}
LOSS_TOLERANCE, CONVOLUTION_TOLERANCE = 0.05, 0.03
LOGIT_TOLERANCE = 0.05
EXACT = Arithmetic(CONVOLUTIONS["xla"])


def steps_case(dtype: str, batch: int, steps: int, data: Dataset | None) -> Case:
    """Returns the case that times a few training steps. Without `data`, its images are random."""
    name = f"train_{SHORT_NAMES[dtype]}_batch={batch},steps={steps}"
    return dataclasses.replace(
        _steps(name, Config(), dtype, batch, steps, data),
        on_cpu=_steps(name, NARROW, dtype, NARROW_BATCH, steps, data),
        stand_in=_steps(name, STAND_IN, dtype, STAND_IN_BATCH, 1, None),
    )


def _steps(
    name: str, config: Config, dtype: str, batch: int, steps: int, data: Dataset | None
) -> Case:
    count = min(steps * batch, TRAINING_IMAGES)
    source = "synthetic" if data is None else "real"

    def make_inputs(seed: int) -> tuple[Any, ...]:
        given = data.train if data else _synthetic(seed, count, config.side)
        return *(x[np.arange(count) % len(x)] for x in given), np.uint32(seed)

    def prepare(images: jax.Array, labels: jax.Array, seed: jax.Array) -> tuple[Any, ...]:
        network, draws = _start(config, batch, steps, images, seed)
        return network, images, labels, draws

    def impl(name: str) -> Impl:
        arithmetic = Arithmetic(CONVOLUTIONS[name], dtype)

        def finish(output: Any, images: jax.Array, labels: jax.Array, seed: jax.Array) -> Any:
            """Picks what to check. Later steps drift from any reference, so need only be finite."""
            history = jax.device_get(output[1])
            alone = _convolutions(config, batch, arithmetic, int(seed))
            return history.loss[0], history.probes, np.isfinite(history.loss).all(), alone

        return Impl(
            name,
            functools.partial(training.train, arithmetic=arithmetic),
            prepare=prepare,
            finish=finish,
            describe=lambda output, *_: _curves(output[1]),
            note=f"{source} images; {_describe_method(name, dtype)}",
        )

    def expected(_: object, *inputs: Any) -> Any:
        alone = _convolutions(config, batch, EXACT, int(inputs[-1]))
        return *_exact_first_step(*prepare(*inputs)), True, alone

    return Case(
        name,
        [*_specs(count, config.side), jax.ShapeDtypeStruct((), "uint32")],
        [impl(name) for name in CONVOLUTIONS],
        make_inputs=make_inputs,
        expected=expected,
        tolerance=(LOSS_TOLERANCE, GRADIENT_TOLERANCE[dtype], 0, CONVOLUTION_TOLERANCE),
        flops=steps * batch * config.training_flops,
        counts={"steps": steps, "images": steps * batch},
        precision=PRECISION[dtype],
        clock="wall",
        slowest_call=60,
        shape=_shape(config, batch),
        extra={"data": source},
    )


def accuracy_case(epochs: int, data: Dataset | None, timeout: float) -> Case:
    """Returns the case that trains once and tests. Without `data`, it can only be listed."""
    data = data or Dataset(*[_synthetic(0, 1, Config().side)] * 2)
    name = f"time_to_accuracy_epochs={epochs}"
    on_cpu = _whole_run(name, NARROW, "float32", epochs, data, timeout)
    full = _whole_run(name, Config(), HALF, epochs, data, timeout)
    return dataclasses.replace(full, on_cpu=on_cpu)


def _whole_run(
    name: str, config: Config, dtype: str, epochs: int, data: Dataset, timeout: float
) -> Case:
    count, test_count = len(data.train.labels), len(data.test.labels)
    batch = training.batch_for(count)
    steps = epochs * (count // batch)

    def run(
        arithmetic: Arithmetic,
        images: jax.Array,
        labels: jax.Array,
        tests: jax.Array,
        seed: jax.Array,
    ) -> Any:
        network, draws = _start(config, batch, steps, images, seed)
        network, history = training.train(network, images, labels, draws, arithmetic)
        return network, history, training.predict(network, tests, arithmetic, batch)

    def describe(output: Any, *_: object) -> dict[str, Any]:
        _, history, logits = output
        return {"accuracy": np.mean(np.argmax(logits, 1) == data.test.labels), **_curves(history)}

    def expected(
        result: Any, images: jax.Array, labels: jax.Array, tests: jax.Array, seed: jax.Array
    ) -> Any:
        """Requires finite logits that match those of the network that the row trained."""
        return result[0], jnp.nan_to_num(_exact_logits(result[0], tests[:CHECKED_IMAGES]))

    def impl(name: str) -> Impl:
        return Impl(
            name,
            functools.partial(run, Arithmetic(CONVOLUTIONS[name], dtype)),
            finish=lambda output, *_: (output[0], output[2][:CHECKED_IMAGES]),
            describe=describe,
            note=f"one run on {count:,} of CIFAR-10's {TRAINING_IMAGES:,} training images, "
            f"with its start and its test but no compiling; {_describe_method(name, dtype)}",
        )

    tests, _ = _specs(test_count, config.side)
    return Case(
        name,
        [*_specs(count, config.side), tests, jax.ShapeDtypeStruct((), "uint32")],
        [impl("xla"), impl("pallas")],
        make_inputs=lambda seed: (*data.train, data.test.images, np.uint32(seed)),
        expected=expected,
        tolerance=LOGIT_TOLERANCE,
        once=True,
        flops=steps * batch * config.training_flops + 2 * test_count * config.forward_flops,
        counts={"steps": steps, "images": steps * batch},
        precision=PRECISION[dtype],
        clock="wall_sync",
        slowest_call=timeout / 2,  # Training runs at about half the rate that is estimated.
        shape=_shape(config, batch),
        extra={"data": "real", "train_images": count, "test_images": test_count},
    )


@jax.jit(static_argnums=(0, 1, 2))
def _start(
    config: Config, batch: int, steps: int, images: jax.Array, seed: jax.Array
) -> tuple[Network, training.Draw]:
    rngs = nnx.Rngs(jax.random.key(seed, impl="unsafe_rbg"))  # Threefry takes seconds to compile.
    return Network(config, images, rngs), training.draw_steps(rngs(), len(images), batch, steps)


def _convolutions(
    config: Config, batch: int, arithmetic: Arithmetic, seed: int
) -> list[dict[str, jax.Array]]:
    """Returns each layer's output and both of its gradients, on random values."""
    rng, results = np.random.default_rng(seed), []
    for layer in dict.fromkeys(config.layers):
        channels = layer.in_channels, layer.out_channels
        x, grad = ((batch, layer.side, layer.side, count) for count in channels)
        specs = (jax.ShapeDtypeStruct(shape, HALF) for shape in (x, (3, 3, *channels), grad))
        results.append(_passes(arithmetic, *(normal(rng, spec) for spec in specs)))
    return results


@jax.jit(static_argnums=0)
def _passes(arithmetic: Arithmetic, *operands: jax.Array) -> dict[str, jax.Array]:
    x, kernel, grad = (array.astype(arithmetic.dtype) for array in operands)
    out, pull_back = jax.vjp(arithmetic.convolve, x, kernel)
    return dict(zip(("forward", "input_grad", "kernel_grad"), (out, *pull_back(grad)), strict=True))


@jax.jit
def _exact_first_step(
    network: Network, images: jax.Array, labels: jax.Array, draws: training.Draw
) -> Any:
    first = jax.tree.map(lambda x: x[0], draws)
    loss, grads = training.loss_and_grads(network, images, labels, first, EXACT)
    return loss, training.probes_of(grads)


@jax.jit
def _exact_logits(network: Network, images: jax.Array) -> jax.Array:
    return training.predict(network, images, EXACT, len(images))


def _curves(history: training.History) -> dict[str, Any]:
    return {"curves": {"loss": history.loss, "learning_rate": history.learning_rate}}


def _describe_method(name: str, dtype: str) -> str:
    """Says how a row computes its convolutions, for the row's note."""
    tile = tile_for(dtype)
    winograd = f"Winograd F({tile}x{tile}, 3x3) convolutions"
    return {
        "xla": "direct convolutions",
        "pallas": "direct convolutions, and only they are Pallas",
        "xla_winograd": winograd,
        "pallas_winograd": f"{winograd}, and only their products are Pallas",
    }[name]


def _shape(config: Config, batch: int) -> str:
    return f"{batch}x{config.side}x{config.side},widths={'-'.join(map(str, config.widths))}"


def _specs(count: int, side: int) -> tuple[jax.ShapeDtypeStruct, jax.ShapeDtypeStruct]:
    images = jax.ShapeDtypeStruct((count, side, side, 3), "uint8")
    return images, jax.ShapeDtypeStruct((count,), "int32")


def _synthetic(seed: int, count: int, side: int) -> Split:
    rng = np.random.default_rng(seed)
    images = rng.integers(256, size=(count, side, side, 3), dtype=np.uint8)
    return Split(images, rng.integers(CLASSES, size=count, dtype=np.int32))
