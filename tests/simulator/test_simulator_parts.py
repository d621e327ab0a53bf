"""The simulator's parts, on inputs that are small enough to work out by hand."""

import collections
import dataclasses
import math

import numpy as np
import pytest

from pallas_bench.emulator import ptx
from pallas_bench.emulator.launch import Launch
from pallas_bench.simulator import census, constants, sass, traffic
from pallas_bench.simulator.flow import Flow
from pallas_bench.simulator.replay import Memory, Replay
from pallas_bench.simulator.result import NotSimulated
from pallas_bench.simulator.trace import Group, Step
from pallas_bench.simulator.walk import Kernel
from pallas_kernels.hardware import CARDS, H100


def counted(body, blocks=5, threads=64):
    """Returns how often each warp of each block runs the instruction `nanosleep`."""
    text = f""".target sm_80
    .visible .entry kernel(.param .u64 p) {{
    .reg .pred %p<4>; .reg .b32 %r<8>; .reg .b64 %rd<2>;
    {body}
    ret; }}"""
    flow = Flow(ptx.parse(text))
    launch = Launch((blocks, 1, 1), (1, 1, 1), (threads, 1, 1), 0, [bytes(8)], {})
    found = census.take(Kernel(flow, launch, [], blocks))
    marker = next(i for i, x in enumerate(flow.instructions) if x.opcode.startswith("nanosleep"))
    return found.counts[..., flow.block_of[marker]]


@pytest.mark.parametrize("seed", range(4))
def test_each_warp_goes_round_a_loop_as_often_as_its_longest_lane(seed):
    per_block, step = np.random.default_rng(seed).integers(1, 40, 2)
    trips = counted(f"""
        mov.u32 %r1, %ctaid.x; mov.u32 %r2, %tid.x; mad.lo.s32 %r3, %r1, {per_block}, %r2;
        mov.u32 %r4, 0; bra TEST;
        DONE: ret;
        BODY: nanosleep.u32 1; add.s32 %r4, %r4, {step};
        TEST: setp.lt.s32 %p1, %r4, %r3; @%p1 bra BODY; bra DONE;""")
    expected = [[math.ceil((per_block * b + t) / step) for t in (31, 63)] for b in range(5)]
    assert trips.tolist() == expected


def test_a_loop_that_polls_memory_ends_at_once():
    trips = counted("""
        POLL: nanosleep.u32 1; ld.acquire.gpu.global.u32 %r1, [%rd1];
        setp.ne.s32 %p1, %r1, 7; @%p1 bra POLL;""")
    assert (trips == 1).all()


def test_a_polling_loop_is_skipped_if_its_first_test_is_in_front_of_it():
    trips = counted("""
        ld.acquire.gpu.global.u32 %r1, [%rd1]; setp.eq.s32 %p1, %r1, 7; @%p1 bra DONE;
        POLL: ld.acquire.gpu.global.u32 %r2, [%rd1]; setp.ne.s32 %p2, %r2, 7; @%p2 bra POLL;
        DONE: nanosleep.u32 1;""")
    assert (trips == 1).all()


def test_a_loop_that_takes_its_work_from_an_atomic_counter_is_refused():
    with pytest.raises(NotSimulated, match="atom"):
        counted("""
            NEXT: atom.global.add.u32 %r1, [%rd1], 1; st.global.u32 [%rd1], %r1; nanosleep.u32 1;
            setp.lt.s32 %p1, %r1, 100; @%p1 bra NEXT;""")


def test_a_short_branch_on_the_data_takes_its_longer_side():
    trips = counted("""
        ld.shared.u32 %r1, [%r2]; setp.eq.s32 %p1, %r1, 0; @%p1 bra SKIP;
        nanosleep.u32 1;
        SKIP: add.s32 %r1, %r1, 1;""")
    assert (trips == 1).all()


def test_a_branch_on_the_data_around_a_barrier_is_refused():
    with pytest.raises(NotSimulated, match=r"ld\.shared\.u32"):
        counted("""
            ld.shared.u32 %r1, [%r2]; setp.eq.s32 %p1, %r1, 0; @%p1 bra SKIP;
            nanosleep.u32 1; bar.sync 0;
            SKIP: add.s32 %r1, %r1, 1;""")


def test_the_busiest_sm_is_the_one_that_gets_the_long_block_last():
    work = np.array([3, 3, 1, 9]).reshape(4, 1, 1) * 100
    share = census.busiest_share(census.Census(np.arange(4), work, 4), np.ones(1), places=2)
    assert share.members == [1, 3] and share.of_launch == pytest.approx(12 / 16, abs=0.01)


