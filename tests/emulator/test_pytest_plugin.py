"""The pytest plugin, on small suites that are written as a user's would be."""

import os
import re
import subprocess
import sys
import textwrap
import tomllib
import types

import jax
import pytest

from support import ROOT, environment

pytestmark = pytest.mark.compiles
PLUGIN = "pallas_bench.pytest_plugin"
KERNELS = """
import contextlib, unittest
import jax, numpy as np, pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
import pallas_bench as pb

X = np.arange(256, dtype="float32")

def own():
    return pl.ds(128 * jax.lax.axis_index("block"), 128)

def kernel(size):
    out = jax.ShapeDtypeStruct((size,), "float32")
    return lambda f: jax.jit(plgpu.kernel(f, out_type=out, grid=(2,), grid_names=("block",)))

@kernel(256)
def double(x, out):
    out[own()] = 2 * x[own()]

@kernel(128)
def clash(x, out):
    out[...] = x[own()]  # The race.

@kernel(256)
def endless(x, out):
    out[own()] = jax.lax.fori_loop(0, 2**30, lambda _, value: value * 0.5 + 1, x[own()])
"""
RACE_LINE = KERNELS[: KERNELS.index("# The race.")].count("\n") + 1
HAZARDS = """
def test_sound():
    np.testing.assert_array_equal(double(X), 2 * X)

def test_expected():
    with pytest.raises(pb.Hazard), pb.emulate():
        clash(X)

def test_raised():
    clash(X)

def test_caught():
    with contextlib.suppress(Exception):
        clash(X)

def test_skipped_afterwards():
    with contextlib.suppress(Exception):
        clash(X)
    pytest.skip()

@pytest.mark.xfail(strict=True)
def test_xfail():
    with contextlib.suppress(Exception):
        clash(X)

@pytest.fixture
def result():
    with contextlib.suppress(Exception):
        return clash(X)

def test_in_a_fixture(result):
    pass

class Methods(unittest.TestCase):
    def test_method_caught(self):
        with self.assertRaises(Exception):
            clash(X)

    def test_method_sound(self):
        self.assertEqual(double(X)[1], 2)
"""


class Recorder:
    def __init__(self):
        self.reports, self.warnings = {}, []

    def pytest_runtest_logreport(self, report):
        if report.when == "call" or not report.passed:
            self.reports[report.nodeid.rpartition("::")[2]] = report

    def pytest_warning_recorded(self, warning_message):
        self.warnings.append(str(warning_message.message))

    def named(self, outcome):
        return {name for name, report in self.reports.items() if report.outcome == outcome}


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    """A folder with a module of kernels, which are compiled once for all the suites."""
    folder = tmp_path_factory.mktemp("kernels")
    (folder / "suite_kernels.py").write_text(KERNELS)
    return folder


@pytest.fixture
def run(shared, tmp_path, monkeypatch, capsys):
    monkeypatch.syspath_prepend(shared)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")

    def run(source, *options):
        (tmp_path / "pytest.ini").write_text("[pytest]\naddopts = --strict-markers")
        (tmp_path / "test_suite.py").write_text(
            "from suite_kernels import *\n" + textwrap.dedent(source)
        )
        recorder = Recorder()
        try:
            recorder.status = pytest.main([str(tmp_path), "-p", PLUGIN, *options], [recorder])
        finally:
            sys.modules.pop("test_suite", None)
        recorder.output = "".join(capsys.readouterr())
        assert jax.default_backend() == jax.devices()[0].platform == "cpu"
        return recorder

    return run


def test_a_hazard_fails_its_test_in_a_few_lines(run):
    done = run(HAZARDS, "--pallas-emulate=h100")
    assert done.named("passed") == {"test_sound", "test_expected", "test_method_sound"}
    assert done.named("skipped") == {"test_xfail"} and len(done.named("failed")) == 5
    for name in done.named("failed"):
        lines = done.reports[name].longreprtext.splitlines()
        assert lines[0].startswith("Hazard: race in clash at") and len(lines) <= 6
        assert f"suite_kernels.py:{RACE_LINE}" in lines[0]
    assert "pallas: 8 of 9 emulated tests launched a kernel" in done.output


