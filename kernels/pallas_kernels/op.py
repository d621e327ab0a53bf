"""Finds an op's kernel for a card, and the config to run it with."""

import collections
import contextlib
import contextvars
import dataclasses
import functools
import inspect
import pathlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels import _jax, hardware, tuning
from pallas_kernels.code_hash import source_hash
from pallas_kernels.hardware import Card
from pallas_kernels.sharding import Rule, Splittable
from pallas_kernels.tuning import Config, ConfigError, Prediction, Tunable, fields_of

# Finds an op's kernel for a card, and the config to run it with.


type Plan = Any  # A problem, a card and a full config, which its `config` gives back.

_recorded: contextvars.ContextVar[list[Any]] = contextvars.ContextVar("recorded")


@contextlib.contextmanager
def recording_problems() -> Iterator[list[Any]]:
    """Gives a list that gains each problem whose config is looked up, and not given, inside."""
    token = _recorded.set(problems := list[Any]())
    try:
        yield problems
    finally:
        _recorded.reset(token)


@dataclasses.dataclass(frozen=True)
class Call[Problem]:
    """The static part of a call. The card is in it because a VJP may be traced later."""

    problem: Problem
    card: Card
    config: Config | None = None


class NoKernelError(ConfigError, RuntimeError):
    """An op has no kernel for this generation of GPU."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Kernel:
    """One generation's implementation of an op.

    Attributes:
      ranked: `(problem, card, config)` to the plans that have the config's fields, the best first.
      execute: `(plan, *operands)` runs one.
      backward: The same for its gradients, if it has kernels of their own.
      takes: `(problem, card)` to whether it should get this problem, unless a config names it.
      search_order: Reorders those plans for the tuner.
      neighbours: Changes to a good plan's fields that the cost model cannot judge.
    """

    ranked: Callable[[Any, Card, Config], Sequence[Plan]]
    execute: Callable[..., Any]
    backward: Callable[..., Any] | None = None
    predict: Callable[[Plan], Prediction] | None = None
    takes: Callable[[Any, Card], bool] = lambda problem, card: True
    search_order: Callable[[Sequence[Plan]], Sequence[Plan]] = list
    neighbours: Callable[[Plan], Sequence[Mapping[str, Any]]] = lambda plan: ()


@dataclasses.dataclass(frozen=True, kw_only=True)
class Table:
    """An op's kernels by `Arch.family`.

    Those under "sm80" and "portable" serve every generation that has none of its own, or whose own
    does not take the problem. A config whose `kernel` field is set asks for a family by name.
    """

    name: Callable[[Any], str]  # Of a problem's kernel, in tuning caches.
    config_type: type  # Its file lies in the op's folder.
    label: Callable[[Any, Config], str]  # A problem's config in a few characters.
    kernels: Mapping[str, Kernel]

    def kernel(self, problem: Any, card: Card, config: Config | None = None) -> Kernel:
        families = [x for x in (card.arch.family, "sm80", "portable") if x in self.kernels]
        named = getattr(config, "kernel", None)
        if families and named in (*families, None):
            taking = (family for family in families if self.kernels[family].takes(problem, card))
            # If none takes it, the first one's own refusal says why.
            return self.kernels[named or next(taking, families[0])]
        what = f"{named} kernel" if named else "kernel"
        raise NoKernelError(
            f"{self.name(problem)} has no {what} for {card.name}, which is {card.arch.name}"
        )

    def checked(self, config: Config | None) -> Config:
        if config is not None and not isinstance(config, self.config_type):
            wanted = self.config_type.__name__
            raise TypeError(f"config must be {wanted}, not {type(config).__name__}")
        return config or self.config_type()

    def plan(self, problem: Any, card: Card, config: Config | None = None) -> Plan:
        """Under the config's fields if it sets any, else a tuned config, else the heuristic's."""
        if not (given := fields_of(self.checked(config))):
            _recorded.get([]).append(problem)
        chosen, _ = tuning.choose(self.tunable(problem), card, given)
        return self.kernel(problem, card, chosen).ranked(problem, card, chosen)[0]

    def run(self, plan: Plan, *operands: Any) -> Any:
        return self.kernel(plan.problem, plan.card, plan.config).execute(plan, *operands)

    def tunable(self, problem: Any) -> Tunable:
        def ranked(card: Card, given: Mapping[str, Any]) -> Sequence[Plan]:
            known = [field.name for field in dataclasses.fields(self.config_type)]
            if unknown := sorted(set(given) - set(known)):
                name = self.config_type.__name__
                raise ConfigError(f"{name} has no field {unknown[0]!r}; it has {', '.join(known)}")
            config = self.config_type(**given)
            return self.kernel(problem, card, config).ranked(problem, card, config)

        def search_space(card: Card) -> list[Config]:
            plans = self.kernel(problem, card).search_order(ranked(card, {}))
            return [plan.config for plan in plans]

        def predict(card: Card, config: Config) -> Prediction:
            model = self.kernel(problem, card, config).predict
            assert model
            return model(ranked(card, vars(config))[0])

        def neighbours(card: Card, config: Config) -> list[Config]:
            found = []
            kernel = self.kernel(problem, card, config)
            for change in kernel.neighbours(ranked(card, vars(config))[0]):
                with contextlib.suppress(ConfigError):
                    found.append(ranked(card, vars(config) | dict(change))[0].config)
            return found

        return Tunable(
            kernel=self.name(problem),
            problem=problem.key,
            source=source_hash(pathlib.Path(inspect.getfile(self.config_type)).parent),
            config_type=self.config_type,
            heuristic=lambda card, given: ranked(card, given)[0].config,
            search_space=search_space,
            predict=predict if all(k.predict for k in self.kernels.values()) else None,
            neighbours=neighbours,
            label=lambda config: self.label(problem, config),
        )


# Turns an op that knows one device into the public one, which takes sharded arrays.


def as_array(x: jax.typing.ArrayLike) -> jax.Array:
    """As `jnp.asarray`, but an integer too large for JAX's type saturates instead of wrapping."""
    if isinstance(x, jax.Array) or any(isinstance(y, jax.Array) for y in jax.tree.leaves(x)):
        return jnp.asarray(x)
    if (host := np.asarray(x)).dtype.kind not in "iu":
        return jnp.asarray(x)
    limits = np.iinfo(jax.dtypes.canonicalize_dtype(host.dtype))
    return jnp.asarray(np.clip(host, limits.min, limits.max))


