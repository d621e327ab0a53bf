"""Thread code, apart from the kernels that are written in it."""

import textwrap

import jax
import numpy as np
import pytest

import pallas_bench as pb
from pallas_kernels import thread
from pallas_kernels.hardware import H100
from pallas_kernels.launch import launch
from pallas_kernels.thread import instructions, registers


@pytest.mark.compiles
def test_the_example_in_the_packages_docstring_copies_16_bytes_in_each_thread():
    (example,) = (part for part in thread.__doc__.split("\n\n") if "def copy" in part)

    def body(source_ref, target_ref):
        refs = {"source_ref": source_ref, "target_ref": target_ref}
        exec(textwrap.dedent(example), vars(registers) | vars(instructions) | refs)

    words = np.arange(128 * 4, dtype="int32")
    out_type = jax.ShapeDtypeStruct(words.shape, words.dtype)
    with pb.emulate("h100"):
        copied = launch(body, words, card=H100, name="copy", out_type=out_type, clusters=1)
        np.testing.assert_array_equal(copied, words)
