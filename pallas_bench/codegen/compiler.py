"""Compiles a function to a card's machine code, without the card."""

import contextlib
import dataclasses
import functools
import hashlib
import os
import re
import sys
import tempfile
from collections.abc import Callable, Iterator
from typing import IO, Any
from unittest import mock

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr

import pallas_kernels as pk
from pallas_bench import compat
from pallas_bench.codegen import assembler, requirements, triton
from pallas_bench.codegen.machine_code import DumpError, MachineCode, split_dump
from pallas_kernels import ptxas
from pallas_kernels.hardware import SYSTEM_SMEM_BYTES, Card

INSTALL_HINT = 'compiling without a card needs Linux and the extra: pip install ".[inspect]"'


@dataclasses.dataclass(frozen=True)
class Program:
    hlo: str
    kernels: list[MachineCode]
    smem_bytes: int  # Of the launch that asks for the most.
    jaxpr: ClosedJaxpr | None = dataclasses.field(default=None, compare=False)


_DUMP_PREFIX = "MOSAIC_GPU_DUMP_"
MAX_CACHED_PROGRAMS = 64
_programs: dict[bytes, Program] = {}


def available() -> bool:
    """Whether the packages that compile without a card are installed."""
    return ptxas.cuda_major() is not None


@functools.cache
def _devices(card: Card, count: int = 1) -> list[jax.Device]:
    """Returns devices that XLA can compile for, made from a description of the card."""
    major, minor = card.arch.capability
    extension = "feature_extension: ACCELERATED_FEATURES" if major >= 9 else ""
    description = f"""
        gpu_device_info {{
          name: "{card.device_kind}"
          cuda_compute_capability {{ major: {major} minor: {minor} {extension} }}
          core_count: {card.sms} fpus_per_core: {64 if (major, minor) == (8, 0) else 128}
          clock_rate_ghz: {card.boost_ghz}
          l2_cache_size: {card.l2_bytes} device_memory_size: {80 * 2**30}
          memory_bandwidth: {int(card.datasheet_gbps * 1e9)}
          shared_memory_per_block: 49152 shared_memory_per_block_optin: {card.arch.smem_bytes}
          shared_memory_per_core: {card.arch.smem_bytes + SYSTEM_SMEM_BYTES}
          registers_per_core_limit: 65536 registers_per_block_limit: 65536
          threads_per_warp: 32 threads_per_block_limit: 1024
          threads_per_core_limit: {card.arch.sm_threads}
          thread_dim_limit_x: 1024 thread_dim_limit_y: 1024 thread_dim_limit_z: 64
          block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
          driver_version: "13.0.0" runtime_version: "13.0.0"
        }}
        platform_name: "CUDA" dnn_version_info {{ major: 9 minor: 10 }}
        device_description_str: "{card.device_kind}"
    """
    return compat.compile_only_devices(description, count)


@contextlib.contextmanager
def tracing_for(card: Card) -> Iterator[None]:
    """Tells our kernels, Mosaic and kernels that count SMs which card they are for."""
    compat.keep_kernels_own_lines()
    with (
        pk.target(card),
        compat.default_device(lambda: _devices(card)[0], card.arch.capability),
        compat.core_count(card.sms),
    ):
        yield


def compile_for(
    card: Card, fn: Callable[..., Any], *args: Any, donate: int = 0, sass: bool = True
) -> Program:
    """Compiles `fn(*args)`, of which only shapes and types are read. `sass` is slow to dump.

    If arguments are sharded over a mesh, it compiles for that many cards, under a mesh of the same
    axes. The other arguments are replicated. `fn` must name no mesh of real devices.
    """
    assembler.require_supported()
    sass = sass and bool(assembler.tool("nvdisasm"))  # No wheel has it for CUDA 12.
    shardings = (getattr(x, "sharding", None) for x in jax.tree.leaves(args))
    meshes = [s.mesh for s in shardings if isinstance(s, jax.NamedSharding) and s.mesh.size > 1]
    mesh = _mesh_like(meshes[0], card) if meshes else jax.sharding.Mesh(_devices(card), ("x",))

    def spec(x: Any) -> jax.ShapeDtypeStruct:
        weak = getattr(x, "weak_type", False)
        parts = getattr(getattr(x, "sharding", None), "spec", jax.P()) if meshes else jax.P()
        sharding = jax.NamedSharding(mesh, parts)
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding, weak_type=weak)

    specs = jax.tree.map(spec, args)
    in_mesh = jax.sharding.use_abstract_mesh(mesh.abstract_mesh)
    with tracing_for(card), in_mesh if meshes else contextlib.nullcontext():
        # A new function each time, since its module is edited below.
        if jax.tree.leaves(specs):
            traced = jax.jit(lambda *xs: fn(*xs), donate_argnums=range(donate)).trace(*specs)
        else:  # JAX takes the device to compile for from the arguments.
            placed = spec(jax.ShapeDtypeStruct((), np.int32))
            traced = jax.jit(lambda _: fn(*specs), keep_unused=True).trace(placed)
        requirements.check(traced.jaxpr, card)
        with contextlib.ExitStack() as stack:
            if requirements.holds_triton_kernel(traced.jaxpr):
                stack.enter_context(compat.triton_target(card.arch.capability))
            lowered = traced.lower()
    key = hashlib.sha256(f"{card} {sass} {(text := lowered.as_text())}".encode()).digest()
    if key not in _programs:
        _programs[key] = _compile(card, lowered, sass, triton.CALL_TARGET in text)
        if len(_programs) > MAX_CACHED_PROGRAMS:
            del _programs[next(iter(_programs))]
    program = _programs[key]
    if program.kernels and _dump_variables():
        _compile_for_the_users_dumps(lowered)
    return dataclasses.replace(program, jaxpr=traced.jaxpr)


