"""What every op is built from.

An `Op` holds the op's kernels. It chooses the kernel and the config for a problem on a card.
`public` turns the op's function, which knows one device, into the one that users call.

A new op is a folder with these files:

1. `problem.py` has two frozen dataclasses. The problem has a `key`, which names it in tuning
   caches. The config's fields default to None, and its `__post_init__` calls `search.validate`.
2. The kernel's file has a frozen plan with `problem`, `card`, the config's fields, and a `config`
   property that calls `search.config_of`. Its `execute(plan, *operands)` calls `launch.launch`.
   Put `execute` under `jax.jit`, with the plan static.
3. `search.py` subclasses `search.Kernel` and makes the `Op`. One kernel of the family "sm80" is
   enough. If there are others, that one comes last.
4. `api.py` has the function, under `@public`. It checks the arguments, and returns a reference in
   plain JAX if `hardware.on_xla()`. Otherwise it returns
   `OP.run(OP.plan(problem, hardware.current_card(), config), *operands)`. Under a mesh it runs
   again on each device's part, so each part must pass its checks. For gradients, pass the arrays
   through `launch.varying_alike`, and then into a `jax.custom_vjp` with a static `Call`.
"""

import collections
import contextlib
import contextvars
import dataclasses
import functools
import inspect
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from typing import Any, Protocol, cast

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels import _jax, eager, hardware, tuning
from pallas_kernels.code_hash import code_hash
from pallas_kernels.hardware import Card
from pallas_kernels.search import Kernel, Plan, search
from pallas_kernels.sharding import Rule, Splittable
from pallas_kernels.tuning import Config, ConfigError, Prediction, Tunable, fields_of

_recorded: contextvars.ContextVar[list[Any]] = contextvars.ContextVar("recorded")


class Keyed(Hashable, Protocol):
    """A problem: the shapes, types and options that say what an op computes."""

    @property
    def key(self) -> str:
        """Names the problem in tuning caches."""


class NoKernelError(ConfigError, RuntimeError):
    """A config names a kernel that cannot run on this generation of GPU."""


@dataclasses.dataclass(frozen=True)
class Call[Problem]:
    """The static arguments of a gradient rule. JAX may trace it later, under another target."""

    problem: Problem
    card: Card
    config: Any = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Op[Problem: Keyed, C: Config, P: Plan]:
    """An op's kernels, and the choice among them.

    Attributes:
      name: Takes a problem, and returns the op's name in tuning caches.
      config_type: The dataclass of its configs. A field that is None is left to the search.
      label: Describes a problem's config in a few characters, for tables.
      kernels: One for each generation that has its own. The last one runs on every card.
    """

    name: Callable[[Problem], str]
    config_type: type[C]
    label: Callable[[Problem, C], str]
    kernels: Sequence[Kernel[Problem, C, Any]]

    def plan(self, problem: Problem, card: Card, config: C | None = None) -> P:
        """Uses the config's fields if it sets any, else a tuned config, else the search's best."""
        if not (given := fields_of(self.checked(config))):
            _recorded.get([]).append(problem)
        chosen, _ = tuning.choose(self.tunable(problem), card, given)
        return self.plans(problem, card, vars(chosen))[0]

    def run(self, plan: P, *operands: Any) -> Any:
        return self.kernel_of(plan).execute(plan, *operands)

    def checked(self, config: C | None) -> C:
        """Refuses another op's config. For None, returns a config that sets no field."""
        if config is not None and not isinstance(config, self.config_type):
            wanted = self.config_type.__name__
            raise TypeError(f"config must be {wanted}, not {type(config).__name__}")
        return config or self.config_type()

    def kernel_of(self, plan: P) -> Kernel[Problem, C, P]:
        return self._kernel(cast(Problem, plan.problem), plan.card, vars(plan.config))

    def _kernel(
        self, problem: Problem, card: Card, given: Mapping[str, Any]
    ) -> Kernel[Problem, C, P]:
        """Returns the kernel that the config names, or the card's own if it takes the problem."""
        *special, general = self.kernels
        own = [kernel for kernel in special if kernel.family == card.arch.family]
        if (named := given.get("kernel")) is None:
            return next((x for x in own if not any(x.problem_errors(problem, card))), general)
        for kernel in (*own, general):
            if kernel.family == named:
                return kernel
        raise NoKernelError(
            f"{self.name(problem)} has no {named} kernel for {card.name}, which is {card.arch.name}"
        )

    def plans(self, problem: Problem, card: Card, given: Mapping[str, Any]) -> list[P]:
        """Returns the search's plans that have the given fields. The first is the default."""
        known = [field.name for field in dataclasses.fields(self.config_type)]
        if unknown := sorted(set(given) - set(known)):
            name = self.config_type.__name__
            raise ConfigError(f"{name} has no field {unknown[0]!r}; it has {', '.join(known)}")
        config = self.config_type(**given)
        return search(self._kernel(problem, card, given), problem, card, config)

    def tunable(self, problem: Problem) -> Tunable:
        """Presents one problem to the tuner, in the same form as a user's own kernel."""

        def best(card: Card, given: Mapping[str, Any]) -> P:
            return self.plans(problem, card, given)[0]

        def search_space(card: Card) -> list[Config]:
            plans = self._kernel(problem, card, {}).tuning_order(self.plans(problem, card, {}))
            return [plan.config for plan in plans]

        def prediction(card: Card, config: Config) -> Prediction:
            plan = best(card, vars(config))
            return self.kernel_of(plan).prediction(plan)

        def neighbours(card: Card, config: Config) -> list[Config]:
            plan, found = best(card, vars(config)), []
            for change in self.kernel_of(plan).neighbours(plan):
                with contextlib.suppress(ConfigError):
                    found.append(best(card, {**vars(config), **change}).config)
            return found

        def hash_of_kernel(card: Card, given: Mapping[str, Any]) -> str:
            return code_hash(*self._kernel(problem, card, given).modules(problem))

        return Tunable(
            kernel=self.name(problem),
            problem=problem.key,
            code_hash=hash_of_kernel,
            config_type=self.config_type,
            search_space=search_space,
            heuristic=lambda card, given: best(card, given).config,
            predict=prediction,
            neighbours=neighbours,
            label=lambda config: self.label(problem, config),
        )


