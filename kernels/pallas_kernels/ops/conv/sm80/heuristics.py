"""A convolution's search space: the `mma.sync` matmul's, ranked by that cost model."""

import dataclasses
import functools
import math

from pallas_kernels.core import ITEMSIZE, Kernel
from pallas_kernels.hardware.cards import Card
from pallas_kernels.ops.conv.config import ConvConfig, as_matmul_config
from pallas_kernels.ops.conv.problem import OPERANDS, Problem
from pallas_kernels.ops.conv.sm80.execute import execute
from pallas_kernels.ops.conv.sm80.plan import Plan, as_matmul
from pallas_kernels.ops.matmul.sm80 import cost
from pallas_kernels.ops.matmul.sm80 import heuristics as matmul
from pallas_kernels.sm80.instructions import CHUNK
from pallas_kernels.tuning.ranking import interleaved
from pallas_kernels.tuning.tunable import Prediction


@functools.lru_cache(maxsize=1024)
def _ranked(problem: Problem, card: Card, given: ConvConfig) -> list[Plan]:
    plans = matmul.ranked_by(
        lambda tiles: _predict(Plan(problem, tiles)).seconds,
        as_matmul(problem),
        card,
        as_matmul_config(given),
    )
    return [Plan(problem, tiles) for tiles in plans]


def _predict(plan: Plan) -> Prediction:
    problem, itemsize = plan.problem, ITEMSIZE[plan.problem.dtype]
    shapes = (problem.shapes[name] for name in OPERANDS[problem.computes])
    copies = [math.prod(shape) * itemsize for shape in shapes if shape[-1] * itemsize % CHUNK]
    prediction = cost.predict_tiles(plan.tiles, problem.bytes, copies)
    useful_share = problem.flops / plan.tiles.problem.flops
    return dataclasses.replace(prediction, slot_use=prediction.slot_use * useful_share)


KERNEL = Kernel(
    ranked=_ranked,
    execute=execute,
    predict=_predict,
    search_order=lambda plans: interleaved(plans, lambda plan: matmul.family(plan.tiles)),
)
