"""A change in the private parts of JAX that meshes or Triton need must not break the rest."""

import subprocess
import sys

import pytest

PROGRAM = """
import sys

import jax
import pallas_kernels as pk

MESHES = "pallas_kernels._jax.meshes"
assert MESHES not in sys.modules
sys.modules[MESHES] = None  # Importing it now raises.

x = jax.ShapeDtypeStruct((128, 128), "bfloat16")
with pk.target("h100"):
    assert "pallas_matmul" in str(jax.make_jaxpr(pk.matmul)(x, x))
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((2,), ("x",))):
        try:
            jax.make_jaxpr(pk.matmul)(x, x)
        except ImportError as error:
            print(error.name)
"""


def test_only_a_call_on_a_mesh_needs_the_mesh_support():
    done = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True)
    assert done.stdout.strip() == "pallas_kernels._jax.meshes", done.stderr


WITHOUT_TRITON = """
import sys

sys.modules["jax._src.pallas.triton.pallas_call_registration"] = None

import jax
import pallas_bench.main
import pallas_kernels as pk
from pallas_bench.codegen import compiler
from pallas_kernels.hardware import H100

x = jax.ShapeDtypeStruct((8, 128), "float32")
print(len(compiler.compile_for(H100, pk.softmax, x, sass=False).kernels))
"""


@pytest.mark.slow
@pytest.mark.compiles
def test_only_a_triton_kernel_needs_the_triton_back_end():
    done = subprocess.run([sys.executable, "-c", WITHOUT_TRITON], capture_output=True, text=True)
    assert done.stdout.strip() == "1", done.stderr