def public[Op: Callable[..., Any]](
    op: Op,
    rule: Callable[..., Rule] = lambda **_: Rule({}, ()),
    arrays: Collection[str] = (),
    *,
    tuples: Collection[str] = (),
    sequences: Collection[str] = (),
    forward_mode: bool = False,
    on_a_mesh: Callable[..., Any] | None = None,
) -> Op:
    """`op`, with its signature and docstring, for any mesh and any promotion setting.

    Args:
      rule: Takes the op's arguments by name, once the op has accepted them.
      arrays: The names of the arguments that are arrays.
      tuples: The names of those that may be tuples of arrays.
      sequences: The names of those that are tuples or lists of arrays, if they are given.
      forward_mode: Its derivative is a JVP rule, which must itself suit strict promotion.
      on_a_mesh: Called in its place there, if it needs other operands before it can be split.
    """
    signature = inspect.signature(op)

    @functools.wraps(op)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        mesh, strict = _mesh((args, kwargs)), _jax.promotion_is_strict()
        if mesh is None and not strict:
            return op(*args, **kwargs)
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        if mesh is not None and on_a_mesh:
            with _jax.lenient_promotion():
                return on_a_mesh(**bound.arguments)
        fixed = dict(bound.arguments)
        fixed |= {name: tuple(x) for name in sequences if isinstance(x := fixed[name], list)}
        several = (*tuples, *sequences)
        given = {name: _arrays(fixed.pop(name), name in several) for name in (*arrays, *several)}
        leaves, tree = jax.tree.flatten(collections.OrderedDict(given))
        shielded = strict and not forward_mode
        call = _Call(op, rule, tree, tuple(fixed.items()), shielded)
        if mesh is None:
            return call.run((), *leaves)
        # Outside `jit`, `shard_map` would run one operation at a time.
        if _hashable(call):
            return _jitted_over(call, mesh, *leaves)
        return jax.jit(functools.partial(_over, call, mesh))(*leaves)

    wrapped.__module__ = "pallas_kernels"  # Where `pickle` will find it.
    return cast(Op, wrapped)


def _arrays(value: Any, several: bool = False) -> Any:
    if several and isinstance(value, tuple):
        return tuple(map(_arrays, value))
    return value if value is None or dataclasses.is_dataclass(value) else as_array(value)


def _hashable(value: Any) -> bool:
    try:
        hash(value)
    except TypeError:
        return False
    return True


