"""The harness's uses of JAX's unstable parts. Each one raises if JAX has changed under it."""

import contextlib
import functools
import hashlib
import importlib
import os
import pkgutil
import sys
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any
from unittest import mock

import jax
from jax._src import (
    callback,
    compilation_cache,
    config,
    core,
    dispatch,
    lib,
    sharding_impls,
    source_info_util,
    xla_bridge,
)
from jax._src import mesh as mesh_lib
from jax._src.interpreters import mlir, pxla
from jax._src.pallas import mpmd, pallas_call
from jax._src.pallas.mosaic_gpu import core as pallas_gpu
from jax._src.pallas.mosaic_gpu import pallas_call_registration
from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks
from jax.experimental import topologies
from jax.experimental.mosaic.gpu import core as mosaic
from jax.experimental.mosaic.gpu import dialect as mosaic_dialect
from jax.experimental.mosaic.gpu import utils as mosaic_utils
from jax.experimental.pallas.mosaic_gpu import InterpretGPUParams
from jax.extend.core import Jaxpr, JaxprEqn
from jaxlib.mlir import ir

MOSAIC_MODULES = "jax.experimental.mosaic.gpu."
_GET_DEFAULT_DEVICE = "jax.extend.backend.get_default_device"
# Read at import, before any of them is replaced.
_REAL_ATTRIBUTES = {owner: dict(vars(owner)) for owner in (jax.Device, lib.xla_client.Client)}
_real_default_backend = jax.default_backend

# Takes a function that launches one Pallas kernel, its operands' types, and the operand that
# each aliased result starts as. Gives a function of NumPy arrays to run in the kernel's place.
type Substitute = Callable[
    [Callable[..., Any], Sequence[Any], dict[int, int]], Callable[..., Sequence[Any]]
]


def is_race(error: BaseException) -> bool:
    """Whether JAX's interpreter found a data race. JAX has no exception class for one."""
    return "RACE DETECTED" in str(error)


@contextlib.contextmanager
def raising_on_races() -> Iterator[None]:
    """Raises if the interpreter finds a race. JAX 0.11 only sets a flag, and soon drops it."""
    detectors = []
    make = gpu_callbacks.GPURaceDetectionState

    def remember(*args: object, **kwargs: object) -> object:
        detectors.append(make(*args, **kwargs))  # type: ignore[arg-type]
        return detectors[-1]

    with mock.patch.object(gpu_callbacks, "GPURaceDetectionState", remember):
        yield
    if any(detector.races_found for detector in detectors):
        raise RuntimeError("RACE DETECTED (log.txt names the two accesses)")


def register_cuda_plugin() -> None:
    """Makes the plugin's compiler available. JAX drops a plugin that lacks CUDA's libraries."""
    with mock.patch.dict(os.environ, JAX_SKIP_CUDA_CONSTRAINTS_CHECK="1"):
        jax.devices()
        if "cuda" not in xla_bridge._topology_factories:
            plugins = pkgutil.iter_modules(importlib.import_module("jax_plugins").__path__)
            newest = max(plugin.name for plugin in plugins if plugin.name.startswith("xla_cuda"))
            importlib.import_module(f"jax_plugins.{newest}").initialize()


def compile_only_devices(target_config: str, count: int) -> list[jax.Device]:
    register_cuda_plugin()
    topology = topologies.get_topology_desc(
        "absent", "cuda", target_config=target_config, topology=f"1x1x{count}"
    )
    return topology.devices


