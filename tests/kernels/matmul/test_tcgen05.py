"""The matmul on `tcgen05`, as compiled for a B200."""

import contextlib
import dataclasses
import functools
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_bench as pb
import pallas_kernels as pk
from pallas_bench.case import impl_named
from pallas_bench.codegen import launches
from pallas_bench.codegen.compiler import compile_for
from pallas_bench.emulator.context import Emulation, emulating
from pallas_bench.options import Options
from pallas_bench.suites import Origin, load
from pallas_bench.suites.matmul import jax_peer
from pallas_kernels.dtypes import FLOATS
from pallas_kernels.hardware import CARDS
from pallas_kernels.indexing import round_up
from pallas_kernels.matmul import epilogue, formats, prologue
from pallas_kernels.matmul.problem import Problem
from pallas_kernels.matmul.search import MATMUL
from pallas_kernels.op import recording_problems
from random_matmuls import assert_seeds_cover, tiered
from random_quantized import Weights
from support import assert_close, normal, spec, wide

B200 = CARDS["b200"]
TWO_SMS = dataclasses.replace(B200, sms=2)  # So that a block takes several tiles.
BF16 = functools.partial(Problem, dtype="bfloat16", out_dtype="bfloat16")
CASES = load(Origin("matmul"), Options(mode="inspect", card="b200"))
WEEKLY = (pytest.mark.slow, pytest.mark.weekly)
FAMILIES = ("dense", "int8", "float32", "packed", "int4", "dense", "8-bit", "fp8")
SEEDS = 128
# Every push runs these seeds, which together take every path in `paths_of`.
QUICK_SEEDS = (0, 1)
SLOW_SEEDS = (6, 12, 21, 54, 55, 66, 69, 74, 90, 91, 94, 98, 110, 113, 115, 120, 124, 127)


def draw_problem(rng, family):
    def size():
        return rng.choice([1, 8, 16, 64]) * rng.randint(1, 5) + rng.choice([0, 0, 1, 200, 256])

    dtype, weights, k = rng.choice(["bfloat16", "float16"]), family, size()
    if family == "float32":
        dtype, weights = family, "dense"
    elif family == "8-bit":
        form = formats.EightBit(rng.choice(formats.TYPES), blocks=False)
        dtype, weights = rng.choice(form.activations), form.name
    elif family in ("packed", "int4", "fp8"):
        forms = [x for x in formats.FORMATS.values() if getattr(x, "family", None) == family]
        form = forms[0] if family != "int4" and rng.random() < 0.5 else rng.choice(forms[1:])
        weights, k = form.name, form.group_size * rng.randint(1, 5) if form.group_size else k
    transpose_b = formats.FORMATS[weights].transposable and rng.random() < 0.5
    fusions = [
        {},
        {"activation": rng.choice(["gelu", "silu", "relu"]), "residual": rng.choice(FLOATS)},
        {"activation": "gelu", "saves_linear": True},
        {"derivative": rng.choice(["gelu", "silu", "relu"])},
        {"column_sums": "float32"} if weights == "dense" and not transpose_b else {},
    ]
    return Problem(
        *(size(), size(), k, dtype, rng.choice(FLOATS), weights),
        transpose_a=weights == "dense" and rng.random() < 0.4,
        transpose_b=transpose_b,
        bias=rng.random() < 0.5,
        batch=rng.choice([1, 1, 1, 2]),
        **rng.choice(fusions),
    )


def draw(seed):
    """Any eight seeds in a row cover every kind of operand."""
    problem = draw_problem(rng := random.Random(seed), FAMILIES[seed % len(FAMILIES)])
    return draw_plan(rng, problem)


def draw_plan(rng, problem, **fixed):
    while True:
        config = pk.MatmulConfig(
            stages=rng.randint(1, 6),
            tile_m=rng.choice([16, 32, 48, 64, 96, 128, 192, 256]),
            tile_n=rng.choice([128, 128, 256]),
            tile_k=rng.choice([32, 64, 64, 128, 256]),
            split_k=rng.choice([1, 1, 1, 2, 3]),
            multicast=rng.choice(["none", "a"]),
            panel=rng.randint(1, 3),
        )
        with contextlib.suppress(pk.ConfigError):
            return MATMUL.plan(problem, TWO_SMS, dataclasses.replace(config, **fixed))


