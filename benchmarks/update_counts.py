"""Rewrites the table of counts in docs/performance.md: `python benchmarks/update_counts.py`.

It compiles each piece of work for an H100, and needs no card. The tokamax column needs that extra.
"""

import dataclasses
import functools
import pathlib
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from absl import flags
from flax import nnx

from pallas_bench import suites
from pallas_bench.case import Impl
from pallas_bench.cli import command_line
from pallas_bench.codegen import compiler, launches
from pallas_bench.errors import Exit, Unsupported, UsageError
from pallas_bench.options import Options
from pallas_bench.suites.peers import tokamax
from pallas_kernels.files import write_atomically
from pallas_kernels.hardware import H100
from pallas_models.lm import gpt2, llama, weights
from pallas_models.lm.layers import KeysAndValues, Sizes
from pallas_models.ops import PALLAS, XLA, Ops

PAGE = pathlib.Path(__file__).parents[1] / "docs" / "performance.md"
COLUMNS = {"pallas": "Ours", "xla": "XLA", "jax_pallas": "JAX's", "tokamax": "tokamax"}
TABLE = re.compile(r"^\| Compiled for H100 \|.*\n(\|.*\n)*", re.MULTILINE)
DTYPE = "bfloat16"
spec = functools.partial(jax.ShapeDtypeStruct, dtype=DTYPE)

type Work = Callable[[], compiler.Program]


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


def _rows_of(suite: str, name: str, **given: Any) -> dict[str, Work]:
    case = suites.load(suites.Origin(suite), Options(suite_flags=tuple(given.items())))[name]

    def work(impl: Impl) -> compiler.Program:
        args = jax.eval_shape(impl.prepare, *case.inputs) if impl.prepare else case.inputs
        fixed = {"config": impl.tunable.complete(H100, impl.config)} if impl.tunable else {}
        return compiler.compile_for(H100, functools.partial(impl.fn, **fixed), *args)

    return {impl.name: functools.partial(work, impl) for impl in case.impls if impl.name in COLUMNS}


def _both(work: Callable[..., compiler.Program], *args: Any) -> dict[str, Work]:
    return {
        "pallas": functools.partial(work, *args, PALLAS),
        "xla": functools.partial(work, *args, XLA),
    }


def lines() -> Iterator[tuple[str, Mapping[str, Work]]]:
    yield "Matmul, bf16, 4096³", _rows_of("matmul", "bf16_matmul_m=4096,n=4096,k=4096")
    yield (
        "Matmul, packed int8, 64×5760×6144",
        _rows_of("matmul", "bf16_i8_packed_matmul_m=64,n=5760,k=6144"),
    )
    yield (
        "Matmul, bf16, 12×4096×4096",
        _rows_of("sweep", "bf16_12x4096x4096", shapes=((1, 12, 4096, 4096),)),
    )
    for title, name in {
        "Causal attention, 4,096 tokens": "forward_bf16_4x4096x4096x16x16x128_causal",
        "Causal attention, 3,001 tokens": "forward_bf16_4x3001x3001x16x16x128_causal",
        "Attention in f16, heads of 64": "forward_f16_4x4096x4096x16x16x64",
        "GPT-2's attention, with gradients": "backward_bf16_16x1024x1024x12x12x64_causal",
    }.items():
        yield title, _rows_of("attention", name)
    yield "Layer norm of 1 GiB, 4,096 wide", _rows_of("reduction", "layer_norm_bf16_131072x4096")
    yield "Layer norm of 1 GiB, 262,144 wide", _rows_of("reduction", "layer_norm_bf16_2048x262144")
    yield "Softmax of 1 GiB, 262,144 wide", _rows_of("reduction", "softmax_bf16_2048x262144")
    yield "A GPT-2 block with gradients, 16×1024", _both(training_block)
    yield "A GPT-2 layer, one token, cache of 128", _both(decoding_layer, gpt2.FAMILY, "gpt2", 128)
    for keys in (128, 4096):
        title = f"A Llama 7B layer, one token, cache of {keys:,}"
        yield title, _both(decoding_layer, llama.FAMILY, "llama-7b", keys)


def cell(work: Work | None) -> str:
    if not work:
        return ""
    try:
        program = work()
    except Unsupported:
        return "refused"
    counts = launches.count(program.hlo)
    parts = [str(counts.launches), f"{counts.xla_bytes / 1e6:,.0f} MB"]
    if len(program.kernels) == 1 and (each := program.kernels[0].instructions_per_mflop):
        parts.append(f"{each:.0f}")
    spills = any(kernel.spill_bytes for kernel in program.kernels)
    return " / ".join(parts) + (", spills" if spills else "")


def table(rows: Sequence[tuple[str, Mapping[str, Work]]]) -> str:
    cells = [[title, *(cell(works.get(name)) for name in COLUMNS)] for title, works in rows]
    head, *body = (
        "".join(f"| {x} " if x else "| " for x in line) + "|\n"
        for line in (["Compiled for H100", *COLUMNS.values()], *cells)
    )
    return "".join([head, "|---" * (1 + len(COLUMNS)) + "|\n", *body])


def main(arguments: Sequence[str]) -> int:
    values = flags.FlagValues()
    flags.DEFINE_string("page", str(PAGE), "The file to rewrite.", flag_values=values)
    if stray := command_line.parse(values, arguments, __doc__):
        raise UsageError(f"unexpected argument {stray[0]!r}")
    if not (compiler.available() and tokamax.installed()):
        raise UsageError('the table needs two extras: pip install ".[inspect,tokamax]"')
    page = pathlib.Path(values.page)
    if not TABLE.search(text := page.read_text(encoding="utf-8")):
        raise UsageError(f"{page} has no table that starts with 'Compiled for H100'")
    written = table(list(lines()))
    write_atomically(page, TABLE.sub(lambda _: written, text))
    print(f"Updated {page}")
    return Exit.OK


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    command_line.run(main)
