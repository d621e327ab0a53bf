"""Predicts our public functions at their default configs, and keeps each prediction on disk."""

import functools
import hashlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
from jax.extend.core import Jaxpr, subjaxprs

import pallas_bench
import pallas_kernels as pk
from pallas_bench.codegen import compiler
from pallas_bench.predict.program import predict
from pallas_bench.predict.values import Operands
from pallas_kernels.attention.search import ATTENTION
from pallas_kernels.files import write_atomically
from pallas_kernels.hardware import CARDS
from pallas_kernels.matmul.grouped.search import RAGGED_DOT
from pallas_kernels.matmul.search import MATMUL
from pallas_kernels.op import Op, recording_problems
from published.problems import Attention, Gated, Matmul, Published, Ragged

OPS: dict[type, Op[Any, Any, Any]] = {
    Matmul: MATMUL,
    Gated: MATMUL,
    Ragged: RAGGED_DOT,
    Attention: ATTENTION,
}


class Predicted(NamedTuple):
    """The simulator's prediction for a whole call, with any launches that XLA adds to ours.

    Attributes:
      is_default: False where the default is attention's fused backward pass, which the simulator
        cannot run. The prediction is then for the backward pass with two kernels.
      low: With `high`, the range of `seconds`.
      refused: Why the simulator could not run a kernel. The times then mean nothing.
    """

    config: str
    is_default: bool
    seconds: float
    low: float
    high: float
    limit: str
    launches: int
    spill_bytes: int
    refused: str | None


def predicted(published: Published, folder: Path) -> Predicted:
    """Predicts our time for a problem, with L2 as warm as it was for the published time."""
    card = CARDS[published.card]
    with pk.tuning_cache(None):
        with compiler.tracing_for(card):
            fn, args = published.problem.call()
            with recording_problems() as planned:
                jaxpr = jax.make_jaxpr(lambda *args: fn(*args))(*args)
            # A gradient's kernel is planned after that of the function.
            tunable = OPS[type(published.problem)].tunable(planned[-1])
            config = default = tunable.complete(card, {})
            if isinstance(published.problem, Attention) and vars(default)["fused_backward"]:
                config = tunable.complete(card, {"fused_backward": False})
                fn, args = published.problem.call(pk.AttentionConfig(**vars(config)))
        code = tunable.code_hash(card, vars(config)), list(_operations(jaxpr.jaxpr))
        facts = card, published.problem, published.warm, default, config, code, _predictor_hash()
        path = folder / f"{hashlib.sha256(repr(facts).encode()).hexdigest()[:24]}.json"
        if path.exists():
            return Predicted(**json.loads(path.read_text(encoding="utf-8")))
        program = compiler.compile_for(card, fn, *args)
    assert program.jaxpr is not None
    values = Operands(program.jaxpr, lambda: jax.tree.leaves(args))
    prediction = predict(program, card, warm=published.warm, values=values).prediction
    result = Predicted(
        config=tunable.label(config),
        is_default=config == default,
        seconds=prediction["time_ms"] / 1e3,
        low=prediction["low_ms"] / 1e3,
        high=prediction["high_ms"] / 1e3,
        limit=prediction["limit"],
        launches=sum(kernel["launches"] for kernel in prediction["kernels"]),
        spill_bytes=max(kernel.spill_bytes for kernel in program.kernels),
        refused=prediction.get("refused"),
    )
    folder.mkdir(parents=True, exist_ok=True)
    write_atomically(path, json.dumps(result._asdict()))
    return result


def _operations(jaxpr: Jaxpr) -> Iterator[str]:
    """Lists a program's operations, since a kernel's code hash leaves out those around it."""
    for equation in jaxpr.eqns:
        yield f"{equation.primitive} {[str(var.aval) for var in equation.outvars]}"
    for inner in subjaxprs(jaxpr):
        yield from _operations(inner)


@functools.cache
def _predictor_hash() -> str:
    """Hashes JAX's version, and the code and the constants that turn a program into a time."""
    digest, root = hashlib.sha256(jax.__version__.encode()), Path(pallas_bench.__file__).parent
    for pattern in ("simulator/*.py", "simulator/*.json", "predict/*.py", "predict/*.json"):
        for path in sorted(root.glob(pattern)):
            digest.update(path.read_bytes())
    return digest.hexdigest()