def operands(problem, seed):
    """a, b and their scales as the kernel takes them, and their product in float64."""
    p, form = problem, problem.format
    a, scales = normal(seed, (p.batch, p.m, p.k), p.dtype), None
    if isinstance(form, formats.Packed):
        weights = normal(seed + 1, (p.batch, p.k, p.n), "float32")
        packed = pk.quantize(
            weights, dtype=form.dtype, group_size=form.group_size, zeros=form.zeros
        )
        b, scales = packed._words, packed._scales.astype(form.scale_dtype)
        right = dataclasses.replace(packed, _scales=scales).dequantize()
    else:
        b = right = normal(seed + 1, (p.batch, p.k, p.n), form.dtype or p.dtype)
    if p.gated and p.dtype == "float32":  # The gate would magnify what rounding to tf32 loses.
        a, b = (x.astype("bfloat16").astype("float32") for x in (a, b))
        right = b
    product = wide(a) @ wide(right)
    if form.scales_both:
        rows = (p.m if seed & 8 else 1), (p.n if seed & 16 else 1)
        scales = tuple(normal(seed + 2, (p.batch, count, 1), "float32") / 64 for count in rows)
        product *= wide(scales[0]) * wide(scales[1]).mT
    return (a.mT if p.transpose_a else a, b.mT if p.transpose_b else b, scales), product


def check(plan, seed):
    p = plan.problem
    args, linear = operands(p, seed)
    bias = normal(seed + 3, (p.batch, p.n), "bfloat16") if p.bias else None
    epilogue_input = (
        normal(seed + 4, linear.shape, p.epilogue_input_dtype) if p.epilogue_input_dtype else None
    )
    linear = linear + wide(bias)[:, None] if p.bias else linear
    want = wide(getattr(jax.nn, p.activation)(linear)) if p.activation else linear
    if p.derivative:
        want = wide(epilogue.pulled_back(p.derivative, epilogue_input, jnp.asarray(linear)))
    wanted = [want + wide(epilogue_input) if p.residual else want, *[linear] * p.saves_linear]
    if p.gated:
        gate, up = np.split(linear, 2, axis=-1)
        wanted = [want[..., : p.out_n] * up, *[gate, up] * p.saves_linear]
    wanted += [wide(args[1]).sum(axis=1)] if p.column_sums else []
    with emulating(emulation := Emulation(plan.card, seed)):
        got = jax.block_until_ready(MATMUL.run(plan, *args, bias, epilogue_input))
    # float32 is rounded to tf32, and weights with a scale for each group to a's type.
    rounding = 2**-10 if p.dtype == "float32" and not p.gated else 2e-5
    rounding = float(jnp.finfo(p.dtype).eps) if len(plan.operands) > 2 else rounding
    for result, want in zip(jax.tree.leaves(got), wanted, strict=True):
        tolerance = rounding + float(jnp.finfo(result.dtype).eps)
        assert_close(result, want, tolerance, least_scale=np.abs(linear).max())
    return emulation


@pytest.mark.compiles
@pytest.mark.parametrize("seed", tiered(SEEDS, QUICK_SEEDS, SLOW_SEEDS))
def test_random_problems_and_configs(seed):
    check(draw(seed), seed)


def draw_gated(seed):
    """Any 16 seeds in a row give every kind of operand tiles of one strip and of two."""
    rng, tile_n = random.Random(seed), 128 << seed // len(FAMILIES) % 2
    problem = draw_problem(rng, FAMILIES[seed % len(FAMILIES)])
    multiple = 64 if isinstance(problem.format, formats.Packed) else 16
    problem = dataclasses.replace(
        problem,
        n=2 * round_up(problem.n, multiple),
        out_dtype=rng.choice(["bfloat16", "float32"]),  # The products could overflow float16.
        gated=True,
        activation=rng.choice(["gelu", "silu", "relu", None]),
        saves_linear=rng.random() < 0.4,
        **dict.fromkeys(("residual", "derivative", "column_sums")),
    )
    return draw_plan(rng, problem, tile_n=tile_n, split_k=1)


@pytest.mark.compiles
@pytest.mark.parametrize("seed", tiered(48, (0,), (2, 4, 6, 9, 13)))
def test_random_gated_problems_and_configs(seed):
    plan = draw_gated(seed)
    # Half of a narrower tile of plain int8 weights is less than a swizzle line.
    assert plan.gates == (plan.problem.weights != "int8" or plan.tile_n == 256)
    check(plan, seed)


