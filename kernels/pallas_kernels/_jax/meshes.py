"""Two JAX primitives, which need more of JAX's private parts than the rest of the library does.

`isolated` lowers a kernel apart from the caller's mesh and type settings. `partitioned` lets XLA's
partitioner split an op over Auto axes, whose shardings are known only as the program is compiled.

Import this module only where it is used, so that a change in JAX cannot break the whole library.
"""

from __future__ import annotations

import concurrent.futures
import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax._src import callback, config, core, dispatch, sharding_impls
from jax._src.interpreters.mlir import lower_with_sharding_in_types
from jax._src.sharding import IndivisibleError
from jax.experimental.custom_partitioning import custom_partitioning
from jax.interpreters import ad, batching, mlir
from jaxlib.mlir import ir

from pallas_kernels._jax import NO_MESH, default_types
from pallas_kernels.sharding import Axes, Split, Splittable, as_varying, specs

type Context = mlir.LoweringRuleContext
type Lowering = Callable[..., Any]  # A lowering rule: `(context, *values)` to MLIR values.
type Differentiated = tuple[int, ...] | None  # Indices of operands, as `partitioned` explains.

MAX_CALLBACKS = 64  # On a CPU each kernel is a callback, and one op may have this many.
# The interpreter's memory is global, and several host devices run side by side.
_interpreter_lock = threading.Lock()


def maps_an_explicit_axis() -> bool:
    """Returns whether an enclosing `vmap` hides a sharded axis, which `shard_map` cannot split."""
    return bool(core.get_axis_env().explicit_mesh_axis_names)


def _primitive(name: str, result_types: Callable[..., object], lower: Lowering) -> core.Primitive:
    primitive = core.Primitive(name)
    primitive.multiple_results = True
    primitive.def_abstract_eval(result_types)
    primitive.def_impl(functools.partial(dispatch.apply_primitive, primitive))
    # A cached lowering would name another call's callbacks.
    mlir.register_lowering(primitive, lower, cacheable=False)
    return primitive


# A kernel that is lowered on its own.


def isolated[T](fn: Callable[..., T], *arrays: object, interpreted: bool) -> T:
    """Returns `fn(*arrays)`, traced and lowered under the default types and outside any mesh.

    An `interpreted` kernel runs as a program of its own, in a callback. That hides the
    interpreter's ordered effects, which neither `jax.checkpoint` nor several devices allow.
    """
    types = jax.tree.map(lambda x: jax.ShapeDtypeStruct(jnp.shape(x), jax.typeof(x).dtype), arrays)
    with default_types(), jax.sharding.use_abstract_mesh(NO_MESH):
        jaxpr, results = jax.make_jaxpr(fn, return_shape=True)(*types)
    flat = _isolated_p.bind(*jax.tree.leaves(arrays), jaxpr=jaxpr, interpreted=interpreted)
    return jax.tree.unflatten(jax.tree.structure(results), flat)


def _lower_isolated(ctx: Context, *values: ir.Value, jaxpr: Any, interpreted: bool) -> object:
    if not interpreted:
        with default_types(), jax.sharding.use_abstract_mesh(NO_MESH):
            unsharded = ctx.replace(avals_in=jaxpr.in_avals)
            return mlir.lower_fun(core.jaxpr_as_fun(jaxpr))(unsharded, *values)
    program = jax.jit(core.jaxpr_as_fun(jaxpr))

    def interpret(*arrays: np.ndarray) -> list[np.ndarray]:
        with default_types(), jax.default_device(jax.local_devices(backend="cpu")[0]):
            return [*map(np.asarray, jax.block_until_ready(program(*arrays)))]

    def run(*arrays: np.ndarray) -> list[np.ndarray]:
        # A new thread has none of the caller's contexts, and no token from an earlier failed call.
        with _interpreter_lock, concurrent.futures.ThreadPoolExecutor(1) as thread:
            return thread.submit(interpret, *map(np.array, arrays)).result()

    results, *_ = callback.emit_python_callback(
        ctx,
        run,
        None,
        values,
        ctx.avals_in,  # type: ignore[arg-type]
        ctx.avals_out,
        has_side_effect=False,
        returns_token=False,
    )
    return results


_isolated_p = _primitive(
    "pallas_kernel",
    lambda *_, jaxpr, interpreted: [core.ShapedArray(x.shape, x.dtype) for x in jaxpr.out_avals],
    _lower_isolated,
)


# An op that is split as it is compiled, and its rules for JAX's transformations.


def partitioned(
    op: Splittable, *arrays: jax.Array, differentiated: Differentiated = None
) -> list[jax.Array]:
    """Runs `op` on each device's part of the arrays.

    If `differentiated` has the indices of some operands, this computes the op's JVP instead. The
    arrays are then the operands followed by the tangents of those, and the results are tangents.

    A gradient starts again from the operands, since only the partitioner would know the shapes of
    any residuals.
    """
    operands = _op_or_jvp(op, differentiated).resharded(arrays)
    return _partitioned_p.bind(*operands, op=op, differentiated=differentiated)


