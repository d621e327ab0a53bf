"""Cases that use what `Case` and `Impl` offer to whole models."""

import jax
import jax.numpy as jnp
import numpy as np

import pallas_bench as pb


def job(size, **fields):
    impls = [
        pb.Impl(
            "xla",
            jnp.cumsum,
            describe=lambda *_: {
                "text": "<b>\x1b[31m|",
                "accuracy": np.float32(0.5),
                "curves": {"loss": jnp.array([3.0, 2.0, 1.0])},
                "image": np.full((4, 6, 3), 200, np.uint8),
            },
            parts={"start": lambda x: x[0]},
        ),
        pb.Impl("rough", lambda x: jnp.cumsum(x) * 1.01, tolerance=0.02, bytes=size),
        pb.Impl("too_rough", lambda x: jnp.cumsum(x) * 1.01),
    ]
    return pb.Case(
        "job",
        [jax.ShapeDtypeStruct((size,), "float32")],
        impls,
        expected=lambda _, x: np.cumsum(np.asarray(x)),
        counts={"steps": 3, "tokens": size},
        bytes=8 * size,
        **fields,
    )


def announce(x):
    print("the long job ran", flush=True)
    return x


CASES = [
    job(2**30, on_cpu=job(64)),
    pb.Case(
        "long",
        [jax.ShapeDtypeStruct((8,), "float32")],
        [pb.Impl("xla", announce, kind="host")],
        reference=lambda x: x,
        once=True,
    ),
]
