"""Records a kernel's `Source` while JAX lowers it, through JAX's unstable parts.

A location in PTX is one file, line and column. The file and the line stay the user's, and the
column becomes the key of the operation's `Origin`.
"""

import collections
import contextlib
import contextvars
import functools
import math
import os
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import jax
from jax._src import source_info_util
from jax._src.interpreters import mlir
from jax._src.pallas import primitives
from jax._src.pallas.mosaic_gpu import core, helpers, lowering, pallas_call_registration, pipeline
from jax.experimental.mosaic import gpu as mosaic
from jaxlib.mlir import ir

from pallas_bench import compat
from pallas_bench.emulator.source import Buffer, JaxLine, Origin, Source

_KEYS = range(1000, 2**16)  # No real column is this large, and LLVM keeps 16 bits of one.
_MBARRIER_BYTES = 8
_SHIPPED_KERNELS = os.path.join(os.path.dirname(jax.__file__), "experimental", "pallas", "ops", "")
# The roles of a pipeline's buffers, by the names that JAX's helpers give them.
_ROLES = {
    "in_smem_refs": "input {} of",
    "out_smem_refs": "output {} of",
    "produced_barrier_refs": "produced barrier {} of",
    "consumed_barrier_refs": "consumed barrier {} of",
}

_lowering_now: contextvars.ContextVar[Source | None] = contextvars.ContextVar("now", default=None)


def record_sources(wanted: Callable[[], bool]) -> None:
    """From now on, whenever `wanted()` is true, lowering a Pallas kernel records its source."""
    lower_as_usual = pallas_call_registration.mpmd_map_mgpu_lowering_rule

    def lower(*args: Any, **params: Any) -> Any:
        with _Recorder(params["jaxprs"]).recording() if wanted() else contextlib.nullcontext():
            return lower_as_usual(*args, **params)

    pallas_call_registration.mpmd_map_mgpu_lowering_rule = lower


def recorded_source() -> Source:
    """Returns the source of the kernel that is being lowered. Only Pallas's is recorded."""
    return _lowering_now.get() or Source()


class _Request(NamedTuple):
    """An argument of `run_scoped` that has yet to be allocated."""

    name: str
    role: str
    aval: Any
    transforms: Any


class _Lines(NamedTuple):
    """The user's line that an operation came from, and the line of JAX's below it."""

    user: source_info_util.Frame | None = None
    in_jax: JaxLine | None = None


class _Recorder:
    """Follows the lowering of one kernel through its scopes."""

    def __init__(self, jaxprs: Any) -> None:
        self.source = Source()
        # JAX forgets these names if it rewrites a scope, as it does inside an accumulator's.
        self._names = {
            id(equation.source_info.traceback): equation.params["jaxpr"].debug_info.arg_names
            for jaxpr in jaxprs
            for equation in compat.equations(jaxpr)
            if equation.primitive is primitives.run_scoped_p
        }
        self._current = self._enclosing = _Lines()  # Of an operation, and of the one around it.
        self._keys: dict[Origin, int] = {}
        self._in_scope: tuple[Buffer, ...] = ()
        self._requests: dict[str, list[_Request]] = collections.defaultdict(list)  # By allocator.
        self._barrier_starts: dict[int, int] = {}  # By the `id` of Mosaic's reference.

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        def wrapped(original: Any, wrapper: Any) -> Any:
            return lambda *args, **kwargs: wrapper(original, *args, **kwargs)

        context = lowering.ModuleContext
        with contextlib.ExitStack() as stack:
            for owner, name, wrapper in (
                (mlir, "source_info_to_location", self._locate),
                (lowering, "lower_jaxpr_to_mosaic_gpu", self._lower_body),
                (context, "scratch_view", self._allocate_shared),
                (context, "alloc_tmem", self._allocate_tensor),
                (context, "reserve_barrier", self._allocate_barriers),
            ):
                replacement = wrapped(getattr(owner, name), wrapper)
                stack.enter_context(mock.patch.object(owner, name, replacement))
            for rules in lowering.mosaic_lowering_rules.values():
                if rule := rules.get(primitives.run_scoped_p):
                    rules[primitives.run_scoped_p] = wrapped(rule, self._run_scoped)
                    stack.callback(rules.__setitem__, primitives.run_scoped_p, rule)
            stack.callback(_lowering_now.reset, _lowering_now.set(self.source))
            yield

    def _locate(
        self, as_usual: Any, ctx: Any, primitive: Any, name_stack: Any, traceback: Any
    ) -> ir.Location:
        if not isinstance(ctx, lowering.ModuleContext):
            return as_usual(ctx, primitive, name_stack, traceback)
        # A traceback ends where its loop or scope starts, so a helper's has no line of the user's.
        if own := source_info_util.user_frame(traceback):
            self._current = _Lines(own, _jax_line(traceback))
        else:
            user = self._enclosing.user or source_info_util.user_frame(ctx.outer_traceback)
            self._current = _Lines(user, _jax_line(traceback) or self._enclosing.in_jax)
        frame, in_jax = self._current
        if not frame or len(self._keys) == len(_KEYS):
            return as_usual(ctx, primitive, name_stack, traceback)
        origin = Origin(primitive.name, own.start_column if own else None, in_jax, self._in_scope)
        key = self._keys.setdefault(origin, _KEYS[len(self._keys)])
        self.source.origins[key] = origin
        file = mlir.get_canonical_source_file(frame.file_name, ctx.traceback_caches)
        location = ir.Location.file(file, frame.start_line, key)
        return ir.Location.name(primitive.name, childLoc=location)

    def _lower_body(self, as_usual: Any, *args: Any, **kwargs: Any) -> Any:
        outside, self._enclosing = self._enclosing, self._current
        results = as_usual(*args, **kwargs)
        self._current, self._enclosing = self._enclosing, outside
        return results

    def _run_scoped(self, as_usual: Any, context: Any, *args: Any, **params: Any) -> Any:
        """Queues the scope's arguments, which JAX allocates in order before it lowers the body."""
        jaxpr = params["jaxpr"]
        count = len(jaxpr.invars)
        names = self._names.get(id(source_info_util.current().traceback))
        if not names or len(names) != count:
            names = jaxpr.debug_info.safe_arg_names(count)
        transforms = params.get("ref_transforms", [()] * count)  # JAX 0.11 has applied them.
        for var, name, transform in zip(jaxpr.invars, names, transforms, strict=True):
            if allocator := _allocator(var.aval):
                name, role = _name_and_role(name, allocator, self._current.in_jax)
                self._requests[allocator].append(_Request(name, role, var.aval, transform))
        return as_usual(context, *args, **params)

    @contextlib.contextmanager
    def _allocate_shared(self, as_usual: Any, context: Any, *args: Any, **kwargs: Any) -> Any:
        start = context.smem_used_bytes
        with as_usual(context, *args, **kwargs) as ref:
            if not self._requests["shared"]:  # Mosaic's own scratch, as for a reduction.
                yield ref
                return
            name, role, aval, transforms = self._requests["shared"].pop(0)
            size = math.prod(aval.shape) * jax.dtypes.itemsize_bits(aval.dtype) // 8
            slots = aval.shape[0] if role or _leading_axis_is_outermost(aval, transforms) else 0
            with self._scope_of(Buffer("shared", start, size, name, role, _type(aval), slots)):
                yield ref

    @contextlib.contextmanager
    def _allocate_tensor(self, as_usual: Any, context: Any, *args: Any, **kwargs: Any) -> Any:
        start = context.tmem_used_cols
        with as_usual(context, *args, **kwargs) as ref:
            name, role, aval, _ = self._requests["tensor"].pop(0)
            size = context.tmem_used_cols - start
            with self._scope_of(Buffer("tensor", start, size, name, role, _type(aval), 0)):
                yield ref

    @contextlib.contextmanager
    def _allocate_barriers(self, as_usual: Any, context: Any, barrier: Any) -> Any:
        self._barrier_starts = self._barrier_starts or _barrier_starts(context)
        with as_usual(context, barrier) as ref:
            name, role, _, _ = self._requests["barrier"].pop(0)
            if id(ref) not in self._barrier_starts:  # A named barrier, which takes no memory.
                yield ref
                return
            start, count = self._barrier_starts[id(ref)], barrier.num_barriers
            size = count * _MBARRIER_BYTES
            with self._scope_of(Buffer("shared", start, size, name, role, "", count)):
                yield ref

    @contextlib.contextmanager
    def _scope_of(self, buffer: Buffer) -> Iterator[None]:
        if buffer not in self.source.buffers:
            self.source.buffers.append(buffer)
        self._in_scope += (buffer,)
        yield
        self._in_scope = self._in_scope[:-1]


