"""A training step: AdamW on float32 weights, with the model in a narrower type."""

import functools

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

type State = tuple[Arrays, optax.OptState]  # The weights and the optimizer's state.


def initial_state(arrays: Arrays) -> State:
    return arrays, OPTIMIZER.init(arrays)


def loss(arrays: Arrays, tokens: jax.Array, outline: Outline, ops: Ops) -> jax.Array:
    """Returns the mean next-token loss of (batch, length + 1) tokens, in the outline's type."""
    model = outline.merge([array.astype(outline.specs[0].dtype) for array in arrays])
    hidden, _ = model(tokens[:, :-1], ops)
    return model.vocabulary.losses(hidden, tokens[:, 1:], ops).mean()


def step(
    state: State, tokens: jax.Array, outline: Outline, ops: Ops, mesh_axes: tuple[str, ...] = ()
) -> tuple[State, jax.Array]:
    """Takes one step. Inside `shard_map`, it averages the gradients over `mesh_axes`."""
    arrays, optimizer_state = state
    value, gradients = jax.value_and_grad(loss)(arrays, tokens, outline, ops)
    value, gradients = (
        jax.lax.pmean((value, gradients), mesh_axes) if mesh_axes else (value, gradients)
    )
    updates, optimizer_state = OPTIMIZER.update(gradients, optimizer_state, arrays)
    return (optax.apply_updates(arrays, updates), optimizer_state), value


def first_gradients(state: State) -> Arrays:
    """Recovers the gradients of a state's first and only step from Adam's first moments."""
    return [moment / (1 - FIRST_MOMENT_DECAY) for moment in optax.tree.get(state[1], "mu")]


def shard(state: State, tokens: jax.Array) -> tuple[State, jax.Array]:
    """Gives every local device a copy of the state, and its share of the sequences."""
    mesh = jax.sharding.Mesh(jax.local_devices(), ("data",))
    replicated, sharded = (jax.NamedSharding(mesh, spec) for spec in (jax.P(), jax.P("data")))
    return jax.device_put(state, replicated), jax.device_put(tokens, sharded)


def parallel_step(
    state: State, tokens: jax.Array, outline: Outline, ops: Ops
) -> tuple[State, jax.Array]:
    """Takes a step on the results of `shard`. Gradients are averaged in float32."""
    if (mesh := jax.typeof(tokens).sharding.mesh).size <= 1:
        return step(state, tokens, outline, ops)
    local_step = functools.partial(step, outline=outline, ops=ops, mesh_axes=mesh.axis_names)
    specs = jax.P(), jax.P(mesh.axis_names)
    # With `check_vma`, JAX would sum each gradient itself, and in the narrow type.
    mapped = jax.shard_map(
        local_step, mesh=mesh, in_specs=specs, out_specs=jax.P(), check_vma=False
    )
    return mapped(state, tokens)
