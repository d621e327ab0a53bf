"""Every registered format on every generation is right, or is refused for a stated reason."""

import contextlib
import itertools

import pytest

import pallas_kernels as pk
from pallas_kernels.hardware import CARDS
from pallas_kernels.matmul import formats
from random_quantized import EightBits, Weights, emulated, problem_of, tiered
from support import assert_close, normal, wide

M, N, K = 8, 136, 256
ONE_OF_EACH_GENERATION = {card.arch: card.name for card in reversed(CARDS.values())}.values()
CASES = list(itertools.product(formats.FORMATS, ONE_OF_EACH_GENERATION))
# Every push checks each class of format on each of the three kernels. The last variant of a class
# has the most features.
LAST_OF_EACH_CLASS = {type(format): name for name, format in formats.FORMATS.items()}.values()
ON_EVERY_PUSH = [
    index
    for index, (name, card) in enumerate(CASES)
    if name in LAST_OF_EACH_CLASS and card in ("a100", "h100", "b200")
]


def operands_in(format):
    """a, b, `matmul`'s options, and the product."""
    dtype = format.activations[0]
    if format.scales_both:
        of_b = "1x128" if format.by_column else "128x128" if format.blocks else "row"
        (a, b), scales, want = EightBits(dtype, format.dtype, "row", of_b).draw(0, M, N, K)
        return a, b, {"scales": scales, "transpose_b": True}, want
    if isinstance(format, formats.Packed):
        if format.scale_dtype == "float16":  # Then the variants cover both conversions.
            dtype = "float16"
        weights = Weights(format.dtype, format.group_size, format.zeros, format.scale_dtype)
        b, values = weights.draw(1, (K, N))
    else:
        b = values = normal(1, (K, N), format.dtype or dtype)
    a = normal(0, (M, K), dtype)
    return a, b, {}, wide(a) @ wide(values)


@pytest.mark.compiles
@pytest.mark.parametrize(
    "case", tiered(CASES, quick=[CASES.index(("int8/scaled", "b300"))], slow=ON_EVERY_PUSH)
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


@pytest.mark.parametrize("missing", ["encode", "per_word", "converter", "convert_register"])
def test_a_format_that_lacks_a_part_cannot_be_made(missing):
    parts = {name: getattr(formats.Fp8, name) for name in formats.Packed.__abstractmethods__}
    assert type("Whole", (formats.Packed,), parts)().dtype == "float8_e4m3fn"
    del parts[missing]
    with pytest.raises(TypeError, match=missing):
        type("Incomplete", (formats.Packed,), parts)()
