"""A tuned config goes stale when its kernel's code changes, and at no other time."""

import itertools
import pathlib
import sys

import jax
import pytest

import pallas_kernels as pk
from pallas_kernels import code_hash, op
from pallas_kernels.hardware import CARDS, H100
from pallas_kernels.matmul.problem import Problem
from pallas_kernels.matmul.search import MATMUL
from support import spec

PROBLEM = Problem(m=256, n=256, k=256, dtype="bfloat16", out_dtype="bfloat16")
FILES = {
    "kernel.py": '''
from lib import shared
from lib.plan import Plan

def execute(plan: Plan, x: int) -> int:
    """Words."""
    if x < 0:
        raise ValueError("negative")
    return shared.scale(x) + plan.steps
''',
    "plan.py": """
class Plan:
    def __len__(self): return 10
    def steps(self): return 11
    def config_errors(self): yield "too many stages"
""",
    "shared/__init__.py": """
from math import sin as wave
FACTOR = 12
FACTOR += 15
TABLE = {}
TABLE["key"] = 16
TABLE.update(other=17)
def scale(x): return x * FACTOR + wave(TABLE)
def unused(x): return 13
""",
    "other_kernel.py": "def execute(): return 14",
}


@pytest.mark.parametrize(
    ("old", "new", "changes"),
    [
        ("Words.", "Other words.", False),
        ("x < 0:", "x  <  0:  # Why.\r", False),
        ('"negative"', 'f"{x} is negative"', False),
        ("x: int", "x: float", False),
        ("too many stages", "stages is too large", False),
        ("13", "0", False),
        ("14", "0", False),
        ("x < 0", "x < 1", True),
        ("10", "0", True),
        ("11", "0", True),
        ("12", "0", True),
        ("15", "0", True),
        ("16", "0", True),
        ("17", "0", True),
        ("sin as", "cos as", True),
        ("x * FACTOR", "x + FACTOR", True),
    ],
)
def test_only_code_that_the_kernel_uses_changes_the_hash(tmp_path, old, new, changes):
    assert sum(old in text for text in FILES.values()) == 1
    hashes = set()
    for version, replacement in enumerate((old, new)):
        root = tmp_path / str(version) / "lib"
        for name, text in FILES.items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_text(text.replace(old, replacement))
        hashes.add(code_hash.code_hash("lib.kernel", root=root))
    assert len(hashes) == 1 + changes


def test_a_module_that_is_not_there_is_refused():
    with pytest.raises(ValueError, match="absent is not a module"):
        code_hash.code_hash("pallas_kernels.absent")


def test_each_generations_kernel_has_a_hash_of_its_own():
    tunable = MATMUL.tunable(PROBLEM)
    hashes = {name: tunable.code_hash(CARDS[name], {}) for name in ("h100", "a100", "b200")}
    assert len(set(hashes.values())) == 3
    assert tunable.code_hash(H100, {"kernel": "sm80"}) == hashes["a100"]


def test_no_kernels_hash_covers_the_search_or_a_configs_errors():
    for kernel in MATMUL.kernels:
        source = "\n".join(code_hash.source_of(*kernel.modules(PROBLEM)))
        assert "def execute" in source
        assert not any(word in source for word in ("_errors(", "CONSTANTS_FILE", "def quantize("))


def test_nothing_is_hashed_unless_a_stored_config_is_for_this_problem(monkeypatch):
    monkeypatch.setattr(op, "code_hash", None)
    assert MATMUL.plan(PROBLEM, H100).problem == PROBLEM


# No other test has these shapes, so `jit` cannot skip a trace.
CALLS = {
    "matmul": (
        lambda a, w, bias: pk.matmul(a, w, bias=bias, activation="gelu"),
        spec((43, 256)),
        jax.eval_shape(lambda w: pk.quantize(w, dtype="int4"), spec((256, 256))),
        spec((256,)),
    ),
    "conv2d": (pk.conv2d, spec((11, 8, 8, 64)), spec((3, 3, 64, 64))),
    "attention": (pk.attention, *[spec((1, 128, 11, 64))] * 3),
    "layer_norm": (pk.layer_norm, spec((43, 512))),
}


@pytest.mark.parametrize(
    ("name", "card"), [*itertools.product(CALLS, ["h100", "a100"]), ("matmul", "b200")]
)
@pytest.mark.slow
def test_the_hash_covers_every_function_that_runs_while_a_kernel_is_traced(name, card, monkeypatch):
    ran, sources = set(), []

    def note(frame, event, _):
        code = frame.f_code
        ours = event == "call" and pathlib.Path(code.co_filename).is_relative_to(code_hash.ROOT)
        if ours and "<" not in code.co_qualname:
            ran.add(code.co_name)

    def watched(self, plan, *operands):
        kernel = self.kernel_of(plan)
        sources.extend(code_hash.source_of(*kernel.modules(plan.problem)))
        sys.setprofile(note)
        try:
            return kernel.execute(plan, *operands)
        finally:
            sys.setprofile(None)

    monkeypatch.setattr(op.Op, "run", watched)
    function, *arguments = CALLS[name]
    with pk.target(card):
        jax.eval_shape(lambda *arrays: function(*arrays), *arguments)
    assert len(ran) > 10
    assert {name for name in ran if f"def {name}" not in "\n".join(sources)} == set()
