"""The docs' examples run, their commands parse and their links lead somewhere."""

import functools
import importlib
import re
import shlex
import subprocess
import sys
import textwrap
import tomllib

import pytest

import pallas_bench as pb
import pallas_kernels as pk
from pallas_bench.cli import command_line, flags
from pallas_bench.errors import Exit, UsageError
from pallas_bench.worker.binding import COST_MODEL_RANGE
from pallas_kernels.hardware import CARDS
from support import ROOT, environment, interprets_register_operands

MAX_WORDS = 20_000
PAGES = ["README.md", *sorted(f"docs/{path.name}" for path in ROOT.glob("docs/*.md"))]
WRITTEN = [page for page in PAGES if page != "docs/api.md"]
# The pages whose Python another test runs, and that test's file.
RUN_ELSEWHERE = {
    "docs/tutorial.md": "tests/harness/test_tutorial.py",
    "docs/pytest.md": "tests/emulator/test_pytest_plugin.py",
}
BLOCK = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)
COMMAND = re.compile(
    r"(?<![^\s/])(pallas-bench|pytest|pallas_bench\.(?:main|accept|compare|report)"
    r"|benchmarks/\w+\.py)( .*|$)"
)


@functools.cache
def read(name):
    return (ROOT / name).read_text("utf-8")


def prose(page):
    return BLOCK.sub("", read(page))


def script(page):
    """Returns a page's Python blocks as one program, with each line at its number on the page."""
    text, code = read(page), ""
    for block in BLOCK.finditer(text):
        if block[1] == "python":
            code += "\n" * (text.count("\n", 0, block.start(2)) - code.count("\n"))
            code += textwrap.dedent(block[2])
    return code


