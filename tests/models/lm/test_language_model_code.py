"""What the full-size steps compile to for H100."""

import collections
import importlib
import math
import re
import sys

import jax
import pytest

from pallas_bench import suites
from pallas_bench.case import impl_named
from pallas_bench.codegen.launches import count
from pallas_models.lm import gpt2, llama
from pallas_models.ops import PALLAS
from support import ROOT, compile_clean, options_with

sys.path.append(str(ROOT / "benchmarks"))
update_counts = importlib.import_module("update_counts")

pytestmark = pytest.mark.compiles
XLA_PRODUCTS = re.compile(r" (dot|convolution)\(|__cublas|__cudnn|__triton_(nested_)?gemm")
FREE = ("parameter", "get-tuple-element", "bitcast", "tuple", "while")


def hlo_of(suite, case, name):
    options = options_with(weights=((suite, "random"),))
    (chosen,) = (c for c in suites.load(suites.Origin(suite), options).values() if case in c.name)
    impl = impl_named(chosen, name)
    args = jax.eval_shape(impl.prepare, *chosen.inputs) if impl.prepare else chosen.inputs
    return compile_clean(impl.fn, *args).hlo


def launches(hlo):
    calls = re.findall(r'"mosaic_gpu\w*".*?op_name="[^"]*/pallas_(\w+)', hlo)
    return collections.Counter(calls)


def written_by_xla(hlo):
    """The shapes of the arrays that XLA's own kernels write."""
    for computation in hlo.split("\n\n"):
        if "mosaic_gpu" in computation:
            for types, op in re.findall(r"^\s*\S.*? = (\(.*?\)|\S+) ([\w-]+)\(", computation, re.M):
                if op not in (*FREE, "custom-call"):
                    for shape in re.findall(r"\[([\d,]+)\]", types):
                        yield tuple(map(int, shape.split(",")))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("suite", "impl", "layers", "norm", "smallest_matrix", "vocabulary"),
    [
        ("gpt2", "pallas", 12, "layer_norm", 768 * 768, (50257, 50304)),
        ("llama", "pallas_int8", 30, "rms_norm", 576 * 576 // 2, (49152,)),
    ],
)
@pytest.mark.weekly
def test_decoding_is_ours_and_moves_no_weight(
    suite, impl, layers, norm, smallest_matrix, vocabulary
):
    hlo = hlo_of(suite, "decode", impl)
    # Once for the prompt, and once in the loop, where a block's norms are in its matmuls.
    assert launches(hlo) == {
        "matmul": 2 * (4 * layers + 1),
        norm: 2 * layers + 2,
        "cache_append": layers,
        "attention_decode": 2 * layers,
    }
    assert not XLA_PRODUCTS.search(hlo)
    large = {shape for shape in written_by_xla(hlo) if math.prod(shape) >= smallest_matrix}
    assert list(written_by_xla(hlo))
    assert all(
        shape[-1] in vocabulary and math.prod(shape[:-1]) <= 10 for shape in large
    )  # Logits.


@pytest.mark.slow
@pytest.mark.weekly
def test_the_training_step_is_ours():
    hlo = hlo_of("gpt2", "train", "pallas")
    found = launches(hlo)
    assert found["matmul"] == 3 * (4 * 12 + 1)
    assert found["layer_norm"] == found["layer_norm_backward"] == 25
    assert found["cross_entropy"] == found["cross_entropy_backward"] == 1
    assert sum(times for name, times in found.items() if "attention" in name) == 3 * 12
    assert not XLA_PRODUCTS.search(hlo)
    assert max(map(math.prod, written_by_xla(hlo))) < 16 * 1024 * 50257  # No copy of the logits.


@pytest.mark.slow
def test_a_training_block_leaves_xla_only_small_sums():
    program = update_counts.training_block(PALLAS)
    counts = count(program.hlo)
    assert counts.launches <= 24 and counts.xla_bytes < 0.01e9
    assert not any(kernel.spill_bytes or kernel.serialized for kernel in program.kernels)


@pytest.mark.parametrize(
    ("family", "size"),
    [(gpt2.FAMILY, "gpt2"), pytest.param(llama.FAMILY, "llama-7b", marks=pytest.mark.slow)],
    ids=["gpt2", "llama"],
)
def test_a_decoded_layer_is_six_launches_chained_by_pdl(family, size):
    program = update_counts.decoding_layer(family, size, 128, PALLAS)
    assert count(program.hlo) == (6, 0, 0)
    for kernel in program.kernels:
        assert kernel.count("ACQBULK") and not (kernel.spill_bytes or kernel.serialized)
