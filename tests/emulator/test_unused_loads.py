"""A load races only in the lanes and registers whose value is used."""

import random

import jax
import numpy as np
import pytest
from handwritten import kernel_of, launch
from jax.experimental import pallas as pl

import pallas_bench as pb
from pallas_bench.emulator.grid import Grid
from pallas_bench.emulator.hazards import Waivers
from support import spec

SEEDS = range(4)  # Among them, each of two warps runs first.
# Where the words that race are: a state space, an address, and the address of a lane's own word.
SPACES = {
    "global": {"space": "global", "base": "data", "own": "mad.wide.u32 to, lane, 4, data"},
    "shared": {"space": "shared", "base": "tile", "own": "mad.lo.u32 e, lane, 4, tile"},
}
KEEP = "mad.wide.u32 at, tid, 4, data; {guard} st.global.b32 [at+512], {value}"
CLEAR_TILE = "mad.lo.u32 e, tid, 8, tile; st.shared.v2.b32 [e], {0, 0}; bar.sync 0"


def keep(value, guard=""):
    return KEEP.format(value=value, guard=guard)


def racing(space, word, loads):
    """Warp 0 stores to one word while warp 1 runs `loads`. `OWN` is the word of each lane."""
    names = SPACES[space]
    code = f"""{CLEAR_TILE}; @!first bra LOADS; st.SPACE.b32 [BASE+{4 * word}], 5; ret;
    LOADS: {names["own"]}; {loads}"""
    code = code.replace("OWN", "to" if space == "global" else "e")
    return kernel_of(code.replace("SPACE", space).replace("BASE", names["base"]), warps=2)


def verdict(kernel, seed):
    try:
        launch(kernel, seed)
    except pb.Hazard as hazard:
        return hazard.kind
    return None


def verdicts(kernel):
    return {verdict(kernel, seed) for seed in SEEDS}


@pytest.fixture
def runs(monkeypatch):
    """Lists the grids that have run."""
    grids, run = [], Grid.run
    monkeypatch.setattr(Grid, "run", lambda grid, budget: (grids.append(grid), run(grid, budget)))
    return grids


