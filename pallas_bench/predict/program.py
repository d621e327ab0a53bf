"""`predict`, which adds up the predicted times of a compiled program's launches.

It predicts what the harness's device clock measures: the time in which any of a call's kernels
runs. That has no gaps between launches, and no copies.
"""

import collections
import dataclasses
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple

from pallas_bench.codegen import launches
from pallas_bench.codegen.compiler import Program
from pallas_bench.codegen.launches import Launch
from pallas_bench.codegen.machine_code import MachineCode
from pallas_bench.codegen.products import Attention, Matmul
from pallas_bench.emulator.counters import Tally
from pallas_bench.predict import library, pallas, sites, traffic, xla
from pallas_bench.predict.library import Traffic
from pallas_bench.predict.values import Operands
from pallas_bench.predict.xla import Estimate
from pallas_bench.results.prediction import KernelPrediction, Prediction, Stall
from pallas_bench.simulator.constants import UNCHECKED_WIDENING
from pallas_bench.simulator.result import Simulation
from pallas_kernels.attention.problem import Problem
from pallas_kernels.hardware import Card

# These keep a stored row small.
MAX_XLA_KERNELS = 4  # The rest are merged into one.
MAX_DETAILED_KERNELS = 6  # Only the longest keep their stalls.
MAX_STALLS = 3  # For each role.
MIN_STALL_SHARE = 0.02

# A kernel may touch only a part of its operands, or take many times what they need.
ROOFLINE_RANGE = (0.5, 5.0)
OPEN_LOOP = "a loop's trips are decided at run time, so the time is that of one trip"
OPEN_LOOP_TRIPS = 100  # The high end of the range has this many.


class ProgramPrediction(NamedTuple):
    """What is predicted for one call of a program.

    Attributes:
      counts: For each source line, the counters of `emulator.counters.NAMES` in all the Pallas
        launches. It is None if the simulator refused any.
    """

    prediction: Prediction
    counts: dict[str, dict[str, float]] | None


@dataclasses.dataclass(frozen=True)
class _Timed:
    """A launch with the estimate of one of its calls. A Pallas launch has `code` and `outcome`."""

    launch: Launch
    estimate: Estimate
    code: MachineCode | None = None
    outcome: pallas.Outcome | None = None

    @property
    def ms(self) -> float:
        return 1e3 * self.launch.calls * self.estimate.seconds

    @property
    def low_ms(self) -> float:
        return 0 if self.launch.in_branch else 1e3 * self.launch.calls * self.estimate.low

    @property
    def high_ms(self) -> float:
        trips = OPEN_LOOP_TRIPS if self.launch.in_open_loop else 1
        return 1e3 * trips * self.launch.calls * self.estimate.high


def predict(
    program: Program,
    card: Card,
    *,
    warm: bool,
    values: Operands | None = None,
    flops: int | None = None,
    precision: str | None = None,
    copies: bool = False,
) -> ProgramPrediction:
    """Predicts one call of a program.

    Args:
      warm: The call before had the same inputs, so L2 may still hold them.
      values: Gives the operands that a kernel's branches depend on.
      flops: Those of the whole call. With `precision`, they give the roofline of a kernel that the
        simulator refuses.
      copies: Count copies between buffers too, as the wall clock does.
    """
    listed = [x for x in launches.listed(program.hlo) if x.calls and (copies or x.kind != "copy")]
    traffics = dict(zip((x.name for x in listed), traffic.of(listed, card, warm), strict=True))
    timed = [
        _Timed(launch, xla.estimate(launch, traffics[launch.name], card))
        for launch in listed
        if not launch.is_pallas
    ]
    codes = pallas.codes_by_launch(program)
    outcomes: dict[tuple[int, bool], pallas.Outcome] = {}
    refused = []
    for launch in (launch for launch in listed if launch.is_pallas):
        code = codes[launch.name]
        # Alone in its program, a kernel finds in L2 whatever it left there itself.
        in_l2 = warm if len(listed) == 1 else _reads_mostly_l2(launch, traffics[launch.name])
        if (key := (id(code), in_l2)) not in outcomes:
            outcomes[key] = pallas.simulate(code, launch, card, in_l2, values)
        if isinstance(run := outcomes[key], Simulation):
            estimate = Estimate(run.seconds, run.low, run.high, run.limit, run.checked)
            if run.checked and _is_quantised(launch):
                estimate = estimate.widened((1 / UNCHECKED_WIDENING, UNCHECKED_WIDENING))
            estimate = estimate._replace(low=max(estimate.low, run.least))
            timed.append(_Timed(launch, estimate, code, run))
        else:
            refused.append((launch, code, run))

    # The refused kernels share the FLOPs that no other launch accounts for, by their bytes.
    unexplained = max(0, (flops or 0) - sum(_flops(x, card, precision) for x in timed))
    refused_bytes = sum(launch.calls * launch.bytes for launch, _, _ in refused)
    for launch, code, reason in refused:
        own_flops = unexplained * launch.bytes / max(1, refused_bytes)
        estimate = _roofline(own_flops, precision, traffics[launch.name], card)
        timed.append(_Timed(launch, estimate, code, reason))
    return ProgramPrediction(_prediction(timed, card), None if refused else _counts(timed))


