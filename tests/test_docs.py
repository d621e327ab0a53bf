"""The docs' commands, links and examples work."""

import re
import shlex

import pytest

from pallas_bench.cli import flags
from pallas_kernels.hardware import CARDS
from support import ROOT, interprets_register_operands


@interprets_register_operands
@pytest.mark.parametrize(
    "page",
    [
        "matmul",
        "reductions",
        "attention",
        "conv",
        "quantized",
        "training",
        "generations",
        "fusions",
    ],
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


def test_the_readme_repeats_the_simulators_error_as_the_fit_wrote_it():
    table = (ROOT / "docs/predictions.md").read_text()
    (line,) = re.findall(r"\| H100 \| \*\*All\*\* \| (.*) \|", table)
    points, mean, percentile, *_ = line.split(" | ")
    readme = " ".join((ROOT / "README.md").read_text().split())
    assert f"On {points} published H100 times" in readme
    assert f"its mean error is {mean} and its 95th percentile is {percentile}." in readme
