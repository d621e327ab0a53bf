"""What a hazard's report says, and which hazards only warn."""

import dataclasses
import inspect
import pickle
import random
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.experimental.pallas import triton as pltriton
from planting import record

import pallas_bench as pb
from pallas_bench.emulator import known_patterns
from pallas_bench.emulator.context import Emulation
from pallas_bench.emulator.hazards import WAIVABLE, Waivers
from pallas_bench.emulator.source import Source
from pallas_kernels import hardware
from support import ROOT

X = np.arange(8 * 128, dtype="f4").reshape(8, 128)
ROW = jax.ShapeDtypeStruct((128,), "float32")
ROWS = [plgpu.BlockSpec((None, 128), lambda i: (i, 0))]
SWIZZLED = plgpu.TilingTransform((8, 64)), plgpu.SwizzleTransform(128)


def line_of(function, text):
    """The site of the one line of a function that has this text."""
    lines, first = inspect.getsourcelines(function)
    (index,) = (index for index, line in enumerate(lines) if text in line)
    return f"{__file__}:{first + index}"


def hazard_of(kernel, *args, card="h100", **options):
    with pytest.raises(pb.Hazard) as caught, pb.emulate(card, **options):
        kernel(*args)
    return caught.value


def last_row():
    """A pipeline with no output, so JAX emits no fence between a stage's reads and its refill."""

    def body(x, out):
        def step(_, row):
            out[...] = row[...]

        plgpu.emit_pipeline(step, grid=(8,), in_specs=ROWS, max_concurrent_steps=2)(x)

    return plgpu.kernel(body, out_type=ROW)


@pytest.mark.compiles
def test_the_fence_that_emit_pipeline_omits_warns_once_even_if_warnings_are_errors():
    kernel = jax.jit(last_row())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("error", RuntimeWarning)
        with pb.emulate("h100") as run:
            np.testing.assert_array_equal(kernel(X), X[-1])
            np.testing.assert_array_equal(kernel(2 * X), 2 * X[-1])
    (report,) = (str(one.message) for one in caught if one.category is RuntimeWarning)
    (hazard,) = run.hazards
    assert hazard.site == line_of(last_row, "plgpu.emit_pipeline(")
    assert hazard.other_sites == (line_of(last_row, "= row[...]"),)
    assert "stage 0 of `row` (input 0 of `emit_pipeline`, float32[2,128])" in report
    assert "JAX's own code" in report and "in JAX's `emit_pipeline`, pipeline.py:" in report
    assert len(report.splitlines()) == 4

    # Counters go by the user's lines alone, and are stored as plain text.
    sites = pickle.loads(pickle.dumps([*run.tally.by_site]))
    assert hazard.site in sites and {type(site) for site in sites} == {str}
    assert not any("pipeline.py" in site for site in sites)


def overwrite(row, out):
    row[...] = jnp.zeros(128)


def store_with_no_wait(row, out):
    plgpu.copy_smem_to_gmem(row, out)


@pytest.mark.compiles
@pytest.mark.parametrize("mistake", [overwrite, store_with_no_wait])
def test_a_known_pattern_hides_no_other_hazard_on_the_same_bytes(mistake):
    def at_step_0(x, out, other):
        def step(index, row):
            pl.when(index[0] == 0)(lambda: mistake(row, other))
            out[...] = row[...]

        plgpu.emit_pipeline(step, grid=(8,), in_specs=ROWS, max_concurrent_steps=2)(x)
        plgpu.wait_smem_to_gmem(0)

    hazard = hazard_of(plgpu.kernel(at_step_0, out_type=(ROW, ROW)), X)
    assert not hazard.known and hazard.site == line_of(at_step_0, "emit_pipeline(")
    assert hazard.other_sites == (f"{__file__}:{mistake.__code__.co_firstlineno + 1}",)


def doubled(free=None, semantics="Lane"):
    """A warp-specialised pipeline. If `free` is given, it is the user who frees each stage."""

    def body(x, out):
        def step(_, src, dst, *consumed):
            value = src[...]
            if free:
                free(*consumed)
            dst[...] = 2 * value

        plgpu.emit_pipeline_warp_specialized(
            step,
            grid=(8,),
            in_specs=ROWS,
            out_specs=ROWS,
            num_compute_wgs=1,
            memory_registers=40,
            wg_axis="wg",
            manual_consumed_barriers=bool(free),
        )(x, out)

    params = plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics[semantics])
    out_type = jax.ShapeDtypeStruct(X.shape, X.dtype)
    return plgpu.kernel(
        body, out_type=out_type, num_threads=2, thread_name="wg", compiler_params=params
    )


@pytest.mark.compiles
@pytest.mark.parametrize("semantics", ["Lane", pytest.param("Warpgroup", marks=pytest.mark.slow)])
def test_the_warp_specialised_pipeline_warns_when_jax_frees_the_stage(semantics):
    whose = r"`src` \(input 0 of `emit_pipeline_warp_specialized`.*JAX's own code"
    with pytest.warns(RuntimeWarning, match=whose), pb.emulate("h100"):
        np.testing.assert_array_equal(doubled(semantics=semantics)(X), 2 * X)


