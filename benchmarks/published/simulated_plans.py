"""Compiles and simulates a seeded sample of our own plans, for the cost model to be fitted to.

These times are predictions. The simulator itself is fitted only to other people's kernels.
"""

import dataclasses
import functools
import hashlib
import pickle
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax

from pallas_bench.case import impl_named
from pallas_bench.codegen import compiler
from pallas_bench.predict.program import predict
from pallas_bench.predict.values import Operands
from pallas_bench.results.prediction import Prediction
from pallas_bench.suites.model_kernels.cases import case_for
from pallas_kernels.attention.problem import Problem as Attention
from pallas_kernels.attention.search import ATTENTION
from pallas_kernels.hardware import Card
from pallas_kernels.matmul.problem import Problem as Matmul
from pallas_kernels.matmul.search import MATMUL
from pallas_kernels.op import Op
from pallas_kernels.reduction.geometry import Problem as Rows
from pallas_kernels.reduction.ops import SOFTMAX
from pallas_kernels.reduction.search import REDUCTION
from pallas_kernels.search import Plan
from pallas_kernels.tuning import Config

NEAR = 1.25  # A runner-up is drawn from the plans predicted to be within this factor of the best.


class Trial(NamedTuple):
    """One problem on one card, with the simulator's seconds for each plan that it took."""

    card: Card
    op: Op[Any, Any, Any]
    problem: Any
    seconds: dict[Plan, float]


def trials(card: Card, folder: Path) -> Iterator[Trial]:
    """Simulates a few plans of each kind of problem. `folder` keeps the compiled programs."""
    for op, problem in _problems(random.Random(card.name)):
        trial = Trial(card, op, problem, {})
        for plan in _plans(op, problem, card):
            prediction = simulate(problem, card, plan.config, folder)
            if refusal := prediction.get("refused"):
                print(f"{card.name}: left out a plan for {problem.key}, since {refusal}")
            else:
                trial.seconds[plan] = prediction["time_ms"] / 1e3
        yield trial


def _problems(rng: random.Random) -> Iterator[tuple[Op[Any, Any, Any], Any]]:
    def matmul(ms: range, sides: range, weights: str) -> Matmul:
        m, n, k = rng.choice(ms), rng.choice(sides), rng.choice(sides)
        return Matmul(m, n, k, "bfloat16", "bfloat16", weights)

    large, short = range(2048, 8193, 512), range(256, 1025, 256)
    for weights in ("dense", "int8"):
        yield MATMUL, matmul(large, large, weights)
        yield MATMUL, matmul(range(16, 65, 16), range(4096, 7169, 512), weights)
    yield MATMUL, matmul(short, short, "dense")
    length, head_size = rng.choice([2048, 4096, 8192]), rng.choice([64, 128])
    yield ATTENTION, Attention(4, length, length, 16, 16, head_size, causal=True)
    yield ATTENTION, Attention(rng.choice([2, 4, 8]), 1, length, 32, 8, 128)
    rows, width = rng.choice([2048, 8192]), rng.choice([2048, 4096, 16384])
    yield REDUCTION, Rows(SOFTMAX, rows, width, "bfloat16")


def _plans(op: Op[Any, Any, Any], problem: Any, card: Card) -> list[Plan]:
    """Returns the default, the tuner's second choice, and one more that may be as fast."""
    plans = op.plans(problem, card, {})
    kernel = op.kernel_of(plans[0])
    default, second, *others = kernel.tuning_order(plans)
    slowest = NEAR * kernel.prediction(default).seconds
    near = [plan for plan in others if kernel.prediction(plan).seconds <= slowest]
    # Sorting by the config keeps the draw from depending on the order of near ties.
    drawn = sorted(near, key=lambda plan: _digest(problem.key, plan.config))[:1]
    return [default, second, *drawn]


def simulate(problem: Any, card: Card, config: Config, folder: Path) -> Prediction:
    """Predicts one call under this config, with a cold L2."""
    case = case_for(problem)
    assert case
    impl = impl_named(case, "pallas")
    assert impl.tunable
    fn = functools.partial(impl.fn, config=config)
    with compiler.tracing_for(card):
        args = jax.eval_shape(impl.prepare, *case.inputs) if impl.prepare else case.inputs
        jaxpr = jax.make_jaxpr(fn)(*args)
    code_hash = impl.tunable.code_hash(card, vars(config))
    path = folder / f"{_digest(card.name, case.name, config, code_hash, jax.__version__)}.pickle"
    if not path.exists():
        program = dataclasses.replace(compiler.compile_for(card, fn, *args), jaxpr=None)
        folder.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(".partial")
        partial.write_bytes(pickle.dumps(program))  # A jaxpr cannot be pickled.
        partial.replace(path)
    values = Operands(jaxpr, lambda: jax.tree.leaves(args))
    return predict(pickle.loads(path.read_bytes()), card, warm=False, values=values).prediction


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]