@pytest.mark.parametrize("weights", ["dense", "int8", "packed", "int4/128/bfloat16/zeros"])
@pytest.mark.parametrize("m", [16, 256, 4096])
def test_a_gated_layer_is_one_launch(m, weights):
    assert MATMUL.plan(BF16(m, 28672, 4096, weights=weights, gated=True), B200).gates


@pytest.mark.parametrize(("weights", "n"), [("dense", 200), ("packed", 192)])
def test_xla_gates_if_the_second_half_starts_where_tma_cannot(weights, n):
    assert not MATMUL.plan(BF16(64, n, 128, weights=weights, gated=True), B200).gates


@pytest.mark.compiles
@pytest.mark.slow
def test_int4_weights_with_a_scale_for_each_column():
    """No seed draws this format."""
    a, (weights, values) = normal(0, (40, 200)), Weights("int4").draw(1, (200, 136))
    with pb.emulate("b200"):
        assert_close(pk.matmul(a, weights, out_dtype="float32"), wide(a) @ values, 2e-5)


def paths_of(seed):
    plan = draw(seed)
    problem, format = plan.problem, plan.problem.format
    assert plan.kernel == "sm100"
    scales = bool(getattr(format, "group_size", None)), getattr(format, "zeros", False)
    paths = {
        "format": (type(format), format.dtype, *scales),
        "type": (problem.dtype, plan.converts),
        "roles": (plan.converts, plan.blocks, plan.strips, plan.accumulators),
        "split of k": (plan.split_k > 1, plan.blocks),
        "one stage": (plan.stages == 1, plan.converts),
        "ragged m": (problem.m % plan.subtile_m > 0, plan.blocks),
        "ragged n": problem.n % (plan.tile_n * plan.blocks) > 0,
        "ragged k": problem.k % plan.tile_k > 0,
        "batch": problem.batch,
        "column sums": problem.column_sums,
    }
    if problem.weights == "dense":
        paths["transposes"] = problem.dtype == "float32", problem.transpose_a, problem.transpose_b
    if plan.finishes:  # Otherwise XLA applies the epilogue.
        fused = ("bias", "activation", "residual", "derivative", "saves_linear", "out_dtype")
        paths |= {name: getattr(problem, name) for name in fused}
        paths["scales of both"] = format.scales_both and (seed & 8, seed & 16)
        if problem.epilogue_input_dtype:
            paths["ragged input"] = problem.m % plan.subtile_m > 0
    return paths


def test_every_push_checks_every_path():
    assert len({paths_of(seed)["roles"] for seed in QUICK_SEEDS + SLOW_SEEDS}) == 16
    assert_seeds_cover(paths_of, QUICK_SEEDS + SLOW_SEEDS, SEEDS)


@pytest.mark.compiles
@pytest.mark.slow
def test_gradients_run_on_tcgen05():
    a, b, bias = normal(0, (72, 136)) / 8, normal(1, (136, 200)), normal(2, (200,))

    def gradients(*args):
        def loss(a, b, bias):
            return (pk.matmul(a, b, bias=bias, activation="gelu", out_dtype="float32") ** 2).sum()

        return jax.grad(loss, (0, 1, 2))(*args)

    with pk.target("xla"):
        wanted = gradients(*(x.astype("float32") for x in (a, b, bias)))
    with pb.emulate("b200"), recording_problems() as problems:
        got = jax.block_until_ready(jax.jit(gradients)(a, b, bias))
    assert len(problems) >= 3 and {MATMUL.plan(x, B200).kernel for x in problems} == {"sm100"}
    for result, want in zip(got, wanted, strict=True):
        assert_close(result, wide(want), 2**-6)


def compiled(case, name):
    impl = impl_named(case, name)
    args = jax.eval_shape(impl.prepare, *case.inputs) if impl.prepare else case.inputs
    config = impl.tunable.complete(B200, impl.config)
    return compile_for(B200, functools.partial(impl.fn, config=config), *args)


