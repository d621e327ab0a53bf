"""Mosaic clamps a linear copy that lies past its buffer's end to 0 bytes."""

import jax
import numpy as np
import pytest

from pallas_bench.emulator.context import Emulation
from pallas_bench.emulator.kernel import Kernel
from pallas_kernels.hardware import H100

PTX = """.target sm_90a
.entry k(.param .u64 given, .param .u64 result) {
.reg .pred p, leader; .reg .b32 tile, barrier, lane; .reg .b64 input, output;
.shared .align 16 .b8 smem;
ld.param.u64 input, [given]; ld.param.u64 output, [result];
mov.u32 tile, smem; add.u32 barrier, tile, 16;
mov.u32 lane, %tid.x; setp.eq.u32 leader, lane, 0;
@leader mbarrier.init.shared.b64 [barrier], 1;
@leader mbarrier.arrive.expect_tx.shared.b64 _, [barrier], 0;
@leader cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes
    [tile], [input+16], 0, [barrier];
mbarrier.try_wait.parity.shared.b64 p, [barrier], 0;
st.global.u32 [output], 7;
ret;
}"""


@pytest.mark.parametrize("seed", range(3))
def test_a_block_may_exit_after_a_copy_of_no_bytes(seed):
    out = jax.ShapeDtypeStruct((1,), "uint32")
    kernel = Kernel(PTX, "Used 32 registers", "", 1, [out], {}, ((1, 1, 1), (32, 1, 1), 1024))
    assert Emulation(H100, seed).launch(kernel, [np.zeros(4, np.uint32)])[0] == 7