def test_jax_poses_as_the_card_from_collection_on(run):
    source = """
    import inspect
    from jax._src import test_util as jtu
    from pallas_bench.measure import device as harness_device

    (device, *_) = jax.devices("gpu")
    SEEN = device.platform, device.device_kind, device.compute_capability, device.core_count
    ON_GPU = jax.default_backend() == "gpu" and jtu.is_cuda_compute_capability_equal("8.0")
    AT_IMPORT = double(X)

    @pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
    def test_card():
        assert SEEN == ("gpu", "NVIDIA A100-SXM4-80GB", "8.0", 108)
        assert device.shared_memory_per_block_optin == 163 * 1024
        assert jtu.test_device_matches(["cuda"]) and jtu.is_cuda_version_at_least(12, 0)
        np.testing.assert_array_equal(jax.numpy.add(AT_IMPORT, jax.device_put(X, device)), 3 * X)
        default = jax.extend.backend.get_default_device()
        assert default == device and float(default.compute_capability) == 8
        assert "mosaic_gpu" in double.trace(X).lower(lowering_platforms=("gpu",)).as_text()

    def test_the_harness_is_not_fooled():
        assert inspect.unwrap(harness_device.probe)().card is None
    """
    done = run(source, "--pallas-emulate=a100")
    assert len(done.named("passed")) == 2, done.output


def test_the_marker_and_the_fixture_emulate_single_tests(run):
    done = run(f"""
    def test_plain():
        assert jax.default_backend() == "cpu"

    def test_fixture(pallas_emulate):
        double(X)
        assert pallas_emulate.launches == 1 and "H100" in jax.devices()[0].device_kind

    @pytest.mark.pallas_emulate("b200")
    class TestClass:
        @pytest.mark.pallas_emulate(seeds=[4])
        def test_both_markers(self, pallas_emulate):
            assert (jax.devices()[0].compute_capability, pallas_emulate.seed) == ("10.0", 4)

    @pytest.mark.pallas_emulate(warn="race at suite_kernels.py:{RACE_LINE}")
    def test_waived(pallas_emulate):
        clash(X)
        assert [hazard.kind for hazard in pallas_emulate.hazards] == ["race"]

    @pytest.mark.pallas_emulate(warn="suite_kernels.py:1")
    def test_another_line_is_waived():
        clash(X)

    @pytest.mark.pallas_emulate(seed=1)
    def test_misspelt():
        pass
    """)
    assert done.named("failed") == {"test_another_line_is_waived", "test_misspelt"}
    assert len(done.named("passed")) == 4
    assert "keywords seeds, warn" in done.reports["test_misspelt"].longreprtext


def test_a_waived_hazard_is_a_warning_that_no_filter_makes_an_error(run):
    options = "--pallas-emulate=h100", "--pallas-warn=race", "-Werror::RuntimeWarning"
    done = run("def test_it(): clash(X), clash(X)", *options)
    assert done.status == 0 and sum("race in clash" in text for text in done.warnings) == 1


def test_a_known_pattern_is_given_once_in_a_run(run):
    source = """
    @pytest.mark.parametrize("line", [1, 2])
    def test_it(pallas_emulate, line):
        hazard = pb.Hazard("fence", "none", f"a.py:{line}", known="a pattern of JAX's")
        pallas_emulate.waivers.report("fence", hazard)
    """
    done = run(source)
    assert done.status == 0 and sum("a pattern of JAX's" in text for text in done.warnings) == 1


def test_each_seed_runs_until_one_fails(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "seen", seen := types.SimpleNamespace(runs=[]))
    source = """
    from seen import runs

    def test_no_kernel():
        runs.append("no kernel")

    def test_fails(pallas_emulate):
        runs.append(pallas_emulate.seed)
        assert double(X)[1] == 2 and pallas_emulate.seed != 3

    class Methods(unittest.TestCase):
        def test_method(self):
            runs.append("method")
            self.assertEqual(double(X)[1], 2)
    """
    done = run(source, "--pallas-emulate=h100", "--pallas-seeds=0,2-4")
    assert seen.runs == ["no kernel", 0, 2, 3, *["method"] * 4]
    assert "the seed was 3" in done.output and "1 failed, 2 passed" in done.output


def test_a_fixture_of_a_module_is_emulated_under_each_seed_and_in_any_teardown(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "seen", seen := types.SimpleNamespace(runs=[]))
    source = """
    from seen import runs

    @pytest.fixture(scope="module")
    def doubled():
        runs.append("setup")
        yield double(X)
        runs.append(int(double(X)[1]))

    @pytest.fixture(scope="module")
    def racy():
        clash(X)

    def test_first(doubled): pass
    def test_second(doubled): pass
    def test_racy(racy): pass
    def test_racy_again(racy): pass

    @pytest.mark.skip
    def test_last(): pass
    """
    done = run(source, "--pallas-emulate=h100", "--pallas-seeds=0-2")
    assert seen.runs == ["setup", 2] * 3
    assert "2 passed, 1 skipped, 2 errors" in done.output
    assert done.output.count("\nHazard: race") == 2 and len(done.output.splitlines()) < 40


