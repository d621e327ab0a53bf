"""Two primitives: an op that XLA's partitioner splits, and a kernel that is lowered on its own."""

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

from pallas_kernels._jax import NO_MESH, default_types
from pallas_kernels.sharding import Split, Splittable, as_varying, specs

MOST_CALLBACKS = 64  # In one op, where a CPU stands in for its kernels.
_interpreter = threading.Lock()  # Its memory is global, and host devices run side by side.


def maps_an_explicit_axis() -> bool:
    """Whether an enclosing `vmap` hides a sharded axis, which `shard_map` would not split."""
    return bool(core.get_axis_env().explicit_mesh_axis_names)


def _primitive(name: str, types: Callable[..., Any], lower: Callable[..., Any]) -> Any:
    primitive = core.Primitive(name)
    primitive.multiple_results = True
    primitive.def_abstract_eval(types)
    primitive.def_impl(functools.partial(dispatch.apply_primitive, primitive))
    # A cached lowering would name another call's callbacks.
    mlir.register_lowering(primitive, lower, cacheable=False)
    return primitive


# A kernel that is lowered on its own.


def isolated(fn: Callable[..., Any], *arrays: Any, interpreted: bool) -> Any:
    """`fn(*arrays)`, traced and lowered under the default types and outside any mesh.

    An `interpreted` one runs as a program of its own, in a callback. That hides the interpreter's
    ordered effects, which neither `jax.checkpoint` nor several devices allow.
    """
    types = jax.tree.map(lambda x: jax.ShapeDtypeStruct(jnp.shape(x), jax.typeof(x).dtype), arrays)
    with default_types(), jax.sharding.use_abstract_mesh(NO_MESH):
        jaxpr, results = jax.make_jaxpr(fn, return_shape=True)(*types)
    flat = _isolated_p.bind(*jax.tree.leaves(arrays), jaxpr=jaxpr, interpreted=interpreted)
    return jax.tree.unflatten(jax.tree.structure(results), flat)


def _lower_isolated(ctx: Any, *values: Any, jaxpr: Any, interpreted: bool) -> Any:
    if not interpreted:
        with default_types(), jax.sharding.use_abstract_mesh(NO_MESH):
            unsharded = ctx.replace(avals_in=jaxpr.in_avals)
            return mlir.lower_fun(core.jaxpr_as_fun(jaxpr))(unsharded, *values)
    program = jax.jit(core.jaxpr_as_fun(jaxpr))

    def interpret(*arrays: np.ndarray) -> list[np.ndarray]:
        with default_types(), jax.default_device(jax.local_devices(backend="cpu")[0]):
            return [*map(np.asarray, jax.block_until_ready(program(*arrays)))]

    def run(*arrays: np.ndarray) -> list[np.ndarray]:
        # A new thread has none of the caller's contexts, and no token that an error has spoilt.
        with _interpreter, concurrent.futures.ThreadPoolExecutor(1) as thread:
            return thread.submit(interpret, *map(np.array, arrays)).result()

    call = ctx, run, None, values, ctx.avals_in, ctx.avals_out
    return callback.emit_python_callback(*call, has_side_effect=False, returns_token=False)[0]


_isolated_p = _primitive(
    "pallas_kernel",
    lambda *_, jaxpr, interpreted: [core.ShapedArray(x.shape, x.dtype) for x in jaxpr.out_avals],
    _lower_isolated,
)


# An op that is split as it is compiled, when the shardings along Auto axes are known.


def partitioned(
    op: Splittable, *arrays: Any, moving: Sequence[int] | None = None
) -> list[jax.Array]:
    """Runs `op`, or if some operands are `moving`, takes their tangents too and gives the results'.

    Residuals would have shapes that only the partitioner knows, so a gradient starts again from
    the operands.
    """
    moving = None if moving is None else tuple(moving)
    return _partitioned_p.bind(*_whole(op, moving).resharded(arrays), op=op, moving=moving)


def _whole(op: Splittable, moving: Sequence[int] | None) -> Splittable:
    return op if moving is None else op.pushed_forward(moving)


def _partitioned_types(*avals: Any, op: Splittable, moving: Any) -> list[Any]:
    op = _whole(op, moving)
    return [
        core.ShapedArray(x.shape, x.dtype, sharding=jax.NamedSharding(op.mesh, spec))
        for x, spec in zip(op.types, specs(op.results, op.typed_split(avals)), strict=True)
    ]


def _jvp(primals: Any, tangents: Any, *, op: Splittable, moving: Any) -> Any:
    now = [index for index, x in enumerate(tangents) if not isinstance(x, ad.Zero)]
    whole = _whole(op, moving)
    if moving is None:
        results = partitioned(op.before_gradient(now), *primals)
    else:
        results = partitioned(op, *primals, moving=moving)
    return results, partitioned(whole, *primals, *(tangents[i] for i in now), moving=now)


def _transpose(cotangents: Any, *arrays: Any, op: Splittable, moving: Any) -> list[Any]:
    primals, tangents = arrays[: len(op.operands)], arrays[len(op.operands) :]
    backward = op.pulled_back(moving, [primals[index] for index in moving])
    found = partitioned(backward, *primals, *map(ad.instantiate_zeros, cotangents))
    wanted = zip(tangents, found, strict=True)
    return [None] * len(primals) + [x if ad.is_undefined_primal(t) else None for t, x in wanted]