def _op_or_jvp(op: Splittable, differentiated: Differentiated) -> Splittable:
    return op if differentiated is None else op.pushed_forward(differentiated)


def _partitioned_types(
    *avals: core.ShapedArray, op: Splittable, differentiated: Differentiated
) -> list[core.ShapedArray]:
    op = _op_or_jvp(op, differentiated)
    return [
        core.ShapedArray(x.shape, x.dtype, sharding=jax.NamedSharding(op.mesh, spec))
        for x, spec in zip(op.types, specs(op.results, op.typed_split(avals)), strict=True)
    ]


def _jvp(
    primals: Sequence[jax.Array],
    tangents: Sequence[jax.Array],
    *,
    op: Splittable,
    differentiated: Differentiated,
) -> tuple[list[jax.Array], list[jax.Array]]:
    nonzero = tuple(index for index, x in enumerate(tangents) if not isinstance(x, ad.Zero))
    if differentiated is None:
        results = partitioned(op.before_gradient(nonzero), *primals)
    else:
        results = partitioned(op, *primals, differentiated=differentiated)
    arrays = (*primals, *(tangents[index] for index in nonzero))
    return results, partitioned(_op_or_jvp(op, differentiated), *arrays, differentiated=nonzero)


def _transpose(
    cotangents: Sequence[jax.Array],
    *arrays: jax.Array,
    op: Splittable,
    differentiated: tuple[int, ...],
) -> list[jax.Array | None]:
    primals, tangents = arrays[: len(op.operands)], arrays[len(op.operands) :]
    backward = op.pulled_back(differentiated, [primals[index] for index in differentiated])
    grads = partitioned(backward, *primals, *map(ad.instantiate_zeros, cotangents))
    return [None] * len(primals) + [
        grad if ad.is_undefined_primal(tangent) else None
        for tangent, grad in zip(tangents, grads, strict=True)
    ]


def _batch(
    axis: Any,
    arrays: Sequence[jax.Array],
    dims: Sequence[int | None],
    *,
    op: Splittable,
    differentiated: Differentiated,
) -> tuple[list[jax.Array], Sequence[int | None]]:
    mapped = [dim is not None for dim in dims]
    if not any(mapped):
        return partitioned(op, *arrays, differentiated=differentiated), [None] * len(op.results)
    # An operand and its tangent have one shape, so both are mapped if either is.
    for tangent, primal in enumerate(differentiated or (), len(op.operands)):
        mapped[primal] = mapped[tangent] = mapped[primal] or mapped[tangent]
    arrays = [
        batching.bdim_at_front(x, dim, axis.size, axis.explicit_mesh_axis) if is_mapped else x
        for x, dim, is_mapped in zip(arrays, dims, mapped, strict=True)
    ]
    batched = op.batched(axis.size, mapped[: len(op.operands)])
    return partitioned(batched, *arrays, differentiated=differentiated), [0] * len(op.results)


def _lower_partitioned(
    ctx: Context, *values: ir.Value, op: Splittable, differentiated: Differentiated
) -> object:
    op = _op_or_jvp(op, differentiated)
    if all(op.mesh.shape[axis] == 1 for axis in op.mesh.auto_axes):
        return mlir.lower_fun(op.mapped)(ctx, *values)
    callbacks = _Callbacks(ctx.module_context)

    def partition(
        mesh: jax.sharding.Mesh,
        operands: Sequence[jax.ShapeDtypeStruct],
        results: Sequence[jax.ShapeDtypeStruct],
    ) -> tuple[object, ...]:
        """XLA calls this with the shardings that it proposes, and gets one device's program."""
        if mesh.empty:
            raise ValueError("pallas_kernels needs an Auto mesh to be set: use jax.set_mesh(mesh)")
        split = op.split(operands, [_spec(x, mesh) for x in (*operands, *results)])
        ins, outs = (
            tuple(jax.NamedSharding(mesh, spec) for spec in specs(arrays, split))
            for arrays in (op.operands, op.results)
        )
        shapes = [y.shard_shape(x.shape) for x, y in zip(op.types, outs, strict=True)]
        lower = functools.partial(_lower_parts, op, split, callbacks)
        return mesh, functools.partial(_with_lowering, lower, shapes, op.types), outs, ins

    unsplit = mlir.lower_fun(op.on_parts({}))  # It runs only if there is just one device.
    shapes = [x.shape for x in op.types]
    call = custom_partitioning(lambda *arrays: _with_lowering(unsplit, shapes, op.types, *arrays))
    call.def_partition(partition, decode_shardings=False, **_shardy_rule(op, ctx.avals_in))
    results = mlir.lower_fun(call)(ctx, *values)
    constrain = functools.partial(lower_with_sharding_in_types, ctx)
    return [*map(constrain, results, ctx.avals_out)]


