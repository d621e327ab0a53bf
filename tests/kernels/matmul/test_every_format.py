"""Every registered format on every generation is right or is refused, and none is guessed at."""

import contextlib
import itertools

import pytest

import pallas_kernels as pk
from pallas_kernels.hardware import CARDS
from pallas_kernels.matmul import formats
from pallas_kernels.matmul.problem import Problem
from pallas_kernels.matmul.search import MATMUL
from random_quantized import EightBits, Weights, emulated, problem_of, tiered
from support import assert_close, normal, wide

M, N, K = 8, 136, 256
ONE_OF_EACH_GENERATION = {card.arch: card.name for card in reversed(CARDS.values())}.values()
CASES = list(itertools.product(formats.FORMATS, ONE_OF_EACH_GENERATION))


def operands_in(format):
    """a, b, `matmul`'s options, and the product."""
    dtype = format.activations[0]
    if format.scales_both:
        of_b = "1x128" if format.by_column else "128x128" if format.blocks else "row"
        (a, b), scales, want = EightBits(dtype, format.dtype, "row", of_b).draw(0, M, N, K)
        return a, b, {"scales": scales, "transpose_b": True}, want
    a = normal(0, (M, K), dtype)
    if isinstance(format, formats.Packed):
        weights = Weights(format.dtype, format.group_size, format.zeros, format.scale_dtype)
        b, values = weights.draw(1, (K, N))
    else:
        b = values = normal(1, (K, N), format.dtype or dtype)
    return a, b, {}, wide(a) @ wide(values)


@pytest.mark.compiles
@pytest.mark.parametrize(
    "case", tiered(CASES, quick=[CASES.index(("int8/scaled", "b300"))], slow=range(0, 350, 43))
)
def test_every_format_on_every_generation(case):
    name, card = case
    a, b, options, want = operands_in(formats.FORMATS[name])

    def multiply(a, b):
        return pk.matmul(a, b, out_dtype="float32", **options)

    assert problem_of(multiply, a, b).weights == name
    refused = a.dtype.name in formats.FP8 and not CARDS[card].arch.fp8
    refusal = pytest.raises(pk.ConfigError, match="FP8 by FP8 needs sm_89")
    with emulated(card), refusal if refused else contextlib.nullcontext():
        assert_close(multiply(a, b), want)


@pytest.mark.parametrize("parent", [*formats.PACKED, formats.Int8, formats.Dense])
def test_a_new_format_is_refused_by_each_kernel_that_has_no_reader_for_it(parent, monkeypatch):
    """Hopper's kernel asks the format itself how to read it."""
    new = type("New", (parent,), {"family": "new", "name": "new"})()
    monkeypatch.setitem(formats.FORMATS, "new", new)
    problem = Problem(M, N, K, "float16", "float16", "new")
    for card in (card for card in CARDS.values() if card.arch.family != "sm90"):
        with pytest.raises(pk.ConfigError, match="takes no new weights"):
            MATMUL.plan(problem, card)
