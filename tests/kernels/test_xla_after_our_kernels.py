"""Our kernels let the next one start early (PDL), and that one is often XLA's."""

import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import pytest

import pallas_kernels as pk
from pallas_bench.codegen import assembler, compiler, triton
from pallas_kernels.hardware import H100
from support import environment, spec

GLOBAL_ACCESS = re.compile(r"\b(LDG|LDGSTS|LD|STG|ST|ATOMG?|REDG?|UTMALDG|UTMASTG|UBLKCP)\b")


def followers(x, index):
    """XLA's kinds of fusion, each of which reads the result of one of our kernels."""
    consumers = [
        lambda y: jnp.tanh(y) * 2,
        lambda y: y.sum(axis=1),
        lambda y: y.astype(jnp.float32).max(axis=0),
        lambda y: y.T + 1,
        lambda y: y[index],
        lambda y: jax.nn.softmax(y.astype(jnp.float32)),
        lambda y: jax.lax.dynamic_slice_in_dim(y, index[0], 8) + 1,
    ]
    results = []
    for consumer in consumers:
        x = pk.rms_norm(x)
        results.append(consumer(x))
    return results


def machine_code(folder, fn, *args):
    """The SASS of each of XLA's own kernels in a program for an H100."""
    sharding = jax.NamedSharding(jax.sharding.Mesh(compiler._devices(H100), ("x",)), jax.P())
    args = [jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding) for x in args]
    with compiler.tracing_for(H100):
        lowered = jax.jit(fn).trace(*args).lower()
    lowered.compile(triton.dump_options(str(folder)))
    for ptx in folder.glob("*.ptx"):
        cubin = ptx.with_suffix(".cubin")
        subprocess.run([assembler.tool("ptxas"), "-arch=sm_90a", ptx, "-o", cubin], check=True)
        sass = subprocess.check_output([assembler.tool("nvdisasm"), "-c", cubin], text=True)
        yield from re.split(r"^\.text\.", sass, flags=re.MULTILINE)[1:]


@pytest.mark.compiles
@pytest.mark.slow
def test_xla_touches_no_global_memory_before_its_wait(tmp_path):
    """XLA loads our results as read-only data, which ptxas is free to move above the wait.

    A kernel with no wait gets an ordinary launch. If this fails, PDL is unsafe with this XLA.
    """
    kernels = machine_code(tmp_path, followers, spec((512, 1024)), spec((64,), "int32"))
    waiting = [kernel.partition("ACQBULK") for kernel in kernels if "ACQBULK" in kernel]
    assert len(waiting) >= 6
    for before, _, after in waiting:
        assert not GLOBAL_ACCESS.search(before), before
        assert GLOBAL_ACCESS.search(after)


SCRIPT = """
import jax, pallas_kernels as pk
with pk.target("h100"):
    print(jax.make_jaxpr(pk.softmax)(jax.ShapeDtypeStruct((8, 128), "float32")))
"""


@pytest.mark.slow
@pytest.mark.parametrize("setting", ["on", "off"])
def test_the_environment_can_turn_pdl_off(setting):
    variables = environment(PALLAS_KERNELS_PDL=setting, JAX_PLATFORMS="cpu")
    program = subprocess.check_output([sys.executable, "-c", SCRIPT], env=variables, text=True)
    assert "pallas_softmax" in program
    assert ("griddepcontrol" in program) == (setting == "on")