def _batch(axis: Any, arrays: Any, dims: Any, *, op: Splittable, moving: Any) -> Any:
    mapped = [dim is not None for dim in dims]
    if not any(mapped):
        return partitioned(op, *arrays, moving=moving), [None] * len(op.results)
    for tangent, primal in enumerate(moving or (), len(op.operands)):
        mapped[primal] = mapped[tangent] = mapped[primal] or mapped[tangent]
    arrays = [
        batching.bdim_at_front(x, dim, axis.size, axis.explicit_mesh_axis) if is_mapped else x
        for x, dim, is_mapped in zip(arrays, dims, mapped, strict=True)
    ]
    batched = op.batched(axis.size, mapped[: len(op.operands)])
    return partitioned(batched, *arrays, moving=moving), [0] * len(op.results)


def _lower_partitioned(ctx: Any, *values: Any, op: Splittable, moving: Any) -> Any:
    op = _whole(op, moving)
    if all(op.mesh.shape[axis] == 1 for axis in op.mesh.auto_axes):
        return mlir.lower_fun(op.mapped)(ctx, *values)
    callbacks = _Callbacks(ctx.module_context)

    def partition(mesh: Any, operands: Any, results: Any) -> Any:
        if mesh.empty:
            raise ValueError("pallas_kernels needs an Auto mesh to be set: use jax.set_mesh(mesh)")
        split = op.split(operands, [_spec(x, mesh) for x in (*operands, *results)])
        ins, outs = (
            tuple(jax.NamedSharding(mesh, spec) for spec in specs(arrays, split))
            for arrays in (op.operands, op.results)
        )
        shapes = [y.shard_shape(x.shape) for x, y in zip(op.types, outs, strict=True)]
        lower = functools.partial(_lower_parts, op, split, callbacks)
        return mesh, functools.partial(_custom, lower, shapes, op.types), outs, ins

    whole = mlir.lower_fun(op.on_parts({}))  # Never run, unless there is only one device.
    shapes = [x.shape for x in op.types]
    call = custom_partitioning(lambda *arrays: _custom(whole, shapes, op.types, *arrays))
    call.def_partition(partition, decode_shardings=False, **_shardy_rule(op, ctx.avals_in))
    results = mlir.lower_fun(call)(ctx, *values)
    constrain = functools.partial(lower_with_sharding_in_types, ctx)
    return [*map(constrain, results, ctx.avals_out)]


def _spec(x: Any, mesh: Any) -> jax.P:
    try:
        sharding = x.sharding._to_xla_hlo_sharding(x.ndim)
        return sharding_impls.parse_flatten_op_sharding(sharding, mesh)[0]
    except (AssertionError, ValueError, IndivisibleError):
        return jax.P()  # After a reshape, an axis may be split over only a part of a mesh axis.


def _shardy_rule(op: Splittable, operands: Sequence[Any]) -> dict[str, Any]:
    """For the compiler to carry shardings across the op, as it does for its own."""
    sizes, stated, whole = op.sizes(operands), dict[str, int](), list[str]()

    def axis(name: str | None, size: int) -> str:
        if name and size == sizes[name]:
            return name
        if not name:
            whole.append(f"whole{len(whole)}")
            return whole[-1]
        stated[rest := f"{name}_by{size}"] = size // sizes[name]
        return f"({name} {rest})"

    def listed(arrays: Any, types: Any) -> str:
        pairs = zip(arrays, types, strict=True)
        return ", ".join(" ".join(map(axis, axes, x.shape)) for axes, x in pairs)

    rule = f"{listed(op.operands, operands)} -> {listed(op.results, op.types)}"
    return {"sharding_rule": rule, "need_replication_factors": tuple(whole), **stated}


def _lower_parts(
    op: Splittable, split: Split, callbacks: "_Callbacks", ctx: Any, *values: Any
) -> Any:
    """As inside `shard_map`, whose types put the sums over devices into a gradient."""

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
    """The partitioner drops the callbacks of what it lowers, so the program keeps places for them.

    On a CPU, interpreted and emulated kernels are callbacks.
    """

    def __init__(self, module: Any) -> None:
        self._first, self._found = len(module.host_callbacks), list[Any]()
        for index in range(MOST_CALLBACKS if "cpu" in module.platforms else 0):
            module.add_host_callback(lambda *xs, index=index: self._found[index](*xs))

    @contextlib.contextmanager
    def taken_from(self, module: Any) -> Iterator[None]:
        start = self._first + len(self._found)  # XLA may partition copies of one call.
        module.host_callbacks[:] = [None] * start
        yield
        self._found += module.host_callbacks[start:]
        if len(self._found) > MOST_CALLBACKS:
            raise NotImplementedError(f"on a CPU, an op may have {MOST_CALLBACKS} kernels at most")


def _custom(lower: Any, shapes: Any, types: Any, *arrays: Any) -> tuple[jax.Array, ...]:
    """Results of these shapes, and those types' dtypes, by a lowering rule of their own."""
    avals = (core.ShapedArray(shape, x.dtype) for shape, x in zip(shapes, types, strict=True))
    return tuple(_custom_p.bind(*arrays, lower=lower, avals=tuple(avals)))


_custom_p = _primitive(
    "pallas_parts", lambda *_, lower, avals: avals, lambda ctx, *xs, lower, avals: lower(ctx, *xs)
)
_partitioned_p = _primitive("pallas_partitioned", _partitioned_types, _lower_partitioned)
dispatch.prim_requires_devices_during_lowering.add(_partitioned_p)
ad.primitive_jvps[_partitioned_p] = _jvp
ad.primitive_transposes[_partitioned_p] = _transpose
batching.fancy_primitive_batchers[_partitioned_p] = _batch
