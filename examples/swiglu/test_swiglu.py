import jax
import numpy as np
import pytest
from swiglu import Config, swiglu

pytestmark = pytest.mark.skipif(jax.default_backend() != "gpu", reason="needs a GPU")


@pytest.mark.parametrize("rows", [4, 16])
def test_swiglu_matches_xla(rows):
    gate, up = jax.random.normal(jax.random.key(0), (2, 32, 256))
    got = swiglu(gate, up, Config(rows))
    np.testing.assert_allclose(got, jax.nn.silu(gate) * up, rtol=1e-5)