# Lane 3 loads the word that races into `a`. `q` is false in every lane, and only the data says so.
FALSE_BY_DATA = "ld.global.b32 c, [input]; setp.ne.u32 q, c, 0"
MMA = "mma.sync.aligned.m16n8k8.row.col.f16.f16.f16.f16 {b, c}, {a, a}, {lane}, {lane, lane}"
UNUSED = {
    "never read": "mov.u32 b, 0",
    "overwritten": f"mov.u32 a, 1; {keep('a')}",
    "only computed with": "mul.lo.u32 b, a, a; setp.eq.u32 p, b, 0; selp.b32 c, a, b, p",
    "stored by other lanes": f"setp.ne.u32 p, lane, 3; {keep('a', '@p')}",
    "stored past a branch": f"setp.eq.u32 p, lane, 3; @p bra END; {keep('a')}; END: mov.u32 b, 0",
    "overwritten in its lane": f"setp.eq.u32 p, lane, 3; @p mov.u32 a, 0; {keep('a')}",
    "dropped by the lane's index": f"setp.eq.u32 p, lane, 3; selp.b32 b, 0, a, p; {keep('b')}",
    "a masked guard": (
        f"setp.ne.u32 p, lane, 3; setp.eq.u32 q, a, 0; and.pred p, q, p; {keep('a', '@p')}"
    ),
    "on neither path of the data": f"{FALSE_BY_DATA}; @!q bra END; {keep('c')}; END: mov.u32 b, 0",
    "shuffled away": f"shfl.sync.idx.b32 b, a, 4, 31, -1; {keep('b')}",
    "an unused product": MMA,
}
USED = {
    "stored": keep("a"),
    "stored by its lane": f"setp.eq.u32 p, lane, 3; {keep('a', '@p')}",
    "stored to shared memory": "mad.lo.u32 b, tid, 4, tile; st.shared.b32 [b+512], a",
    "multiplied by zero": f"mul.lo.u32 b, a, 0; {keep('b')}",
    "lost in a maximum": f"max.u32 b, a, 99; {keep('b')}",
    "an address": "and.b32 b, a, 0; mad.wide.u32 at, b, 4, input; ld.global.b32 c, [at]",
    "a branch": "setp.eq.u32 p, a, 99; @p bra END; END: mov.u32 b, 0",
    "a guard": f"setp.eq.u32 p, a, 99; {keep('lane', '@p')}",
    "the guard of a move": f"setp.eq.u32 p, a, 99; mov.u32 b, 0; @p mov.u32 b, 1; {keep('b')}",
    "a selector": f"setp.eq.u32 p, a, 99; selp.b32 b, 0, 1, p; {keep('b')}",
    "dropped by the data": f"{FALSE_BY_DATA}; selp.b32 b, a, 0, q; {keep('b')}",
    "masked by the data": f"{FALSE_BY_DATA}; {keep('a', '@q')}",
    "skipped by the data": f"{FALSE_BY_DATA}; @!q bra END; {keep('a')}; END: mov.u32 b, 0",
    "not branched to by the data": f"{FALSE_BY_DATA}; @q bra USE; ret; USE: {keep('a')}",
    "after an exit by the data": f"{FALSE_BY_DATA}; @!q ret; {keep('a')}",
    "not indexed by the data": (
        f"{FALSE_BY_DATA}; T: .branchtargets A, B; brx.idx c, T; A: ret; B: {keep('a')}"
    ),
    "overwritten by the data": f"{FALSE_BY_DATA}; @!q mov.u32 a, 0; {keep('a')}",
    "overwritten in other lanes": f"setp.ne.u32 p, lane, 3; @p mov.u32 a, 0; {keep('a')}",
    "a carry": f"add.cc.u32 b, a, 1; addc.u32 c, 0, 0; {keep('c')}",
    "shuffled in": f"shfl.sync.bfly.b32 b, a, 3, 31, -1; {keep('b', '@lane0')}",
    "a shuffle's index": f"shfl.sync.idx.b32 b, lane, a, 31, -1; {keep('b')}",
    "voted on": f"setp.eq.u32 p, a, 99; vote.sync.ballot.b32 b, p, -1; {keep('b', '@lane0')}",
    "reduced": f"redux.sync.min.u32 b, a, -1; {keep('b', '@lane0')}",
    "in a product": f"{MMA}; {keep('b', '@lane0')}",
    "an atomic's operand": "red.global.add.u32 [data+1000], a",
    "loaded again and dropped": f"ld.SPACE.b32 b, [OWN]; {keep('a')}",
}


@pytest.mark.parametrize("space", SPACES)
@pytest.mark.parametrize("case", UNUSED | USED)
def test_a_load_races_only_if_it_is_used(case, space):
    kernel = racing(space, 3, f"ld.SPACE.b32 a, [OWN]; {(UNUSED | USED)[case]}")
    assert verdicts(kernel) == {"race" if case in USED else None}


def test_the_seeds_put_the_load_both_before_and_after_the_store():
    kernel = racing("global", 3, f"ld.SPACE.b32 a, [OWN]; {keep('a')}")
    assert {launch(kernel, seed, Waivers(["race"]))[128 + 35] for seed in SEEDS} == {0, 5}


@pytest.mark.parametrize("space", SPACES)
def test_each_register_of_a_vector_counts_on_its_own(space):
    for word in range(4):
        kernel = racing(space, word, f"ld.SPACE.v4.b32 {{a, b, c, d}}, [BASE]; {keep('c')}")
        assert verdicts(kernel) == {"race" if word == 2 else None}


@pytest.mark.parametrize("transposed", ["", ".trans"])
def test_ldmatrix_races_in_the_lanes_that_receive_the_word(transposed):
    """The values that the load returns show which lanes those are."""
    load = f"""and.b32 c, lane, 15; mad.lo.u32 c, c, 16, tile;
    ldmatrix.sync.aligned.m8n8.x2{transposed}.shared.b16 {{a, b}}, [c]"""
    rng = random.Random(0)
    for word in rng.sample(range(64), 3):
        for register in "ab":
            marked = f"st.shared.b32 [tile+{4 * word}], -1; {load}; {keep(register)}"
            receives = launch(kernel_of(f"{CLEAR_TILE}; {marked}"))[128:160] != 0
            mask = sum(1 << lane for lane in np.flatnonzero(receives).tolist())
            for lanes, wanted in ((mask & -mask, bool(mask)), (~mask % 2**32, False)):
                chosen = f"shr.u32 d, {lanes}, lane; and.b32 d, d, 1; setp.eq.u32 p, d, 1"
                kernel = racing("shared", word, f"{load}; {chosen}; {keep(register, '@p')}")
                assert verdicts(kernel) == {"race" if wanted else None}


