"""The matmul's search space, ranked by the cost model. Its first config is the heuristic."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator

from pallas_kernels.core import ITEMSIZE, Kernel
from pallas_kernels.hardware.cards import Card
from pallas_kernels.ops.matmul.config import MatmulConfig
from pallas_kernels.ops.matmul.problem import Problem
from pallas_kernels.ops.matmul.sm90 import cost, faults
from pallas_kernels.ops.matmul.sm90.execute import execute
from pallas_kernels.ops.matmul.sm90.plan import Plan
from pallas_kernels.tuning.ranking import combinations, interleaved, options, rank, refuse_any

ROWS = (64, 128, 256)
COLUMNS = (8, 16, 32, 64, 96, 128, 160, 192, 256)
SPLITS = (1, 2, 3, 4, 6, 8, 12, 16)
MOST_STAGES = 8
TIE = 1.05  # The cost model cannot tell apart times that are within this factor.
ACTIVATION_TIE = 1.1  # Ping-pong's smaller tiles are bound by L2, whose rate is only a lower bound.
# With more, what is left of a thread's 232 can be too little, and ptxas spills or serialises.
MOST_ACCUMULATOR_REGISTERS, MOST_PROMOTING = 128, 192


@functools.lru_cache(maxsize=1024)
def _ranked(problem: Problem, card: Card, given: MatmulConfig) -> list[Plan]:
    drafts, complete = _drafts(problem, card, given), functools.partial(finish, given)
    plans = rank(drafts, complete, _seconds, PREFERENCES)
    activates = not problem.thin and (problem.activation or problem.derivative)
    most = _seconds(plans[0]) * (ACTIVATION_TIE if activates else TIE)
    tied = itertools.takewhile(lambda plan: _seconds(plan) <= most, plans)

    def merits(plan: Plan) -> tuple[bool, bool, int]:
        """One launch is a sure gain. So, probably, is a full card or an overlapped activation."""
        fills = problem.thin and plan.busy_sms >= 0.9
        return plan.stored_parts == 1, plan.takes_turns if activates else fills, sharing(plan)

    best = max(tied, key=merits)
    return [best, *(plan for plan in plans if plan is not best)]


def sharing(plan: Plan) -> int:
    """The more tokens share each converted weight, the less conversion there is to hide."""
    format = plan.problem.format
    converts = format.in_registers and format.dequantizes and not plan.problem.thin
    return min(plan.columns, 128) if converts else 0


def _seconds(plan: Plan) -> float:
    return cost.predict(plan).seconds


def _family(plan: Plan) -> tuple[int, ...]:
    return plan.tile_m, plan.tile_n, plan.pingpong, plan.swap, plan.split_k, plan.cluster_k


def _drafts(problem: Problem, card: Card, given: MatmulConfig) -> Iterator[Plan]:
    tried = functools.partial(options, given)
    line = 128 // ITEMSIZE[problem.dtype]
    tile_ks = (line, 2 * line, 4 * line) if problem.thin else (line, 2 * line)
    # With few tiles, only splitting k can occupy the card.
    few_tiles = problem.batch * math.ceil(problem.m / 128) * math.ceil(problem.n / 256) < card.sms
    # Only as `wgmma`'s left operand is a ragged (k, n) array read without a copy.
    b = problem.format.operand(problem, ROWS[-1], line)
    may_swap = problem.thin or (given.tile_m or 64) % 64 or (b.ragged and b.axes[0] == "k")
    swaps = (False, True) if may_swap else (False,)
    for swap in tried("swap", *((True,) if problem.format.in_registers else swaps)):
        rows = useful(ROWS, problem.n if swap else problem.m, at_least=128)
        columns = useful(COLUMNS, problem.m if swap else problem.n, at_least=16)
        fields = {
            "tile_m": columns if swap else rows,
            "tile_n": rows if swap else columns,
            "tile_k": useful(tile_ks, problem.k, at_least=line),
            "pingpong": (False, True),
            "split_k": SPLITS if few_tiles else (1,),
            "multicast": ("none", "b", "a"),
        }
        for chosen in combinations(given, fields):
            draft = Plan(problem=problem, card=card, swap=swap, stages=1, panel=1, **chosen)
            if draft.split_k == 1 or not given.cluster_k:
                yield draft
            possible = card.arch.distributed_smem and draft.multicast == "none"
            if draft.split_k > 1 and True in tried("cluster_k", possible):
                yield dataclasses.replace(draft, cluster_k=True)


def useful(sizes: tuple[int, ...], extent: int, at_least: int) -> list[int]:
    """Drops sizes far above or below what the extent calls for."""
    covering = next((size for size in sizes if size >= extent), sizes[-1])
    return [size for size in sizes if min(covering, 32) <= size <= max(covering, at_least)]


def finish(given: MatmulConfig, draft: Plan) -> Plan:
    """As many stages as fit, and a panel that makes one wave's operands about equal in bytes."""
    refuse_any(faults.multiple_faults(draft), 2, not draft.pingpong)  # Ping-pong allows more tiles.
    refuse_any(faults.limit_faults(draft), 1, draft.accumulator_registers)
    room = draft.card.arch.smem_bytes - draft.smem_bytes - 2048  # Less alignment and barriers.
    if draft.inbox_in_stages:  # More stages can use what the inbox takes beyond this one.
        room += max(0, draft.inbox_bytes - draft.stage_bytes)
    stages = max(1, min(1 + room // draft.stage_bytes, MOST_STAGES, draft.k_tiles))
    a, b = draft.operands
    panel = 2 ** round(math.log2(max(1, draft.card.sms * b.tile_bytes / a.tile_bytes)) / 2)
    plan = dataclasses.replace(draft, stages=given.stages or stages, panel=given.panel or panel)
    refuse_any(faults.stage_faults(plan), 0, plan.smem_bytes)
    return plan


def _fits_registers(plan: Plan) -> bool:
    sums = plan.accumulator_registers
    if plan.problem.format.scales_both and plan.columns > 192:  # Each column has a scale too.
        return False
    return sums <= MOST_ACCUMULATOR_REGISTERS and sums + plan.partial_registers <= MOST_PROMOTING


def _has_busy_partner(plan: Plan) -> bool:
    problem = plan.problem
    busy = {"none": True, "a": problem.n > plan.tile_n, "b": problem.m > plan.tile_m}
    return busy[plan.multicast]


def _loads_whole_lines(plan: Plan) -> bool:
    return all(
        op.tile[-1] * ITEMSIZE[op.dtype] % 128 == 0 or op.tile[-1] >= op.shape[-1]
        for op in plan.operands
    )


def _neighbours(plan: Plan) -> list[dict[str, int]]:
    changes = [{"stages": stages} for stages in (plan.stages - 1, plan.stages // 2) if stages > 1]
    if plan.waves > 1:
        changes += [{"panel": panel} for panel in (plan.panel // 2, plan.panel * 2) if panel]
    return changes


PREFERENCES = (_fits_registers, _has_busy_partner, _loads_whole_lines)
KERNEL = Kernel(
    ranked=_ranked,
    execute=execute,
    predict=cost.predict,
    search_order=lambda plans: interleaved(plans, _family),
    neighbours=_neighbours,
)