def _spec(x: jax.ShapeDtypeStruct, mesh: jax.sharding.Mesh) -> jax.P:
    """Decodes the sharding that XLA proposes for an array."""
    try:
        sharding = x.sharding._to_xla_hlo_sharding(x.ndim)
        return sharding_impls.parse_flatten_op_sharding(sharding, mesh)[0]
    except (AssertionError, ValueError, IndivisibleError):
        return jax.P()  # After a reshape, an axis may be split over only a part of a mesh axis.


def _shardy_rule(op: Splittable, operands: Sequence[Any]) -> dict[str, Any]:
    """Describes the op's axes to Shardy, so that it propagates shardings across the op."""
    sizes = op.sizes(operands)
    extra_sizes: dict[str, int] = {}  # For axes that are longer than their factor.
    replicated: list[str] = []

    def describe_axis(name: str | None, size: int) -> str:
        if not name:
            replicated.append(f"whole{len(replicated)}")
            return replicated[-1]
        if size == sizes[name]:
            return name
        extra = f"{name}_by{size}"
        extra_sizes[extra] = size // sizes[name]
        return f"({name} {extra})"

    def describe(
        arrays: Sequence[Axes], types: Sequence[core.ShapedArray | jax.ShapeDtypeStruct]
    ) -> str:
        pairs = zip(arrays, types, strict=True)
        return ", ".join(" ".join(map(describe_axis, axes, x.shape)) for axes, x in pairs)

    rule = f"{describe(op.operands, operands)} -> {describe(op.results, op.types)}"
    return {"sharding_rule": rule, "need_replication_factors": tuple(replicated), **extra_sizes}


def _lower_parts(
    op: Splittable, split: Split, callbacks: _Callbacks, ctx: Context, *values: ir.Value
) -> object:
    """Lowers one device's part as if inside `shard_map`, whose types give a gradient its psums."""

    def typed(*parts: jax.Array) -> list[jax.Array]:
        pairs = zip(parts, op.operands, strict=True)
        return op.on_parts(split)(*(as_varying(x, axes, split) for x, axes in pairs))

    manual = dict.fromkeys(op.mesh.axis_names, jax.sharding.AxisType.Manual)
    with (
        jax.sharding.use_abstract_mesh(op.mesh.update_axis_types(manual)),
        config._check_vma(True),
        callbacks.taken_from(ctx.module_context),
    ):
        return mlir.lower_fun(typed)(ctx, *values)


class _Callbacks:
    """Keeps the callbacks of what the partitioner lowers, which it would otherwise drop.

    On a CPU, interpreted and emulated kernels are callbacks. The outer program reserves places for
    them in advance, and each place forwards to a callback that is found later.
    """

    def __init__(self, module: mlir.ModuleContext) -> None:
        self._first = len(module.host_callbacks)
        self._found: list[Callable[..., object]] = []
        for index in range(MAX_CALLBACKS if "cpu" in module.platforms else 0):
            module.add_host_callback(lambda *xs, index=index: self._found[index](*xs))

    @contextlib.contextmanager
    def taken_from(self, module: mlir.ModuleContext) -> Iterator[None]:
        """Numbers the callbacks that are added to `module` as the next of the reserved places."""
        start = self._first + len(self._found)  # XLA may partition several copies of one call.
        module.host_callbacks[:] = [None] * start
        yield
        self._found += module.host_callbacks[start:]
        if len(self._found) > MAX_CALLBACKS:
            raise NotImplementedError(f"on a CPU, an op may have {MAX_CALLBACKS} kernels at most")


def _with_lowering(
    lower: Lowering,
    shapes: Sequence[tuple[int, ...]],
    types: Sequence[jax.ShapeDtypeStruct],
    *arrays: jax.Array,
) -> tuple[jax.Array, ...]:
    """Applies an operation that `lower` emits. Its results have `shapes`, and `types`' dtypes."""
    avals = (core.ShapedArray(shape, x.dtype) for shape, x in zip(shapes, types, strict=True))
    return tuple(_with_lowering_p.bind(*arrays, lower=lower, avals=tuple(avals)))


_with_lowering_p = _primitive(
    "pallas_parts", lambda *_, lower, avals: avals, lambda ctx, *xs, lower, avals: lower(ctx, *xs)
)
_partitioned_p = _primitive("pallas_partitioned", _partitioned_types, _lower_partitioned)
dispatch.prim_requires_devices_during_lowering.add(_partitioned_p)
ad.primitive_jvps[_partitioned_p] = _jvp
ad.primitive_transposes[_partitioned_p] = _transpose
batching.fancy_primitive_batchers[_partitioned_p] = _batch