def test_a_test_that_is_cut_short_fails(run):
    source = """
    def test_it():
        with contextlib.suppress(Exception):
            endless(X)
    """
    options = "--pallas-max-instructions=1e3", "--pallas-unsupported=skip"
    report = run(source, "--pallas-emulate=h100", *options).reports["test_it"]
    assert report.failed and report.longreprtext.startswith("Cut short: endless passed the limit")


@pytest.mark.parametrize(("choice", "outcome"), [("fail", "failed"), ("skip", "skipped")])
def test_a_refusal_never_passes(run, choice, outcome):
    source = """
    def test_it():
        def body(x, out):
            out[...] = x[...]

        with contextlib.suppress(Exception):
            pl.pallas_call(body, X, compiler_params=plgpu.CompilerParams())(X)
    """
    report = run(source, "--pallas-emulate=h100", f"--pallas-unsupported={choice}").reports[
        "test_it"
    ]
    assert report.outcome == outcome and "Not emulated: " in str(report.longrepr)


def test_ctrl_c_stops_the_run(run):
    source = """
    def test_first(monkeypatch):
        def interrupt(*_):
            raise KeyboardInterrupt

        monkeypatch.setattr("pallas_bench.emulator.grid.Grid.run", interrupt)
        double(X)

    def test_second():
        pass
    """
    done = run(source, "--pallas-emulate=h100")
    assert (done.status, done.reports) == (pytest.ExitCode.INTERRUPTED, {})


@pytest.mark.parametrize(
    ("option", "words"),
    [
        ("--pallas-emulate=t4", "no card 't4'"),
        ("--pallas-seeds=5-1", "seeds must look like"),
        ("--pallas-seeds=all", "seeds must look like"),
        ("--pallas-warn=deadlock", "warn takes any of"),
        ("--pallas-max-instructions=0", "must be a positive number"),
    ],
)
def test_bad_options(run, option, words):
    done = run("def test_it(): pass", "--pallas-emulate=h100", option)
    assert done.status == pytest.ExitCode.USAGE_ERROR and words in done.output


def pytest_process(folder, *arguments, path=()):
    paths = os.pathsep.join(map(str, [*path, os.environ.get("PYTHONPATH", ROOT)]))
    return subprocess.run(
        [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", *arguments],
        cwd=folder,
        env=environment(PYTHONPATH=paths),
        capture_output=True,
        text=True,
    )


def test_the_entry_point_loads_it_and_it_imports_nothing_heavy(tmp_path):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    ((name, module),) = project["entry-points"]["pytest11"].items()
    (info := tmp_path / "pallas_bench-0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: pallas-bench\nVersion: 0")
    (info / "entry_points.txt").write_text(f"[pytest11]\n{name} = {module}")
    (tmp_path / "test_light.py").write_text(
        "import sys\n"
        "def test_it():\n"
        "    assert not {'jax', 'numpy', 'pallas_kernels'} & set(sys.modules)\n"
        "    ours = {name for name in sys.modules if name.startswith('pallas_bench')}\n"
        f"    assert ours == {{'pallas_bench', '{PLUGIN}'}}\n"
    )
    done = pytest_process(tmp_path, "-p", "no:hypothesispytest", path=[tmp_path])
    assert done.returncode == 0 and "pallas:" not in done.stdout, done.stdout


@pytest.mark.slow
def test_it_works_under_xdist(shared, tmp_path):
    (tmp_path / "test_suite.py").write_text("from suite_kernels import *" + HAZARDS)
    options = "-p", PLUGIN, "--pallas-emulate=h100", "--pallas-seeds=0-1", "-n1"
    output = pytest_process(tmp_path, *options, path=[shared]).stdout
    assert "4 failed, 3 passed, 1 xfailed, 1 error" in output, output
    assert "8 of 9 emulated tests launched" in output and "Hazard: race in clash" in output


@pytest.mark.slow
def test_the_example_passes_beside_this_repositorys_own_options():
    options = "-p", PLUGIN, "--pallas-emulate=h100", "-n0", "--emulate=1", "-k", "swiglu"
    done = pytest_process(ROOT, *options, "examples/swiglu", "tests/test_layout.py")
    assert "2 passed" in done.stdout and done.returncode == 0, done.stdout


def test_the_manuals_example_passes(run):
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/pytest.md").read_text(), re.S)
    assert run(example).named("passed") == {"test_softmax_is_one_launch"}
