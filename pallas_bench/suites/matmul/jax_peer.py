"""Rows for the Hopper and Blackwell matmuls that JAX ships in `jax.experimental.pallas.ops.gpu`."""

import contextlib
import dataclasses
import functools
import itertools
import types
from typing import Any

import jax

from pallas_bench import compat
from pallas_bench.case import JAX_PALLAS, Impl, Peer
from pallas_bench.errors import Unsupported
from pallas_bench.suites.peers.jax_kernels import shipped
from pallas_kernels import hardware
from pallas_kernels.dtypes import ITEMSIZE
from pallas_kernels.matmul import search
from pallas_kernels.matmul.problem import Problem
from pallas_kernels.matmul.tcgen05_plan import Plan as BlackwellPlan
from pallas_kernels.matmul.wgmma_plan import Plan
from pallas_kernels.tuning import Tunable

TILE_K = 64
STAGING_BYTES = 2**15


@dataclasses.dataclass(frozen=True)
class PeerConfig:
    """A config of JAX's kernel. The tile is over our m and n, even if JAX multiplies transposes.

    With `multicast`, two blocks along m share b's tile. On Blackwell they multiply as a pair.
    """

    tile_m: int
    tile_n: int
    stages: int
    multicast: bool
    panel: int = 8


def impl(problem: Problem) -> Impl:
    """Returns the `jax_pallas` row for a problem."""
    listed = functools.partial(configs, problem)
    tunable = Tunable(
        JAX_PALLAS, problem.key, lambda *_: jax.__version__, PeerConfig, listed, label=_label
    )
    peer = functools.partial(Peer, JAX_PALLAS, kind="pallas", tunable=tunable, interpret=False)
    note = "JAX's own kernel, at the fitting config that our cost model (or tuning) favours"
    if not problem.format.in_registers:
        return peer(_dense, note=note)
    return peer(
        functools.partial(_mixed, out_dtype=problem.out_dtype),
        prepare=lambda a, b, *_: (b.T, a.T),
        finish=lambda out, a, b, *scales: out.T * scales[0] if scales else out.T,
        note=f"{note}. With int8 it multiplies transposes; transposing and scaling are untimed",
    )


def equal_config(problem: Problem, card: hardware.Card) -> dict[str, Any] | None:
    """Returns our config's fields for the peer's default tile and stages, if the peer can run."""
    with contextlib.suppress(Unsupported):
        config = configs(problem, card)[0]
        plan = (_blackwell_plan if _is_blackwell(card) else _plan)(problem, card, config)
        names = ("tile_m", "tile_n", "tile_k", "stages", "pingpong", "swap", "split_k", "multicast")
        return {name: getattr(plan, name) for name in names if hasattr(plan, name)}
    return None


