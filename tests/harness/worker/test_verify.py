"""`--mode=verify`, and which of the emulator and the interpreter checks a row."""

import dataclasses
import pathlib
import re

import pytest

from pallas_bench.codegen import compiler, requirements
from pallas_bench.emulator.isa.common import floats
from pallas_bench.execute import planning, selection
from pallas_bench.measure import device
from pallas_bench.options import Options
from pallas_bench.suites import Origin
from pallas_bench.worker import serve
from pallas_kernels import hardware
from support import PLANTED, bench

FILE = str(PLANTED / "verify_cases.py")


def planned(here, **flags):
    options = Options(cases=(FILE,), **flags)
    (variants,) = selection.by_case(selection.select(selection.origins(options), options))
    return planning.Planner(here, options, pathlib.Path()).plan(variants), variants[0].case


def quick_check(name):
    plan, case = planned(device.probe(), benchmark_filter=name)
    (task,) = (task for task in plan.on_host if task.action == "measure")
    (row,) = serve.perform(task, case)
    return row


@pytest.mark.compiles
@pytest.mark.slow
def test_it_finds_what_the_quick_check_cannot(tmp_path):
    assert [quick_check(name).status for name in ("second config", "last block")] == ["ok", "ok"]
    run = bench(tmp_path, f"--cases={FILE}", "--mode=verify")
    assert run.status == 2
    assert {(row["case"], row["impl"]): row["status"] for row in run.rows} == {
        ("second config", "pallas"): "ok",
        ("second config", "pallas[factor=3]"): "wrong",
        ("sound", "pallas"): "ok",
        ("sound@256", "pallas"): "ok",
        ("last block", "pallas"): "wrong",
        ("last block@256", "pallas"): "ok",
    }
    assert "128 of " in run.row("last block", "pallas")["message"]
    sample, whole = (run.row(name, "pallas")["coverage"] for name in ("sound", "sound@256"))
    assert 3 <= sample["clusters_run"] < sample["clusters"] == 2**15
    assert sample["values_judged"] == 128 * sample["clusters_run"]
    assert (whole["runs"], whole["values_judged"]) == (6, 256)
    assert not any(row["time_ms"] for row in run.rows)
    assert "Not run on a GPU" in run.stdout


@pytest.mark.compiles
def test_a_kernel_that_the_emulator_refuses_goes_to_the_interpreter(monkeypatch):
    monkeypatch.delitem(floats.RULES, "mul")
    monkeypatch.delitem(floats.RULES, "add")
    row = quick_check("second config")
    assert (row.status, row.checked_on, row.interpreted) == ("ok", "interpreter", True)
    assert re.search(r"does not know the instruction `(add|mul)\.f32", row.warnings[0])


def test_a_machine_that_cannot_compile_uses_the_interpreter(monkeypatch):
    monkeypatch.setattr(compiler, "available", lambda: False)
    row = quick_check("second config")
    assert (row.status, row.checked_on, row.warnings) == ("ok", "interpreter", [])


def test_a_card_runs_the_full_size_and_the_emulator_its_stand_in(monkeypatch):
    card = dataclasses.replace(device.probe(), card=hardware.H100)
    plan, case = planned(card, mode="verify", benchmark_filter="sound")
    (on_card,), (emulated,) = plan.on_device, plan.on_host
    assert (on_card.on_stand_in, emulated.on_stand_in) == (False, True)
    # This CPU stands in for the card, with XLA's function as the kernel.
    monkeypatch.setattr(requirements, "holds_kernel", lambda jaxpr: True)
    xla, ours = case.impls
    faked = dataclasses.replace(ours, fn=lambda x, config: xla.fn(x))
    (row,) = serve.perform(on_card, dataclasses.replace(case, impls=[xla, faked]))
    assert (row.status, row.checked_on, row.interpreted) == ("ok", "card", False)
    assert row.coverage == {"runs": 6, "values": 2**22, "values_judged": 2**22}


def test_every_matmul_row_is_planned_at_full_size():
    options = Options(mode="verify")
    selected = selection.select([Origin("matmul")], options)
    plan = planning.Planner(device.probe(), options, pathlib.Path()).plan(selected)
    full = {(task.case, task.rows[0].impl) for task in plan.on_host if not task.on_stand_in}
    assert full == {(v.case.name, v.name) for v in selected if v.impl.kind == "pallas"}
