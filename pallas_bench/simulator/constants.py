"""The simulator's constants: one table for each generation, in `constants.json`."""

import dataclasses
import functools
import json
import math
import pathlib
from typing import NamedTuple

from pallas_kernels.hardware import Card

TABLE = pathlib.Path(__file__).with_name("constants.json")
SCHEDULERS = 4  # In an SM. Each has its own arithmetic pipes and tensor core.
SMEM_BYTES_PER_CYCLE = 128
UNCHECKED_WIDENING = 1.15  # Of the widest spread that any card has.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Constants:
    """What the simulator knows about a generation. Times are in cycles, unless they say otherwise.

    `benchmarks/published/simulator_fit.py` fits those that it lists in `FREE`.
    The rest are latencies published for the H100 (FlashGPU-Sim, TileSight) or round estimates, and
    the other generations mostly borrow them. Ada and the RTX 5090 use Ampere's table.

    Attributes:
      smem_latency: From a load of shared memory, or a shuffle, to its result.
      special_latency: The same for the special function unit.
      arrive_latency: From an arrival at a barrier until the warps that wait there can see it.
      remote_latency: The same, from another block of the cluster.
      wait_cycles: What a wait on an mbarrier costs a warp, even if the phase has ended.
      tma_issue_cycles: What starting a TMA copy costs a warp.
      mma_latency: From an asynchronous MMA's last cycle on the tensor core to its result.
      mma_queue: How many of its asynchronous MMAs may be unfinished when a warp goes on.
      mma_sync_share: The share of the tensor cores' peak rate that `mma.sync` can reach.
      issue_cycles: What issuing an instruction takes, with the register conflicts and the misses
        of the instruction cache that stall counts leave out.
      load_latency: From a request for global memory to its first bytes, if they come from HBM.
      l2_latency: The same, if they come from L2.
      load_bytes_per_cycle: The most that one SM can receive from L2.
      store_bytes_per_cycle: The most that one SM can send to L2.
      l2_share: The share of L2 that holds distinct data. Each of its halves caches the other's.
      hbm_share: The share of the datasheet's bandwidth that kernels reach.
      warp_launch: From the end of a block to the start of the next in its place, for each warp.
      drain_cycles: What is added to that if the block has stored, until its stores have landed.
      tmem_interval: The least time between two blocks' starts, if they allocate tensor memory.
      launch_us: The microseconds of a launch in which no block runs.
      throttle_exponent: How steeply the power limit lowers the clock as the tensor cores get busy.
    """

    smem_latency: float
    special_latency: float
    arrive_latency: float
    remote_latency: float
    wait_cycles: float
    tma_issue_cycles: float
    mma_latency: float
    mma_queue: int
    mma_sync_share: float
    issue_cycles: float
    load_latency: float
    l2_latency: float
    load_bytes_per_cycle: float
    store_bytes_per_cycle: float
    l2_share: float
    hbm_share: float
    warp_launch: float
    drain_cycles: float
    tmem_interval: float
    launch_us: float
    throttle_exponent: float


@functools.cache
def stored_table() -> dict:
    return json.loads(TABLE.read_text(encoding="utf-8"))


def for_card(card: Card) -> Constants:
    return Constants(**stored_table()[card.arch.family]["constants"])


class Spread(NamedTuple):
    """The ratios of measured to predicted time between which nine in ten kernels lie."""

    low: float
    high: float
    checked: bool


def spread(card: Card) -> Spread:
    """Returns a card's own spread. If no times are published for it, it gets a wider one."""
    if own := stored_table()[card.arch.family]["spreads"].get(card.name):
        return Spread(own[0], own[1], checked=True)
    return unchecked_spread()


def unchecked_spread() -> Spread:
    known = [x for generation in stored_table().values() for x in generation["spreads"].values()]
    low, high = min(x[0] for x in known), max(x[1] for x in known)
    return Spread(low / UNCHECKED_WIDENING, high * UNCHECKED_WIDENING, checked=False)


def flops_per_cycle(card: Card) -> int:
    """Returns one SM's peak for bf16. Datasheets assume various clocks, but it is a power of 2."""
    return 2 ** round(math.log2(card.datasheet_tflops * 1e3 / card.sms / card.boost_ghz))
