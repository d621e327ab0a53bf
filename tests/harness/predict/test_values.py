"""The values of kernels' integer operands, which are found without running the program."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl

from pallas_bench.predict.values import Operands
from support import spec

SIZES, HUGE = np.array([3, 1, 4], np.int32), spec((2**20, 2**20))


def kernel(x, table):
    return pl.pallas_call(lambda *refs: None, out_shape=spec(table.shape, "int32"))(x, table)


def table_of(fn, *args):
    operands = Operands(jax.make_jaxpr(fn)(*args), lambda: args)
    assert operands.of((HUGE.shape, (3,)), 0) is None
    return operands.of((HUGE.shape, (3,)), 1)


def test_a_table_is_computed_through_jit_and_the_large_operand_is_not():
    found = table_of(jax.jit(lambda x, sizes: kernel(x * 2, jnp.cumsum(sizes))), HUGE, SIZES)
    assert found.tolist() == [3, 4, 8]


def test_a_kernel_in_a_scan_gets_the_first_trips_table():
    def layers(x, tables):
        return jax.lax.scan(lambda carry, table: (carry, kernel(x, table)), 0, tables)

    assert table_of(layers, HUGE, np.stack([SIZES, 2 * SIZES])).tolist() == [3, 1, 4]


def test_a_table_is_unknown_if_it_comes_from_a_shape_or_from_a_large_array():
    assert table_of(kernel, HUGE, spec((3,), "int32")) is None
    assert table_of(lambda x, s: kernel(x, s + x.argmax()), HUGE, SIZES) is None
