"""Holds every public op to the settings in `contract`, in a process that has four host devices."""

import inspect
import itertools
import json
import pickle
import subprocess
import sys

import pytest

import pallas_kernels as pk
from contract import ON_CARDS, OPS, SETTINGS
from support import ROOT, environment

QUICK = {
    ("xla", "matmul_contraction", "explicit"),
    ("xla", "ragged_dot_experts", "explicit"),
    ("cards", "ragged_dot", "explicit"),
    ("interpreter", "rms_norm", "auto"),
    ("interpreter", "softmax", "checkpoint"),
}
SLOW = {
    ("h100", "matmul", "shard_map"),
    ("a100", "matmul", "shard_map"),
    ("xla", "attention", "strict"),
    ("h100", "attention_options", "explicit"),
    ("h100", "elementwise", "shard_map"),
    ("h100", "cross_entropy", "x64"),
    ("h100", "max", "mixed"),
    ("xla", "mlp", "explicit"),
    ("xla", "gated_matmul", "auto"),
    ("h100", "from_gptq", "explicit"),
    ("h100", "norm_matmul", "explicit"),
    ("h100", "append_kv_cache", "shard_map"),
    ("cards", "layer_norm", "auto"),
}
# The interpreter is slow, and what is special to it is the same for every op.
CASES = [
    *itertools.product(["xla", "h100"], OPS, SETTINGS),
    *itertools.product(["interpreter"], ["rms_norm", "softmax", "elementwise"], SETTINGS),
    *itertools.product(["interpreter", "a100", "b200"], ["matmul"], ["shard_map", "auto", "x64"]),
    *itertools.product(["cards"], OPS, ON_CARDS),
]


def _case(*case):
    marks = [] if case[0] in ("xla", "interpreter") else [pytest.mark.compiles]
    marks += [] if case in QUICK else [pytest.mark.slow]
    marks += [] if case in QUICK | SLOW else [pytest.mark.weekly]
    return pytest.param(*case, marks=marks)


@pytest.fixture(scope="module")
def failure_of():
    command, pipe = [sys.executable, str(ROOT / "tests" / "contract.py")], subprocess.PIPE
    variables = environment(JAX_PLATFORMS="cpu", PJRT_NPROC="16")
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env=variables) as process:

        def ask(*case):
            print(*case, file=process.stdin, flush=True)
            answer = next(line for line in process.stdout if line.startswith('{"failure"'))
            return json.loads(answer)["failure"]

        yield ask
        process.kill()


@pytest.mark.parametrize(("target", "op", "setting"), [_case(*case) for case in CASES])
def test_an_op_agrees_with_its_reference(failure_of, target, op, setting):
    if failure := failure_of(target, op, setting):
        pytest.fail(failure, pytrace=False)


def test_every_public_op_is_held_to_the_contract_and_keeps_its_docstring():
    functions = {name for name in pk.__all__ if inspect.isfunction(getattr(pk, name))}
    assert functions - set(OPS) == {"promote_dtype", "target", "tuning_cache"}
    for op in (getattr(pk, name) for name in functions):
        assert op.__doc__ and pickle.loads(pickle.dumps(op)) is op
