"""Memory that nothing wrote: as an operand, and as part of an output."""

import handwritten
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

import pallas_bench as pb
from pallas_bench.emulator.context import emulating
from pallas_bench.emulator.sampling import Sampling
from pallas_kernels.hardware import H100
from support import spec

pytestmark = [pytest.mark.compiles, pytest.mark.filterwarnings("ignore:The Pallas Triton backend")]
X = np.arange(1, 129, dtype=np.int32)


def with_scratch(combine):
    def body(x_ref, out_ref, scratch):
        @pl.loop(0, x_ref[0])  # Once. LLVM would drop a load that no store could precede.
        def _(step):
            scratch[...] = combine(x_ref[...], scratch[...])

        out_ref[...] = scratch[...]

    return plgpu.kernel(
        body, out_type=spec(X.shape, X.dtype), scratch_types=[plgpu.SMEM((128,), X.dtype)]
    )


@pytest.mark.parametrize(
    "combine",
    [jnp.maximum, jnp.bitwise_and, lambda x, flag: jnp.where(flag == 0, 0, x)],
    ids=["maximum", "mask", "flag"],
)
def test_scratch_is_a_hazard_even_where_its_first_bytes_give_the_right_answer(combine):
    with pytest.raises(pb.Hazard, match=r"shared memory .* nothing has") as caught, pb.emulate():
        with_scratch(combine)(X).block_until_ready()
    assert caught.value.kind == "uninitialised" and __file__ in caught.value.site


def test_a_read_that_is_discarded_is_no_hazard_and_the_check_can_be_waived():
    with pb.emulate():
        assert (with_scratch(lambda x, unset: jnp.where(x > 0, x, unset))(X) == X).all()
    with (
        pytest.warns(RuntimeWarning, match="nothing has written"),
        pb.emulate(warn="uninitialised"),
    ):
        assert (with_scratch(jnp.maximum)(X) == X).all()


def test_an_output_is_uninitialised_unless_it_starts_as_an_input():
    def body(x_ref, out_ref):
        out_ref[...] = jnp.maximum(out_ref[...], x_ref[...])

    out = spec(X.shape, X.dtype)
    with pytest.raises(pb.Hazard, match=r"of output 0 .* nothing has written"), pb.emulate():
        pl.pallas_call(body, out)(X).block_until_ready()
    with pb.emulate():
        assert (pl.pallas_call(body, out, input_output_aliases={0: 0})(X) == X).all()


@pytest.mark.slow
def test_an_accumulator_in_tensor_memory_is_uninitialised():
    swizzled = plgpu.TilingTransform((8, 64)), plgpu.SwizzleTransform(128)

    def square(x, accumulate):
        def body(x_ref, out_ref, a, b, total, loaded, done):
            plgpu.copy_gmem_to_smem(x_ref, a, loaded)
            plgpu.copy_gmem_to_smem(x_ref, b, loaded)
            plgpu.barrier_wait(loaded)
            plgpu.tcgen05_mma(total, a, b, done, accumulate=accumulate)
            plgpu.barrier_wait(done)
            out_ref[...] = plgpu.async_load_tmem(total)

        tile = plgpu.SMEM(x.shape, x.dtype, transforms=swizzled)
        scratch = [tile, tile, plgpu.TMEM(x.shape, "float32")]
        scratch += [plgpu.Barrier(num_arrivals=2), plgpu.Barrier(orders_tensor_core=True)]
        return np.asarray(
            plgpu.kernel(body, out_type=spec(x.shape, "float32"), scratch_types=scratch)(x)
        )

    x = jnp.ones((128, 128), jnp.bfloat16)
    with pb.emulate("b200"):
        assert (square(x, False) == 128).all()
    with pytest.raises(pb.Hazard, match=r"tensor memory .* nothing has"), pb.emulate("b200"):
        square(x, True)


def sample(rows, blocks, writes):
    """Runs a few of `blocks` blocks, each of which calls `writes(block, write_row)`."""

    def body(x_ref, out_ref):
        def write_row(row):
            out_ref[row] = x_ref[...]

        writes(lax.axis_index("block"), write_row)

    out = spec((rows, 128), X.dtype)
    fn = plgpu.kernel(body, out_type=out, grid=(blocks,), grid_names=("block",))
    with emulating(sampling := Sampling(H100, budget=1e5)):
        jax.block_until_ready(fn(X))
    assert not sampling.grids[0].complete


@pytest.mark.parametrize("blocks", [2048, 4095])
def test_a_sample_notices_a_grid_that_is_too_small(blocks):
    with pytest.raises(pb.Hazard, match=f"at least {128 * (4096 - blocks):,} values .* never"):
        sample(4096, blocks, lambda block, write_row: write_row(block))


def test_a_sample_passes_blocks_whose_shares_are_uneven():
    def every_other(block, write_row):
        pl.when(block % 2 == 0)(lambda: write_row(block // 2))

    def last_takes_the_rest(block, write_row):
        pl.loop(block, jnp.where(block == 4095, 4100, block + 1))(write_row)

    sample(2048, 4096, every_other)
    sample(4100, 4096, last_takes_the_rest)


def test_a_difference_of_two_unwritten_integers_does_not_cancel():
    code = "ld.shared.v2.b32 {a, b}, [tile]; sub.u32 a, a, b; st.global.b32 [data], a"
    with pytest.raises(pb.Hazard, match=r"^uninitialised"):
        handwritten.launch(handwritten.kernel_of(code))
