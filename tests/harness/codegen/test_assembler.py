"""Which ptxas assembles the kernels, and that a run records that one."""

import importlib.metadata
import os
import re
import subprocess
import sys

import jax
import pytest

import pallas_kernels as pk
from pallas_bench.codegen import assembler, compiler, machine_code
from pallas_bench.errors import UsageError
from pallas_bench.execute import context
from pallas_bench.measure import device
from pallas_bench.options import Options
from pallas_kernels import _jax, ptxas
from pallas_kernels.hardware import H100
from support import spec

pytestmark = pytest.mark.compiles

# A user's program. It gets a device to compile for from the harness, but does its own compiling.
PROGRAM = """
import jax, pallas_kernels as pk
from pallas_bench.codegen import compiler
from pallas_kernels.hardware import H100
there = jax.sharding.SingleDeviceSharding(compiler._devices(H100)[0])
with compiler.tracing_for(H100):
    lowered = jax.jit(pk.sum).lower(jax.ShapeDtypeStruct((256,), "float32", sharding=there))
lowered.compile()
"""


def plant(folder, version):
    """A ptxas that gives its version and assembles nothing."""
    said = f"Cuda compilation tools, release {version.rpartition('.')[0]}, V{version}"
    (path := folder / "ptxas").write_text(f'#!/bin/sh\n[ "$1" = --version ] && echo "{said}"\n')
    path.chmod(0o755)
    return path


@pytest.fixture
def toolkit(tmp_path, monkeypatch):
    """Puts a ptxas first on PATH, and makes the library choose again."""

    def forget():
        for cached in (
            ptxas.choose,
            ptxas.version,
            ptxas.require_supported,
            assembler.require_supported,
        ):
            cached.cache_clear()

    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.delenv(ptxas._LAUNCHED)
    monkeypatch.setattr(_jax, "mosaic_has_lowered_a_kernel", lambda: False)
    forget()
    yield lambda version: plant(tmp_path, version)
    forget()
    monkeypatch.undo()
    ptxas.choose()


@pytest.mark.slow
def test_a_plain_program_compiles_with_the_wheels_ptxas_whatever_is_on_path(tmp_path):
    plant(tmp_path, "12.6.85")
    variables = {"PATH": f"{tmp_path}{os.pathsep}{os.defpath}", "MOSAIC_GPU_DUMP_SASS": "1"}
    done = subprocess.run(
        [sys.executable, "-c", PROGRAM], env=os.environ | variables, capture_output=True, text=True
    )
    assert done.returncode == 0 and "EXIT" in done.stdout, done.stderr


def test_the_wheels_ptxas_comes_first_but_not_its_nvcc(toolkit):
    toolkit("12.6.85")
    wheel = importlib.metadata.version("nvidia-cuda-nvcc")
    assert ptxas.version() == wheel.partition(".post")[0]  # A post-release only repackages it.
    assert os.listdir(os.get_exec_path()[0]) == ["ptxas"]


def test_a_run_records_the_ptxas_that_runs_and_not_the_wheel(toolkit, monkeypatch):
    monkeypatch.setenv(ptxas.ENVIRONMENT_VARIABLE, str(toolkit("12.9.86")))
    assembler.require_supported()
    assert context.describe(device.host(), Options(), [])["versions"]["ptxas"] == "12.9.86"


@pytest.mark.parametrize("version", ["12.6.85", "12.8.93", "12.9.41"])
def test_an_old_ptxas_is_refused_where_there_is_no_wheel(toolkit, monkeypatch, version):
    monkeypatch.setattr(ptxas, "_in_wheel", lambda major: None)
    message = re.escape(f"{toolkit(version)} is ptxas {version}") + ".*pip install"
    with pytest.raises(RuntimeError, match=message), pk.target("h100"):
        jax.eval_shape(pk.sum, spec((384,)))
    with pytest.raises(UsageError, match=message):
        compiler.compile_for(H100, pk.sum, spec((256,)))


def test_an_old_ptxas_that_mosaic_took_before_the_import_is_refused(toolkit, monkeypatch):
    monkeypatch.setattr(_jax, "mosaic_has_lowered_a_kernel", lambda: True)
    toolkit("12.8.93")
    with pytest.raises(ptxas.PtxasError, match=r"12\.8\.93.*import pallas_kernels before"):
        ptxas.require_supported()


def test_a_named_ptxas_that_is_missing_is_refused(toolkit, monkeypatch, tmp_path):
    monkeypatch.setenv(ptxas.ENVIRONMENT_VARIABLE, str(tmp_path / "absent"))
    with pytest.raises(UsageError, match="absent is not a working ptxas"):
        assembler.require_supported()


def test_a_plugin_of_another_version_than_jaxlib_is_refused(toolkit, monkeypatch):
    monkeypatch.setattr(
        importlib.metadata, "version", lambda name: "0.11.2" if name == "jaxlib" else "0.12.1"
    )
    with pytest.raises(UsageError, match=r"but jaxlib is 0\.11\.2; run `pip install"):
        assembler.require_supported()


def test_spills_are_seen_without_nvdisasm():
    program = compiler.compile_for(H100, pk.sum, spec((256,)), sass=False)
    code = machine_code.summary(H100, program.kernels, program.smem_bytes)
    assert code["spill_bytes"] == 0 and code["registers"] > 0
