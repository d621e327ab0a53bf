"""Cases whose cost the environment sets, so that a test can change it between runs."""

import os
import pathlib
import time

import jax
import numpy as np

import pallas_bench as pb

print("a user's file may print")


def sleeper(variable):
    def call(x):
        if marker := os.environ.get("MARKER"):
            pathlib.Path(f"{marker}.{os.getppid()}").touch()
        time.sleep(float(os.environ.get(variable, 0.002)))
        return np.asarray(x)

    return call


CASES = [
    pb.Case(
        f"case {index}",
        [jax.ShapeDtypeStruct((8,), "float32")],
        [
            pb.Impl("xla", sleeper("XLA_SECONDS"), kind="host"),
            pb.Impl("mine", sleeper("MINE_SECONDS"), kind="host"),
        ],
        reference=lambda x: x,
        flops=10**6,
    )
    for index in range(int(os.environ.get("CASE_COUNT", 1)))
]
