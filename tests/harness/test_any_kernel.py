"""Users' own kernels, on either back end, through `bench` and as `Impl`s."""

import dataclasses
import enum
import functools
import importlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

import pallas_bench as pb
import pallas_kernels as pk
from pallas_bench.codegen import compiler
from pallas_bench.execute import environment
from pallas_bench.execute.worker import Stop, Worker, WorkerFailure
from pallas_bench.measure import inputs
from pallas_bench.options import Options
from pallas_bench.worker import serve
from pallas_kernels._jax.mosaic import store_with_conflicts
from pallas_kernels.hardware import H100
from pallas_kernels.tuning import identity_of
from support import normal, spec

pytestmark = pytest.mark.filterwarnings("ignore:The Pallas Triton backend")
X, Y = normal(0, (2048,), "float32"), normal(1, (2048,), "float32")
bench = functools.partial(pb.bench, benchmark_repetitions=2)


def add(x, y, index=lambda i: (i,), **params):
    def body(x_ref, y_ref, out_ref):
        out_ref[...] = x_ref[...] + y_ref[...]

    blocks = {
        "in_specs": [pl.BlockSpec((256,), index)] * 2,
        "out_specs": pl.BlockSpec((256,), index),
    }
    return pl.pallas_call(body, x, grid=(x.size // 256,), **blocks, **params)(x, y)


def triton_matmul(a, b):
    def body(a_ref, b_ref, out_ref):
        def step(index, total):
            part = pl.ds(32 * index, 32)
            return total + jnp.dot(a_ref[:, part], b_ref[part, :], preferred_element_type="float32")

        out_ref[...] = jax.lax.fori_loop(0, 8, step, jnp.zeros((64, 64))).astype(a.dtype)

    return pl.pallas_call(body, spec((64, 64), a.dtype))(a, b)


def shipped(name):
    return importlib.import_module(f"jax.experimental.pallas.ops.gpu.{name}_mgpu")


@pytest.mark.compiles
def test_the_quickstarts_kernel_is_compiled_emulated_and_not_timed():
    ours, xla = rows = bench(add, X, Y, baseline=jnp.add)
    assert (ours.status, ours.checked_on, ours.time_ms) == ("ok", "emulator", None)
    assert (ours.code["arch"], ours.code["launches"], ours.code["xla_launches"]) == ("sm_90", 1, 0)
    assert ours.counters["global_bytes"] == ours.least_bytes == 3 * X.nbytes
    assert xla.time_ms > 0 and (rows.status, rows.folder) == (0, None)
    assert repr(rows).startswith("1 of 1 Pallas kernel is right: compiled for H100")
    assert "1 of 1 Pallas kernel" in rows._repr_html_()


def test_without_a_compiler_the_interpreter_checks_it(monkeypatch):
    monkeypatch.setattr(compiler, "available", lambda: False)
    ours, _ = bench(add, X, Y, baseline=jnp.add)
    assert (ours.status, ours.checked_on) == ("ok", "interpreter")


@pytest.mark.compiles
def test_a_pipelined_triton_matmul_runs_as_its_ptx():
    ours, _ = bench(triton_matmul, normal(0, (64, 256)), normal(1, (256, 64)), baseline=jnp.matmul)
    assert (ours.status, ours.checked_on, ours.warnings) == ("ok", "emulator", [])


@pytest.mark.compiles
@pytest.mark.parametrize(
    ("fn", "status", "words"),
    [
        (functools.partial(add, index=lambda i: (i + 1,)), "error", "out of bounds in body"),
        (lambda x, y: add(x, x), "wrong", "the worst is output at"),
        (
            functools.partial(add, compiler_params=plgpu.CompilerParams()),
            "unsupported",
            "only with Triton; for Mosaic GPU, use `plgpu.kernel`",
        ),
    ],
)
def test_a_kernel_that_cannot_be_right_gets_a_sentence(fn, status, words):
    ours, _ = rows = bench(fn, X, Y, baseline=jnp.add)
    assert ours.status == status and words in ours.message
    assert rows.status == 2


@pytest.mark.compiles
def test_jaxs_hopper_matmul_needs_no_adapter_and_its_blackwell_one_is_named():
    hopper, blackwell = shipped("hopper_matmul"), shipped("blackwell_matmul")
    a = normal(0, (128, 128), "float16")
    config = hopper.TuningConfig(64, 64, 64, 2)
    ours, _ = bench(lambda a, b: hopper.matmul(a, b, None, config), a, a, baseline=jnp.matmul)
    assert (ours.status, ours.checked_on) == ("ok", "emulator")
    fn = functools.partial(
        blackwell.matmul_kernel, config=blackwell.TuningConfig(128, 128, 64, 2, False)
    )
    ours, _ = bench(fn, a, a, baseline=jnp.matmul)
    assert ours.status == "unsupported" and "needs a Blackwell data-centre GPU" in ours.message


@pytest.mark.compiles
def test_inspect_finds_the_line_that_is_uncoalesced():
    def copy(x):  # Four lanes share a row, and so fill half a sector.
        def body(x_ref, out_ref):
            columns = plgpu.load(x_ref, layout=plgpu.Layout.WGMMA, optimized=False)
            store_with_conflicts(out_ref, columns)

        return plgpu.kernel(body, out_type=x)(x)

    x = normal(0, (64, 64), "bfloat16")
    ours, _ = bench(copy, x, baseline=jnp.copy, mode="inspect")
    code = ours.code
    assert (code["blocks"], code["threads"], code["occupancy_limit"]) == (1, 128, "grid size")
    assert ours.counters["excess_sectors"] == sum(x["excess_sectors"] for x in ours.costliest) > 0
    assert any(x["source"].startswith("columns = ") and x["excess_sectors"] for x in ours.costliest)


@pytest.mark.compiles
def test_a_large_kernel_is_checked_on_a_sample_and_counted_there_if_it_is_refused(monkeypatch):
    monkeypatch.setattr("pallas_bench.predict.pallas.simulate", lambda *_: "a new instruction")
    monkeypatch.setattr("pallas_bench.case.SMALL_BYTES", 0)
    monkeypatch.setattr("pallas_bench.emulator.grid.Grid.work", 10**7)
    ours, _ = bench(add, X, Y, baseline=jnp.add)
    assert ours.status == "ok" and ours.coverage["clusters_run"] == 3
    assert (ours.counted_on, ours.counters["global_bytes"]) == ("a sample of 2048", 3 * X.nbytes)


def test_a_plain_function_is_timed_on_the_callers_arrays():
    ours, _ = rows = bench(lambda x, n: x * n, np.arange(8), 2, baseline=lambda x, n: x + x)
    assert (ours.impl, ours.rel_error) == ("jax", 0) and ours.speedup > 0
    assert "Speedup over XLA" in repr(rows)
    (alone,) = rows = bench(jnp.exp, X)
    assert alone.time_ms > 0 and alone.rel_error is None and "0 of 1 row" in repr(rows)
    with pytest.raises(TypeError, match="no keyword 'warmup'"):
        pb.bench(jnp.exp, X, warmup=25)


def test_a_case_takes_arrays_beside_shapes():
    case = pb.Case("c", [X, {"w": spec((4,), "float32")}], [pb.Impl("xla", lambda x, w: x)])
    first, second = (inputs.make(case, seed) for seed in range(2))
    assert case.shape == "2048+4" and (first[0] == X).all() and (second[0] == X).all()
    assert (first[1]["w"] != second[1]["w"]).all()
    with pytest.raises(ValueError, match="must be a list of arrays"):
        pb.Case("c", ["x"], case.impls)


@dataclasses.dataclass(frozen=True)
class Walk:
    order: enum.Enum
    tile: tuple[int, int] | None = None


def test_each_listed_config_is_found_again_by_its_fields():
    theirs, order = shipped("hopper_matmul"), enum.Enum("Order", "ROWS COLUMNS SNAKE")
    base = theirs.TuningConfig(64, 64, 64, 2)
    lists = [
        [
            pk.AttentionConfig(tile_q=64, stages=2),
            pk.AttentionConfig(tile_q=64),
            pk.AttentionConfig(),
        ],
        [dataclasses.replace(base, cluster_dimension=theirs.MatmulDimension.M), base],
        [Walk(order.ROWS), Walk(order.COLUMNS, (8, 8))],
    ]
    for listed in lists:
        impl = pb.Impl("pallas", jnp.exp, configs=listed)
        tunable = pb.Case("c", [X], [impl], reference=jnp.exp).impls[0].tunable
        assert [tunable.complete(H100, identity_of(config)) for config in listed] == listed
    assert tunable.complete(H100, {"order": "SNAKE"}) == Walk(order.SNAKE)


def test_no_error_is_blank():
    try:
        raise AssertionError
    except AssertionError as error:
        assert serve.one_line(error).endswith(": raise AssertionError")


def test_a_crash_of_the_compiler_is_called_one(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import os; os.write(2, b'LLVM ERROR: Cannot select: intrinsic x\\n'); os.abort()"
    )
    launch = environment.Launch({"PYTHONPATH": str(tmp_path)}, Options().jax_flags)
    with pytest.raises(WorkerFailure, match="compiler crashed on it: LLVM ERROR: Cannot select"):
        Worker(launch, tmp_path / "log", Stop()).device()
