"""Trains and tests the CIFAR-10 network. Each function is pure, so a whole run can be one `jit`.

The rates are airbench's for Muon, which has 200 steps of 2,000 images.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax import lax

from pallas_models.cifar.network import CLASSES, Arithmetic, Network

FULL_BATCH, MIN_STEPS_PER_EPOCH = 2000, 20
LABEL_SMOOTHING = 0.2
MAX_SHIFT = 2
FILTER_RATE, BIAS_RATE, HEAD_RATE, WEIGHT_DECAY = 0.24, 106.0, 5.2, 0.004
PROBED_CHANNELS = 8


class Draw(NamedTuple):
    """The random choices of a step: which images it takes, and how it mirrors and shifts each."""

    chosen: jax.Array
    mirrored: jax.Array
    shift: jax.Array


class History(NamedTuple):
    """Each step's loss and learning rate, and parts of the first step's gradients to check."""

    loss: jax.Array
    learning_rate: jax.Array
    probes: list[jax.Array]


def batch_for(images: int) -> int:
    """Returns the batch size. A small training set gets small batches, to keep its steps many."""
    return min(images, max(2, min(FULL_BATCH, images // MIN_STEPS_PER_EPOCH)))


def train(
    network: Network, images: jax.Array, labels: jax.Array, draws: Draw, arithmetic: Arithmetic
) -> tuple[Network, History]:
    """Takes a step for each draw, and returns a new network."""
    steps, batch = draws.chosen.shape
    graph, params, others = nnx.split(network, nnx.Param, ...)  # type: ignore[misc]
    remaining = optax.linear_schedule(1.0, 0.0, steps)
    optimizer = _optimizer(remaining, batch)

    def step(carry: Any, numbered: tuple[jax.Array, Draw]) -> tuple[Any, jax.Array]:
        (params, others, moments, probes), (number, draw) = carry, numbered
        network = nnx.merge(graph, params, others, copy=True)
        loss, grads = loss_and_grads(network, images, labels, draw, arithmetic)
        updates, moments = optimizer.update(grads, moments, params)
        others = nnx.state(network, nnx.Not(nnx.Param))
        probes = optax.tree.where(number == 0, probes_of(grads), probes)
        return (optax.apply_updates(params, updates), others, moments, probes), loss

    start = (params, others, optimizer.init(params), probes_of(params))
    (params, others, _, probes), losses = lax.scan(step, start, (jnp.arange(steps), draws))
    rates = FILTER_RATE * jnp.asarray(remaining(jnp.arange(steps)))
    return nnx.merge(graph, params, others), History(losses, rates, probes)


def loss_and_grads(
    network: Network, images: jax.Array, labels: jax.Array, draw: Draw, arithmetic: Arithmetic
) -> tuple[jax.Array, nnx.State]:
    """Returns a batch's loss and gradients, and updates the network's running statistics."""

    def loss(network: Network) -> jax.Array:
        logits = network(augment(images, draw), arithmetic, training=True)
        targets = optax.smooth_labels(jax.nn.one_hot(labels[draw.chosen], CLASSES), LABEL_SMOOTHING)
        return optax.softmax_cross_entropy(logits, targets).mean()

    return nnx.value_and_grad(loss)(network)


def probes_of(grads: nnx.State) -> list[jax.Array]:
    """Returns each convolution's gradient for a few of its input channels."""
    return [grad[:, :, -PROBED_CHANNELS:] for grad in jax.tree.leaves(grads) if grad.ndim == 4]


def predict(network: Network, images: jax.Array, arithmetic: Arithmetic, batch: int) -> jax.Array:
    """Returns the mean of the logits for each image and for its mirror image."""
    both = jnp.concatenate([images, images[:, :, ::-1]])
    batches = jnp.pad(both, [(0, -len(both) % batch), (0, 0), (0, 0), (0, 0)])
    batches = batches.reshape(-1, batch, *images.shape[1:])
    logits = lax.map(lambda some: network(some, arithmetic, training=False), batches)
    return logits.reshape(-1, CLASSES)[: len(both)].reshape(2, -1, CLASSES).mean(axis=0)


