"""The time that Python takes around our kernels: `python benchmarks/overhead.py`. It needs no card.

It prints two tables, both in CPU time of this machine and both for an H100's kernels:

- Tracing and lowering a training step of 16 layers, each time in a new process. JAX's compilation
  cache saves neither.
- One call of an op outside `jit`, after the first. Each kernel is replaced by an XLA operation that
  makes zeros, so that the time is that of our Python and of JAX's dispatch. `jnp`'s rows compute
  for real, on arrays too small for that to count.
"""

import argparse
import concurrent.futures
import dataclasses
import functools
import multiprocessing
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu

import pallas_kernels as pk
from pallas_models.lm import gpt2, llama, training, weights
from pallas_models.ops import PALLAS, XLA, Ops

jax.config.update("jax_platforms", "cpu")  # Here, so that the new processes have it too.

LAYERS = 16
# By the name of a size: its family, and the shape of a batch of tokens.
MODELS = {"gpt2": (gpt2.FAMILY, (16, 1024)), "llama-7b": (llama.FAMILY, (4, 2048))}
CALLS_IN_A_ROW = 200


def step_seconds(size: str, ops: Ops) -> tuple[float, float]:
    """Returns the times to trace and to lower one step of AdamW."""
    family, (batch, length) = MODELS[size]
    found = weights.random(family, size)
    config = dataclasses.replace(found.config, layers=LAYERS)
    outline = dataclasses.replace(found, config=config).outline("bfloat16")
    arrays = [jax.ShapeDtypeStruct(x.shape, "float32") for x in outline.specs]
    state = jax.eval_shape(training.initial_state, arrays)
    tokens = jax.ShapeDtypeStruct((batch, length + 1), "int32")
    step = jax.jit(functools.partial(training.step, outline=outline, ops=ops))
    with pk.target("h100"):
        start = time.process_time()
        traced = step.trace(state, tokens)
        middle = time.process_time()
        traced.lower(lowering_platforms=("cuda",))
        return middle - start, time.process_time() - middle


def in_a_new_process(size: str, ops: Ops) -> tuple[float, float]:
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(step_seconds, size, ops).result()


def print_steps(repeats: int) -> None:
    print(f"| {LAYERS} layers, in seconds | Trace | Lower | Both | Both, with XLA's ops |")
    print("|---|---|---|---|---|")
    for size in MODELS:
        (trace, lower), xla = (
            min((in_a_new_process(size, ops) for _ in range(repeats)), key=sum)
            for ops in (PALLAS, XLA)
        )
        print(f"| {size} | {trace:.1f} | {lower:.1f} | {trace + lower:.1f} | {sum(xla):.1f} |")


def kernel_of_zeros(body: object, out_type: Any, **_: object) -> Callable[..., Any]:
    """Takes the place of `plgpu.kernel`. The barrier stops `jit` from dropping the operands."""

    def launch(*operands: Any) -> Any:
        zeros = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), out_type)
        return jax.lax.optimization_barrier((zeros, operands))[0]

    return launch


def calls() -> Iterator[tuple[str, Callable[[], Any]]]:
    ones = functools.partial(jnp.ones, dtype="bfloat16")
    x, w, vector, heads = ones((8, 64)), ones((64, 64)), ones(64), ones((1, 8, 1, 64))
    tiny, packed, config = ones((2, 2)), pk.quantize(w), pk.MatmulConfig(split_k=1)
    labels, sizes, stacked = jnp.zeros(8, "int32"), jnp.full(2, 4, "int32"), ones((2, 64, 64))
    images, filters, gate_and_up = ones((1, 4, 4, 64)), ones((3, 3, 64, 64)), ones((64, 128))
    yield "`jnp.matmul`", lambda: jnp.matmul(tiny, tiny)
    yield "`matmul`", lambda: pk.matmul(x, w)
    yield "`matmul`, quantised", lambda: pk.matmul(x, packed)
    yield (
        "`matmul`, with an epilogue and a config",
        lambda: pk.matmul(x, w, bias=vector, activation="gelu", residual=x, config=config),
    )
    yield "`gated_matmul`", lambda: pk.gated_matmul(x, gate_and_up)
    yield "`mlp`, with a norm", lambda: pk.mlp(x, w, w, residual=x, norm=pk.RMSNorm(vector))
    yield "`dot_general`", lambda: pk.dot_general(x, w, (((1,), (0,)), ((), ())))
    yield "`ragged_dot`", lambda: pk.ragged_dot(x, stacked, sizes)
    yield "`conv2d`", lambda: pk.conv2d(images, filters)
    yield "`attention`", lambda: pk.attention(heads, heads, heads, is_causal=True)
    yield "`attention`, over a cache", lambda: pk.attention(heads, heads, heads, kv_length=5)
    yield "`flax_attention`", lambda: pk.flax_attention(heads, heads, heads)
    yield "`layer_norm`", lambda: pk.layer_norm(x, vector, vector)
    yield "`softmax`", lambda: pk.softmax(x)
    yield "`cross_entropy`", lambda: pk.cross_entropy(x, labels)
    yield "`sum`", lambda: pk.sum(x)
    yield "`elementwise`", lambda: pk.elementwise(jax.nn.silu, x)


def call_seconds(call: Callable[[], Any]) -> float:
    start = time.process_time()
    for _ in range(CALLS_IN_A_ROW):
        jax.block_until_ready(call())
    return (time.process_time() - start) / CALLS_IN_A_ROW


def print_calls(repeats: int) -> None:
    print("| Outside `jit` | ms a call |")
    print("|---|---|")
    with pk.target("h100"), mock.patch.object(plgpu, "kernel", kernel_of_zeros):
        for name, call in calls():
            jax.block_until_ready(call())
            seconds = statistics.median(call_seconds(call) for _ in range(repeats))
            print(f"| {name} | {seconds * 1e3:.3f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description="Times tracing, lowering and un-jitted calls.")
    parser.add_argument("--only", choices=["steps", "calls"], help="print only this table")
    parser.add_argument("--repeats", type=int, choices=range(1, 10), default=3, metavar="1..9")
    arguments = parser.parse_args()
    if arguments.only != "calls":
        print_steps(arguments.repeats)
        print()
    if arguments.only != "steps":
        print_calls(arguments.repeats)


if __name__ == "__main__":
    main()
