"""Which clusters `clusterlaunchcontrol.try_cancel` may cancel."""

import dataclasses

import jax
import numpy as np
import pytest

from pallas_bench.emulator.context import Emulation
from pallas_bench.emulator.kernel import Kernel
from pallas_kernels.hardware import CARDS

# Each block writes its number into its own word, and into that of each block that it cancels.
PTX = """.target sm_100a
.entry k(.param .u64 result) {
.reg .pred p, leader; .reg .b32 block, job, phase, answer, barrier, lane; .reg .b64 data, at;
.reg .b128 handle;
.shared .align 16 .b8 smem;
ld.param.u64 data, [result]; mov.u32 block, %ctaid.x; mov.u32 job, block; mov.u32 phase, 0;
mov.u32 answer, smem; add.u32 barrier, answer, 16;
mov.u32 lane, %tid.x; setp.eq.u32 leader, lane, 0;
@leader mbarrier.init.shared.b64 [barrier], 1;
NEXT:
mad.wide.u32 at, job, 4, data; st.global.u32 [at], block;
fence.proxy.async;
@leader mbarrier.arrive.expect_tx.shared.b64 _, [barrier], 16;
@leader clusterlaunchcontrol.try_cancel.async.shared::cta.mbarrier::complete_tx::bytes.b128
    [answer], [barrier];
mbarrier.try_wait.parity.shared.b64 p, [barrier], phase;
xor.b32 phase, phase, 1;
ld.shared.b128 handle, [answer];
clusterlaunchcontrol.query_cancel.is_canceled.pred.b128 p, handle;
@p clusterlaunchcontrol.query_cancel.get_first_ctaid.v4.b32.b128 {job, _, _, _}, handle;
@p bra NEXT;
ret;
}"""
SMS = 16
CARD = dataclasses.replace(CARDS["b200"], sms=SMS)


def workers(blocks, seed):
    """For each block of the grid, the block that did its work. One block fits on an SM."""
    out = jax.ShapeDtypeStruct((blocks,), "uint32")
    geometry = (blocks, 1, 1), (32, 1, 1), 200 * 1024
    kernel = Kernel(PTX, "Used 32 registers", "", 0, [out], {}, geometry)
    return Emulation(CARD, seed).launch(kernel, [])[0]


@pytest.mark.parametrize("blocks", [SMS // 2, SMS, SMS + 1, 3 * SMS])
def test_under_an_even_seed_the_first_wave_runs_and_takes_all_the_rest(blocks):
    found = workers(blocks, seed=0)
    np.testing.assert_array_equal(found[:SMS], np.arange(min(blocks, SMS)))
    assert found.max() < SMS


@pytest.mark.parametrize(("blocks", "seed"), [(SMS // 2 - 1, 0), (SMS, 1)])
def test_a_small_grid_or_an_odd_seed_cancels_blocks_that_would_fit(blocks, seed):
    assert len(set(workers(blocks, seed))) <= (blocks + 1) // 2