def _mesh_like(
    mesh: jax.sharding.Mesh | jax.sharding.AbstractMesh, card: Card
) -> jax.sharding.Mesh:
    devices = np.reshape(_devices(card, mesh.size), mesh.axis_sizes)
    return jax.sharding.Mesh(devices, mesh.axis_names, mesh.axis_types)


def _compile(card: Card, lowered: jax.stages.Lowered, sass: bool, has_triton: bool) -> Program:
    parts = ["PTX", "PTXAS", "HOST_LLVM", *(["SASS"] if sass else [])]
    dumps = {_DUMP_PREFIX + part: "1" for part in parts}
    smem_bytes = compat.force_dumps(lowered.compiler_ir())
    with _dumping(dumps) as scratch, _captured_stdout() as output:
        hlo = lowered.compile(triton.dump_options(scratch) if has_triton else None).as_text() or ""
        output.seek(0)
        kernels = split_dump(output.read().decode(errors="replace"), card.arch)
        by_triton = triton.read_dump(scratch, hlo, card.arch, sass) if has_triton else []
    expected = len(set(re.findall(r'kernel_hash = "(?:[^"\\]|\\.)*"', hlo)))
    if len(kernels) != expected:
        raise DumpError(f"the program has {expected} kernels, but {len(kernels)} were dumped")
    if others := {kernel.assembled_for for kernel in kernels} - {card.arch.name}:
        raise DumpError(
            f"{card.name} is {card.arch.name}, but ptxas assembled for {others.pop()}; "
            "Mosaic keeps to the generation of a kernel that it compiled before our import"
        )
    smem_bytes = max([smem_bytes, *(k.geometry.smem_bytes for k in by_triton if k.geometry)])
    return Program(hlo, kernels + by_triton, smem_bytes)


def _compile_for_the_users_dumps(lowered: jax.stages.Lowered) -> None:
    """Compiles again under the user's MOSAIC_GPU_DUMP_ variables, which `_compile` replaces."""
    compat.force_dumps(lowered.compiler_ir())
    with _dumping(_dump_variables()):
        # With no option, JAX would return the executable that it already has.
        lowered.compile({"xla_embed_ir_in_executable": False})


def _dump_variables() -> dict[str, str]:
    return {name: os.environ[name] for name in os.environ if name.startswith(_DUMP_PREFIX)}


@contextlib.contextmanager
def _dumping(variables: dict[str, str]) -> Iterator[str]:
    """Sets these dump variables and no others, and yields a folder for what Mosaic leaves."""
    with (
        tempfile.TemporaryDirectory() as scratch,
        mock.patch.dict(os.environ, variables | assembler.disassembler_variables(), TMPDIR=scratch),
        compat.without_compilation_cache(),  # Nothing is dumped for a program that it holds.
    ):
        for name in _dump_variables().keys() - variables.keys():
            del os.environ[name]
        yield scratch


@contextlib.contextmanager
def _captured_stdout() -> Iterator[IO[bytes]]:
    """Captures the dumps. Sending them to `MOSAIC_GPU_DUMP_TO` would add 70 MB for each kernel."""
    sys.stdout.flush()
    saved = os.dup(1)
    with tempfile.TemporaryFile() as file:
        os.dup2(file.fileno(), 1)
        try:
            yield file
        finally:
            os.dup2(saved, 1)
            os.close(saved)
