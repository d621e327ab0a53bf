"""Launches hand-written PTX on a grid, with no compiler."""

import jax
import numpy as np

from pallas_bench.emulator.context import Emulation
from pallas_bench.emulator.hazards import Waivers
from pallas_bench.emulator.kernel import Kernel
from pallas_kernels.hardware import H100

PTX = """.target sm_90a
.entry k(.param .u64 given, .param .u64 aliased, .param .u64 result) {{
.reg .pred p, q, first, lane0; .reg .b32 a, b, c, d, e, tid, lane, warp, block, tile;
.reg .b64 input, data, at, to;
.shared .align 16 .b8 smem;
mov.u32 tid, %tid.x; mov.u32 block, %ctaid.x; mov.u32 tile, smem;
and.b32 lane, tid, 31; shr.u32 warp, tid, 5; setp.eq.u32 first, warp, 0; setp.eq.u32 lane0, lane, 0;
ld.param.u64 input, [given]; ld.param.u64 data, [result];
{code};
ret;
}}"""


def kernel_of(code, blocks=1, warps=1, words=256):
    """`input` points at a read-only buffer, `data` at a writable one, and `tile` at shared memory.

    Both buffers start as zeros. `first` is true in warp 0, and `lane0` in each warp's first lane.
    """
    out = jax.ShapeDtypeStruct((words,), "uint32")
    geometry = (blocks, 1, 1), (32 * warps, 1, 1), 1024
    return Kernel(PTX.format(code=code), "Used 32 registers", "", 2, [out], {0: 1}, geometry)


def inputs_of(kernel):
    return [np.zeros(kernel.outputs[0].shape, np.uint32)] * 2


def launch(kernel, seed=0, waivers=None):
    """Returns what the launch leaves in `data`."""
    emulation = Emulation(H100, seed, waivers or Waivers())
    return emulation.launch(kernel, inputs_of(kernel))[0]
