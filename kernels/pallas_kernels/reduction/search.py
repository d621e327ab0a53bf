"""The configs of the memory-bound kernel, which is the same on every generation."""

import dataclasses
import inspect
import itertools
import math
from collections.abc import Hashable, Iterator
from typing import Any

from pallas_kernels.hardware import Card
from pallas_kernels.op import Op
from pallas_kernels.reduction.geometry import (
    CLUSTERS,
    THREADS,
    VECTOR_BYTES,
    Geometry,
    Problem,
    RowConfig,
    label,
)
from pallas_kernels.reduction.kernel import execute
from pallas_kernels.search import Costs, Kernel, Work, options, with_first
from pallas_kernels.tuning import fields_of

LINE_BYTES = 128
# A thread with this many values has several loads in flight, and an SM has room for many blocks.
COMFORTABLE_VALUES = 32
WORTH_SPLITTING_BYTES = 2**15  # One block reads less than this in the time of a second launch.
OVERLAPPING_BLOCKS = 3
EXTRA_TRAFFIC = 0.05  # What a default may move beyond the least, where a cluster can help.


class Rows(Kernel[Problem, RowConfig, Geometry]):
    family = "sm80"
    execute = staticmethod(execute)

    def candidates(self, problem: Problem, card: Card, given: RowConfig) -> Iterator[Geometry]:
        for fields in _candidates(problem, card, given):
            yield Geometry(problem=problem, card=card, **fields | fields_of(given))

    def config_errors(self, plan: Geometry) -> Iterator[str]:
        return plan.config_errors()

    def distance(self, plan: Geometry) -> tuple[int, ...]:
        return (plan.resident,)

    def costs(self, plan: Geometry) -> Costs:
        op, sms = plan.problem.op, plan.card.sms
        busy_sms = min(plan.blocks * plan.parts * plan.blocks_per_row, sms)
        read_bytes = plan.problem.matrices * plan.rows * plan.problem.width * plan.problem.itemsize
        passes = 1 + plan.streamed
        one_pass = Work(sm_bytes=read_bytes / busy_sms, hbm_bytes=plan.bytes_moved / passes)
        # XLA merges the parts' statistics, and adds up the blocks' column totals.
        merges = bool(op.summarize and plan.parts > 1) + bool(op.column_reductions)
        return Costs(
            launches=[one_pass] * passes + [Work()] * merges,
            slot_use=busy_sms / sms,
            bytes_moved=plan.bytes_moved,
        )

    def rank(self, plan: Geometry) -> tuple[float, ...]:
        """Candidates come best first. Only a plain column sum goes by how it fills the card."""
        op = plan.problem.op
        return (-self.costs(plan).slot_use,) if op.column_reductions and not op.summarize else ()

    def reorder(self, plans: list[Geometry]) -> list[Geometry]:
        launches: dict[Hashable, Geometry] = {}  # Configs that come to the same launch count once.
        for x in plans:
            launches.setdefault(
                (x.threads, x.segment, x.resident, x.blocks, x.blocks_per_group, x.blocks_per_row),
                x,
            )
        plans = list(launches.values())
        if plans[0].problem.op.reduces_both_ways:
            return with_first(_clustered(plans), plans)
        return with_first(_shared(plans), plans) if plans[0].resident else plans

    def modules(self, problem: Problem) -> list[str]:
        """The op's own functions reach the kernel as data, so `code_hash` cannot follow a name."""
        functions = (x for x in vars(problem.op).values() if inspect.isfunction(x))
        return super().modules(problem) + sorted({function.__module__ for function in functions})


def _shared(plans: list[Geometry]) -> Geometry:
    """The smallest cluster that fills the card and leaves an SM room for several blocks.

    Then one block's loads overlap another's arithmetic.
    """

    def cost(plan: Geometry) -> tuple[int, float, int]:
        filled = min(plan.rows * min(plan.blocks_per_row, plan.segments), plan.card.sms)
        return -min(plan.resident_blocks, OVERLAPPING_BLOCKS), -filled, plan.blocks_per_row

    return min((plan for plan in plans if plan.resident), key=cost)


