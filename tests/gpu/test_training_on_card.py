"""What training asks of the kernels, on a card: JAX's settings, and meshes where there are four."""

import jax
import pytest

from contract import DEVICES, OPS, SETTINGS

pytestmark = pytest.mark.gpu

SOME = ["matmul_contraction", "flax_attention", "cross_entropy", "elementwise"]


@pytest.mark.parametrize("setting", ["checkpoint", "x64", "strict", "empty_vmap"])
@pytest.mark.parametrize("op", SOME)
def test_settings(op, setting):
    SETTINGS[setting](OPS[op])


@pytest.mark.parametrize("setting", ["shard_map", "explicit", "auto"])
@pytest.mark.parametrize("op", SOME)
def test_meshes(op, setting):
    if jax.device_count() < DEVICES:
        pytest.skip(f"it needs {DEVICES} devices")
    SETTINGS[setting](OPS[op])
