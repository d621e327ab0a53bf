"""Which card a run takes, and how its workers are set up."""

import ctypes
import dataclasses
import os
import pathlib
import types

import jax
import pytest

import fake_card
from pallas_bench.errors import UsageError
from pallas_bench.execute import cluster, devices, environment, planning, selection
from pallas_bench.execute.worker import Stop, Worker
from pallas_bench.measure import cuda, device
from pallas_bench.options import Options
from pallas_bench.suites import Origin
from pallas_bench.worker import measuring
from support import PLANTED

AMD = device.Device(platform="gpu", kind="MI300X", memory_bytes=2**37, cache_bytes=1)


def planned(here, suite, **flags):
    options = Options(**flags)
    origins = [Origin(suite)] if suite else selection.origins(options)
    return planning.Planner(here, options, pathlib.Path()).plan(selection.select(origins, options))


def test_uuids_come_from_the_driver_in_nvmls_spelling(monkeypatch):
    def count(pointer):
        pointer._obj.value = 2

    def get(pointer, index):
        pointer._obj.value = index

    def uuid(buffer, handle):
        buffer.raw = bytes([handle.value, *range(1, 16)])

    driver = types.SimpleNamespace(
        cuInit=lambda flags: 0, cuDeviceGetCount=count, cuDeviceGet=get, cuDeviceGetUuid_v2=uuid
    )
    monkeypatch.setattr(ctypes, "CDLL", lambda name: driver)
    assert cuda.uuids.__wrapped__()[1] == "GPU-01010203-0405-0607-0809-0a0b0c0d0e0f"
    driver.cuInit = lambda flags: 100  # CUDA_ERROR_NO_DEVICE
    assert cuda.uuids.__wrapped__() == ()


def card(number, kind="NVIDIA H100 80GB HBM3", capability="9.0", sms=132):
    facts = {"device_kind": kind, "compute_capability": capability, "core_count": sms}
    return types.SimpleNamespace(
        platform="gpu", memory_stats=dict, local_hardware_id=number, **facts
    )


def test_workers_get_the_cards_that_jaxs_flag_names(monkeypatch, tmp_path):
    options = Options(jax_flags=("--jax_cuda_visible_devices=2,3",))
    monkeypatch.setattr(jax, "local_devices", lambda: [card(2), card(3)])
    monkeypatch.setattr(Worker, "device", lambda _: device.probe.__wrapped__())
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    launches = [one._launch for one in devices.open_pool(options, tmp_path, None)[0]._workers]
    assert [(one.variables["CUDA_VISIBLE_DEVICES"], one.jax_flags) for one in launches] == [
        ("2", ()),
        ("3", ()),
    ]
    monkeypatch.setattr(cuda, "uuids", lambda: ("GPU-a", "GPU-b", "GPU-c"))
    monkeypatch.setattr(cluster.tempfile, "tempdir", str(tmp_path))
    with cluster._worker_on_a_free_card("run", options) as worker:
        assert worker._launch.variables["CUDA_VISIBLE_DEVICES"] == "2"
    cluster._close("run")


def test_a_displays_card_is_passed_over(monkeypatch, tmp_path):
    both = [card(0, "NVIDIA T400", "7.5", 6), card(1)]
    monkeypatch.setattr(jax, "local_devices", lambda: both)
    monkeypatch.setattr(Worker, "device", lambda _: device.probe.__wrapped__())
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    pool, found = devices.open_pool(Options(), tmp_path / "log", None)
    (variables,) = (worker._launch.variables for worker in pool._workers)
    assert (found.card.name, variables["CUDA_VISIBLE_DEVICES"]) == ("h100", "1")
    assert "CUDA_DEVICE_ORDER" not in variables


def test_jobs_that_each_call_their_card_0_take_different_locks(monkeypatch, tmp_path):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    monkeypatch.setattr(cluster.tempfile, "tempdir", str(tmp_path))
    for uuid in ("GPU-a", "GPU-b"):
        monkeypatch.setattr(cuda, "uuids", lambda uuid=uuid: (uuid,))
        with cluster._worker_on_a_free_card(uuid, Options()):
            pass
        cluster._close(uuid)
    assert len(list(tmp_path.glob("*.lock"))) == 2


def test_a_tpu_is_no_gpu(monkeypatch, tmp_path):
    tpu = dataclasses.replace(AMD, platform="tpu", kind="TPU v5")
    monkeypatch.setattr(Worker, "device", lambda _: tpu)
    assert devices.open_pool(Options(), tmp_path / "log", None)[1] == tpu
    with pytest.raises(UsageError, match=r"no GPU \(only TPU v5\)"):
        devices.open_pool(Options(device="gpu"), tmp_path / "log", None)


def test_only_nvidia_cards_run_cudnn_but_its_time_is_predicted_on_any(h100):
    def run_by(plan):
        return {row.impl for task in plan.on_device for row in task.rows}

    on_nvidia, on_amd = planned(h100, "attention"), planned(AMD, "attention")
    assert run_by(on_nvidia) - run_by(on_amd) >= {"cudnn"}
    for plan in (on_nvidia, on_amd):
        row = next(row for row in plan.rows if row.impl == "cudnn")
        assert row.prediction["card"] == "h100" and row.time_ms is None


def test_an_80_gb_card_has_room_to_check_8_billion_weights(monkeypatch):
    def fraction():
        return environment.device_worker(Options(), False).variables.get("XLA_CLIENT_MEM_FRACTION")

    for name in ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"):
        monkeypatch.delenv(name, raising=False)
    assert float(fraction()) * 79.1 * 2**30 > measuring.MEMORY_FACTOR * 2 * 8.03e9
    monkeypatch.setenv("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.5")
    assert fraction() is None


@pytest.mark.slow
def test_wall_clock_cases_get_a_process_that_was_never_traced(h100, monkeypatch, tmp_path):
    for folder in fake_card.variables(tmp_path, emulate=False)["PYTHONPATH"].split(os.pathsep):
        monkeypatch.syspath_prepend(folder)
    processes = []
    cases = (str(PLANTED / "sleepers.py"),)
    (traced,) = planned(h100, None, cases=cases, benchmark_repetitions=1).on_device
    assert planned(h100, "ops", benchmark_filter="^permute").on_device[0].on_wall_clock
    wall = dataclasses.replace(traced, on_wall_clock=True)
    worker = Worker(environment.device_worker(Options(), False), tmp_path / "log", Stop())
    try:
        for task in (wall, traced, wall, wall):
            worker.run(task)
            processes.append(worker._process.pid)
    finally:
        worker.close()
    assert processes[0] == processes[1] != processes[2] == processes[3]