@functools.lru_cache(maxsize=256)
def configs(problem: Problem, card: hardware.Card) -> list[PeerConfig]:
    """Returns the configs of JAX's kernel that fit, with the best predicted first."""
    if card.arch.family not in ("sm90", "sm100"):
        needs = "a Hopper or a data-centre Blackwell GPU"
        raise Unsupported(f"JAX's kernel needs {needs}, and {card.name} is {card.arch.name}")
    if problem.batch > 1:
        raise Unsupported("JAX's kernel has no batch axis")
    if _is_blackwell(card):
        return _blackwell_configs(problem, card)
    if problem.dtype == "float32":
        raise Unsupported("JAX's kernel reads b as (k, n), which tf32 cannot")
    dense = not problem.format.in_registers
    tile_ms = (64, 128, 256) if dense else (64, 128, 160, 256)
    fitting = []
    for tile_m, tile_n, multicast in itertools.product(tile_ms, (128, 256), (True, False)):
        stage = TILE_K * (2 * tile_m + (2 if dense else 1) * tile_n)
        stages = min((card.arch.smem_bytes - STAGING_BYTES - 1024) // stage, problem.k // TILE_K, 6)
        divides = problem.m % (tile_m << multicast) == problem.n % tile_n == problem.k % TILE_K == 0
        if divides and tile_m * tile_n <= 128 * 256:
            fitting.append(PeerConfig(tile_m, tile_n, stages, multicast))
    if not fitting:
        raise Unsupported("JAX's kernel needs m and k in multiples of 64, and n of 128")
    return sorted(fitting, key=lambda c: search.WGMMA.rank(_plan(problem, card, c)))


def _plan(problem: Problem, card: hardware.Card, config: PeerConfig) -> Plan:
    """Returns the plan of our Hopper kernel that is closest to a config, to predict its time."""
    swap = problem.format.in_registers
    rows = config.tile_n if swap else config.tile_m
    pingpong = rows < (256 if problem.format.paired else 128)
    fields: dict[str, Any] = vars(config) | {
        "multicast": "b" if config.multicast else "none",
        "split_k": 1,
    }
    return Plan(problem=problem, card=card, pingpong=pingpong, swap=swap, tile_k=TILE_K, **fields)


def _is_blackwell(card: hardware.Card) -> bool:
    return card.arch.family == "sm100"


def _blackwell_configs(problem: Problem, card: hardware.Card) -> list[PeerConfig]:
    halves = problem.weights == "dense" and ITEMSIZE[problem.dtype] == 2
    if not halves or problem.out_dtype != problem.dtype or problem.transpose_b:
        raise Unsupported(
            "JAX's Blackwell kernel needs a, a (k, n) b and a result of one 16-bit type"
        )
    fitting = []
    for tile_n, pair in itertools.product((256, 128), (True, False)):
        stage = 2 * TILE_K * (128 + (tile_n >> pair))
        stages = min((card.arch.smem_bytes - STAGING_BYTES - 2048) // stage, problem.k // TILE_K)
        if problem.m % (128 << pair) == problem.n % tile_n == problem.k % TILE_K == 0:
            fitting.append(PeerConfig(128, tile_n, stages, pair))
    if not fitting:
        raise Unsupported("JAX's Blackwell kernel needs m and n in multiples of 128, and k of 64")
    return sorted(fitting, key=lambda c: search.TCGEN05.rank(_blackwell_plan(problem, card, c)))


def _blackwell_plan(problem: Problem, card: hardware.Card, config: PeerConfig) -> BlackwellPlan:
    """Returns the closest plan of our Blackwell kernel.

    Our kernel multiplies the transposes, so the same MMAs give it the transposed tile.
    """
    fields: dict[str, Any] = vars(config) | {"tile_m": config.tile_n, "tile_n": config.tile_m}
    fields["multicast"] = "a" if config.multicast else "none"
    return BlackwellPlan(problem=problem, card=card, tile_k=TILE_K, split_k=1, **fields)


def _label(config: PeerConfig) -> str:
    multicast = " mc-b" if config.multicast else ""
    return f"{config.tile_m}x{config.tile_n}x{TILE_K} s{config.stages}{multicast}"


def _dense(a: jax.Array, b: jax.Array, config: PeerConfig) -> jax.Array:
    if _is_blackwell(hardware.current_card()):
        return _on_blackwell(a, b, config)
    module = shipped("hopper_matmul_mgpu")
    with _sized_for_the_target():
        axis = module.MatmulDimension
        theirs = module.TuningConfig(
            config.tile_m,
            config.tile_n // 2,
            TILE_K,
            config.stages,
            grid_minor_dim=axis.M,
            grid_tile_width=config.panel,
            wg_dimension=axis.N,
            cluster_dimension=axis.M if config.multicast else None,
        )
        return module.matmul(a, b, None, theirs)


def _on_blackwell(a: jax.Array, b: jax.Array, config: PeerConfig) -> jax.Array:
    module = shipped("blackwell_matmul_mgpu")
    theirs = module.TuningConfig(
        config.tile_m,
        config.tile_n >> config.multicast,  # It counts the columns of b that one block holds.
        TILE_K,
        config.stages,
        collective=config.multicast,
        grid_minor_dim=module.MatmulDimension.M,
        grid_tile_width=config.panel,
    )
    return module.matmul_kernel(a, b, theirs)


def _mixed(weights: jax.Array, tokens: jax.Array, out_dtype: str, config: PeerConfig) -> jax.Array:
    module = shipped("hopper_mixed_type_matmul_mgpu")
    with _sized_for_the_target():
        axis = module.MatmulDimension
        theirs = module.TuningConfig(
            config.tile_n // 2,
            config.tile_m,
            TILE_K,
            config.stages,
            epi_tile_n=32 if config.tile_m % 64 else 128 // ITEMSIZE[out_dtype],
            grid_minor_dim=axis.N,
            grid_tile_width=config.panel,
            wg_dimension=axis.M,
            cluster_dimension=axis.N if config.multicast else None,
        )
        return module.mixed_matmul_kernel(weights, tokens, out_dtype=out_dtype, config=theirs)


def _sized_for_the_target() -> contextlib.AbstractContextManager[object]:
    """Fakes the default device, from which JAX's Hopper kernels read the number of SMs."""
    card = hardware.current_card()
    capability = "{}.{}".format(*card.arch.capability)
    device = types.SimpleNamespace(core_count=card.sms, compute_capability=capability)
    return compat.default_device(lambda: device, card.arch.capability)
