"""benchmarks/published/tokamax_times.py: the rules that choose its points, without tokamax."""

import dataclasses
import importlib
import pickle
import sys
import types

import numpy as np
import pytest

from pallas_bench.codegen import compiler
from support import ROOT, spec

sys.path.append(str(ROOT / "benchmarks"))
tokamax_times = importlib.import_module("published.tokamax_times")


@dataclasses.dataclass
class Config:
    stages: int


def entry(ms=2.0, stages=2, peak_mb=1000.000016, flops=989 * 10**9, least_bytes=10**9):
    """By default, its FLOPs take 1 ms at an H100's peak."""
    work = tokamax_times.Work("shapes", flops, "bf16", least_bytes)
    op = types.SimpleNamespace(config=Config(stages))
    return tokamax_times.Entry("h100", "Mosaic GLU", op, {}, (ms,) * 5, peak_mb, work)


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({}, None),
        ({"ms": 0.99}, "faster than the datasheet"),
        ({"flops": 0, "ms": 0.25}, "faster than the datasheet"),
        ({"flops": 0, "ms": 0.001, "least_bytes": 10**7}, None),  # It fits in the L2.
        ({"peak_mb": 900.0}, "exceed the recorded peak memory"),
        ({"peak_mb": 18944.01951599121}, "group sizes were replaced"),
    ],
)
def test_an_entry_is_dropped_only_if_its_time_cannot_be_that_of_its_key(fields, reason):
    found = tokamax_times.reason_to_drop(entry(**fields))
    assert reason in found if reason else found is None


def test_a_repeated_config_and_copied_times_are_both_duplicates():
    first, other = entry(), entry(ms=3.0, stages=4)
    kept, dropped = tokamax_times.sift([first, entry(ms=2.01), entry(stages=3), other])
    assert (kept, dropped) == ([first, other], {"duplicate": 2})


def test_every_sample_starts_early_and_keeps_its_order():
    assert "".join(tokamax_times.interleave(["abcd", "", "XY"])) == "aXbcYd"


def test_causal_attention_counts_the_visible_scores_and_five_matmuls_backward():
    x = spec((2, 4, 3, 16), "bfloat16")
    mask = types.SimpleNamespace(is_causal=True, bool_mask=None)
    arguments = {"q": x, "k": x, "v": x, "bias": None, "mask": mask, "return_residuals": False}
    one_matmul, one_array = 2 * (2 * 3 * (1 + 2 + 3 + 4)) * 16, 2 * 4 * 3 * 16 * 2
    forward = tokamax_times._work(arguments)
    assert (forward.flops, forward.least_bytes) == (2 * one_matmul, 4 * one_array)
    backward = tokamax_times._work(arguments | {"out": x, "dout": x})
    assert (backward.flops, backward.least_bytes) == (5 * one_matmul, 8 * one_array)


def test_an_empty_groups_weights_are_not_among_the_least_bytes():
    numbers = types.SimpleNamespace(dot_dimension_numbers=(((1,), (2,)), ((), ())))
    work = tokamax_times._work(
        {
            "lhs": spec((8, 16), "bfloat16"),
            "rhs": spec((3, 32, 16), "bfloat16"),
            "group_sizes": types.SimpleNamespace(value=np.array([5, 0, 3])),
            "ragged_dot_dimension_numbers": numbers,
            "preferred_element_type": None,
        }
    )
    assert (work.flops, work.least_bytes) == (2 * 8 * 16 * 32, 2 * (8 * 16 + 2 * 32 * 16 + 8 * 32))


def test_points_load_apart_from_failures_and_from_unfinished_files(tmp_path):
    program = compiler.Program("", [], 0)
    point = tokamax_times.Point("h100", "k", "l", (3.0, 1.0, 9.0), 0, None, 8, program, {})
    failure = tokamax_times.Failure("h100", "k", "l", "it does not lower")
    for name, value in (("a.pickle", point), ("b.pickle", failure), ("c.partial", point)):
        (tmp_path / name).write_bytes(pickle.dumps(value))
    assert [found.time_ms for found in tokamax_times.load(tmp_path)] == [3.0]
    assert tokamax_times.failures(tmp_path) == [failure]
