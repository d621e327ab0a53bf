"""GPT-2's training step over several devices, and the xla target's place in the harness."""

import pathlib
import subprocess
import sys
import types

import jax
import pytest

import pallas_bench as pb
import pallas_kernels as pk
from pallas_bench.execute import devices, planning, selection
from pallas_bench.execute.worker import Worker
from pallas_bench.measure import device
from pallas_bench.options import Options
from pallas_bench.results import Row
from pallas_bench.suites import Origin
from pallas_bench.worker import serve
from pallas_kernels import hardware
from support import ROOT, bench, environment, spec

TWO_CARDS = device.Device(
    platform="gpu",
    kind="fake H100",
    memory_bytes=2**36,
    cache_bytes=2**16,
    card=hardware.H100,
    capability=9.0,
    indices=(0, 2),
)


@pytest.fixture
def two_cards(monkeypatch):
    """Each worker answers for itself, with no process, and gives the cards that it would see."""

    def run(worker, task):
        seen = worker._launch.variables["CUDA_VISIBLE_DEVICES"]
        time_ms = 5.0 if task.data_parallel else 4.0
        return [Row(suite="s", case=task.case, impl="xla", status="ok", time_ms=time_ms, note=seen)]

    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(device, "nvidia_present", lambda: True)
    monkeypatch.setattr(Worker, "device", lambda worker: TWO_CARDS)
    monkeypatch.setattr(Worker, "run", run)


def test_a_data_parallel_task_runs_last_on_every_card(two_cards, tmp_path):
    pool, _ = devices.open_pool(Options(), tmp_path / "log", None)
    names = ("all", "one"), ("one", "")
    tasks = [types.SimpleNamespace(case=case, data_parallel=other) for case, other in names]
    (_, [one]), (_, [every]) = pool.map(tasks)
    pool.close()
    assert (one.case, one.note, one.extra) == ("one", "0", {})
    assert (every.case, every.note, every.extra) == ("all", "0,2", {"scaling": 0.8})


@pytest.mark.parametrize(("card", "found"), [("auto", hardware.H100), ("a100", None)])
def test_inspecting_opens_the_device_only_to_learn_its_card(two_cards, tmp_path, card, found):
    pool, opened = devices.open_pool(Options(mode="inspect", card=card), tmp_path / "log", None)
    pool.close()
    assert opened.card == found


def test_a_pallas_row_never_runs_under_the_xla_target(h100):
    impl = pb.Impl("pallas", pk.softmax)
    case = pb.Case("c", [spec((8, 8), "float32")], [impl], reference=jax.nn.softmax)
    variants = selection.variants_of(Origin("test"), case)
    (task,) = planning.Planner(h100, Options(), pathlib.Path()).plan(variants).on_device
    with pk.target("xla"):
        (row,) = serve.perform(task, case)
    assert (row.status, row.time_ms) == ("error", None)
    assert "holds no Pallas kernel" in row.message


@pytest.mark.slow
@pytest.mark.weekly
@pytest.mark.compiles
def test_gpt2_trains_on_two_host_devices(tmp_path):
    flags = "--suite=gpt2", "--weights=random", "--benchmark_filter=train|data_parallel"
    done = bench(tmp_path, *flags, "--impls=xla", JAX_NUM_CPU_DEVICES="2")
    assert done.status == 0, done.stdout + done.stderr
    one, two = (row for row in done.rows if row["status"] == "ok")
    assert two["extra"]["devices"] == 2
    assert two["extra"]["scaling"] == pytest.approx(
        two["extra"]["tokens_per_s"] / (2 * one["extra"]["tokens_per_s"])
    )


ON_TWO_DEVICES = """
import re, jax, pallas_bench as pb
from pallas_bench.case import impl_named
from pallas_bench.codegen import compiler
from pallas_bench.measure import accuracy, inputs
from pallas_bench.suites import Origin, load
from pallas_kernels.hardware import H100
from support import options_with

case = load(Origin("gpt2"), options_with(weights=(("gpt2", "random"),)))["data_parallel_gpt2"]
"""
EMULATED = """
case = case.stand_in
impl, given = impl_named(case, "pallas"), inputs.make(case, 0)
with pb.emulate("h100"):
    result = jax.block_until_ready(impl.finish(jax.jit(impl.fn)(*impl.prepare(*given))))
assert not accuracy.judge(case, result, accuracy.expected_output(case, result, given)).problem
"""
COMPILED = """
impl, mesh = impl_named(case, "pallas"), jax.sharding.Mesh(jax.devices(), ("data",))
state, tokens = jax.eval_shape(impl.prepare, *case.inputs)
tokens = tokens.update(sharding=jax.NamedSharding(mesh, jax.P("data")))
program = compiler.compile_for(H100, impl.fn, state, tokens, donate=1, sass=False)
assert program.kernels and not any(kernel.spill_bytes for kernel in program.kernels)
assert "num_partitions=2" in program.hlo and "all-reduce" in program.hlo
assert not re.search("all-gather|all-to-all|collective-permute", program.hlo)
"""


@pytest.mark.slow
@pytest.mark.weekly
@pytest.mark.compiles
@pytest.mark.parametrize("script", [EMULATED, COMPILED], ids=["emulated", "for_two_h100s"])
def test_gpt2s_kernels_on_two_devices(script):
    variables = environment(JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="2")
    folder = ROOT / "tests"
    command = [sys.executable, "-c", ON_TWO_DEVICES + script]
    subprocess.run(command, check=True, env=variables, cwd=folder)