@contextlib.contextmanager
def described_devices(
    attributes: Mapping[str, object], sms: int, is_told: Callable[[str], bool]
) -> Iterator[None]:
    """Gives devices these attributes when they are read in a module whose name `is_told`."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(core_count(sms))
        for name, value in attributes.items():
            stack.enter_context(_disguised(jax.Device, name, value, is_told))
        yield


@contextlib.contextmanager
def cuda_platform(version: int, is_told: Callable[[str], bool]) -> Iterator[None]:
    """Makes the CPU pass for CUDA's platform in each module whose name `is_told`."""
    client = lib.xla_client.Client
    real_backend, real_canonical = xla_bridge.get_backend, xla_bridge.canonicalize_platform

    def default_backend() -> str:
        return "gpu" if is_told(_calling_module()) else _real_default_backend()

    @functools.wraps(real_backend)  # JAX's tests call its `cache_clear`.
    def get_backend(platform: Any = None) -> Any:
        return real_backend(None if platform in ("gpu", "cuda") else platform)

    def canonicalize_platform(platform: str) -> str:
        return "cuda" if platform == "gpu" else real_canonical(platform)

    with contextlib.ExitStack() as stack:
        stack.callback(xla_bridge.local_devices.cache_clear)
        stack.enter_context(_disguised(jax.Device, "platform", "gpu", is_told))
        stack.enter_context(_disguised(client, "platform", "gpu", is_told))
        stack.enter_context(_disguised(client, "platform_version", f"cuda {version}", is_told))
        stack.enter_context(mock.patch.object(jax, "default_backend", default_backend))
        for function in (get_backend, canonicalize_platform):
            stack.enter_context(mock.patch.object(xla_bridge, function.__name__, function))
        # Unlike the device that `default_device` gives, this one can hold arrays.
        stack.enter_context(mock.patch(_GET_DEFAULT_DEVICE, pxla.get_default_device))
        if lib.cuda_versions:  # JAX's tests ask for this, and it needs CUDA's libraries.
            name = "cuda_runtime_get_version"
            stack.enter_context(mock.patch.object(lib.cuda_versions, name, lambda: version))
        yield


def _disguised(
    owner: type, name: str, value: object, is_told: Callable[[str], bool]
) -> contextlib.AbstractContextManager[Any]:
    def read(instance: Any) -> object:
        if is_told(_calling_module()):
            return value
        if real := _REAL_ATTRIBUTES[owner].get(name):
            return real.__get__(instance)
        raise AttributeError(name)  # Python then asks `__getattr__`, where a GPU's own are.

    return mock.patch.object(owner, name, property(read), create=True)


def _calling_module() -> str:
    """Returns the name of the module that called this function's caller."""
    return sys._getframe(2).f_globals.get("__name__", "")


@contextlib.contextmanager
def default_device(device: Callable[[], jax.Device], capability: tuple[int, int]) -> Iterator[None]:
    """Makes Mosaic lower for this device's generation. On a CPU, it would assume Hopper."""
    with (
        mock.patch(_GET_DEFAULT_DEVICE, device),
        mock.patch.object(mosaic_utils, "_infer_arch", lambda: capability),
    ):
        yield


@contextlib.contextmanager
def outside_any_mesh() -> Iterator[None]:
    """Leaves the current mesh. Unlike `jax.set_mesh(None)`, it works while JAX is tracing."""
    with (
        sharding_impls._internal_use_concrete_mesh(mesh_lib.empty_concrete_mesh),
        jax.sharding.use_abstract_mesh(mesh_lib.empty_abstract_mesh),
    ):
        yield


def triton_target(capability: tuple[int, int]) -> contextlib.AbstractContextManager[Any]:
    """Makes the Triton back end lower for this generation. It would ask for a real card."""
    # Imported on first use, so that a JAX without this back end costs only Triton's kernels.
    from jax._src.pallas.triton import pallas_call_registration as triton_registration

    info = types.SimpleNamespace(compute_capability=10 * capability[0] + capability[1])
    return mock.patch.object(triton_registration.gpu_info_lib, "get_gpu_info", lambda: info)


def cuda_folder() -> str:
    """Returns the folder in which Mosaic looks for `bin/nvdisasm`."""
    return mosaic.cuda_root