@functools.lru_cache(maxsize=64)
def _jax_line(traceback: Any) -> JaxLine | None:
    """Returns the innermost line of a helper or a shipped kernel below the user's own line."""
    for code, offset in zip(*traceback.raw_frames(), strict=True) if traceback else ():
        file, function = code.co_filename, code.co_qualname.partition(".")[0]
        if source_info_util.is_user_filename(file):
            break
        is_pipeline = file == pipeline.__file__ and function.startswith("emit_pipeline")
        if is_pipeline or file == helpers.__file__ or file.startswith(_SHIPPED_KERNELS):
            line = source_info_util.raw_frame_to_frame(code, offset).start_line
            return JaxLine(function, f"{file}:{line}")
    return None


def _allocator(aval: Any) -> str | None:
    if isinstance(aval.dtype, core.BarrierType | core.ClusterBarrierType):
        return "barrier"
    return {core.SMEM: "shared", core.TMEM: "tensor"}.get(aval.memory_space)


def _name_and_role(name: str, allocator: str, caller: JaxLine | None) -> tuple[str, str]:
    """Turns the name of an argument of `run_scoped` into a buffer's name, or a pipeline's role."""
    helper = caller.function if caller and caller.function.startswith("emit_pipeline") else None
    owner = f"`{helper}`" if helper else "the pipeline"  # The user may allocate for a pipeline.
    if known := re.search(rf"({'|'.join(_ROLES)})\W+(\d+)", name):
        return "", f"{_ROLES[known[1]].format(known[2])} {owner}"
    if helper:
        return "", f"the {'barrier' if allocator == 'barrier' else 'scratch'} of {owner}"
    return name, ""


def _leading_axis_is_outermost(aval: Any, transforms: Any) -> bool:
    """Returns whether each index of a buffer's leading axis has one run of bytes."""
    if isinstance(aval, core.AbstractRefUnion) or not aval.shape:
        return False
    return not any(
        len(getattr(one, "tiling", ())) >= len(aval.shape) or getattr(one, "permutation", [0])[0]
        for one in transforms
    )


def _barrier_starts(context: Any) -> dict[int, int]:
    """Returns where each array of mbarriers starts. Mosaic puts them in order after the scratch."""
    starts, start = {}, context.smem_requested_bytes
    for barrier, refs in context.runtime_barriers.items():
        if isinstance(barrier, mosaic.Barrier | mosaic.ClusterBarrier):
            for ref in refs:
                starts[id(ref)] = start
                start += barrier.num_barriers * _MBARRIER_BYTES
    return starts


def _type(aval: Any) -> str:
    return f"{aval.dtype}[{','.join(map(str, aval.shape))}]"
