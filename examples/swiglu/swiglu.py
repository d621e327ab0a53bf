import dataclasses

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

import pallas_bench as pb


@dataclasses.dataclass(frozen=True)
class Config:
    rows: int


def swiglu(gate, up, config):
    def body(gate_gmem, up_gmem, out_gmem, gate_smem, up_smem, out_smem, loaded):
        part = pl.ds(jax.lax.axis_index("block") * config.rows, config.rows)
        plgpu.copy_gmem_to_smem(gate_gmem.at[part], gate_smem, loaded)
        plgpu.copy_gmem_to_smem(up_gmem.at[part], up_smem, loaded)
        plgpu.barrier_wait(loaded)
        out_smem[...] = jax.nn.silu(gate_smem[...]) * up_smem[...]
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(out_smem, out_gmem.at[part])
        plgpu.wait_smem_to_gmem(0)

    return plgpu.kernel(
        body,
        out_type=jax.ShapeDtypeStruct(gate.shape, gate.dtype),
        scratch_types=[
            *[plgpu.SMEM((config.rows, 256), gate.dtype)] * 3,
            plgpu.Barrier(num_arrivals=2),
        ],
        grid=(len(gate) // config.rows,),
        grid_names=("block",),
    )(gate, up)


def case(rows, stand_in=None):
    x = jax.ShapeDtypeStruct((rows, 256), jnp.float32)
    impls = [
        pb.Impl("xla", lambda gate, up: jax.nn.silu(gate) * up),
        pb.Impl("pallas", swiglu, configs=[Config(8), Config(4), Config(16)]),
    ]
    return pb.Case(f"swiglu_{rows}", [x, x], impls, bytes=12 * x.size, stand_in=stand_in)


CASES = [case(16384, stand_in=case(64))]