@pytest.mark.compiles
def test_a_stage_that_the_user_frees_needs_the_users_fence():
    hazard = hazard_of(doubled(plgpu.barrier_arrive), X)
    assert hazard.kind == "fence" and "`plgpu.commit_smem()` after the last read" in hazard.cure
    with pb.emulate("h100") as run:
        doubled(lambda barrier: (plgpu.commit_smem(), plgpu.barrier_arrive(barrier)))(X)
    assert not run.hazards


@pytest.mark.compiles
def test_a_deadlock_in_a_pipeline_names_its_barrier_and_jaxs_line():
    report = str(hazard_of(doubled(lambda barrier: None), X))
    assert "stage 0 of consumed barrier 0 of `emit_pipeline_warp_specialized`" in report
    assert "stage 0 of produced barrier 0 of `emit_pipeline_warp_specialized`" in report
    assert "in JAX's `emit_pipeline_warp_specialized`, pipeline.py:" in report


def refill(x, out, padding, tiles, unused, full):
    plgpu.copy_gmem_to_smem(x.at[0], tiles.at[1], full.at[1])
    plgpu.barrier_wait(full.at[1])
    left = tiles[1, :128]
    right = tiles[1, 128:]
    out[...] = left + right
    plgpu.copy_gmem_to_smem(x.at[1], tiles.at[1], full.at[0])
    plgpu.barrier_wait(full.at[0])


def with_scratch(body):
    scratch = [
        plgpu.SMEM((384,), "float32"),
        plgpu.SMEM((2, 256), "float32"),
        plgpu.Barrier(num_arrivals=2, num_barriers=3),
        plgpu.Barrier(num_barriers=2),
    ]
    return jax.jit(plgpu.kernel(body, out_type=ROW, scratch_types=scratch))


@pytest.mark.compiles
def test_the_users_own_refill_fails_until_each_line_is_waived():
    kernel, x = with_scratch(refill), X.reshape(4, 256)
    left, right, copy = (line_of(refill, text) for text in ("left =", "right =", "x.at[1]"))
    hazard = hazard_of(kernel, x)
    assert (hazard.kind, hazard.site) == ("fence", copy)
    assert "`tiles[1]` (float32[2,256]) in the shared memory of block 0" in str(hazard)

    for waived, other in [(left, right), (right, left)]:
        hazard = hazard_of(kernel, x, warn=[f"fence at {waived}", f"race at {other}"])
        assert hazard.other_sites == (other,) and "do not cover it: 'fence at " in str(hazard)
    for waivers in [[left, right], f"fence at {copy.rpartition('/')[2]}"]:
        with pytest.warns(RuntimeWarning, match="fence in refill"), pb.emulate(warn=waivers):
            np.testing.assert_array_equal(kernel(x), X[0] + X[1])


@pytest.mark.compiles
def test_a_deadlock_names_the_users_barrier():
    def stuck(x, out, padding, tiles, unused, full):
        plgpu.barrier_wait(full.at[1])
        plgpu.barrier_arrive(unused.at[0])

    report = str(hazard_of(with_scratch(stuck), X))
    assert "for `full[1]` in the shared memory of block 0" in report
    assert ": plgpu.barrier_wait(full.at[1])\n  Usual cure: " in report


def pipelined_matmul(delay_release):
    def body(a, b, out):
        def accumulate(acc):
            def step(_, a_tile, b_tile):
                plgpu.wgmma(acc, a_tile, b_tile)
                plgpu.wgmma_wait(1)

            specs = [
                plgpu.BlockSpec((64, 64), index, transforms=SWIZZLED, delay_release=delay_release)
                for index in (lambda k: (0, k), lambda k: (k, 0))
            ]
            plgpu.emit_pipeline(step, grid=(4,), in_specs=specs, max_concurrent_steps=2)(a, b)
            return acc[...]

        out[...] = pl.run_scoped(accumulate, plgpu.ACC((64, 64), "float32"))

    return plgpu.kernel(body, out_type=jax.ShapeDtypeStruct((64, 64), "float32"))


@pytest.mark.compiles
def test_a_race_inside_emit_pipeline_gives_the_cure_that_works():
    operands = jnp.ones((64, 256), "bfloat16"), jnp.ones((256, 64), "bfloat16")
    hazard = hazard_of(pipelined_matmul(0), *operands)
    assert (hazard.kind, hazard.site) == ("race", line_of(pipelined_matmul, "emit_pipeline("))
    assert hazard.other_sites == (line_of(pipelined_matmul, "plgpu.wgmma(acc"),)
    assert "stage 0 of input 0 of `emit_pipeline` (bfloat16[2," in str(hazard)
    assert "`delay_release=1`" in hazard.cure
    with pb.emulate("h100") as run:
        np.testing.assert_array_equal(pipelined_matmul(1)(*operands), 256)
    assert not run.hazards


