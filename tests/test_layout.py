"""The source keeps to the layout that docs/architecture.md describes."""

import ast
import functools
import graphlib
import re
import subprocess
import sys

import pytest

import pallas_kernels as pk
from support import ROOT

PACKAGES = {
    "pallas_kernels": ROOT / "kernels/pallas_kernels",
    "pallas_models": ROOT / "models/pallas_models",
    "pallas_bench": ROOT / "pallas_bench",
}
FILES = {
    ".".join(path.relative_to(folder.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for folder in PACKAGES.values()
    for path in folder.rglob("*.py")
}

# Each part of a package may import those on earlier lines, and none on its own line.
LAYERS = {
    "pallas_kernels": [
        "hardware files indexing sharding code_hash",
        "_jax dtypes tuning",
        "ptxas search eager",
        "launch op",
        "thread hopper",
        "attention reduction",
        "matmul",
        "conv flax",
        "reference",
        "__init__",
    ],
    "pallas_kernels._jax": ["__init__", "mosaic meshes lowering", "emit"],
    "pallas_kernels.thread": ["__init__ registers", "instructions", "tiles tcgen05", "pipelines"],
    "pallas_kernels.hopper": ["__init__ smem", "warp_specialized"],
    "pallas_kernels.matmul": [
        "__init__ epilogue operands",
        "reference",
        "formats",
        "problem quantize scale_shapes",
        "checkpoints plan prologue",
        "mma_sync_plan wgmma_plan tcgen05_plan",
        "mma_sync wgmma tcgen05 costs",
        "mma_sync_search wgmma_search tcgen05_search",
        "search",
        "autodiff",
        "api",
        "fusions grouped",
    ],
    "pallas_kernels.matmul.grouped": [
        "__init__ problem scheduler",
        "mma_sync wgmma tcgen05",
        "search",
        "api",
    ],
    "pallas_kernels.conv": ["__init__ problem", "mma_sync wgmma", "search", "api", "winograd"],
    "pallas_kernels.attention": [
        "__init__ problem registers scheduler",
        "masks reference softmax",
        "bias soft_cap",
        "wgmma_tiles",
        "wgmma_bias",
        "decoding gradients kv_cache mma_sync_plan wgmma_plan wgmma_backward_plan",
        "mma_sync wgmma_forward wgmma_dq wgmma_dkdv",
        "wgmma_fused",
        "wgmma_backward",
        "search",
        "autodiff",
        "api",
    ],
    "pallas_kernels.reduction": [
        "__init__ primitives reference",
        "ops",
        "geometry",
        "kernel",
        "search",
        "api",
    ],
    "pallas_models": ["io quantized", "ops", "flop_count lm diffusion cifar onnx", "__init__"],
    "pallas_bench": [
        "errors case compat",
        "options results measure codegen",
        "emulator",
        "simulator",
        "predict",
        "suites",
        "worker report cli",
        "execute",
        "tune",
        "runner",
        "main compare accept notebook compiled pytest_plugin",
        "__init__",
    ],
}


@functools.cache
def imported_by(module):
    """Includes the imports inside functions, and those under `TYPE_CHECKING`."""
    tree, names = ast.parse(FILES[module].read_bytes()), set()
    # But a warp points to its block and a block to its grid, so there the types must form a circle.
    if module.startswith("pallas_bench.emulator."):
        tree.body = [node for node in tree.body if not isinstance(node, ast.If)]
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            names |= {f"{node.module}.{alias.name}" for alias in node.names}
    return names


def our_modules_imported_by(module):
    found = (name if name in FILES else name.rpartition(".")[0] for name in imported_by(module))
    return {name for name in found if name in FILES}


def within(package):
    return [module for module in FILES if f"{module}.".startswith(f"{package}.")]


def importers(package, *prefixes):
    """The modules of a package that import a name with one of these prefixes."""
    return {m for m in within(package) if any(x.startswith(prefixes) for x in imported_by(m))}


@pytest.mark.parametrize("package", LAYERS)
def test_imports_keep_to_the_layers(package):
    def part_of(module):
        return module.removeprefix(package).lstrip(".").partition(".")[0] or "__init__"

    layer = {part: index for index, line in enumerate(LAYERS[package]) for part in line.split()}
    modules = within(package)
    assert {part_of(module) for module in modules} == set(layer)
    for module in (module for module in modules if not module.endswith("__main__")):
        for other in our_modules_imported_by(module).intersection(modules):
            if part_of(other) != part_of(module):
                assert layer[part_of(other)] < layer[part_of(module)], f"{module} imports {other}"


def test_every_folder_of_the_library_has_its_layers():
    folders = {module for module in within("pallas_kernels") if FILES[module].stem == "__init__"}
    assert folders <= set(LAYERS)


def test_no_files_import_each_other_in_a_circle():
    graph = {module: our_modules_imported_by(module) for module in FILES}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(FILES)


def test_the_library_imports_only_jax_and_numpy():
    names = set().union(*map(imported_by, within("pallas_kernels")))
    packages = {name.partition(".")[0] for name in names} - set(sys.stdlib_module_names)
    assert packages <= {"jax", "jaxlib", "numpy", "pallas_kernels"}


def test_imports_run_one_way():
    assert not importers("pallas_models", "pallas_bench")
    timing = ("pallas_bench.measure.clocks", "pallas_bench.measure.sampling")
    assert not importers("pallas_bench.suites", *timing)
    running = ("pallas_bench.measure", "pallas_bench.codegen", "pallas_bench.emulator")
    assert not importers("pallas_bench.report", *running)


def test_the_models_use_only_public_names():
    public = {f"pallas_kernels.{name}" for name in pk.__all__}
    public |= {f"pallas_kernels.reference.{name}" for name in pk.reference.__all__}
    prefixes = {"pk": "pallas_kernels", "reference": "pallas_kernels.reference"}
    used = set()
    for module in within("pallas_models"):
        used |= {name for name in imported_by(module) if name.startswith("pallas_kernels.")}
        for alias, name in re.findall(r"\b(pk|reference)\.(\w+)", FILES[module].read_text()):
            used.add(f"{prefixes[alias]}.{name}")
    assert "pallas_kernels.mlp" in used and used <= public, used - public


def test_jaxs_private_parts_are_kept_in_their_place():
    private = ("jax._", "jaxlib", "jax.interpreters")
    private += ("jax.experimental.mosaic", "jax.experimental.topologies")
    assert importers("pallas_kernels", *private) <= set(within("pallas_kernels._jax"))
    assert not importers("pallas_models", *private)
    assert {FILES[module].name for module in importers("pallas_bench", *private)} == {"compat.py"}
    patching = re.compile(r"mock\.patch(\.object)?\(")
    found = [x for x in within("pallas_bench") if patching.search(FILES[x].read_text())]
    assert sorted(found) == ["pallas_bench.compat", "pallas_bench.emulator.compat"]


ONE_MATMUL = """
import sys, jax, pallas_kernels as pk
files = set()
def note(code, offset):
    files.add(code.co_filename)
    return sys.monitoring.DISABLE
sys.monitoring.use_tool_id(0, "files")
sys.monitoring.register_callback(0, sys.monitoring.events.PY_START, note)
sys.monitoring.set_events(0, sys.monitoring.events.PY_START)
x = jax.ShapeDtypeStruct((4096, 4096), "bfloat16")
with pk.target("h100"):
    jax.jit(pk.matmul).trace(x, x).lower(lowering_platforms=("cuda",))
print(*files, sep="\\n")
"""


@pytest.mark.slow
def test_one_matmul_runs_code_in_at_most_25_files():
    done = subprocess.run([sys.executable, "-c", ONE_MATMUL], check=True, capture_output=True)
    files = [line for line in done.stdout.decode().splitlines() if "/pallas_kernels/" in line]
    assert any(file.endswith("/wgmma.py") for file in files)
    assert len(files) <= 25, sorted(files)


@pytest.mark.slow
def test_choosing_cases_opens_no_device():
    script = (
        "from pallas_bench import main; from jax._src import xla_bridge\n"
        "main.main(['--suite=all', '--weights=random', '--benchmark_list_tests'])\n"
        "assert not xla_bridge.backends_are_initialized()"
    )
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)
