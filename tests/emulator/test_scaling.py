"""The cost of a launch grows with its work and no faster. It is judged by counts and sizes."""

import gc
import itertools
import random
import sys
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
from handwritten import inputs_of, kernel_of, launch

import pallas_bench as pb
from pallas_bench.emulator import epoch_trees, grid
from pallas_bench.emulator.dependent_launch import Stream
from pallas_bench.emulator.hazards import Waivers
from pallas_bench.emulator.isa.common.atomics import OPERATIONS
from pallas_bench.emulator.memory import Memory
from pallas_bench.emulator.ordering import Access
from pallas_bench.emulator.sampling import Sampling
from pallas_bench.emulator.shared_memory import SharedMemory
from pallas_kernels.hardware import H100

COUNTER = "@lane0 atom.acq_rel.gpu.global.add.u32 a, [data], 1; fence.proxy.async"
# Even and odd blocks release different counters, so what the two know never becomes the same.
TWO_COUNTERS = """and.b32 a, block, 1; mad.wide.u32 at, a, 4, data;
@lane0 red.release.gpu.global.add.u32 [at], 1;
ld.acquire.gpu.global.b32 a, [data]; ld.acquire.gpu.global.b32 a, [data+4]"""
# Each block waits for the flag of the one before, and adds to its sum, as in stream-K.
CHAIN = """mad.wide.u32 at, block, 8, data; setp.eq.u32 p, block, 0; @p bra GO;
WAIT: ld.acquire.gpu.global.b32 a, [at]; setp.eq.u32 p, a, 0; @p bra WAIT;
GO: ld.global.b32 b, [data+4]; add.u32 b, b, 1; st.global.b32 [data+4], b;
st.release.gpu.global.b32 [at+8], 1"""
BARRIER = """@lane0 red.release.gpu.global.add.u32 [data], 1; mov.u32 b, %nctaid.x;
WAIT: ld.acquire.gpu.global.b32 a, [data]; setp.lt.u32 p, a, b; @p bra WAIT"""
# The block that takes the last ticket reads the part of another.
LAST_ONE_SUMS = """mad.wide.u32 at, block, 4, data; st.global.b32 [at+4], 7;
@lane0 atom.{order}.gpu.global.add.u32 a, [data], 1; setp.eq.u32 p, a, 39; @!p ret;
mad.wide.u32 at, {reader}, 4, data; ld.global.b32 b, [at+4]; st.global.b32 [data+512], b"""


def grid_of(kernel, **options):
    return grid.Grid(kernel, inputs_of(kernel), H100, 0, Waivers(), Stream(), **options)


def calls_in(fn):
    """Counts the calls of Python and C functions that `fn` makes."""
    calls = itertools.count()
    sys.setprofile(lambda *event: next(calls))
    try:
        fn()
    finally:
        sys.setprofile(None)
    return next(calls)


@pytest.mark.parametrize(
    "code", [COUNTER, TWO_COUNTERS, CHAIN, BARRIER], ids=["one", "two", "chain", "barrier"]
)
def test_eight_times_the_blocks_make_about_eight_times_the_calls(code):
    few, many = (calls_in(grid_of(kernel_of(code, n, words=1024)).run) for n in (32, 256))
    assert many < 12 * few


@pytest.mark.parametrize("seed", range(3))
def test_a_chain_orders_every_block_and_a_relaxed_one_does_not(seed):
    assert launch(kernel_of(CHAIN, 40), seed)[1] == 40
    for order in ("acquire", "release"):
        with pytest.raises(pb.Hazard, match=r"^race"):
            launch(kernel_of(CHAIN.replace(order, "relaxed"), 40), seed)


def test_the_last_block_is_ordered_after_all_the_others():
    for reader in (0, 16, 17, 39):
        code = LAST_ONE_SUMS.format(order="acq_rel", reader=reader)
        assert launch(kernel_of(code, 40))[128] == 7
    for order in ("acquire", "release"):
        with pytest.raises(pb.Hazard, match=r"^race"):
            for reader in (0, 1):  # One of the two may be the last block itself.
                launch(kernel_of(LAST_ONE_SUMS.format(order=order, reader=reader), 40))


@pytest.mark.parametrize("seed", range(4))
def test_a_block_that_polls_two_addresses_sees_either_change(seed):
    code = """setp.eq.u32 p, block, 0; @p st.release.gpu.global.b32 [data], 1; @p ret;
    WAIT: ld.acquire.gpu.global.b32 a, [data]; ld.acquire.gpu.global.b32 b, [data+4];
    or.b32 a, a, b; setp.eq.u32 p, a, 0; @p bra WAIT"""
    assert launch(kernel_of(code, 6), seed)[0] == 1
    with pytest.raises(pb.Hazard, match=r"^deadlock"):
        launch(kernel_of(code.replace("[data], 1", "[data+8], 1"), 6), seed)


@pytest.mark.parametrize("seed", range(3))
def test_merged_trees_agree_with_dictionaries(seed):
    rng = random.Random(seed)
    clusters = [rng.randrange(16) << 4 * rng.randrange(6) for _ in range(30)]
    pool = []
    for cluster in clusters * 2:
        epochs = np.array([rng.randrange(1, 4) for _ in range(3)], np.int32)
        pool.append((epoch_trees.leaf(cluster, epochs), {cluster: epochs}))
    for _ in range(300):
        (a, in_a), (b, in_b) = rng.sample(pool, 2)
        both = in_a | {key: np.maximum(x, in_a.get(key, 0)) for key, x in in_b.items()}
        pool.append((epoch_trees.merge(a, b), both))
    for (tree, wanted), cluster in itertools.product(pool, clusters):
        assert np.array_equal(epoch_trees.find(tree, cluster), wanted.get(cluster))