def listing(*lines):
    """Writes SASS as nvdisasm does. Each instruction has a stall count of 3."""
    code = "/* 0x0000000000000000 */\n/* 0x000fe60000000000 */"
    return "\n".join(x if x.endswith(":") else f"/*0000*/ {x} ; {code}" for x in lines)


def test_a_loop_that_is_left_by_a_call_keeps_what_follows_it():
    text = listing(
        ".L_x_0:", "FADD R0, R0, R1", "@P0 CALL.REL.NOINC `(.L_x_1)", "BRA `(.L_x_0)",
        ".L_x_1:", "STG.E [R2], R0", "EXIT", "NOP",
    )  # fmt: skip
    blocks = sass.basic_blocks(text)
    assert [x.opcode for x in blocks[-1]] == ["STG.E", "EXIT"]
    assert (blocks[0][0].stall, blocks[0][0].signals, blocks[0][0].waits) == (3, None, 0)


def test_machine_code_whose_stores_cannot_be_reached_is_refused():
    with pytest.raises(NotSimulated, match="cannot follow"):
        sass.basic_blocks(listing("EXIT", "STG.E [R2], R0"))


@pytest.mark.parametrize("seed", range(4))
def test_the_caches_misses_are_near_those_of_an_exact_lru_cache(seed):
    rng = np.random.default_rng(seed)
    tiles, capacity = rng.integers(0, rng.integers(400, 2000), 20_000), 200
    cache, missed = collections.OrderedDict(), 0
    for tile in tiles.tolist():
        missed += cache.pop(tile, True)
        cache[tile] = False
        if len(cache) > capacity:
            cache.popitem(last=False)
    estimate = traffic.misses(tiles, np.ones(len(tiles)), capacity).sum()
    assert 0.6 * missed < estimate <= missed  # The model lets some lines outlast the capacity.


def test_a_cycle_of_tiles_misses_only_once_if_it_fits_and_always_if_it_is_far_too_long():
    tiles, sizes = np.tile(np.arange(100), 10), np.ones(1000)
    assert traffic.misses(tiles, sizes, capacity=100).sum() == 100
    assert traffic.misses(tiles, sizes, capacity=10).sum() > 990


FREE_OF_OVERHEADS = dataclasses.replace(
    constants.for_card(H100), arrive_latency=0, wait_cycles=0, tma_issue_cycles=0, mma_latency=0
)


def replayed(*traces):
    groups = [Group(0, [4 * nth + 3]) for nth in range(len(traces))]
    for group, trace in zip(groups, traces, strict=True):
        group.steps = [Step(name, tuple(arguments), 0) for name, *arguments in trace]
    return Replay([groups], 1, False, {}, Memory(0, 0, latency=600), FREE_OF_OVERHEADS).now


@pytest.mark.parametrize(("stages", "cycles_a_step"), [(1, 800), (2, 400), (4, 200), (8, 200)])
def test_a_pipeline_hides_as_much_latency_as_its_stages_cover(stages, cycles_a_step):
    steps = 400
    producer, consumer = [("init", barrier, 1) for barrier in range(2 * stages)], []
    for step in range(steps):
        full, parity = step % stages, step // stages % 2
        producer += [("wait", stages + full, parity ^ 1), ("arrive", full, 1, 1)]
        producer += [("bulk_load", 0, 1, [(0, full)])]
        consumer += [("wait", full, parity), ("mma", 200, 0), ("commit", "mma")]
        consumer += [("wait_group", "mma", 0), ("arrive", stages + full, 1, 0)]
    assert replayed(producer, consumer) == pytest.approx(steps * cycles_a_step, rel=0.02)


def test_warps_that_wait_for_ever_are_refused():
    with pytest.raises(NotSimulated, match="wait for each other"):
        replayed([("init", 0, 1), ("wait", 0, 0)])


@pytest.mark.parametrize("name", CARDS)
def test_a_card_with_no_published_times_has_a_wider_range_than_any_that_has(name):
    own = constants.spread(CARDS[name])
    assert own.checked == (name in ("h100", "a100-40gb", "b200"))
    assert own.low < 1 < own.high
    for other in map(constants.spread, CARDS.values()):
        assert own.checked or not other.checked or (own.low < other.low and own.high > other.high)