def predict_cudnn_attention(problem: Problem, card: Card) -> Prediction | None:
    """Predicts cuDNN's attention from its sizes, since it cannot be compiled without a card.

    Returns None for a problem with a window, a mask or a bias, which the model does not cover.
    """
    if problem.window or problem.segmented or problem.masked or problem.biased:
        return None
    heads, causal = problem.batch * problem.heads, problem.causal and not problem.cached
    forward = Attention(heads, problem.queries, problem.keys, problem.head_size, causal)
    rows = problem.heads * problem.queries + problem.kv_heads * problem.keys
    # The output is as large as q, v is as large as k, and each value has two bytes.
    moved = 2 * 2 * problem.batch * rows * problem.head_size
    passes = [(forward, moved)]
    if problem.gradients:
        passes.append((forward._replace(backward=True), 2 * moved))
    timed = [
        _Timed(
            Launch("cudnn", "attention", (), (), (), size, product),
            xla.attention(product, Traffic(size), card, xla.stored_fits()),
        )
        for product, size in passes
    ]
    return _prediction(timed, card)


def _is_quantised(launch: Launch) -> bool:
    """Whether a good part of a kernel's operands is in a type that no published kernel has."""
    narrow = (x for x in launch.operands if x.dtype not in ("f16", "bf16", "f32"))
    return 10 * sum(x.bytes for x in narrow) > sum(x.bytes for x in launch.operands)


def _reads_mostly_l2(launch: Launch, moved: Traffic) -> bool:
    return 2 * moved.l2 > launch.bytes - launch.written_bytes


def _flops(timed: _Timed, card: Card, precision: str | None) -> float:
    """Returns the FLOPs of all of a launch's calls. A kernel's follow from how busy it is."""
    if isinstance(timed.outcome, Simulation):
        busy_seconds = timed.outcome.busy.get("tensor cores", 0) * timed.ms / 1e3
        return busy_seconds * card.sustained_tflops * 1e12 * card.rate(precision)
    return timed.launch.calls * timed.launch.product.flops if timed.launch.product else 0


def _roofline(flops: float, precision: str | None, moved: Traffic, card: Card) -> Estimate:
    """Returns the longest of the times that a launch, its bytes and its FLOPs must take."""
    rate = library.peak_flops(card, precision) * (card.sustained_share if precision else 1)
    parts = {
        "launch": library.LAUNCH_SECONDS,
        "HBM": moved.hbm / (card.sustained_gbps * 1e9),
        "L2": moved.l2 / (card.l2_gbps * 1e9),
        "tensor cores" if precision else "arithmetic": flops / rate,
    }
    limit = max(parts, key=parts.__getitem__)
    seconds = parts[limit]
    return Estimate(seconds, seconds, seconds, limit, False).widened(ROOFLINE_RANGE)


def _counts(timed: Sequence[_Timed]) -> dict[str, dict[str, float]]:
    tally = Tally()
    for one in timed:
        if isinstance(one.outcome, Simulation):
            for site, counts in one.outcome.counts.items():
                for name, amount in counts.items():
                    tally.add(site, name, amount * one.launch.calls)
    return dict(tally.by_site)