@pytest.mark.parametrize("seed", range(6))
def test_unused_readers_do_not_hide_a_used_one(seed):
    """A global buffer remembers only the first and the last reader of each value."""
    code = """setp.eq.u32 p, block, 0; @p st.global.b32 [data], 5; @p ret;
    ld.global.b32 a, [data]; setp.eq.u32 p, block, {user}; @p st.global.b32 [data+4], a"""
    for user in range(1, 9):
        assert verdict(kernel_of(code.format(user=user), 8), seed) == ("race" if user < 8 else None)


def test_an_unused_load_does_not_hide_a_race_of_two_stores():
    assert verdicts(racing("shared", 3, "ld.SPACE.b32 a, [OWN]; st.SPACE.b32 [OWN], 9")) == {"race"}


def test_only_a_used_load_needs_a_proxy_fence_before_a_refill():
    code = """mad.lo.u32 e, lane, 4, tile; st.shared.b32 [e], 0; fence.proxy.async;
    mbarrier.init.shared.b64 [tile+512], 1; ld.shared.b32 a, [e];
    @lane0 mbarrier.arrive.expect_tx.shared.b64 _, [tile+512], 128;
    @lane0 cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes
        [tile], [input], 128, [tile+512];
    mbarrier.try_wait.parity.shared.b64 p, [tile+512], 0; """
    assert verdicts(kernel_of(code + keep("lane"))) == {None}
    assert verdicts(kernel_of(code + keep("a"))) == {"fence"}


def test_only_a_used_load_must_wait_for_earlier_kernels():
    code = "ld.global.b32 a, [data]; griddepcontrol.wait; "
    assert verdicts(kernel_of(code + keep("lane"))) == {None}
    assert verdicts(kernel_of(code + keep("a"))) == {"race"}


def test_a_loop_that_spins_on_a_plain_load_is_a_race_and_no_hang():
    kernel = racing("global", 0, "SPIN: ld.SPACE.b32 a, [BASE]; setp.eq.u32 p, a, 5; @p bra SPIN")
    assert verdicts(kernel) == {"race"}


@pytest.mark.parametrize("seed", SEEDS)
def test_a_waived_race_warns_only_if_the_load_is_used(seed):
    for value, warnings in (("lane", 0), ("a", 1)):
        waivers = Waivers(["race"])
        launch(racing("shared", 3, f"ld.SPACE.b32 a, [OWN]; {keep(value)}"), seed, waivers)
        assert [hazard.kernel for hazard in waivers.found.values()] == ["k"] * warnings


def test_only_a_conflict_of_a_load_costs_another_run(runs):
    assert verdict(racing("global", 40, f"ld.SPACE.b32 a, [OWN]; {keep('a')}"), 0) is None
    assert verdict(racing("global", 3, "st.SPACE.b32 [OWN], 9"), 0) == "race"
    assert len(runs) == 2


def test_the_second_run_stops_once_a_waived_race_is_confirmed(runs):
    code = "ld.global.b32 a, [data]; add.u32 a, a, 1; st.global.b32 [data], a"
    waivers = Waivers(["race"])
    assert launch(kernel_of(code, 50), 0, waivers)[0] == 50
    assert [grid.clusters_run for grid in runs] == [50, 2] and waivers.found


@pytest.mark.compiles
@pytest.mark.filterwarnings("ignore:The Pallas Triton backend")
def test_a_small_triton_kernel_may_work_in_place_and_prints_once(capsys):
    def body(x_ref, out_ref):
        pl.debug_print("started")
        out_ref[...] = jax.nn.relu(x_ref[...]) + 1

    x = np.arange(-32, 32, dtype=np.float32)
    with pb.emulate():
        got = pl.pallas_call(body, spec(x.shape, x.dtype), input_output_aliases={0: 0})(x)
        np.testing.assert_array_equal(got, np.maximum(x, 0) + 1)
    assert capsys.readouterr().out.count("started") == 128  # Each of Triton's threads prints.