def equations(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    """Yields the equations of a program, of the functions that it calls, and of its kernels."""
    for equation in jaxpr.eqns:
        yield equation
        for inner in core.jaxprs_in_params(equation.params):
            yield from equations(inner)


def core_count(sms: int) -> contextlib.AbstractContextManager[Any]:
    """Sets every device's `core_count`, by which persistent kernels size their grids."""
    return mock.patch.object(jax.Device, "core_count", sms, create=True)


def without_compilation_cache() -> contextlib.AbstractContextManager[Any]:
    """Turns off JAX's persistent cache. Unlike its config option, this works after a first use."""
    return mock.patch.object(compilation_cache, "is_cache_used", lambda backend: False)


def force_dumps(module: Any) -> int:
    """Changes the hash of each kernel, since Mosaic dumps one only when its hash is new.

    Returns the most shared memory that a launch asks for; ptxas knows only the static part.
    """
    salt = os.urandom(8)
    smem_bytes = 0
    with module.context:
        for op in _operations(module.operation):
            if op.name != "stablehlo.custom_call" or "mhlo.backend_config" not in op.attributes:
                continue
            config = {named.name: named.attr for named in op.attributes["mhlo.backend_config"]}
            if "kernel_hash" in config:
                digest = hashlib.sha256(salt + config["kernel_hash"].value_bytes).digest()
                config["kernel_hash"] = ir.StringAttr.get(digest)
                op.attributes["mhlo.backend_config"] = ir.DictAttr.get(config)
                smem_bytes = max(smem_bytes, _launch_smem(config["module"].value_bytes))
    return smem_bytes


def _launch_smem(bytecode: bytes) -> int:
    context = mlir.make_ir_context()
    mosaic_dialect.register_dialect(context)
    context.allow_unregistered_dialects = True
    kernel = ir.Module.parse(bytecode, context)
    for op in _operations(kernel.operation):
        if op.name.endswith("gpu.launch"):
            size: Any = op.operands[len(op.operands) - 1].owner
            return int(size.attributes["value"].value)
    raise NotImplementedError(f"JAX {jax.__version__} launches a Mosaic kernel in an unknown form")


def _operations(op: Any) -> Iterator[Any]:
    for region in op.regions:
        for block in region:
            for child in block:
                yield child.operation
                yield from _operations(child.operation)


@functools.cache
def interpret_triton_kernels() -> None:
    """From now on, `force_gpu_interpret_mode` sends `pallas_call` to the interpreter for Triton."""
    lower_as_usual = mlir._lowerings[pallas_call.pallas_call_p].rule

    def lower(ctx: mlir.LoweringRuleContext, *args: Any, interpret: Any, **params: Any) -> Any:
        # `pallas_call` reads the forced mode when it is made, which may have been earlier.
        interpret = config.pallas_tpu_interpret_mode_context_manager.value or interpret
        if isinstance(interpret, InterpretGPUParams) and params["mesh"] is None:
            params.pop("kernel_arg_transforms", None)  # JAX 0.11 adds it for Mosaic's.
            interpret = True
        return lower_as_usual(ctx, *args, interpret=interpret, **params)

    mlir.register_lowering(pallas_call.pallas_call_p, lower)


@functools.cache
def keep_kernels_own_lines() -> None:
    """From now on, a kernel in a gradient rule has its own lines, and not the forward call's."""
    trace_as_usual = mpmd.mpmd_map_tracing_context

    @contextlib.contextmanager
    def trace_with_own_lines(*meshes: Any) -> Iterator[None]:
        state = source_info_util._source_info_context
        unplaced = source_info_util.SourceInfo(None, state.context.name_stack)
        with trace_as_usual(*meshes), mock.patch.object(state, "context", unplaced):
            yield

    mpmd.mpmd_map_tracing_context = trace_with_own_lines  # type: ignore[assignment]


def divert_kernels(substitute_now: Callable[[], Substitute | None]) -> None:
    """From now on, while there is a substitute, GPU kernels lower to Python callbacks."""

    lower_as_usual = mlir._lowerings[mpmd.mpmd_map_p].rule
    lower_call_as_usual = mlir._lowerings[pallas_call.pallas_call_p].rule

    def substitute_for(ctx: mlir.LoweringRuleContext) -> Substitute | None:
        """Code that is lowered on a CPU for another platform is only read or exported."""
        if not (substitute := substitute_now()):
            return None
        runs_here = "cpu" in ctx.module_context.platforms or jax.default_backend() != "cpu"
        return substitute if runs_here else None

    def lower_launch(ctx: mlir.LoweringRuleContext, *args: Any, **params: Any) -> Any:
        if not (substitute := substitute_for(ctx)):
            raise NotImplementedError("a Mosaic GPU kernel needs a GPU, or pallas_bench.emulate")
        aliases = {result: operand for operand, result in params.get("input_output_aliases", ())}
        for back in range(1, len(params["inout_types"]) + 1):
            aliases[len(ctx.avals_out) - back] = len(args) - back
        kept = {name: params[name] for name in ("module", "out_types", "inout_types")}
        launch = functools.partial(mosaic.mosaic_gpu_p.bind, **kept)
        return _call_back(ctx, substitute(launch, ctx.avals_in, aliases), args)

    def lower_triton_kernel(ctx: mlir.LoweringRuleContext, *args: Any, **params: Any) -> Any:
        if not (substitute := substitute_for(ctx)):
            return lower_call_as_usual(ctx, *args, **params)
        aliases = {result: operand for operand, result in params["input_output_aliases"]}
        launch = functools.partial(pallas_call.pallas_call_p.bind, **params | {"interpret": False})
        if ctx.tokens_in:
            ctx.set_tokens_out(ctx.tokens_in)
        return _call_back(ctx, substitute(launch, ctx.avals_in, aliases), args)

    def lower_pallas_kernel(ctx: mlir.LoweringRuleContext, *args: Any, **params: Any) -> Any:
        if not (substitute_for(ctx) and isinstance(params["meshes"][0], pallas_gpu.Mesh)):
            return lower_as_usual(ctx, *args, **params)
        with mock.patch.object(mosaic, "_mosaic_gpu_lowering_rule", lower_launch):
            results = pallas_call_registration.mpmd_map_mgpu_lowering_rule(ctx, *args, **params)
        if ctx.tokens_in:  # A kernel that asked for the interpreter has its effects.
            ctx.set_tokens_out(ctx.tokens_in)
        return results

    mlir.register_lowering(mpmd.mpmd_map_p, lower_pallas_kernel)
    mlir.register_lowering(mosaic.mosaic_gpu_p, lower_launch, "cpu")
    mlir.register_lowering(pallas_call.pallas_call_p, lower_triton_kernel)


def surround_calls(
    context_now: Callable[[], contextlib.AbstractContextManager[None] | None],
) -> None:
    """From now on, while there is a context, a program with Python callbacks runs whole in it."""
    call_as_usual = pxla.ExecuteReplicated.__call__

    def call(self: pxla.ExecuteReplicated, *args: Any) -> Any:
        if not (self.has_host_callbacks and (context := context_now())):
            return call_as_usual(self, *args)
        self.has_unordered_effects = True  # Otherwise `jit` makes its later calls from C++.
        with context:
            # With its inputs ready, XLA runs the program on this thread, where Ctrl-C arrives.
            jax.block_until_ready([x for x in args if isinstance(x, jax.Array)])
            results = call_as_usual(self, *args)
            _wait_for_callbacks()
        return results

    pxla.ExecuteReplicated.__call__ = call  # type: ignore[method-assign]


def _wait_for_callbacks() -> None:
    """Waits for the programs that this thread has started, and leaves their errors unraised."""
    for token in dispatch.runtime_tokens.output_runtime_tokens.values():
        with contextlib.suppress(jax.errors.JaxRuntimeError):
            token.block_until_ready()


def forget_failed_calls() -> None:
    """Keeps JAX from raising a callback's error again, at a later effect or at exit."""
    dispatch.runtime_tokens.clear()


def _call_back(ctx: Any, run: Callable[..., Any], args: Sequence[Any]) -> Any:
    call = ctx, run, None, args, ctx.avals_in, ctx.avals_out
    return callback.emit_python_callback(*call, has_side_effect=False, returns_token=False)[0]
