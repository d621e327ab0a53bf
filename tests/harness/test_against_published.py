"""benchmarks/against_published.py, on made-up files in the place of the published ones."""

import json
import sys

import jax
import numpy as np
import pytest

import pallas_kernels as pk
from pallas_bench.codegen import compiler
from pallas_bench.errors import UsageError
from support import ROOT

sys.path.append(str(ROOT / "benchmarks"))
import against_published
from published import best_times, cublas_times, our_times
from published.best_times import Times
from published.groups import GROUPS, Group
from published.library_fit import WARM_SOURCE
from published.problems import Attention, Gated, Matmul, Published, Ragged


@pytest.fixture
def files(monkeypatch):
    """Gives a function that adds a time to one of tokamax's files."""
    written = {}
    monkeypatch.setattr(best_times, "tokamax_file", lambda card, name: written.get(name, {}))

    def add(name, ms, key, peak_memory_mb=1.5):
        record = {"evaluation_times_ms": [ms / 2, ms, 9 * ms], "peak_memory_mb": peak_memory_mb}
        written.setdefault(name, {})[json.dumps(key)] = {"config": record}

    return add


def attention_key(shape="bf16[2,512,4,64]", bool_mask=None, **changes):
    key = dict.fromkeys("qkv", shape) | dict.fromkeys(best_times.OTHER_ATTENTION_ARGUMENTS)
    mask = {"is_causal": False, "bool_mask": bool_mask, "q_start": None}
    return key | {"bias": None, "mask": mask} | changes


def test_an_attention_problem_gets_the_best_time_that_can_be_true(files):
    files("pallas_mosaic_gpu_flash_attention", 3, attention_key())
    files("jax_nn_dot_product_attention", 2, attention_key("bf16[1,2,512,4,64]"))
    files("pallas_triton_flash_attention", 1e-6, attention_key())
    files("dot_product_attention", 1, attention_key(logits_soft_cap=50.0))
    masked = attention_key(bool_mask="bool[2,1,1,512]", bias="bf16[1,1,4,512,512]")
    files("dot_product_attention", 5, masked)
    (plain, biased), skipped = best_times.attention.__wrapped__("h100", False)
    assert (plain.seconds, plain.source, plain.warm) == (2e-3, "cuDNN", True)
    assert (biased.problem.bias, biased.problem.mask) == ((1, 4, 512, 512), (2, 1, 1, 512))
    assert skipped == {
        "a time that is faster than the datasheet allows": 1,
        "an option that pk.attention lacks": 1,
    }


def test_a_gated_problems_rows_are_flattened_and_other_gates_are_counted(files):
    key = {"x": "bf16[5,512,384]", "weights": "bf16[384,2,1536]", "activation": "jax.nn.silu"}
    files("gated_linear_unit", 1, key)
    files("gated_linear_unit", 1, key | {"activation": "jax.nn.sigmoid"})
    (found,), skipped = best_times.gated.__wrapped__("h100")
    assert (found.problem, skipped) == (Gated(2560, 1536, 384), {"a sigmoid gate": 1})


def test_a_grouped_time_is_skipped_if_its_sizes_were_replaced(files):
    key = {
        "lhs": "bf16[1024,64]",
        "rhs": "bf16[8,256,64]",
        "group_sizes": {"num_groups": 8, "total_size": 1024},
        "ragged_dot_dimension_numbers": {"dot_dimension_numbers": [[[1], [2]], [[], []]]},
    }
    files("pallas_mosaic_gpu_ragged_dot", 2, key)
    files("pallas_mosaic_gpu_ragged_dot", 1, key | {"older": True}, peak_memory_mb=1 + 2**-20)
    (found,), skipped = best_times.ragged.__wrapped__("b200")
    assert (found.problem, found.seconds) == (Ragged(1024, 256, 64, 8, transposed=True), 2e-3)
    assert list(skipped.values()) == [1]


def test_a_cublas_time_is_the_median_of_the_cold_runs(monkeypatch):
    sizes, seconds = np.full(4, 64), np.array([2.0, 3, 7, 1])
    times = cublas_times.Times(sizes, sizes, sizes, seconds, np.array([*"abc", WARM_SOURCE]))
    monkeypatch.setattr(cublas_times, "read", lambda card: times)
    expected = Published("h100", Matmul(64, 64, 64), 3, "cuBLAS", warm=False, fastest_seconds=2)
    assert best_times.matmuls.__wrapped__("h100").best == [expected]


def published(m, ms=1):
    return Published("h100", Matmul(m, 128, 128), ms / 1e3, "cuBLAS", warm=False, fastest_seconds=2)


def test_a_sample_ignores_the_order_of_the_data_and_the_times_below_its_limit():
    def sample(times):
        return [one.problem.m for one in Group("", lambda: Times(times), 10, 3).sample()]

    drawn = sample([published(m) for m in range(100)])
    assert len(drawn) == 10 and drawn != sorted(drawn)
    assert sample([published(m, ms=m / 50) for m in reversed(range(100))]) == drawn
    assert sample([published(m, 4 if m == drawn[0] else 1) for m in range(100)])[:9] == drawn[1:]


def test_a_transposed_grouped_problem_multiplies_by_the_transposed_weights():
    fn, (x, w, sizes) = Ragged(12, 8, 4, 3, transposed=True).call()
    rng = np.random.default_rng(0)
    x, w = (rng.integers(-3, 4, spec.shape).astype(spec.dtype) for spec in (x, w))
    with pk.target("xla"):
        np.testing.assert_array_equal(fn(x, w, sizes), jax.lax.ragged_dot(x, w.mT, sizes))


def test_attentions_backward_call_gives_the_gradient_of_the_bias_too():
    q, bias = (2, 16, 4, 8), (1, 4, 16, 16)
    with pk.target("xla"):
        fn, args = Attention("bfloat16", q, q, False, bias, (2, 1, 1, 16), backward=True).call()
        assert [x.shape for x in jax.eval_shape(fn, *args)] == [q, q, q, bias]


@pytest.mark.compiles
@pytest.mark.slow
def test_a_prediction_is_printed_and_kept_until_the_simulator_changes(
    tmp_path, monkeypatch, capsys
):
    monkeypatch.setitem(GROUPS, "fake", Group("", lambda: Times([published(64)]), 10, 3))
    arguments = ["--groups=fa*", f"--cache={tmp_path}"]
    against_published.main(arguments)
    printed = capsys.readouterr().out
    assert "µs predicted /  1.00 ms by cuBLAS" in printed and "1 of 1 simulated" in printed

    monkeypatch.setattr(compiler, "compile_for", lambda *_: pytest.fail("it compiled again"))
    against_published.main(arguments)
    assert capsys.readouterr().out == printed
    monkeypatch.setattr(our_times, "_predictor_hash", lambda: "changed")
    with pytest.raises(pytest.fail.Exception, match="compiled again"):
        against_published.main(arguments)


def test_an_unknown_group_is_refused():
    with pytest.raises(UsageError, match="no group matches 'bf16-h1000'; there are bf16-h100, "):
        against_published.main(["--groups=bf16-h1000"])
