"""Attention's machine code, and what XLA puts around it."""

import re

import pytest

import pallas_kernels as pk
from pallas_kernels.attention.problem import Problem
from pallas_kernels.attention.wgmma_tiles import REGISTERS
from random_attention import call, draw
from support import compile_clean, spec

pytestmark = pytest.mark.compiles

# The interpreter's `wgmma` is synchronous, so only the code shows that a stage is freed after the
# wait for its last reader. The forward loop's first arrival hands on the baton.
EVENTS = {
    "pallas_attention": "product product arrive wait1 arrive wait0 arrive",
    "pallas_attention_dq": "product product wait1 wait0 arrive product wait0 arrive",
    "pallas_attention_dkv": "product product wait1 wait0 product product wait0 arrive",
}


def events(kernel):
    def name(instruction):
        if instruction.opcode.startswith("HGMMA") and "gsb0" in instruction.operands:
            return "product"
        if instruction.opcode.startswith("WARPGROUP.DEPBAR"):
            return f"wait{instruction.operands[-1]}"
        return "arrive" if instruction.opcode.startswith("SYNCS.ARRIVE") else None

    return " ".join(filter(None, map(name, kernel.main_loop())))


def compiled(problem, gradients=False, **options):
    q = spec((problem.batch, problem.queries, problem.heads, problem.head_size), problem.dtype)
    kv = spec((problem.batch, problem.keys, problem.kv_heads, problem.head_size), problem.dtype)
    lengths = spec((problem.batch,), "int32") if problem.cached else None
    return compile_clean(call(problem, gradients, **options), q, kv, kv, q, lengths)


def xla_launches(program):
    entry = program.hlo[program.hlo.index("\nENTRY") :]
    return re.findall(r" (fusion|copy|transpose|pad|slice)\(", entry)


@pytest.mark.parametrize(
    "problem",
    [
        Problem(16, 1024, 1024, 12, 12, 64, causal=True),
        Problem(4, 4096, 4096, 16, 4, 128, causal=True),
        Problem(3, 1000, 2000, 9, 3, 128, dtype="float16"),
    ],
    ids=lambda problem: problem.key,
)
@pytest.mark.slow
def test_training_is_three_clean_kernels_and_nothing_else(problem):
    program = compiled(problem, gradients=True)
    assert len(program.kernels) == 3 and not xla_launches(program)
    for kernel in program.kernels:
        loader, consumer = REGISTERS[2]
        assert 3 * kernel.registers >= loader + 2 * consumer  # Or the trade waits for ever.
        # Only the products that make scores, or their gradients, ignore the old accumulator.
        products = [i.operands for i in kernel.main_loop() if i.opcode.startswith("HGMMA")]
        overwriting = [index for index, text in enumerate(products) if "!UPT" in text]
        forward = kernel.name == "pallas_attention"
        assert overwriting == ([0] if forward else [0, problem.head_size // 16])
        assert events(kernel) == EVENTS[kernel.name]


@pytest.mark.parametrize(("head_size", "tile_q"), [(64, 192), (128, 128)])
def test_the_softmax_runs_under_the_second_product(head_size, tile_q):
    config = pk.AttentionConfig(tile_q=tile_q, tile_kv=128)
    (kernel,) = compiled(Problem(4, 4096, 4096, 16, 16, head_size), config=config).kernels
    opcodes = [instruction.opcode for instruction in kernel.main_loop()]
    first, second = (i for i, opcode in enumerate(opcodes) if opcode.startswith("WARPGROUP.DEPBAR"))
    assert opcodes[first:second].count("MUFU.EX2") == opcodes.count("MUFU.EX2") >= 64
    assert "FSEL" not in opcodes  # No mask.


@pytest.mark.parametrize("sizes", [(2048, 9, 3, 64), (4096, 32, 32, 128)])
def test_decoding_reads_the_cache_in_place(sizes):
    program = compiled(Problem(1, 1, *sizes, causal=True, cached=True))
    assert xla_launches(program) == ["fusion"]  # The merge of the splits.
    (touching,) = (line for line in program.hlo.splitlines() if re.search(r"\(.*%xs_1_", line))
    assert "mosaic_gpu" in touching


@pytest.mark.parametrize("seed", range(4))
def test_the_interpreted_random_problems_compile(seed):
    problem, config, _ = draw(seed)
    assert len(compiled(problem, config=config).kernels) == 1
