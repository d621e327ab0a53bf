"""Compiles one row, calls it and judges its result: on the device, or without a card."""

import functools
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from pallas_bench.case import Case, Given, tree_bytes
from pallas_bench.codegen import compiler, requirements
from pallas_bench.emulator.context import Emulation, knows
from pallas_bench.emulator.counters import Tally
from pallas_bench.emulator.hazards import NotEmulated
from pallas_bench.errors import Unsupported
from pallas_bench.measure import accuracy, device, inputs
from pallas_bench.worker import binding, counting, rates
from pallas_bench.worker.binding import Job

PROVES_NOTHING = "the check proves nothing"
NO_REFERENCE = "there is no baseline= or reference= to compare with"


class FirstCall(NamedTuple):
    compiled: Callable[..., Any]
    ms: float
    result: Any


def nothing_to_compare(result: Any, *inputs: Any) -> Any:
    """Serves as the `expected` of a case for which `bench` was given no reference."""
    return result


class Checker:
    """Judges results for one set of inputs. A reference is computed once, when first needed."""

    def __init__(self, case: Case, given: Sequence[Any]) -> None:
        self.given = given
        self._reference = functools.cache(lambda: accuracy.reference_output(case, given))
        self._rounding = functools.cache(functools.partial(accuracy.rounding_errors, case, given))

    def result(self, job: Job, output: Any) -> Any:
        return job.impl.finish(output, *self.given) if job.impl.finish else output

    def judge(
        self, job: Job, result: Any, masks: Sequence[np.ndarray] | None = None, when: str = ""
    ) -> accuracy.Verdict:
        """Records the verdict in the job's row. `when` starts the message of a wrong result."""
        job.begin()
        case, row = job.case, job.row
        held = accuracy.held_to(case, job.impl)
        if case.expected is nothing_to_compare:
            verdict = accuracy.Verdict(None, doubt=NO_REFERENCE)
        elif case.expected:
            expected = accuracy.expected_output(case, result, self.given)
            verdict = accuracy.judge(held, result, expected, masks)
        else:
            verdict = accuracy.judge(held, result, self._reference(), masks, self._rounding)
        if verdict.rel_error is not None:
            row.rel_error = max(row.rel_error or 0, verdict.rel_error)
        if verdict.problem:
            row.status, row.message = "wrong", when + verdict.problem
        elif not (verdict.doubt or verdict.blind_sample):
            # One check that could have failed is enough.
            job.proved = True
            row.clear_doubts()
        elif verdict.doubt and not job.proved:
            row.doubt(f"{PROVES_NOTHING}: {verdict.doubt}")
        return verdict

    def proves_nothing(self, case: Case) -> bool:
        return bool(accuracy.judge(case, self._reference(), self._reference()).doubt)


def first_checker(job: Job) -> Checker:
    """Returns the checker for a row's first check.

    By chance, a sum may be so near zero that an output of zeros would pass on the case's `scale`.
    An emulated row gets no second check, so such inputs are drawn again.
    """
    case, checker = job.case, Checker(job.case, job.make_inputs(job.row.impl))
    may_be_unlucky = job.row.interpreted and case.scale and not case.expected
    if may_be_unlucky and checker.proves_nothing(accuracy.held_to(case, job.impl)):
        return Checker(case, job.make_inputs(job.row.impl, "again"))
    return checker


def check(job: Job) -> tuple[Callable[..., Any], float]:
    """Checks a row. Returns its compiled function, and the milliseconds of its first call."""
    fn, checker = binding.bind(job), first_checker(job)
    if job.row.interpreted:
        fn, ms, result = _without_a_card(job, fn, checker)
    else:
        job.row.checked_on = "card" if job.impl.kind == "pallas" else None
        fn, ms, result = _first_call(job, fn, checker)
    checker.judge(job, result)
    return fn, ms


def compiled(job: Job, fn: Callable[..., Any], args: Sequence[Any]) -> jax.stages.Compiled:
    """Compiles a row's function. It refuses a Pallas row with no kernel that the card can run."""
    traced = jax.jit(fn, donate_argnums=range(job.impl.carry)).trace(*args)
    if job.impl.kind == "pallas":
        if not requirements.holds_kernel(traced.jaxpr):  # As under `pk.target("xla")`.
            raise binding.NoKernel
        requirements.check(traced.jaxpr, job.card)
    lowered = traced.lower()
    if not (options := dict(job.impl.compiler_options)):
        return lowered.compile()
    try:
        return lowered.compile(options)
    except jax.errors.JaxRuntimeError as error:
        cause = str(error).partition("\n")[0]
        raise Unsupported(f"XLA cannot compile it with {', '.join(options)}: {cause}") from None


def _without_a_card(job: Job, fn: Callable[..., Any], checker: Checker) -> FirstCall:
    """Makes the first call in the emulator, or in JAX's interpreter if that cannot be done."""
    row, card = job.row, job.card
    row.checked_size = "stand_in" if row.stands_in_for else "full"
    if compiler.available() and knows(card):
        row.checked_on = row.device = "emulator"
        try:
            with binding.emulating(emulation := Emulation(card, job.options.seed), job):
                return _first_call(job, fn, checker, emulation)
        except NotEmulated as error:
            row.warnings.append(f"checked in the interpreter, since {error}")
    row.checked_on = row.device = "interpreter"
    with binding.interpreting():
        return _first_call(job, fn, checker)


def _first_call(
    job: Job, fn: Callable[..., Any], checker: Checker, emulation: Emulation | None = None
) -> FirstCall:
    impl, row = job.impl, job.row
    args = jax.block_until_ready(job.arguments(checker.given))
    if impl.kind != "host":
        job.begin()
        start = time.perf_counter()
        fn = compiled(job, fn, args)
        row.compile_s = time.perf_counter() - start
        if not row.interpreted and (peak := device.peak_bytes(fn)):
            row.extra |= {"peak_bytes": peak} if job.case.counts else {}
            # The inputs are kept for the reference, beside whatever was made of them.
            beside = tree_bytes(checker.given) if impl.prepare or impl.carry else 0
            binding.require_memory(peak + beside, device.probe().memory_bytes)
        if isinstance(job.case.make_inputs, Given):  # Every row then has the same answer.
            inputs.spoil_free_memory(fn.out_info)
    if emulation:  # `prepare` may have launched kernels too.
        emulation.tally = Tally()
    job.begin()
    start = time.perf_counter()
    output = jax.block_until_ready(fn(*args))
    ms = (time.perf_counter() - start) * 1e3
    if emulation:
        counting.fill(row, emulation.tally, job.case, output, "emulator")
    if impl.describe:
        rates.fill_description(row, impl.describe(output, *checker.given))
    return FirstCall(fn, ms, jax.block_until_ready(checker.result(job, output)))
