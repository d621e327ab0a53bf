"""A training step: AdamW on float32 weights, with the model in a narrower type."""

import functools
from typing import Any

import jax
import optax

from pallas_models.lm.weights import Arrays, Outline
from pallas_models.ops import Ops

FIRST_MOMENT_DECAY = 0.9
OPTIMIZER = optax.adamw(
    6e-4,
    b1=FIRST_MOMENT_DECAY,
    b2=0.95,
    weight_decay=0.1,
    mask=lambda arrays: [array.ndim == 2 for array in arrays],
)

type State = tuple[Arrays, Any]


def start(arrays: Arrays) -> State:
    return arrays, OPTIMIZER.init(arrays)


def loss(arrays: Arrays, tokens: jax.Array, outline: Outline, ops: Ops) -> jax.Array:
    """The mean loss of each next token, for (batch, length + 1) tokens, in the outline's type."""
    model = outline.merge([array.astype(outline.specs[0].dtype) for array in arrays])
    hidden, _ = model(tokens[:, :-1], ops)
    return model.vocabulary.losses(hidden, tokens[:, 1:], ops).mean()


def step(
    state: State, tokens: jax.Array, outline: Outline, ops: Ops, over: tuple[str, ...] = ()
) -> tuple[State, jax.Array]:
    """Inside `shard_map`, it averages `over` those mesh axes."""
    arrays, moments = state
    value, gradients = jax.value_and_grad(loss)(arrays, tokens, outline, ops)
    value, gradients = jax.lax.pmean((value, gradients), over) if over else (value, gradients)
    updates, moments = OPTIMIZER.update(gradients, moments, arrays)
    return (optax.apply_updates(arrays, updates), moments), value


def first_gradients(state: State) -> Arrays:
    """The gradients of a state's only step, which Adam's first moments still hold."""
    return [moment / (1 - FIRST_MOMENT_DECAY) for moment in optax.tree.get(state[1], "mu")]


def spread(state: State, tokens: jax.Array) -> tuple[State, jax.Array]:
    """Gives every local device a copy of the state, and its share of the sequences."""
    mesh = jax.sharding.Mesh(jax.local_devices(), ("data",))
    copied, shared = (jax.NamedSharding(mesh, spec) for spec in (jax.P(), jax.P("data")))
    return jax.device_put(state, copied), jax.device_put(tokens, shared)


def parallel_step(
    state: State, tokens: jax.Array, outline: Outline, ops: Ops
) -> tuple[State, jax.Array]:
    """`step` on what `spread` gives. Gradients are averaged over the devices in float32."""
    if (mesh := jax.typeof(tokens).sharding.mesh).size <= 1:
        return step(state, tokens, outline, ops)
    own = functools.partial(step, outline=outline, ops=ops, over=mesh.axis_names)
    specs = jax.P(), jax.P(mesh.axis_names)
    # With the check, JAX would itself sum each gradient, after it has been narrowed.
    mapped = jax.shard_map(own, mesh=mesh, in_specs=specs, out_specs=jax.P(), check_vma=False)
    return mapped(state, tokens)
