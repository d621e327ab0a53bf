"""How long the emulator takes: `python benchmarks/emulator_speed.py`. It needs no card.

It prints the CPU time of this machine for one call of each kernel, after a first call has compiled
it. That says nothing about the kernel's time on a card.
"""

import argparse
import functools
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import pallas_bench as pb
import pallas_kernels as pk


def calls() -> Iterator[tuple[str, Callable[..., Any], tuple[Any, ...]]]:
    rng = np.random.default_rng(0)

    def normal(*shape: int) -> jax.Array:
        return jnp.asarray(rng.normal(size=shape), jnp.bfloat16)

    yield "matmul, 1024³", pk.matmul, (normal(1024, 1024), normal(1024, 1024))
    weights = pk.quantize(normal(2048, 2048), dtype="int4")
    yield "int4 matmul, 64×2048×2048", pk.matmul, (normal(64, 2048), weights)
    causal = functools.partial(pk.attention, is_causal=True)
    yield "causal attention, 1024×4×128", causal, (normal(1, 1024, 4, 128),) * 3
    yield "softmax, 2048×2048", pk.softmax, (normal(2048, 2048),)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cards", default="a100,h100")
    arguments = parser.parse_args()
    print("| Card | Call | CPU seconds |\n|---|---|--:|")
    for card in arguments.cards.split(","):
        for name, fn, operands in calls():
            jitted = jax.jit(fn)
            with pb.emulate(card):
                jax.block_until_ready(jitted(*operands))
                start = time.process_time()
                jax.block_until_ready(jitted(*operands))
                seconds = time.process_time() - start
            print(f"| {card} | {name} | {seconds:.1f} |", flush=True)


if __name__ == "__main__":
    main()