def _clustered(plans: list[Geometry]) -> Geometry:
    """The first plan, with the smallest cluster that keeps the traffic within `EXTRA_TRAFFIC`.

    Where overlapping loads put that out of reach, the partial sums alone are held to it.
    """
    first, least = plans[0], plans[0].problem.bytes

    def cost(plan: Geometry) -> tuple[bool, float, int]:
        return (
            plan.bytes_moved - least > EXTRA_TRAFFIC * least,
            max(plan.partial_bytes, EXTRA_TRAFFIC * least),
            -min(plan.blocks, max(CLUSTERS)),  # A cluster spreads a few rows at no cost.
        )

    return min((p for p in plans if dataclasses.replace(first, cluster=p.cluster) == p), key=cost)


def _candidates(problem: Problem, card: Card, given: RowConfig) -> Iterator[dict[str, Any]]:
    op, names = problem.op, ("threads", "segment", "resident", "blocks_per_sm", "cluster")
    # Norm gradients hold so much that few blocks fit on an SM.
    occupancies = ((2, 3, 4) if op.summarize else (6, 4, 12)) if op.column_reductions else (1,)
    # A cluster is no use to a card that it would fill.
    clusters = CLUSTERS if op.summarize and op.emit and card.sms > max(CLUSTERS) else (1,)
    for threads in options(given, "threads", *_thread_counts(problem)):
        plans = _row_plans(problem, card, threads)
        for plan, *rest in itertools.product(plans, occupancies, clusters):
            yield dict(zip(names, (threads, *plan, *rest), strict=True))
    line = LINE_BYTES // problem.itemsize
    if op.column_reductions and not op.summarize and problem.width % line == 0:
        for lines in (4, 1):  # Strips of whole lines, for a matrix with few rows to share out.
            yield dict(zip(names, (8, lines * line, False, occupancies[0], 1), strict=True))


def _thread_counts(problem: Problem) -> list[int]:
    """A warp or less needs no barrier to reduce, so it takes the rows that it can hold."""
    width = problem.width
    vector = math.gcd(width, VECTOR_BYTES // problem.itemsize)
    most = math.gcd(width // vector, 32)
    # Eight threads already read whole 128-byte lines.
    counts = [t for t in (8, 16, 32) if t <= most] or [most]
    counts.sort(
        key=lambda t: (width // t > COMFORTABLE_VALUES, abs(width // t - COMFORTABLE_VALUES))
    )
    if width < THREADS:
        return counts
    held = [t for t in counts if width // t <= min(64, problem.op.values_per_thread)]
    held = [t for t in held if problem.rows >= THREADS // t]
    comfortable = held and width // held[0] <= COMFORTABLE_VALUES
    return [*held, THREADS] if comfortable else [THREADS, *held]


def _row_plans(problem: Problem, card: Card, threads: int) -> list[tuple[int, bool]]:
    """Values of `segment` and `resident`. Those that turn out not to fit are dropped later."""
    op, width = problem.op, problem.width
    misaligned = problem.rows > 1 and width * problem.itemsize % VECTOR_BYTES
    # One more window lets the shifted interior be all 128-bit loads.
    edge = THREADS if threads == THREADS and misaligned else 0
    sizes = [v for v in (COMFORTABLE_VALUES, 64, 16) if v <= op.values_per_thread]
    if problem.rows * width < 2 * card.sms * threads * COMFORTABLE_VALUES:
        sizes.sort()  # More blocks, to fill the card.
    split = [(size * threads + edge, False) for size in sizes if size * threads + edge < width]
    whole = [(width, False)]
    if width > threads * op.values_per_thread + edge:
        # A resident row leaves room for few blocks, so each needs all the loads that it can hold.
        longest = threads * op.values_per_thread
        whole = [(longest + edge, True), (longest // 2 + edge, True)]
    shared = whole[0][1] and op.emit and not op.column_reductions
    blocks = problem.rows * (card.arch.max_cluster if shared else 1)
    few_long_rows = blocks < card.sms / 2 and width * problem.itemsize > WORTH_SPLITTING_BYTES
    # Statistics want the whole row, unless that would leave most of the card idle.
    keep_whole = not few_long_rows if op.summarize else width <= 2 * threads * COMFORTABLE_VALUES
    return [*whole, *split] if keep_whole else [*split, *whole]


REDUCTION = Op[Problem, RowConfig, Geometry](
    name=lambda problem: problem.op.name,
    config_type=RowConfig,
    label=lambda problem, config: label(config),
    kernels=(Rows(),),
)