@contextlib.contextmanager
def recording_problems() -> Iterator[list[Any]]:
    """Gives a list that collects each problem whose config is looked up, because none was given."""
    token = _recorded.set(problems := list[Any]())
    try:
        yield problems
    finally:
        _recorded.reset(token)


def public[Function: Callable[..., Any]](
    rule: Callable[..., Rule] = lambda **_: Rule({}, ()),
    arrays: Collection[str] = (),
    *,
    tuples: Collection[str] = (),
    sequences: Collection[str] = (),
    maybe_traced: Collection[str] = (),
    forward_mode: bool = False,
    on_a_mesh: Callable[..., Any] | None = None,
    needs_values: Callable[..., Any] | None = None,
    xla_can_split: bool = True,
) -> Callable[[Function], Function]:
    """Decorates an op's function, so that it takes sharded arrays and any promotion setting.

    Outside `jit`, the function runs as a cached program, so it sees its arrays as tracers.

    Args:
      rule: Says how a call may be split over devices. It takes the function's arguments by name,
        after the function has accepted them.
      arrays: The names of the arguments that are arrays.
      tuples: The names of those that are one array or a tuple of them. A list is one array.
      sequences: The names of those that are always several arrays, in a tuple or a list.
      maybe_traced: The names of those that count as `tuples` if they hold a JAX array, and
        otherwise stay Python values.
      forward_mode: Whether the derivative is a JVP rule. Such a rule must itself work under strict
        promotion.
      on_a_mesh: Replaces the function under a mesh. It is for an op that must first rearrange its
        whole arguments, and then call another `public` function.
      needs_values: Takes the arguments by name, and says whether the function must see the values
        of this call's arrays, as it must to refuse them. It is asked only outside `jit`.
      xla_can_split: False if, under `target("xla")`, XLA would gather an operand that `rule` keeps
        sharded. It does so where a reshape merges a sharded axis with the one before it.
    """

    def decorate(op: Function) -> Function:
        signature = inspect.signature(op)

        @functools.wraps(op)
        def on_any_mesh(*args: Any, **kwargs: Any) -> Any:
            mesh, strict = _mesh((args, kwargs), xla_can_split), _jax.promotion_is_strict()
            if mesh is None and not strict:
                return op(*args, **kwargs)
            fixed = _by_name(signature, args, kwargs)
            if mesh is not None and on_a_mesh:
                with _jax.lenient_promotion():
                    return on_a_mesh(**fixed)
            fixed |= {name: tuple(x) for name in sequences if isinstance(x := fixed[name], list)}
            several = (*tuples, *sequences, *(x for x in maybe_traced if _has_array(fixed[x])))
            given = {x: _arrays(fixed.pop(x), x in several) for x in (*arrays, *several)}
            leaves, tree = jax.tree.flatten(collections.OrderedDict(given))
            call = _Closure(op, rule, tree, tuple(fixed.items()), strict and not forward_mode)
            if mesh is None:
                return call.run((), *leaves)
            # Outside `jit`, `shard_map` would run one operation at a time.
            if _hashable(call):
                return _jitted_over_mesh(call, mesh, *leaves)
            return jax.jit(functools.partial(_over_mesh, call, mesh))(*leaves)

        cached = eager.cached(on_any_mesh, (*arrays, *tuples, *sequences), maybe_traced)

        @functools.wraps(op)
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            # A cached program would record no problem.
            if _jax.is_tracing() or _recorded.get(None) is not None:
                return on_any_mesh(*args, **kwargs)
            if needs_values and needs_values(**_by_name(signature, args, kwargs)):
                return on_any_mesh(*args, **kwargs)
            return cached(*args, **kwargs)

        wrapped.__module__ = "pallas_kernels"  # A pickle then names only what is public.
        return cast(Function, wrapped)

    return decorate


