"""Promises about the project as a whole."""

import ast
import re
import shlex
import subprocess
import sys

import pytest

from pallas_bench.cli import flags
from pallas_kernels.hardware import CARDS
from support import ROOT, interprets_register_operands


def imports(package):
    for path in package.rglob("*.py") if package.is_dir() else [package]:
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from ((path.name, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield from ((path.name, f"{node.module}.{alias.name}") for alias in node.names)


def test_the_kernel_library_imports_only_jax_and_numpy():
    roots = {name.split(".")[0] for _, name in imports(ROOT / "kernels")}
    assert roots - set(sys.stdlib_module_names) <= {"jax", "jaxlib", "numpy", "pallas_kernels"}


# Each part may import those on earlier lines, and none on its own line.
LAYERS = {
    "models/pallas_models": [
        "io quantized",
        "ops",
        "flop_count lm diffusion cifar onnx",
        "__init__",
    ],
    "pallas_bench": [
        "errors case compat",
        "options results measure codegen",
        "emulator suites",
        "worker report cli",
        "execute",
        "tune",
        "runner",
        "main compare accept notebook",
        "__init__",
    ],
}


@pytest.mark.parametrize("folder", LAYERS)
def test_imports_keep_to_the_layers(folder):
    layer = {part: index for index, line in enumerate(LAYERS[folder]) for part in line.split()}
    prefix = ".".join(folder.split("/")[1:] or [folder]) + "."
    parts = [p for p in (ROOT / folder).iterdir() if p.suffix == ".py" or any(p.glob("*.py"))]
    assert {part.stem for part in parts} == set(layer)
    for part in parts:
        for file, name in imports(part):
            other = name.removeprefix(prefix).partition(".")[0]
            if name.startswith(prefix) and other != part.stem and file != "__main__.py":
                assert layer.get(other, len(layer)) < layer[part.stem], (part.stem, file, name)


def test_imports_run_one_way():
    assert "pallas_bench" not in {name.split(".")[0] for _, name in imports(ROOT / "models")}
    timing = ("pallas_bench.measure.clocks", "pallas_bench.measure.sampling")
    assert not [x for x in imports(ROOT / "pallas_bench/suites") if x[1].startswith(timing)]
    running = ("pallas_bench.measure", "pallas_bench.codegen", "pallas_bench.emulator")
    assert not [x for x in imports(ROOT / "pallas_bench/report") if x[1].startswith(running)]


def test_only_compat_touches_jaxs_unstable_parts():
    unstable = (
        "jax._",
        "jaxlib",
        "jax.interpreters",
        "jax.experimental.mosaic",
        "jax.experimental.topologies",
    )
    found = [one for name in ("kernels", "models", "pallas_bench") for one in imports(ROOT / name)]
    assert {file for file, name in found if name.startswith(unstable)} == {"compat.py"}
    patching = [
        p.name
        for p in ROOT.glob("pallas_bench/**/*.py")
        if re.search(r"mock\.patch(\.object)?\(", p.read_text())
    ]
    assert patching == ["compat.py"]


@pytest.mark.slow
def test_choosing_cases_opens_no_device():
    script = (
        "from pallas_bench import main; from jax._src import xla_bridge\n"
        "main.main(['--suite=all', '--weights=random', '--benchmark_list_tests'])\n"
        "assert not xla_bridge.backends_are_initialized()"
    )
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)


@interprets_register_operands
@pytest.mark.parametrize(
    "page", ["matmul", "reductions", "attention", "conv", "quantized", "training", "generations"]
)
@pytest.mark.slow
def test_the_first_example_of_a_kernel_page_runs(page):
    code = re.search(r"```python\n(.*?)```", (ROOT / f"docs/{page}.md").read_text(), re.S)[1]
    names = {}
    exec(code, names)
    assert names["pk"].__name__ == "pallas_kernels"


@pytest.mark.compiles
def test_the_emulators_example_runs():
    code = re.search(r"```python\n(.*?)```", (ROOT / "docs/emulator.md").read_text(), re.S)[1]
    exec(code, names := {})
    assert (names["y"] == 128).all()


def test_the_docs_teach_from_the_example_file():
    code = re.search(r"```python\n(def .*?)```", (ROOT / "docs/custom.md").read_text(), re.S)[1]
    assert code in (ROOT / "examples/custom_kernel.py").read_text()


@pytest.mark.parametrize(
    "page", ["README.md", "CHANGELOG.md", *sorted(p.name for p in ROOT.glob("docs/*.md"))]
)
def test_a_pages_commands_parse_and_its_links_lead_somewhere(page):
    path = ROOT / page if page in ("README.md", "CHANGELOG.md") else ROOT / "docs" / page
    text = path.read_text("utf-8")
    for command in re.findall(r"(?:pallas_bench\.main|pallas-bench) (--[^`\n]*)", text):
        assert flags.parse(shlex.split(command, comments=True)).options
    for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", text):
        target = path.parent / file if file else path
        assert target.exists() and (not anchor or anchor in anchors(target)), (file, anchor)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.M)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("name", list(flags.define()))
def test_every_flag_is_documented(name):
    assert re.search(rf"`--{name}\b", (ROOT / "docs/flags.md").read_text())


def test_the_page_of_flags_has_each_cards_figures():
    page = (ROOT / "docs/flags.md").read_text()
    for card in CARDS.values():
        cells = [card.arch.name, card.sms, f"{card.arch.smem_bytes >> 10} KiB"]
        cells += [f"{card.l2_bytes >> 20} MiB", f"{card.datasheet_tflops:,}"]
        line = " | ".join(map(str, [*cells, f"{card.datasheet_gbps:,}"]))
        assert re.search(rf"`{card.name}`[^|]*\| {line} \|", page)
