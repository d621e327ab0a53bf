"""The training example, on two host devices, against the same model in plain Flax."""

import json
import subprocess
import sys

import numpy as np
import pytest

from support import ROOT, environment

pytestmark = pytest.mark.slow

SCRIPT = """
import json, jax, pallas_bench as pb, pallas_kernels as pk
from train_transformer import FLAX, PALLAS, train

assert jax.device_count() == 2
with {context}:
    ours = list(train(PALLAS, {steps}))
print(json.dumps([ours, list(train(FLAX, {steps}))]))
"""


def losses(context, steps):
    script = SCRIPT.format(context=context, steps=steps)
    variables = environment(JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="2")
    how = {"env": variables, "cwd": ROOT / "examples", "stdout": subprocess.PIPE, "check": True}
    return json.loads(subprocess.run([sys.executable, "-c", script], **how).stdout.splitlines()[-1])


def test_ten_losses_follow_plain_flaxs_under_the_xla_target():
    ours, plain = losses("pk.target('xla')", 10)
    np.testing.assert_allclose(ours, plain, rtol=0.005)
    assert ours[-1] < ours[0] / 2


@pytest.mark.weekly
@pytest.mark.compiles
def test_a_step_of_compiled_kernels_gives_plain_flaxs_next_loss():
    ours, plain = losses("pb.emulate('h100')", 2)
    np.testing.assert_allclose(ours, plain, rtol=0.002)
