"""Rewrites the table of launches in docs/performance.md: `python benchmarks/update_counts.py`.

It compiles one layer of each model for an H100, and needs no card.
"""

import dataclasses
import functools
import pathlib
import re
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from absl import flags
from flax import nnx

from pallas_bench.cli import command_line
from pallas_bench.codegen import compiler, launches
from pallas_bench.errors import Exit, UsageError
from pallas_kernels.files import write_atomically
from pallas_kernels.hardware import H100
from pallas_models.lm import gpt2, llama, weights
from pallas_models.lm.layers import KeysAndValues, Sizes
from pallas_models.ops import PALLAS, XLA, Ops

PAGE = pathlib.Path(__file__).parents[1] / "docs" / "performance.md"
HEADER = "| Launches on an H100 | Ours | XLA |\n|---|---|---|\n"
TABLE = re.compile(rf"^{re.escape(HEADER)}(\|.*\n)*", re.MULTILINE)
DTYPE = "bfloat16"
spec = functools.partial(jax.ShapeDtypeStruct, dtype=DTYPE)


def _block(family: weights.Family, size: str) -> tuple[Sizes, nnx.GraphDef[Any], nnx.State]:
    """Returns a model's config, and its first block as a graph and the shapes of its state."""
    found = weights.random(family, size)
    one_layer = dataclasses.replace(found, config=dataclasses.replace(found.config, layers=1))
    outline = one_layer.outline(DTYPE)
    return found.config, *nnx.split(outline.merge(outline.specs).blocks[0])


def training_block(ops: Ops) -> compiler.Program:
    """Compiles a GPT-2 block's forward and backward passes, on 16 sequences of 1,024."""
    config, graph, state = _block(gpt2.FAMILY, "gpt2")

    def passes(state: nnx.State, x: jax.Array, grad: jax.Array) -> Any:
        out, pull_back = jax.vjp(lambda s, x: nnx.merge(graph, s)(x, ops, None, 0)[0], state, x)
        return out, pull_back(grad)

    x = spec((16, 1024, config.width))
    return compiler.compile_for(H100, passes, state, x, x)


def decoding_layer(family: weights.Family, size: str, keys: int, ops: Ops) -> compiler.Program:
    """Compiles one token's pass through one block.

    The position is a constant, since a model computes what follows from it once for all layers.
    """
    config, graph, state = _block(family, size)

    def step(
        cache: KeysAndValues, state: nnx.State, x: jax.Array, *shared: llama.Rotation
    ) -> tuple[KeysAndValues, jax.Array]:
        x, cache = nnx.merge(graph, state)(x, ops, *shared, cache, keys - 2)
        return cache, x

    cache = (spec((1, keys, config.kv_heads, config.head_size)),) * 2
    rotation = (spec((1, config.head_size // 2), dtype=jnp.float32),) * 2
    shared = [rotation] if family is llama.FAMILY else []
    return compiler.compile_for(
        H100, step, cache, state, spec((1, 1, config.width)), *shared, donate=1
    )


_gpt2_token = functools.partial(decoding_layer, gpt2.FAMILY, "gpt2")
_llama_token = functools.partial(decoding_layer, llama.FAMILY, "llama-7b")
LAYERS: dict[str, Callable[[Ops], compiler.Program]] = {
    "GPT-2 layer, with gradients": training_block,
    "GPT-2 layer, decoding, 128 keys": functools.partial(_gpt2_token, 128),
    "Llama 7B layer, decoding, 128 keys": functools.partial(_llama_token, 128),
    "Llama 7B layer, decoding, 4,096 keys": functools.partial(_llama_token, 4096),
}


def table() -> str:
    text = HEADER
    for title, compile_with in LAYERS.items():
        ours, xla = (launches.count(compile_with(ops).hlo).launches for ops in (PALLAS, XLA))
        text += f"| {title} | {ours} | {xla} |\n"
    return text


def main(arguments: Sequence[str]) -> int:
    values = flags.FlagValues()
    flags.DEFINE_string("page", str(PAGE), "The file to rewrite.", flag_values=values)
    if stray := command_line.parse(values, arguments, __doc__):
        raise UsageError(f"unexpected argument {stray[0]!r}")
    if not compiler.available():
        raise UsageError('the table needs an extra: pip install ".[inspect]"')
    page = pathlib.Path(values.page)
    if not TABLE.search(text := page.read_text(encoding="utf-8")):
        raise UsageError(f"{page} has no table of launches")
    written = table()
    write_atomically(page, TABLE.sub(lambda _: written, text))
    print(f"Updated {page}")
    return Exit.OK


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    command_line.run(main)
