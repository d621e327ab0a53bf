"""The `Op` that chooses a matmul's kernel and config. Each generation has its own search."""

from collections.abc import Callable, Hashable, Iterator
from typing import Any

from pallas_kernels.matmul.costs import MatmulSearch
from pallas_kernels.matmul.mma_sync_search import MmaSync
from pallas_kernels.matmul.plan import PlanOnMatmul, TiledPlan
from pallas_kernels.matmul.problem import MatmulConfig, Problem, label
from pallas_kernels.matmul.tcgen05_search import Tcgen05
from pallas_kernels.matmul.wgmma_search import Wgmma
from pallas_kernels.op import Op
from pallas_kernels.search import (
    Kernel,
)
from pallas_kernels.tuning import Config

WGMMA, MMA_SYNC, TCGEN05 = Wgmma(), MmaSync(), Tcgen05()
MATMUL = Op[Problem, MatmulConfig, TiledPlan](
    name=lambda problem: "matmul",
    config_type=MatmulConfig,
    label=lambda problem, config: label(config),
    kernels=(WGMMA, TCGEN05, MMA_SYNC),
)


class OnMatmul[OwnProblem: Hashable, C: Config, Tiles: TiledPlan](
    Kernel[OwnProblem, C, PlanOnMatmul[OwnProblem, C, Tiles]]
):
    """The kernel of another op that runs on a dense matmul's main loop, and obeys its rules."""

    dense: MatmulSearch[Any]  # `Tiles` is its type of plan, or a subclass of that.

    def __init__(self) -> None:
        def on_tiles(preferred: Callable[[Tiles], bool]) -> Callable[[PlanOnMatmul], bool]:
            return lambda plan: preferred(plan.tiles)

        self.family = self.dense.family
        self.preferences = [on_tiles(preferred) for preferred in self.dense.preferences]

    def config_errors(self, plan: PlanOnMatmul[OwnProblem, C, Tiles]) -> Iterator[str]:
        return self.dense.config_errors(plan.tiles)

    def distance(self, plan: PlanOnMatmul[OwnProblem, C, Tiles]) -> tuple[int, ...]:
        return self.dense.distance(plan.tiles)