def on_one_device[Function: Callable[..., Any]](op: Function) -> Function:
    """Undoes `public`, for a caller that already works on one device's part of the arrays."""
    return cast(Function, inspect.unwrap(op))


def as_array(x: jax.typing.ArrayLike) -> jax.Array:
    """Works as `jnp.asarray` does, but a 64-bit integer saturates where that would wrap."""
    if isinstance(x, jax.Array) or any(isinstance(y, jax.Array) for y in jax.tree.leaves(x)):
        return jnp.asarray(x)
    if (host := np.asarray(x)).dtype.kind not in "iu":
        return jnp.asarray(x)
    limits = np.iinfo(jax.dtypes.canonicalize_dtype(host.dtype))
    return jnp.asarray(np.clip(host, limits.min, limits.max))


def may_be_negative(x: object) -> bool:
    """Returns False only for an array of integers that this process can see to be at least 0."""
    if not (isinstance(x, jax.Array) and x.dtype.kind in "iu" and x.is_fully_addressable):
        return True
    return bool(np.asarray(x).min(initial=0) < 0)


def _by_name(
    signature: inspect.Signature, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> dict[str, Any]:
    bound = signature.bind(*args, **kwargs)
    bound.apply_defaults()
    return dict(bound.arguments)


def _arrays(value: Any, several: bool = False) -> Any:
    if several and isinstance(value, tuple):
        return tuple(map(_arrays, value))
    return value if value is None or dataclasses.is_dataclass(value) else as_array(value)


def _has_array(value: Any) -> bool:
    return any(isinstance(x, jax.Array) for x in jax.tree.leaves(value))


def _hashable(value: Any) -> bool:
    try:
        hash(value)
    except TypeError:
        return False
    return True


def _mesh(arguments: Any, xla_can_split: bool) -> jax.sharding.AbstractMesh | None:
    """Returns the mesh to split a call over, or None if `shard_map` has done so or XLA can."""
    arrays = (x for x in jax.tree.leaves(arguments) if isinstance(x, jax.Array))
    meshes = jax.sharding.get_abstract_mesh(), *(jax.typeof(x).sharding.mesh for x in arrays)
    mesh = next((mesh for mesh in meshes if not mesh.empty), None)
    if mesh is None or mesh.explicit_axes:
        return mesh
    has_auto_split = any(mesh.shape[axis] > 1 for axis in mesh.auto_axes)
    return mesh if has_auto_split and not (xla_can_split and hardware.on_xla()) else None


@dataclasses.dataclass(frozen=True)
class _Closure:
    """A call of an op without its arrays. `tree` says which arguments they go back into."""

    op: Callable[..., jax.Array]
    rule: Callable[..., Rule]
    tree: Any
    fixed: tuple[tuple[str, Any], ...]
    lenient_gradient: bool

    def arguments(self, leaves: Sequence[Any]) -> dict[str, Any]:
        return dict(self.fixed) | jax.tree.unflatten(self.tree, leaves)

    def run(self, over: tuple[str, ...], *leaves: jax.Array) -> Any:
        """`over` names the mesh axes that a contracted axis is split over, if there are any."""

        def run(*leaves: jax.Array) -> Any:
            arguments = self.arguments(leaves)
            with _jax.lenient_promotion():
                if over and (combined := self.rule(**arguments).combined):
                    return combined(over, **arguments)
                bound = inspect.BoundArguments(inspect.signature(self.op), arguments)
                return self.op(*bound.args, **bound.kwargs)

        return (_with_lenient_gradient(run) if self.lenient_gradient else run)(*leaves)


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

    as_at_the_call, lenient = _current_settings(), jax.custom_vjp(fn)
    lenient.defvjp(forward, backward)
    return lenient


def _over_mesh(call: _Closure, mesh: jax.sharding.AbstractMesh, *leaves: jax.Array) -> Any:
    from pallas_kernels._jax import meshes  # On first use: see `_jax/__init__.py`.

    types = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in leaves]
    # Check the whole call against the reference, since the kernels' size limits apply to each part.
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
    contracted = frozenset(x for axes in operands for x in axes if x and rule.contracts(x))
    result_axes = rule.result_factors([result.shape for result in results])
    op = Splittable(local, mesh, operands, result_axes, results, contracted, len(leaves))
    # The arrays' types do not show an Auto axis, or an Explicit one that `vmap` maps. Only XLA's
    # partitioner can split over those, and it takes no callback inside `shard_map`.
    has_auto_split = any(mesh.shape[axis] > 1 for axis in mesh.auto_axes)
    if (has_auto_split or meshes.maps_an_explicit_axis()) and not mesh.manual_axes:
        return jax.tree.unflatten(tree, meshes.partitioned(op, *leaves))
    return jax.tree.unflatten(tree, op.mapped(*op.resharded(leaves)))


_jitted_over_mesh = jax.jit(_over_mesh, static_argnums=(0, 1))
