"""benchmarks/update_api.py, and the page that it writes."""

import ast
import inspect
import re
import sys

import pytest

import pallas_kernels as pk
from pallas_bench.errors import UsageError
from support import ROOT

sys.path.append(str(ROOT / "benchmarks"))
import update_api


def test_the_page_is_up_to_date():
    fresh = update_api.page() == update_api.PAGE.read_text("utf-8")
    assert fresh, "docs/api.md is stale; run `python benchmarks/update_api.py`"


def test_each_signature_has_the_parameters_that_python_sees():
    for name, value in update_api.public_names().items():
        if inspect.ismodule(value):
            continue
        text = update_api.Entry.of(name, value).signature()
        assert not re.search(r"pallas_|_src|0x|<", text), text
        if text.startswith("class "):
            continue
        shown = ast.parse(f"def f{text.removeprefix(name)}: pass").body[0].args
        real = inspect.signature(value).parameters.values()
        for kind, listed in [
            (inspect.Parameter.POSITIONAL_ONLY, shown.posonlyargs),
            (inspect.Parameter.POSITIONAL_OR_KEYWORD, shown.args),
            (inspect.Parameter.KEYWORD_ONLY, shown.kwonlyargs),
        ]:
            assert [x.arg for x in listed] == [x.name for x in real if x.kind == kind], name


def test_aliases_and_constants_are_written_out():
    text = update_api.Entry.of("pk.norm_with_skip", pk.norm_with_skip).signature()
    assert "norm: RMSNorm | LayerNorm" in text
    assert "epsilon: float = 1e-06" in update_api.Entry.of("pk.rms_norm", pk.rms_norm).signature()


def test_a_new_public_name_must_be_given_a_topic(monkeypatch):
    monkeypatch.setattr(pk, "__all__", [*pk.__all__, "gemm"])
    monkeypatch.setattr(pk, "gemm", pk.matmul, raising=False)
    with pytest.raises(UsageError, match=r"(?s)benchmarks/update_api\.py.*add pk\.gemm to TOPICS"):
        update_api.page()


@pytest.mark.parametrize(
    ("source", "problem"),
    [
        ("def f(x): pass", "f has no docstring"),
        ('class f:\n "A class."\n def g(self): pass', "f.g has no docstring"),
        (r'def f(x): "Adds.\n\nArgs:\n  x: One.\n  y: Two."', "f lists 'y' under Args"),
        (r'def f(x): "Adds.\n\nArgs:\n  x: One.\n\n  y: Two."', "f lists 'y' under Args"),
        (r'def f(x, y): "Adds.\n\nArgs:\n  x: One."', "f does not describe 'y'"),
        ('class f:\n "Holds.\\n\\nAttributes:\\n  y: Two."', "f lists 'y' under Attr"),
    ],
)
def test_a_faulty_docstring_is_reported(source, problem):
    (found,) = update_api.problems(update_api.Entry("f", ast.parse(source).body[0], pk))
    assert found.startswith(problem)