def _mesh(arguments: Any) -> jax.sharding.AbstractMesh | None:
    """The mesh to split a call over, unless `shard_map` has done so, or XLA can by itself."""
    arrays = (x for x in jax.tree.leaves(arguments) if isinstance(x, jax.Array))
    meshes = jax.sharding.get_abstract_mesh(), *(jax.typeof(x).sharding.mesh for x in arrays)
    mesh = next((mesh for mesh in meshes if not mesh.empty), None)
    if mesh is None or mesh.explicit_axes:
        return mesh
    shared_out = any(mesh.shape[axis] > 1 for axis in mesh.auto_axes)
    return mesh if shared_out and not hardware.on_xla() else None


@dataclasses.dataclass(frozen=True)
class _Call:
    """All of a call but its arrays."""

    op: Callable[..., jax.Array]
    rule: Callable[..., Rule]
    tree: Any
    fixed: tuple[tuple[str, Any], ...]
    shields_gradient: bool

    def arguments(self, leaves: Sequence[Any]) -> dict[str, Any]:
        return dict(self.fixed) | jax.tree.unflatten(self.tree, leaves)

    def run(self, over: tuple[str, ...], *leaves: jax.Array) -> Any:
        def run(*leaves: jax.Array) -> Any:
            arguments = self.arguments(leaves)
            with _jax.lenient_promotion():
                if over and (combined := self.rule(**arguments).combined):
                    return combined(over, **arguments)
                bound = inspect.BoundArguments(inspect.signature(self.op), arguments)
                return self.op(*bound.args, **bound.kwargs)

        return (_with_lenient_gradient(run) if self.shields_gradient else run)(*leaves)


def _current_settings() -> Callable[[], contextlib.AbstractContextManager[None]]:
    """Gives a context that restores the target and the matmul precision, for a later trace."""
    card, precision = hardware.current_card(), jax.default_matmul_precision.value

    @contextlib.contextmanager
    def restored() -> Iterator[None]:
        with hardware.target(card), jax.default_matmul_precision(precision):
            yield

    return restored


def _with_lenient_gradient(fn: Callable[..., Any]) -> Callable[..., Any]:
    """JAX traces a gradient rule after the call has returned, under the caller's settings."""

    def forward(*arrays: jax.Array) -> Any:
        with as_at_the_call(), _jax.lenient_promotion():
            return jax.vjp(fn, *arrays)

    def backward(pull_back: Any, grad: Any) -> Any:
        with _jax.lenient_promotion():
            return pull_back(grad)

    as_at_the_call, shielded = _current_settings(), jax.custom_vjp(fn)
    shielded.defvjp(forward, backward)
    return shielded


def _over(call: _Call, mesh: jax.sharding.AbstractMesh, *leaves: jax.Array) -> Any:
    from pallas_kernels._jax import meshes  # On first use: see `_jax/__init__.py`.

    types = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in leaves]
    # The reference has the op's own checks, but no limit on size, which holds for each part.
    with hardware.target("xla"), jax.sharding.use_abstract_mesh(_jax.NO_MESH):
        results, tree = jax.tree.flatten(jax.eval_shape(functools.partial(call.run, ()), *types))
    rule, as_at_the_call = call.rule(**call.arguments(types)), _current_settings()

    def local(over: tuple[str, ...], *parts: jax.Array) -> list[jax.Array]:
        with as_at_the_call():  # This may be traced as late as the program is compiled.
            found = jax.tree.leaves(call.run(over, *parts))
        return [x.astype(result.dtype) for x, result in zip(found, results, strict=True)]

    operands = []
    for name, value in jax.tree.unflatten(call.tree, types).items():
        own, axes = jax.tree.leaves(value), rule.operands.get(name, ())
        each = axes if isinstance(axes, list) else [axes] * len(own)
        operands += [rule.factors(one, x.shape) for one, x in zip(each, own, strict=True)]
    contracted = frozenset(x for axes in operands for x in axes if x and x not in rule.result)
    result_axes = [rule.factors(rule.result, result.shape) for result in results]
    op = Splittable(local, mesh, operands, result_axes, results, contracted, len(leaves))
    unseen = any(mesh.shape[axis] > 1 for axis in mesh.auto_axes) or meshes.maps_an_explicit_axis()
    if unseen and not mesh.manual_axes:  # XLA's partitioner takes no callback inside `shard_map`.
        return jax.tree.unflatten(tree, meshes.partitioned(op, *leaves))
    return jax.tree.unflatten(tree, op.mapped(*op.resharded(leaves)))


_jitted_over = jax.jit(_over, static_argnums=(0, 1))