def draw_steps(key: jax.Array, count: int, batch: int, steps: int) -> Draw:
    """Draws the random choices of every step.

    Each epoch mirrors the images that the one before did not, and drops its last batch if that is
    not full.
    """
    steps_per_epoch = count // batch
    epochs = math.ceil(steps / steps_per_epoch)
    bits = jax.random.bits(key, (4, epochs, count), jnp.uint32)  # Each call is slow to compile.
    index = jnp.argsort(bits[0], axis=1)[:, : steps_per_epoch * batch].reshape(-1, batch)[:steps]
    epoch = jnp.arange(steps)[:, None] // steps_per_epoch
    mirrored = (bits[1, 0, index] % 2 == 1) ^ (epoch % 2 == 1)
    shift = jnp.moveaxis(bits[2:, epoch, index], 0, -1) % (2 * MAX_SHIFT + 1)
    return Draw(index, mirrored, shift.astype(jnp.int32) - MAX_SHIFT)


def augment(images: jax.Array, draw: Draw) -> jax.Array:
    """Picks, mirrors and shifts a batch in one gather. Pixels past an edge are reflected."""
    last = images.shape[1] - 1
    moved = jnp.arange(last + 1) + draw.shift[:, :, None]
    rows, columns = jnp.unstack(last - jnp.abs(last - jnp.abs(moved)), axis=1)
    columns = jnp.where(draw.mirrored[:, None], last - columns, columns)
    return images[draw.chosen[:, None, None], rows[:, :, None], columns[:, None, :]]


def _optimizer(remaining: optax.Schedule, batch: int) -> optax.GradientTransformation:
    """Uses Muon for the filters, and Nesterov's momentum for the biases and the head."""
    noise = math.sqrt(batch / FULL_BATCH)

    def momentum(rate: float) -> optax.GradientTransformation:
        return optax.chain(
            optax.add_decayed_weights(WEIGHT_DECAY / rate),
            optax.sgd(lambda step: rate * noise * remaining(step), momentum=0.85, nesterov=True),
        )

    muon = optax.chain(
        _muon_on_one_stack(),
        optax.scale_by_learning_rate(lambda step: FILTER_RATE * remaining(step)),
        optax.stateless_with_tree_map(_keeping_norm),
    )
    by_rank = {"4": muon, "2": momentum(HEAD_RATE), "1": momentum(BIAS_RATE)}
    return optax.partition(by_rank, lambda tree: jax.tree.map(lambda x: str(x.ndim), tree))


def _muon_on_one_stack() -> optax.GradientTransformation:
    """Runs Muon on all the filters as one padded array, so that they share its launches.

    Padding with zeros does not change Muon's iteration.
    """
    axes = optax.contrib.MuonDimensionNumbers(reduction_axis=(1, 2, 3), output_axis=4)
    muon = optax.contrib.scale_by_muon(ns_steps=3, beta=0.6, weight_dimension_numbers=axes)

    def stack(tree: optax.Updates) -> jax.Array:
        layers = jax.tree.leaves(tree)
        shape = np.max([x.shape for x in layers], axis=0)
        return jnp.stack([jnp.pad(x, [(0, more) for more in shape - x.shape]) for x in layers])

    def update(
        grads: optax.Updates, state: optax.OptState, params: optax.Params | None = None
    ) -> tuple[optax.Updates, optax.OptState]:
        stacked: Any
        stacked, state = muon.update(stack(grads), state)
        layers, tree = jax.tree.flatten(grads)
        cut = [stacked[index, *map(slice, x.shape)] for index, x in enumerate(layers)]
        return jax.tree.unflatten(tree, cut), state

    return optax.GradientTransformation(lambda params: muon.init(stack(params)), update)


def _keeping_norm(update: Any, filters: Any) -> jax.Array:
    """Adds to an update whatever brings the filters back to a fixed norm.

    Batch norm ignores the filters' scale, so a fixed norm keeps the learning rate meaningful.
    """
    return update + filters * (math.sqrt(filters.shape[-1]) / jnp.linalg.norm(filters) - 1)
