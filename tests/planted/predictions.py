"""Sound kernels whose predictions crash or hang the worker."""

import signal
import time

import jax
import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu

import pallas_bench as pb
from pallas_bench.worker import predicting

predict_row = predicting.predict_row


def with_faults(job, build, kernels=0):
    def faulty():
        if job.row.impl == "pallas_crashes":
            signal.raise_signal(signal.SIGSEGV)
        if job.row.impl == "pallas_hangs":
            time.sleep(3600)
        return build()

    predicting.BASE_SECONDS = 1 if job.row.impl == "pallas_hangs" else 180
    predict_row(job, faulty)


def negate(x):
    def body(x_gmem, out_gmem):
        out_gmem[...] = -x_gmem[...]

    return plgpu.kernel(body, out_type=x)(x)


predicting.predict_row = with_faults
kernels = [pb.Impl(f"pallas_{name}", negate) for name in ("crashes", "hangs", "sound")]
CASES = [
    pb.Case(
        "c", [jax.ShapeDtypeStruct((256,), jnp.float32)], [pb.Impl("xla", jnp.negative), *kernels]
    )
]