@pytest.mark.compiles
@pytest.mark.parametrize("seed", [0, 1])  # Tensor memory is allocated from either end.
def test_a_race_in_tensor_memory_names_the_buffer(seed):
    def body(x, out, first, second):
        plgpu.async_store_tmem(second, plgpu.load(x, layout=plgpu.Layout.TCGEN05, optimized=False))
        out[...] = plgpu.async_load_tmem(second)

    x = jnp.ones((128, 32))
    scratch = [plgpu.TMEM(x.shape, x.dtype)] * 2
    kernel = plgpu.kernel(body, out_type=jax.typeof(x), scratch_types=scratch)
    hazard = hazard_of(kernel, x, card="b200", seed=seed)
    assert "`second` (float32[128,32]) in the tensor memory" in str(hazard)
    assert "commit_tmem" in hazard.cure


@pytest.mark.compiles
@pytest.mark.slow
def test_the_tcgen05_fence_is_excused_only_in_tritons_code():
    def dot(a, b, out):
        out[...] = jnp.dot(a[...], b[...])

    x, card = jnp.ones((128, 128)), hardware.CARDS["b200"]
    call = pl.pallas_call(dot, jax.typeof(x), compiler_params=pltriton.CompilerParams())
    kernel, inputs, _ = record(card, call, x, x)
    run = Emulation(card)
    np.testing.assert_array_equal(run.launch(kernel, inputs)[0], 128)
    (hazard,) = run.hazards
    assert "Triton's own code" in str(hazard)
    with pytest.raises(pb.Hazard, match=r"no `tcgen05\.fence` lies between"):
        Emulation(card).launch(dataclasses.replace(kernel, source=Source(ptx=kernel.ptx)), inputs)


@pytest.mark.compiles
def test_a_pipeline_is_no_excuse_for_the_users_earlier_buffer_in_its_memory():
    def body(x, out):
        def own(staged):
            staged[...] = x[0]
            plgpu.commit_smem()
            out[0] = 2 * staged[...]

        def step(_, row):
            out[1] = row[...]

        pl.run_scoped(own, plgpu.SMEM(ROW.shape, ROW.dtype))
        plgpu.emit_pipeline(step, grid=(1,), in_specs=ROWS)(x)

    hazard = hazard_of(plgpu.kernel(body, out_type=X[:2]), X)
    assert hazard.kind == "fence" and line_of(body, "2 * staged") in hazard.other_sites


@pytest.mark.compiles
def test_two_blocks_that_store_to_one_place_are_not_told_to_wait():
    def body(x, out):
        def step(_, row, result):
            result[...] = row[...] + jax.lax.axis_index("block")

        plgpu.emit_pipeline(step, grid=(8,), in_specs=ROWS, out_specs=ROWS)(x, out)

    hazard = hazard_of(plgpu.kernel(body, out_type=X, grid=(2,), grid_names=("block",)), X)
    assert "its own part of the output" in hazard.cure


def test_every_known_pattern_is_documented():
    page = (ROOT / "docs/hazards.md").read_text(encoding="utf-8")
    for pattern in known_patterns.PATTERNS:
        assert f"{pattern.owner} {pattern.description}" in page


def is_waived(waiver, check, site):
    try:
        Waivers([waiver]).report(check, pb.Hazard("race", "", site))
    except pb.Hazard:
        return False
    return True


def test_a_waiver_covers_only_its_own_check_file_and_line():
    draw = random.Random(0)
    names = ["k.py", "my_k.py", "ops/k.py", "tops/k.py", "my ops/k.py"]
    choices = [(c, f, n) for c in WAIVABLE[:2] for f in names for n in (2, 27, 127)]
    for _ in range(2000):
        (check, file, line), (named_check, named_file, named_line) = draw.choices(choices, k=2)
        site, named = f"/src/{file}:{line}", f"{named_file}:{named_line}"
        same_site = line == named_line and named_file in (file, file.rpartition("/")[2])
        assert is_waived(f"{named_check} at {named}", check, site) == (
            same_site and check == named_check
        )
        assert is_waived(named, check, site) == same_site
        assert is_waived(site, check, site) and is_waived(f"./{file}:{line}", check, site)


@pytest.mark.parametrize(
    ("waiver", "message"),
    [
        ("races", "not 'races'. Did you mean 'race'?"),
        ("uninitialized at k.py:3", "Did you mean 'uninitialised'?"),
        ("deadlock at k.py:3", "not 'deadlock'"),
        ("race at k.py", "'k.py' is not a file and a line"),
        ("k.py", "'k.py' is not a file and a line"),
        ("race at k.py:0", "'k.py:0' is not a file and a line"),
        ("race k.py:3", "'race k.py:3' lacks the word 'at'"),
        ("", "not ''"),
        (3, "not 3"),
    ],
)
def test_a_misspelt_waiver_is_refused(waiver, message):
    with pytest.raises(ValueError, match="warn takes any of race, fence") as caught:
        Waivers([waiver])
    assert message in str(caught.value)
