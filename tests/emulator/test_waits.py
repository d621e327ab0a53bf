"""Waits that involve only some lanes of a warp, or the copies that they started."""

import numpy as np
import pytest
from handwritten import kernel_of, launch

import pallas_bench as pb

SEEDS = range(6)
LANES = np.arange(32)
WAIT = "WAIT: mbarrier.try_wait.parity.shared.b64 p, [tile], 0; @!p bra WAIT"
STORE = "mad.wide.u32 at, tid, 4, data; st.global.b32 [at], d"


def with_mbarrier(arrivals, code, warps=1):
    init = f"setp.eq.u32 p, tid, 0; @p mbarrier.init.shared.b64 [tile], {arrivals}; bar.sync 0"
    return kernel_of(f"{init}; {code}; {STORE}", warps=warps)


@pytest.mark.parametrize("seed", SEEDS)
def test_lanes_may_wait_for_a_lane_whose_code_comes_later(seed):
    code = (
        f"@lane0 bra LATE; {WAIT}; bra END; LATE: mbarrier.arrive.shared.b64 _, [tile]; bra WAIT; "
        "END: redux.sync.add.u32 d, lane, -1"
    )
    assert (launch(with_mbarrier(1, code), seed)[:32] == LANES.sum()).all()


def test_lanes_that_wait_for_more_than_the_others_give_are_deadlocked():
    code = f"@lane0 bra LATE; {WAIT}; ret; LATE: mbarrier.arrive.shared.b64 _, [tile]; bar.sync 0"
    with pytest.raises(pb.Hazard, match=r"(?s)deadlock.*1 of 2 arrivals"):
        launch(with_mbarrier(2, code))


@pytest.mark.parametrize("seed", SEEDS)
def test_the_lanes_of_a_warp_take_a_spin_lock_in_turn(seed):
    code = (
        "SPIN: atom.acquire.global.cas.b32 a, [data+512], 0, 1; setp.ne.u32 p, a, 0; @p bra SPIN; "
        "ld.global.b32 d, [data+516]; add.u32 b, d, 1; st.global.b32 [data+516], b; "
        f"st.release.global.b32 [data+512], 0; {STORE}"
    )
    assert sorted(launch(kernel_of(code), seed)[:32]) == list(LANES)


def copy_for_the_other_warp(arrivals, signal):
    """Warp 0 copies each lane's number to shared memory and signals. Both warps then read it."""
    return with_mbarrier(
        arrivals,
        "mad.lo.u32 a, lane, 4, tile; @!first bra WAIT; mad.wide.u32 to, lane, 4, data; "
        "st.global.b32 [to+512], lane; cp.async.ca.shared.global [a+128], [to+512], 4; "
        f"{signal}; {WAIT}; ld.shared.b32 d, [a+128]",
        warps=2,
    )


ARRIVE = "mbarrier.arrive.shared.b64 _, [tile]"
WHEN_COPIED = "cp.async.mbarrier.arrive{}.shared.b64 [tile]"


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(
    "signal", [WHEN_COPIED.format(".noinc"), f"{WHEN_COPIED.format('')}; {ARRIVE}"]
)
def test_an_mbarrier_tells_other_warps_that_a_cp_async_is_complete(signal, seed):
    got = launch(copy_for_the_other_warp(32, signal), seed)
    np.testing.assert_array_equal(got[:64], [*LANES, *LANES])


@pytest.mark.parametrize(
    ("signal", "report"), [(ARRIVE, "race"), (WHEN_COPIED.format(""), "deadlock")]
)
def test_a_plain_arrival_does_not_cover_a_cp_async_and_an_incrementing_one_is_no_arrival(
    signal, report
):
    with pytest.raises(pb.Hazard, match=report):
        launch(copy_for_the_other_warp(32, signal))


def test_a_wgmma_that_is_never_committed_outlives_its_block():
    code = (
        ".reg .b32 r<4>; shr.u32 a, tile, 4; cvt.u64.u32 to, a; wgmma.fence.sync.aligned; "
        "wgmma.mma_async.sync.aligned.m64n8k16.f32.bf16.bf16 "
        "{r0, r1, r2, r3}, to, to, 0, 1, 1, 0, 0"
    )
    with pytest.raises(pb.Hazard, match=r"race.*exited"):
        launch(kernel_of(code, warps=4))
