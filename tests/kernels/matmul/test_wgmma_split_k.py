"""Split-K inside a cluster: its compiled code in the emulator, and when it is chosen."""

import dataclasses
import functools

import jax
import numpy as np
import pytest

import pallas_bench as pb
import pallas_kernels as pk
from pallas_bench.codegen import launches
from pallas_kernels.hardware import H100
from pallas_kernels.matmul.problem import Problem
from pallas_kernels.matmul.search import MATMUL
from pallas_kernels.matmul.wgmma import execute
from random_matmuls import operands
from support import assert_close, compile_clean, interpret, normal, spec, wide

IN_A_CLUSTER = functools.partial(pk.MatmulConfig, cluster_k=True)


@pytest.mark.compiles
@pytest.mark.parametrize(
    ("problem", "config"),
    [
        (
            Problem(136, 144, 448, "bfloat16", "bfloat16", bias=True, activation="relu"),
            IN_A_CLUSTER(split_k=4, tile_m=128, tile_k=64, pingpong=False, swap=False),
        ),
        (
            Problem(16, 256, 384, "bfloat16", "float32", "int8", bias=True),
            IN_A_CLUSTER(split_k=3, tile_n=256, pingpong=False),
        ),
        (
            Problem(1, 128, 512, "float16", "float16", "packed", batch=2),
            IN_A_CLUSTER(split_k=8, pingpong=True),
        ),
    ],
)
def test_the_compiled_kernel_adds_every_part_once(problem, config):
    plan = MATMUL.plan(problem, H100, config)
    args, want = operands(problem, 0)
    fn = functools.partial(execute, plan)
    with pb.emulate("h100"):
        assert_close(jax.jit(fn)(*args), want)
    assert compile_clean(fn, *args).smem_bytes == plan.smem_bytes


@pytest.mark.compiles
def test_the_sum_does_not_depend_on_which_block_arrives_first():
    a, b = normal(0, (8, 256)), normal(1, (256, 128))
    config = IN_A_CLUSTER(split_k=4, pingpong=False)
    results = []
    for seed in range(3):
        with pb.emulate("h100", seed=seed):
            results.append(pk.matmul(a, b, out_dtype="float32", config=config))
    assert_close(results[0], wide(a) @ wide(b))
    np.testing.assert_array_equal(results[1:], [results[0]] * 2)


@pytest.mark.compiles
@pytest.mark.parametrize(("cluster_k", "xla_launches"), [(True, 0), (False, 1), (None, 0)])
def test_xla_adds_the_parts_only_without_a_cluster(cluster_k, xla_launches):
    fn = functools.partial(pk.matmul, config=pk.MatmulConfig(split_k=2, cluster_k=cluster_k))
    program = compile_clean(fn, spec((64, 6144)), spec((6144, 5760), "int8"))
    assert launches.count(program.hlo).xla_launches == xla_launches


def test_the_interpreter_takes_a_cards_config():
    a, b = normal(0, (8, 128)), normal(1, (128, 64))
    got = interpret(functools.partial(pk.matmul, config=IN_A_CLUSTER(split_k=2)), a, b)
    assert_close(got, wide(a) @ wide(b))


def test_the_tuner_is_offered_both_ways_and_a_chosen_config_can_be_unsplit():
    problem = Problem(64, 5760, 6144, "bfloat16", "float32", "int8")
    configs = MATMUL.tunable(problem).search_space(H100)
    assert {c.cluster_k for c in configs if c.split_k > 1} == {True, False}
    assert configs[0].cluster_k
    assert MATMUL.plan(problem, H100, dataclasses.replace(configs[0], split_k=1)).cluster_size == 1


@pytest.mark.parametrize(("size", "clusters"), [(1, 132), (2, 66), (3, 41), (4, 29), (8, 14)])
def test_clusters_are_counted_within_gpcs(size, clusters):
    assert H100.resident_clusters(size) == clusters
