"""Kernels that call NVIDIA's maths library, whose slow paths are device functions."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as pltriton

import pallas_bench as pb


@pytest.mark.compiles
def test_float64_sines_and_powers():
    # Lanes with a huge argument call the slow reduction, and the others branch around it.
    x = np.random.default_rng(0).uniform(1, 9, 32) * np.tile([1, 1e12, 1e200, 1], 8)

    def body(x, sines, cosines, powers):
        sines[...], cosines[...], powers[...] = jnp.sin(x[...]), jnp.cos(x[...]), x[...] ** 0.7

    with jax.enable_x64(), pb.emulate("a100"):
        outputs = [jax.ShapeDtypeStruct(x.shape, x.dtype)] * 3
        params = pltriton.CompilerParams(num_warps=1)
        results = np.array(pl.pallas_call(body, outputs, compiler_params=params)(x))
    np.testing.assert_allclose(results, [np.sin(x), np.cos(x), x**0.7], rtol=1e-14)