def _prediction(timed: Sequence[_Timed], card: Card) -> Prediction:
    """Adds up the launches. Their errors have common causes, so their ranges add up too."""
    kernels = _kernels(timed)
    ms = sum(one.ms for one in timed)
    outcomes = [one.outcome for one in timed if one.code]
    simulated = bool(outcomes) and all(isinstance(outcome, Simulation) for outcome in outcomes)
    prediction: Prediction = {
        "time_ms": ms,
        "low_ms": _low_ms(timed),
        "high_ms": sum(one.high_ms for one in timed),
        "limit": _limit(timed),
        "by": "simulator" if simulated else "model",
        "card": card.name,
        "checked": 2 * sum(one.ms for one in timed if one.estimate.checked) > ms,
        "kernels": kernels,
    }
    if reasons := [kernel["refused"] for kernel in kernels if "refused" in kernel]:
        prediction["refused"] = reasons[0]
    elif any(one.launch.in_open_loop for one in timed):
        prediction["refused"] = OPEN_LOOP
    return prediction


def _low_ms(timed: Sequence[_Timed]) -> float:
    """Leaves out the branches of conditionals, but for the shortest launch if nothing else runs."""
    shortest = min((1e3 * one.estimate.low for one in timed), default=0)
    return sum(one.low_ms for one in timed) or shortest


def _limit(timed: Sequence[_Timed]) -> str:
    """Returns what binds for the largest part of the time."""
    groups = _grouped(timed, lambda one: one.estimate.limit)
    return groups[0][0].estimate.limit if groups else "launch"


def _grouped(timed: Iterable[_Timed], key: Callable[[_Timed], Hashable]) -> list[list[_Timed]]:
    """Returns the launches that share each key. The group that takes longest is first."""
    groups = collections.defaultdict(list)
    for one in timed:
        groups[key(one)].append(one)
    return sorted(groups.values(), key=lambda group: -sum(one.ms for one in group))


def _kernels(timed: Sequence[_Timed]) -> list[KernelPrediction]:
    """Returns a line for each Pallas kernel and for the longest of XLA's."""
    ours = _grouped((one for one in timed if one.code), _kernel_identity)
    names = [group[0].code.name for group in ours if group[0].code]
    kernels = []
    for place, (name, group) in enumerate(zip(names, ours, strict=True)):
        longest = max(group, key=lambda one: one.ms)
        if names.count(name) > 1 and longest.launch.results:
            name = f"{name} {_sizes(longest.launch.results[0].shape)}"
        kernel = _kernel(name, group)
        if isinstance(longest.outcome, str):
            kernel["refused"] = longest.outcome
        elif longest.outcome:
            kernel["by"] = "simulator"
            kernel["busy"] = {unit: round(x, 3) for unit, x in longest.outcome.busy.items()}
            if place < MAX_DETAILED_KERNELS:
                kernel["stalls"] = _stalls(longest.outcome)
        kernels.append(kernel)

    by_xla = _grouped((one for one in timed if not one.code), lambda one: _title(one.launch))
    kernels += [_kernel(_title(group[0].launch), group) for group in by_xla[:MAX_XLA_KERNELS]]
    if rest := [one for group in by_xla[MAX_XLA_KERNELS:] for one in group]:
        kernels.append(_kernel("XLA's other launches", rest))
    return sorted(kernels, key=lambda kernel: -kernel["time_ms"])


def _kernel_identity(timed: _Timed) -> Hashable:
    return id(timed.code), isinstance(timed.outcome, str)


def _kernel(name: str, group: Sequence[_Timed]) -> KernelPrediction:
    return {
        "name": name,
        "kind": "pallas" if group[0].code else "xla",
        "launches": sum(one.launch.calls for one in group),
        "time_ms": sum(one.ms for one in group),
        "low_ms": _low_ms(group),
        "high_ms": sum(one.high_ms for one in group),
        "limit": _limit(group),
        "by": "model",
    }


def _title(launch: Launch) -> str:
    """Names one of XLA's launches. Those with the same name share a line."""
    product = launch.product
    if isinstance(product, Attention):
        return "cuDNN attention, backward" if product.backward else "cuDNN attention"
    if isinstance(product, Matmul):
        sizes = (product.batch,) * (product.batch > 1) + (product.m, product.n, product.k)
        return f"{product.precision} {launch.kind} {_sizes(sizes)}"
    return {"fusion": "fusions", "copy": "copies"}.get(launch.kind, "sorts and other calls")


def _sizes(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape))


def _stalls(simulation: Simulation) -> list[Stall]:
    return [
        {
            "role": role.name,
            "cause": stall.cause,
            "site": sites.shortened(stall.site),
            "source": sites.source_line(stall.site),
            "share": round(stall.share, 3),
        }
        for role in simulation.roles
        for stall in role.stalls[:MAX_STALLS]
        if stall.share >= MIN_STALL_SHARE
    ]
