"""The gate for machines with no GPU, on kernels that the simulator refuses."""

import dataclasses

import jax
import jax.numpy as jnp
import pytest

import pallas_kernels as pk
from pallas_bench.codegen import compiler, launches
from pallas_bench.errors import UsageError
from pallas_bench.report import gates
from pallas_bench.results import store, verdicts
from pallas_bench.results.rows import Row
from pallas_kernels.hardware import H100
from support import ROOT, bench, spec

CODE = {"launches": 2, "xla_launches": 1, "xla_bytes": 1000, "spill_bytes": 0, "serialized": False}
COUNTERS = {"instructions": 1000, "global_bytes": 4096, "bank_conflicts": 0, "barriers": 40}


def run(xla_ms=1.0, device="CPU", ptxas="13.0", counted_on="a sample of 8", **counts):
    code, counters = ({k: counts.get(k, v) for k, v in part.items()} for part in (CODE, COUNTERS))
    counted = {"counters": counters, "counted_by": "emulator", "counted_on": counted_on}
    timing = {"time_ms": xla_ms, "samples_ms": [xla_ms, 1.001 * xla_ms] * 5}
    rows = [
        Row(
            suite="s",
            case="c",
            impl="pallas",
            kind="pallas",
            interpreted=True,
            code=code,
            **counted,
        ),
        Row(suite="s", case="c", impl="xla", kind="xla", **timing),
    ]
    context = {"platform": "cpu", "device": device, "versions": {"ptxas": ptxas}}
    return store.Run(context, rows)


def gate(old, new):
    comparison = verdicts.compare(old, new, None, lambda _: True)
    finding = gates.comparison_finding(comparison, old, new)
    return finding.status, gates.markdown(finding)


@pytest.mark.parametrize(("name", "value"), (CODE | COUNTERS).items())
def test_any_count_that_grows_past_the_threshold_fails(name, value):
    status, text = gate(run(), more := run(**{name: int(1.1 * value) + 1}))
    assert status == 3 and f"| more | {name} |" in text and "These are not times" in text
    assert gate(more, run())[0] == gate(run(), run(**{name: int(1.04 * value)}))[0] == 0


@pytest.mark.parametrize("new", [run(xla_ms=3), run(device="another CPU")])
def test_the_cpu_and_its_noise_do_not_matter(new):
    status, text = gate(run(), new)
    assert status == 0 and text.startswith("**Passed, judged 1 of 1 rows (1 by counts)")


def test_a_change_of_compiler_is_named():
    assert "ptxas 13.0" in gate(run(), run(ptxas="13.1", instructions=2000))[1].splitlines()[0]


def test_counts_for_another_card_are_refused():
    other = run()
    other.context["target"] = "a100"
    with pytest.raises(UsageError, match="different cards"):
        gate(run(), other)


def test_a_kernel_whose_counters_cannot_be_compared_never_passes():
    status, text = gate(run(), run(counted_on="8", instructions=50_000))
    assert status == 0 and text.startswith("**Incomplete") and "now by the emulator on 8" in text
    released = store.load(ROOT / "tests/formats/results_1.json")
    status, text = gate(released, released)
    assert status == 0 and text.startswith("**Incomplete")


def test_the_counters_of_a_stand_in_are_never_judged():
    def with_stand_in(instructions):
        made = run()
        small = {"case": "c@2", "stands_in_for": "c", "counters": {"instructions": instructions}}
        made.rows.append(dataclasses.replace(made.rows[0], code=None, **small))
        return made

    assert gate(with_stand_in(10), with_stand_in(1000))[0] == 0


def test_rows_with_no_count_in_common_are_not_the_same():
    old = run()
    old.rows[0] = dataclasses.replace(old.rows[0], code={"registers": 32}, counters=None)
    assert gate(old, run())[0] == 3


def test_a_kernel_that_no_longer_compiles_is_missing():
    new = run()
    new.rows[0] = dataclasses.replace(new.rows[0], status="unsupported", code=None)
    assert gate(run(), new)[0] == 3


@pytest.mark.compiles
def test_launches_are_counted_each_time_round_a_loop():
    def program(x, cache):
        def step(index, carry):
            y = pk.softmax(jnp.sin(carry[0]))
            # Given y itself, JAX 0.11's XLA would run the kernel again, straight into the cache.
            return y, jax.lax.dynamic_update_slice_in_dim(carry[1], 2 * y[None], index, 0)

        return jax.lax.fori_loop(0, 7, step, (x, cache))

    x, cache = spec((256, 256), "float32"), spec((1000, 256, 256), "float32")
    counts = launches.count(compiler.compile_for(H100, program, x, cache, donate=2).hlo)
    assert counts.launches - counts.xla_launches == 7 and counts.xla_launches >= 14
    # The sine and the update each read and write one x. Most of the cache is never touched.
    assert 7 * 4 <= counts.xla_bytes / (4 * x.size) < 7 * 7


@pytest.mark.compiles
def test_a_kernel_that_xla_wraps_in_a_slicing_fusion_is_still_a_pallas_launch():
    program = compiler.compile_for(H100, lambda x: pk.softmax(x[256:]), spec((512, 256), "float32"))
    counts = launches.count(program.hlo)
    assert counts.launches - counts.xla_launches == 1


@pytest.mark.compiles
@pytest.mark.parametrize(
    ("fn", "shapes", "moved"),
    [
        (lambda x, y: 2 * x + y, [(512, 64), (512, 64)], 3 * 512 * 64),
        (lambda x: -x[:8], [(512, 64)], 2 * 8 * 64),
        (jnp.matmul, [(2048, 512), (512, 1024)], 2048 * 512 + 512 * 1024 + 2048 * 1024),
    ],
)
def test_the_bytes_of_one_xla_launch(fn, shapes, moved):
    hlo = compiler.compile_for(H100, fn, *map(spec, shapes)).hlo
    assert launches.count(hlo) == (1, 1, 2 * moved)


@pytest.mark.compiles
@pytest.mark.slow
@pytest.mark.parametrize("mode", ["bench", "inspect"])
@pytest.mark.weekly
def test_the_example_passes_unchanged_and_fails_50_times_heavier(tmp_path, mode):
    file, text = tmp_path / "mine.py", (ROOT / "examples/custom_kernel.py").read_text()
    file.write_text(text)
    flags = [f"--cases={file}", f"--mode={mode}"]
    first = bench(tmp_path, *flags)
    assert first.row("axpy_4194304", "xla")["code"]["xla_bytes"] == 12 * 2**22
    flags.append(f"--baseline={first.folder}")
    same = bench(tmp_path, *flags, "--seed=1")
    assert same.status == 0 and "Passed, judged 1 of 1" in same.stdout
    loop = "        @pl.loop(0, 50)\n        def _(_):\n            out_gmem[part] ="
    file.write_text(text.replace("        out_gmem[part] =", loop))
    heavier = bench(tmp_path, *flags)
    assert heavier.status == 3
    assert (heavier.folder / "summary.md").read_text().startswith("**FAILED")