@pytest.mark.compiles
@pytest.mark.slow
@pytest.mark.weekly
@pytest.mark.parametrize("name", CASES)
def test_the_suite_compiles_to_tcgen05_with_no_spill_and_no_copy(name):
    ours = [x.name for x in CASES[name].impls if x.name in ("pallas", "pallas_auto")]
    for program in (compiled(CASES[name], impl) for impl in ours):
        (kernel,) = program.kernels
        assert kernel.assembled_for == "sm_100" and kernel.count("UTCHMMA")
        assert not kernel.spill_bytes and not kernel.count("HMMA")
        assert kernel.geometry.smem_bytes <= B200.arch.dynamic_smem_bytes
        assert not any(op in program.hlo for op in (" copy(", " pad(", " transpose(", " dot("))
        assert launches.count(program.hlo).launches <= 1 + ("m=64," in name or "f32" in name)


@pytest.mark.compiles
@pytest.mark.parametrize("pair", [True, pytest.param(False, marks=WEEKLY)])
def test_our_loops_are_no_longer_than_jaxs_at_equal_tiles(pair):
    x = spec((4096, 4096))
    config = pk.MatmulConfig(
        stages=4, tile_m=256, tile_n=128, tile_k=64, multicast="a" if pair else "none"
    )
    peer = jax_peer.impl(BF16(4096, 4096, 4096)).fn
    (ours,), (theirs,) = (
        compile_for(B200, functools.partial(fn, config=fields), x, x).kernels
        for fn, fields in ((pk.matmul, config), (peer, jax_peer.PeerConfig(128, 256, 4, pair)))
    )
    print(pair, [one.instructions_per_mflop for one in (ours, theirs)])
    assert 0 < ours.instructions_per_mflop <= theirs.instructions_per_mflop
    assert ours.loader_instructions <= theirs.loader_instructions
    assert not ours.spill_bytes


@pytest.mark.compiles
@pytest.mark.slow
def test_stages_of_an_odd_size_leave_room_for_mosaics_alignment():
    plan = MATMUL.plan(BF16(4096, 6144, 4096, weights="int4/128/bfloat16/zeros"), B200)
    quantize = functools.partial(pk.quantize, dtype="int4", zeros=True)
    weights = jax.eval_shape(quantize, spec((4096, 6144)))
    program = compile_for(B200, pk.matmul, spec((4096, 4096)), weights, sass=False)
    assert plan.stage_bytes % 1024
    assert program.smem_bytes == plan.smem_bytes <= B200.arch.dynamic_smem_bytes


def test_large_matmuls_use_pairs_and_overlap_their_epilogues():
    for weights in ("dense", "packed"):
        plan = MATMUL.plan(BF16(8192, 8192, 8192, weights=weights), B200)
        assert (plan.kernel, plan.blocks, plan.accumulators) == ("sm100", 2, 2)


@pytest.mark.compiles
@pytest.mark.parametrize("m", [1, pytest.param(32, marks=WEEKLY)])
def test_a_thin_default_prefetches_and_leaves_room_for_the_next_kernel(m):
    gated = functools.partial(pk.gated_matmul, activation="silu")
    (kernel,) = compile_for(B200, gated, spec((m, 4096)), spec((4096, 28672))).kernels
    limits = B200.arch.block_limits(384, kernel.registers, kernel.geometry.smem_bytes + 1024)
    assert min(limits.values()) >= 2
    before_the_wait, _ = kernel.sass.split("ACQBULK")
    assert "UTMAPF" in before_the_wait and "UTMALDG" not in before_the_wait


def test_a_prologue_goes_to_the_mma_sync_kernel():
    assert MATMUL.plan(BF16(1, 512, 512, prologue=prologue.SWIGLU), B200).kernel == "sm80"


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"pingpong": True}, "the sm100 kernel, which runs this on b200, has no pingpong"),
        ({"warps_m": 2}, "has no warps_m"),
        ({"multicast": "b"}, "has no multicast='b'"),
        ({"tile_n": 64}, "tile_n=64 must be a multiple of 128"),
        ({"tile_m": 48, "multicast": "a"}, "tile_m=48 must be a multiple of 32"),
        ({"tile_m": 512}, "tile_m=512 must be a multiple of 16 up to 256"),
        ({"tile_m": 256, "tile_n": 256}, "576 columns of tensor memory"),
        ({"tile_m": 256, "stages": 12}, "bytes of shared memory"),
        ({"split_k": 9}, "split_k=9 leaves a part empty"),
    ],
)
def test_a_config_that_cannot_work_is_refused_by_name(fields, message):
    with pytest.raises(pk.ConfigError, match=message):
        MATMUL.plan(BF16(512, 512, 512, weights="packed"), B200, pk.MatmulConfig(**fields))