@pytest.mark.parametrize("places", [1, 5, 1000])
@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        *(("add", dtype) for dtype in (np.uint32, np.float32, np.float16, ml_dtypes.bfloat16)),
        ("max", ml_dtypes.bfloat16),
        ("inc", np.uint32),
        ("exch", np.uint32),
    ],
)
def test_lanes_at_one_address_take_turns(name, dtype, places):
    rng = np.random.default_rng(0)
    start, operand = (rng.uniform(0, 40, (n, 2)).astype(dtype) for n in (places, 32))
    rows, wanted, seen = rng.integers(places, size=32), start.copy(), []
    for row, value in zip(rows, operand, strict=True):
        seen.append(wanted[row].copy())
        wanted[row] = OPERATIONS[name](wanted[row], value)
    memory, access = Memory("memory", start.view(np.uint8).ravel()), Access(None, 1, None, False)
    old = memory.update(rows * start[0].nbytes, OPERATIONS[name], [operand], access)
    assert old.tobytes() == np.array(seen).tobytes()
    assert memory.data.tobytes() == wanted.tobytes()


@pytest.mark.parametrize("listed", [0, 20])
def test_each_seed_runs_every_block_once_in_an_order_of_its_own(listed, monkeypatch):
    monkeypatch.setattr(grid, "MAX_LISTED", listed)
    code = """@lane0 atom.global.add.u32 a, [data], 1; mad.wide.u32 at, block, 4, data;
    @lane0 st.global.b32 [at+4], a"""
    orders = {tuple(launch(kernel_of(code, 20), seed)[1:21]) for seed in range(4)}
    assert len(orders) == 4 and all(sorted(order) == [*range(20)] for order in orders)


def test_a_sample_of_a_huge_grid_takes_little_memory():
    kernel, sampling = kernel_of("mov.u32 a, 0", 2**23), Sampling(H100, budget=1)
    tracemalloc.start()
    try:
        sampling.launch(kernel, inputs_of(kernel))
        assert tracemalloc.get_traced_memory()[1] < 2**22
    finally:
        tracemalloc.stop()
    assert sampling.grids[0].clusters_run == 3


def test_a_finished_block_is_freed_without_the_collector():
    def alive():
        return sum(type(x) is SharedMemory for x in gc.get_objects())

    gc.disable()
    try:
        before = alive()
        launch(kernel_of("st.shared.b32 [tile], 1; bar.sync 0", blocks=20, warps=2))
        assert alive() <= before + 1
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("code", "blocks"),
    [("LOOP: bra LOOP", 1), ("LOOP: bar.sync 0; bra LOOP", 1), ("mov.u32 a, 0", 2**30)],
)
def test_a_launch_stops_at_its_limit(code, blocks):
    limited = grid_of(kernel_of(code, blocks, warps=2), max_instructions=500)
    with pytest.raises(grid.TooMuchWork, match=f"limit of 500 .* of its {blocks:,} blocks"):
        limited.run()
    assert 500 < limited.instructions < 600


def test_a_sample_gives_up_on_a_loop_that_never_waits(monkeypatch):
    monkeypatch.setattr(grid, "MAX_SAMPLE_WORK", 500)
    (sample := grid_of(kernel_of("LOOP: bra LOOP"))).run(budget=100)
    assert sample.abandoned


# Block 5 takes a word from block 4, reads shared memory that nothing wrote, and passes a word on.
UNINITIALISED = """setp.eq.u32 p, block, 4; @p st.release.gpu.global.b32 [data], 1;
setp.eq.u32 p, block, 6; @p bra TAKE; setp.ne.u32 p, block, 5; @p ret;
WAIT: ld.acquire.gpu.global.b32 a, [data]; setp.eq.u32 p, a, 0; @p bra WAIT;
ld.shared.b32 b, [tile]; {fifth}; st.global.b32 [data+4], b; st.release.gpu.global.b32 [data+8], 1;
ret; TAKE: ld.acquire.gpu.global.b32 a, [data+8]; setp.eq.u32 p, a, 0; @p bra TAKE;
ld.global.b32 b, [data+4]; st.global.b32 [data+4], 0; {sixth}; st.global.b32 [data+12], b"""
DROP, KEEP = "and.b32 b, b, 0", "mul.lo.u32 b, b, a"


@pytest.mark.parametrize("seed", range(3))
def test_an_uninitialised_read_reruns_only_the_blocks_that_it_needs(seed, monkeypatch):
    grids, run = [], grid.Grid.run
    monkeypatch.setattr(grid.Grid, "run", lambda *given: (grids.append(given[0]), run(*given)))

    def blocks_run(fifth, sixth):
        grids.clear()
        launch(kernel_of(UNINITIALISED.format(fifth=fifth, sixth=sixth), 12), seed)
        return [one.clusters_run for one in grids]

    assert blocks_run(DROP, KEEP) == [12, 2, 2, 2]
    assert blocks_run(KEEP, DROP) == [12, 2, 12, 12, 12]
    with pytest.raises(pb.Hazard, match=r"^uninitialised"):
        blocks_run(KEEP, KEEP)


@pytest.mark.parametrize("keeper", range(3))
def test_every_block_that_reads_uninitialised_memory_runs_again(keeper):
    code = f"""setp.ge.u32 p, block, 3; @p ret; ld.shared.b32 a, [tile];
    setp.eq.u32 p, block, {keeper}; @p st.global.b32 [data], a"""
    with pytest.raises(pb.Hazard, match=r"^uninitialised"):
        launch(kernel_of(code, 12))
