"""A change in the private parts of JAX that meshes need must not break the rest of the library."""

import subprocess
import sys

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
