"""`--card`, and the cards that a machine may have."""

import dataclasses
import pathlib
import types

import pytest

import pallas_kernels as pk
from pallas_bench import main
from pallas_bench.codegen import compiler
from pallas_bench.errors import UsageError
from pallas_bench.execute import planning, selection, session
from pallas_bench.measure import device
from pallas_bench.options import Options
from pallas_bench.suites import Origin
from pallas_bench.worker import serve
from pallas_kernels.hardware import CARDS, H100, card_of
from support import bench, spec

SOFTMAX = "softmax_bf16_1024x1024"
F16 = "f16_matmul_m=4096,n=4096,k=4096"


def planned(card, folder=pathlib.Path(), **flags):
    options = Options(benchmark_filter=f"^({SOFTMAX}|{F16})$", impls=("pallas",), **flags)
    selected = selection.select([Origin("matmul"), Origin("reduction")], options)
    here = dataclasses.replace(device.host(), card=card, platform="gpu" if card else "cpu")
    return planning.Planner(here, options, folder).plan(selected), selected


@pytest.mark.compiles
@pytest.mark.slow
def test_an_a100_gets_sm_80_code_within_its_shared_memory(tmp_path):
    chosen = "--benchmark_filter=^softmax_bf16_(1024x1024|10682x50257)$"
    run = bench(tmp_path, "--card=a100", "--suite=reduction", "--mode=inspect", chosen)
    assert run.status == 0, run.stdout
    codes = [row["code"] for row in run.rows if row["impl"] == "pallas"]
    assert [code["arch"] for code in codes] == ["sm_80"] * 2
    assert max(code["smem_bytes"] for code in codes) <= 163 * 1024
    assert "machine code for A100" in run.stdout and "H100" not in run.stdout


@pytest.mark.compiles
def test_a_launch_over_the_cards_shared_memory_is_an_error(monkeypatch):
    program = dataclasses.replace(
        compiler.compile_for(H100, pk.sum, spec((256,))), smem_bytes=2**18
    )
    monkeypatch.setattr(compiler, "compile_for", lambda *_, **__: program)
    plan, selected = planned(None)
    (row,) = serve.perform(plan.on_host[0], selected[0].case)
    assert row.status == "error" and "262,144 bytes of shared memory" in row.message


@pytest.mark.parametrize("name", ["a100", "l4", "rtx5090", "b200"])
def test_a_real_card_times_every_kernel_and_is_what_they_are_compiled_for(name):
    plan, _ = planned(CARDS[name])
    assert [task.case for task in plan.on_device] == [F16, SOFTMAX]
    tasks = plan.on_device + plan.on_host
    found = {(task.card.name, row.interpreted) for task in tasks for row in task.rows}
    assert found == {(name, False)}


@pytest.mark.parametrize(
    ("capability", "family", "smem_kib", "like"),
    [("8.0", "sm80", 163, "a100"), ("8.7", "sm80", 99, "a10"), ("10.3", "sm100", 227, "b200")],
)
def test_an_unlisted_card_follows_its_generation(capability, family, smem_kib, like):
    fields = {"device_kind": "NVIDIA New", "core_count": 50, "compute_capability": capability}
    card, listed = card_of(types.SimpleNamespace(platform="gpu", **fields)), CARDS[like]
    assert (card.arch.family, card.arch.smem_bytes, card.known) == (family, smem_kib * 1024, False)
    assert card.datasheet_tflops == pytest.approx(listed.datasheet_tflops * 50 / listed.sms)


@pytest.mark.parametrize(
    ("kind", "capability", "sms", "name"),
    [
        ("NVIDIA A100-SXM4-40GB", "8.0", 108, "a100-40gb"),
        ("NVIDIA A100 80GB PCIe", "8.0", 108, "a100-pcie"),
        ("NVIDIA A100-PCIE-40GB", "8.0", 108, "a100-pcie-40gb"),
        ("NVIDIA RTX A6000", "8.6", 84, "a6000"),
        ("NVIDIA GB200", "10.0", 152, "gb200"),
        ("NVIDIA B300 SXM6 AC", "10.3", 148, "b300"),
        ("NVIDIA GB300", "10.3", 152, "gb300"),
    ],
)
def test_a_card_that_xla_describes_has_a_roofline(kind, capability, sms, name):
    fields = {"device_kind": kind, "core_count": sms, "compute_capability": capability}
    card = card_of(types.SimpleNamespace(platform="gpu", **fields))
    assert (card.name, card.known) == (name, True)
    assert card.arch.name == f"sm_{capability.replace('.', '')}"


def test_a_t4_is_no_card_for_kernels():
    assert card_of(types.SimpleNamespace(platform="gpu", compute_capability="7.5")) is None


@pytest.mark.parametrize(
    ("name", "threads", "registers", "smem", "blocks"),
    [("a100", 256, 128, 0, 2), ("a100", 128, 33, 0, 12), ("l4", 128, 32, 48 * 1024, 2)],
)
def test_blocks_on_an_sm(name, threads, registers, smem, blocks):
    assert min(CARDS[name].arch.block_limits(threads, registers, smem).values()) == blocks


def test_a_card_that_is_not_this_machines_is_refused(h100):
    with pytest.raises(UsageError, match="--card=b200, but this machine's is h100; add --device"):
        session._check_fit([], Options(card="b200"), h100)


def test_an_unknown_card_gets_one_message(tmp_path):
    with pytest.raises(UsageError, match=r"--card=v100.*h100.*a100") as raised:
        main.main(["--suite=reduction", f"--logdir={tmp_path}", "--card=v100"])
    assert "\n" not in str(raised.value)
    assert not list(tmp_path.iterdir())
