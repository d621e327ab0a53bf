"""A call outside `jit` is traced once, and again whenever anything that it depends on changes."""

import contextlib
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_bench as pb
import pallas_kernels as pk
from pallas_kernels import hardware, op, tuning
from pallas_kernels.hardware import H100
from pallas_kernels.matmul.problem import Problem
from pallas_kernels.matmul.search import MATMUL
from support import assert_close, normal, wide

X = jnp.ones(4)


@pytest.fixture
def probe():
    """An op that notes the arguments of each call that reaches its Python."""

    @op.public(arrays=["x", "y"])
    def probe(x, y=None, option=None):
        probe.seen.append((x, y, option))
        return x

    probe.seen = []
    return probe


def test_a_repeated_call_runs_none_of_the_ops_python(probe):
    for step in range(3):
        config = pk.MatmulConfig(stages=2)
        out = probe(X + step, step, option=["gelu", 0.5, jnp.bfloat16, config, jax.nn.gelu])
        np.testing.assert_array_equal(out, X + step)
    assert len(probe.seen) == 1


SETTINGS = {
    "target": lambda: pk.target("a100"),
    "unlisted card": lambda: pk.target(hardware.scaled("small", 4)),
    "default device": lambda: jax.default_device(jax.devices()[0]),
    "tuning cache": lambda: pk.tuning_cache("absent.json"),
    "precision": lambda: jax.default_matmul_precision("highest"),
    "64 bits": jax.enable_x64,
    "dtype promotion": lambda: jax.numpy_dtype_promotion("strict"),
    "rank promotion": lambda: jax.numpy_rank_promotion("raise"),
    "mesh": lambda: jax.set_mesh(jax.sharding.Mesh(jax.devices()[:1], ("x",))),
    "no jit": jax.disable_jit,
    "recording": op.recording_problems,
}


@pytest.mark.parametrize("name", SETTINGS)
def test_another_setting_traces_again(probe, name):
    probe(X)
    with SETTINGS[name]():
        probe(X)
    probe(X)
    assert len(probe.seen) == 2


def test_arrays_of_another_shape_type_or_sharding_trace_again(probe):
    mesh = jax.sharding.Mesh(jax.devices()[:1], ("x",))
    weak, sharded = jnp.full(4, 1.0), jax.device_put(X, jax.NamedSharding(mesh, jax.P("x")))
    arrays = [X, jnp.ones(5), X.astype("bfloat16"), weak, sharded]
    assert [jax.typeof(probe(x)) for x in arrays] == [*map(jax.typeof, arrays)]
    assert len(probe.seen) == len(arrays)


def test_options_that_are_equal_but_differ_in_type_are_told_apart(probe):
    options = [1, True, 1.0, np.int32(1), (1,), [1], "float32", np.dtype("float32"), jnp.float32]
    for option in options:
        probe(X, option=option)
    assert [type(option) for *_, option in probe.seen] == [*map(type, options)]


@pytest.mark.parametrize(
    "arguments",
    [
        {"y": np.arange(4)},
        {"y": [1, 2, 3]},
        {"y": 2**31},
        {"option": jnp.float32(2)},
        {"option": {1}},
        {"option": contextlib.ExitStack()},
    ],
    ids=["host array", "list", "wide integer", "array as option", "unhashable", "mutable"],
)
def test_what_a_program_cannot_stand_for_reaches_the_op_as_it_is(probe, arguments):
    for _ in range(2):
        probe(X, **arguments)
    assert len(probe.seen) == 2
    _, y, option = probe.seen[1]
    assert y is arguments.get("y")
    assert option is arguments.get("option")


def test_a_wrong_argument_name_gives_pythons_own_error():
    with pytest.raises(TypeError, match=r"softmax\(\) got an unexpected keyword argument 'dim'"):
        pk.softmax(X, dim=0)


def test_a_reference_sees_what_a_function_closes_over_now():
    def scaled(x):
        return x * factor

    with pk.target("xla"):
        for factor in (2.0, 3.0):
            np.testing.assert_array_equal(pk.elementwise(scaled, X), X * factor)


def test_checks_still_apply_after_a_call_that_passed_them():
    x, w = jnp.ones((8, 64)), jnp.ones((2, 64, 64))
    with pk.target("xla"):
        pk.ragged_dot(x, w, jnp.array([4, 4]))
        with pytest.raises(ValueError, match="group 1 has -4"):
            pk.ragged_dot(x, w, jnp.array([4, -4]))


@pytest.fixture
def panel_of_a_call(monkeypatch, tmp_path):
    """Gives the `panel` that a matmul runs with. No other test has this shape."""
    monkeypatch.setattr(op.Op, "run", lambda _, plan, *x: jnp.full((1, 1032, 256), plan.panel))
    monkeypatch.setattr(tuning, "TABLE", tmp_path / "table.json")
    monkeypatch.setenv(tuning.ENVIRONMENT_VARIABLE, str(tmp_path / "cache.json"))
    a, b = jnp.ones((1032, 256), "bfloat16"), jnp.ones((256, 256), "bfloat16")
    with pk.target("h100"):
        yield lambda: int(pk.matmul(a, b)[0, 0])


def store_panel(path, panel):
    tunable = MATMUL.tunable(Problem(m=1032, n=256, k=256, dtype="bfloat16", out_dtype="bfloat16"))
    config = tunable.complete(H100, {"panel": panel})
    tuning.store_entry(path, tuning.entry_for(tunable, H100, config, 0.01))


def test_each_change_to_the_tuned_configs_is_seen(panel_of_a_call, tmp_path, monkeypatch):
    default = panel_of_a_call()
    store_panel(tuning.TABLE, 3)
    assert panel_of_a_call() == 3 != default
    store_panel(cache := tmp_path / "cache.json", 5)
    store_panel(other := tmp_path / "other.json", 7)
    assert panel_of_a_call() == 5
    cache.write_text(cache.read_text().replace('"panel": 5', '"panel": 11'))  # As an editor would.
    assert panel_of_a_call() == 11
    monkeypatch.setenv(tuning.ENVIRONMENT_VARIABLE, str(other))
    assert panel_of_a_call() == 7
    os.remove(other)
    assert panel_of_a_call() == 3


@pytest.mark.slow
@pytest.mark.compiles
def test_a_cached_call_runs_in_the_emulator_only_while_that_is_open():
    x = normal(0, (4, 128), "float32")
    for _ in range(2):
        with pk.target("h100"), pytest.raises(Exception, match=r"(?i)interpret|GPU"):
            pk.softmax(x)
        with pb.emulate("h100"):
            assert_close(pk.softmax(x), wide(jax.nn.softmax(x)))
