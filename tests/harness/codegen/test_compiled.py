"""`pb.compile`."""

import re

import jax
import jax.numpy as jnp
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

import pallas_bench as pb
from support import ROOT, spec

pytestmark = pytest.mark.compiles
ROW = spec((128,), "float32")


def scale(x, factor, smem_rows=1, **options):
    def body(x_gmem, out_gmem, smem):
        out_gmem[...] = x_gmem[...]

    scratch = [plgpu.SMEM((smem_rows, 256), "float32")]
    return factor * plgpu.kernel(body, out_type=ROW, scratch_types=scratch, **options)(x)


def test_it_gives_a_kernels_code_and_launch_even_inside_emulate():
    def fn(x, factor):
        sizes = {"grid": (3,), "grid_names": ("i",), "cluster": (2,), "cluster_names": ("j",)}
        return scale(x, factor, kernel_name="copy", **sizes)

    with pb.emulate("a100") as run:
        compiled = pb.compile(fn, ROW, 2.0, card="B200")
    (kernel,) = compiled.kernels
    assert ".target sm_100a" in kernel.ptx and "STG" in kernel.sass and not run.launches
    assert (kernel.launch.grid, kernel.launch.cluster) == ((6, 1, 1), (2, 1, 1))
    assert kernel.launch.block == (128, 1, 1) and kernel.launch.smem_bytes >= 1024
    assert f"Used {kernel.registers} registers" in kernel.ptxas and kernel.spill_bytes == 0
    title, _, line = repr(compiled).splitlines()
    assert title == "1 Pallas kernel, compiled for b200"
    assert line.split()[:4] == ["copy", "6x1x1", "2x1x1", "128x1x1"]


def test_triton_kernels_compile_under_a_persistent_cache(tmp_path):
    from jax._src import compilation_cache, config

    call = pl.pallas_call(lambda x, out: out.set(x[...] + 5), ROW, grid=4)
    compilation_cache.reset_cache()
    try:
        with (
            config.compilation_cache_dir(str(tmp_path)),
            config.persistent_cache_min_compile_time_secs(0),
        ):
            (kernel,) = pb.compile(call, ROW, card="a100").kernels
    finally:
        compilation_cache.reset_cache()
    assert (kernel.launch.grid, kernel.launch.cluster) == ((4, 1, 1), (1, 1, 1))
    assert not list(tmp_path.iterdir())  # A program that the cache held would not be dumped.


@pytest.mark.parametrize(
    ("fn", "argument", "card", "error", "words"),
    [
        (jnp.sin, ROW, "t4", ValueError, "no card 't4'; choose from h100"),
        (jnp.sin, "relu", "h100", TypeError, "not 'relu'.*functools.partial"),
        (lambda x: scale(x, 1, 200), ROW, "a100", ValueError, "exceeds available shared memory"),
    ],
)
def test_what_it_refuses(fn, argument, card, error, words):
    with pytest.raises(error, match=words):
        pb.compile(fn, argument, card=card)
    assert jax.devices()[0].device_kind == "cpu"


@pytest.mark.slow
def test_the_docs_example_runs(capsys):
    page = (ROOT / "docs/inspect.md").read_text()
    code, shown = re.search(r"```python\n(.*?)```\s*```text\n(.*?)```", page, re.S).groups()
    exec(code, {})
    printed = capsys.readouterr().out
    assert re.findall(r"[a-z]{2,}", printed) == re.findall(r"[a-z]{2,}", shown)