@interprets_register_operands
@pytest.mark.compiles
@pytest.mark.slow
@pytest.mark.parametrize("page", [x for x in PAGES if script(x) and x not in RUN_ELSEWHERE])
def test_a_pages_python_runs(page, tmp_path):
    """Each page gets a process of its own, since an example may configure JAX."""
    (tmp_path / "example.py").write_text(script(page), "utf-8")
    done = subprocess.run(
        [sys.executable, "example.py"],
        cwd=tmp_path,
        env=environment(JAX_PLATFORMS="cpu", PYTHONPATH=f"{ROOT}:{ROOT}/kernels:{ROOT}/models"),
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stdout + done.stderr


def test_no_block_escapes_the_tests():
    assert all(page in read(test) for page, test in RUN_ELSEWHERE.items())
    for page in WRITTEN:
        languages = {language for language, _ in BLOCK.findall(read(page))}
        assert languages <= {"python", "sh", "yaml", "json", "toml", "diff", "text"}, page


def commands(page):
    """Yields the program and the arguments of our commands, in blocks and in inline code."""
    blocks = [code for language, code in BLOCK.findall(read(page)) if language in ("sh", "yaml")]
    lines = "".join(blocks).replace("\\\n", " ").splitlines()
    lines += [" ".join(code.split()) for code in re.findall(r"`([^`]+)`", prose(page))]
    for line in lines:
        for part in re.split(r" (?:\|\|?|&&|2?>>?) |; ", re.sub(r"(^| )#.*", "", line)):
            if "pip install" not in part and (found := COMMAND.search(part)):
                yield found[1].replace("pallas-bench", "pallas_bench.main"), shlex.split(found[2])


def check_main(arguments):
    # These flags read files that only the reader has, so their values go unchecked.
    kept = [x for x in arguments if not x.startswith(("--resume", "--flagfile", "--sizes_file"))]
    flags.parse(kept, needs_cases=bool(arguments) and kept == arguments)


class Parsed(Exception):
    """Stops a command once it has accepted its flags."""


def check_other_module(name, arguments):
    parse = command_line.parse

    def parse_and_stop(*args):
        parse(*args)
        raise Parsed

    module = importlib.import_module(name.replace(".report", ".report.__main__"))
    with pytest.MonkeyPatch.context() as patch, pytest.raises(Parsed):
        patch.setattr(command_line, "parse", parse_and_stop)
        module.main(arguments)


def check_script(name, arguments):
    """Looks for the flags in the source, since some scripts import packages that we lack."""
    source = read(name)
    if "against_published" in source:  # It defines flags that other scripts share.
        source += read("benchmarks/against_published.py")
    for flag in re.findall(r"(?<!\S)--(\w+)", " ".join(arguments)):
        assert re.search(rf'"(--)?{flag}"', source), f"{name} has no --{flag}"


def check_command(program, arguments, config):
    arguments = [re.sub("=N$", "=1", x) for x in arguments if x not in ("--help", "...")]
    for path in re.findall(r"(?<![^\s=])(?:tests|examples)/[\w./]*(?![^\s:])", " ".join(arguments)):
        assert (ROOT / path).exists(), f"there is no {path}"
    if program == "pallas_bench.main":
        check_main(arguments)
    elif program == "pytest":
        _, unknown = config._parser.parse_known_and_unknown_args(arguments)
        assert not [x for x in unknown if x.startswith("-")]
    elif program.startswith("benchmarks/"):
        check_script(program, arguments)
    else:
        check_other_module(program, arguments)


@pytest.mark.parametrize("page", [*PAGES, "CHANGELOG.md"])
def test_a_pages_commands_parse(page, pytestconfig):
    for program, arguments in commands(page):
        print(program, *arguments)
        check_command(program, arguments, pytestconfig)


@pytest.mark.parametrize(
    "command",
    [
        "pallas_bench.main --suite=matmuls",
        "pallas_bench.main --cases=examples/missing.py",
        "pallas_bench.report runs/latest --log_dir=runs",
        "pytest --pallas-emulated=h100",
        "benchmarks/first_card.py 1 --output=card",
    ],
)
def test_a_mistyped_command_is_caught(command, pytestconfig):
    program, *arguments = command.split()
    with pytest.raises((AssertionError, UsageError)):
        check_command(program, arguments, pytestconfig)


def links(page):
    """Yields the file and the anchor of each link that stays within the repository."""
    text = re.sub(r"`[^`]*`", "", prose(page))
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        yield ((ROOT / page).parent / file if file else ROOT / page).resolve(), anchor


@functools.cache
def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", [*PAGES, "CHANGELOG.md"])
def test_a_pages_links_lead_somewhere(page):
    broken = [
        f"{target.name}#{anchor}"
        for target, anchor in links(page)
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]
    assert not broken


def test_the_names_that_the_pages_use_are_public():
    public = {"pk": pk.__all__, "pb": pb.__all__}
    for page in PAGES:
        used = re.findall(r"\b(pk|pb)\.(\w+)", read(page))
        assert not [name for prefix, name in used if name not in public[prefix]], page


def test_the_pages_that_the_code_mentions_exist():
    folders = "pallas_bench", "kernels", "models", "benchmarks", "examples", "tests"
    files = [path for folder in folders for path in (ROOT / folder).rglob("*.py")]
    files += [ROOT / "pyproject.toml", *ROOT.glob(".ci/*"), *ROOT.glob(".github/**/*.yml")]
    missing = [
        f"{path.relative_to(ROOT)}: {page}"
        for path in files
        for page in re.findall(r"docs/\w+\.md", path.read_text("utf-8"))
        if page not in PAGES
    ]
    assert not missing


def test_the_readme_links_every_page():
    linked = {target for target, _ in links("README.md")}
    assert not [page for page in PAGES[1:] if (ROOT / page).resolve() not in linked]


def test_the_written_pages_stay_short():
    words = {page: len(read(page).split()) for page in WRITTEN}
    assert sum(words.values()) < MAX_WORDS, words


def test_the_page_of_flags_has_every_flag_and_no_other():
    listed = re.findall(r"^\| `--(\w+)", read("docs/flags.md"), re.MULTILINE)
    assert set(listed) == set(flags.define())


def test_the_page_of_flags_has_each_default():
    values = flags.define()
    rows = re.findall(r"^\| `--(\w+)[^|]*\|([^|]*)\|.*\|$", read("docs/flags.md"), re.MULTILINE)
    for name, cell in rows:
        if (default := values[name].default_unparsed) not in (None, "") and default is not False:
            assert cell.strip(" `") == str(default), name


def test_the_page_of_flags_has_every_extra_variable_and_exit_status():
    page = read("docs/flags.md")
    extras = tomllib.loads(read("pyproject.toml"))["project"]["optional-dependencies"]
    source = "".join(map(read, ROOT.glob("kernels/pallas_kernels/*.py")))
    variables = re.findall(r'"(PALLAS_[A-Z_]+)"', source)
    assert variables and not [x for x in (*extras, *variables) if f"| `{x}` |" not in page]
    assert all(f"| {status.value} |" in page for status in Exit)


def test_the_page_of_flags_has_each_card_under_its_generation():
    rows = re.findall(r"^\| (sm_\d+) \|(.*)", read("docs/flags.md"), re.MULTILINE)
    listed = {name: arch for arch, cell in rows for name in re.findall(r"`(.*?)`", cell)}
    assert listed == {name: card.arch.name for name, card in CARDS.items()}


def test_the_readme_repeats_the_simulators_error_as_the_fit_wrote_it():
    (line,) = re.findall(r"\| H100 \| \*\*All\*\* \| (.*) \|", read("docs/predictions.md"))
    points, mean, percentile, *_ = line.split(" | ")
    readme = " ".join(read("README.md").split())
    assert f"On {points} published H100 times" in readme
    assert f"its mean error is {mean} and its 95th percentile is {percentile}." in readme


def test_the_cost_models_range_is_the_one_that_the_fit_wrote():
    low, high = COST_MODEL_RANGE
    assert f"published times are {low} to {high} times the model's" in read("docs/predictions.md")
