"""The grouped matmul's search space on `mma.sync`, ranked by the dense kernel's cost model."""

import dataclasses
import functools
from collections.abc import Sequence

from pallas_kernels.core import Kernel
from pallas_kernels.hardware.cards import Card
from pallas_kernels.ops.matmul.config import MatmulConfig
from pallas_kernels.ops.matmul.grouped.problem import GroupedProblem
from pallas_kernels.ops.matmul.grouped.sm80.kernel import execute
from pallas_kernels.ops.matmul.grouped.sm80.plan import Plan
from pallas_kernels.ops.matmul.sm80 import cost
from pallas_kernels.ops.matmul.sm80 import heuristics as dense
from pallas_kernels.tuning.ranking import interleaved
from pallas_kernels.tuning.tunable import ConfigError, Prediction

FIELDS = ("stages", "tile_m", "tile_n", "tile_k", "split_k", "panel", "warps_m", "warps_n", "tma")


@functools.lru_cache(maxsize=256)
def _ranked(problem: GroupedProblem, card: Card, given: MatmulConfig) -> list[Plan]:
    if (given.split_k or 1) > 1:
        raise ConfigError("ragged_dot does not split k")
    if problem.weight_gradient and given.tma:
        raise ConfigError("the weights' gradient needs tma=False, to stop at a group's last row")
    given = dataclasses.replace(
        given, split_k=1, tma=False if problem.weight_gradient else given.tma
    )
    plans = dense.ranked_by(
        lambda typical: _predict(Plan(problem, typical)).seconds, problem.typical, card, given
    )
    return [Plan(problem, typical) for typical in plans]


def _predict(plan: Plan) -> Prediction:
    problem, (a, b, *_) = plan.problem, plan.tiles.sides
    copies = [a.bytes] * a.padded
    copies += [b.bytes * (1 if problem.weight_gradient else problem.groups)] * (
        plan.tiles.weights.copied
    )
    return cost.predict_tiles(plan.modelled, problem.bytes(problem.busy_groups), copies)


def _by_family(plans: Sequence[Plan]) -> list[Plan]:
    return interleaved(plans, lambda plan: dense.family(plan.typical))


KERNEL = Kernel(ranked=_ranked, execute=execute, predict=_predict, search_order=_by_family)
