"""Instructions that pass values between the lanes of a warp."""

import functools

import numpy as np

from pallas_bench.emulator.isa.decoder import Decoder, Rules
from pallas_bench.emulator.launch import WARP
from pallas_bench.emulator.program import Effect, Lanes
from pallas_bench.emulator.warp import ALL, LANE, Warp

RULES = Rules()
REDUCTIONS: dict[str, np.ufunc] = {
    "add": np.add,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}


def _need_whole_warp(op: Decoder) -> None:
    """Refuses a member mask other than all 32 lanes, which is the only one that Mosaic emits."""
    if op.operands[-1].lower() not in ("-1", "0xffffffff", "4294967295"):
        raise op.refusal(f"the member mask `{op.operands[-1]}` of ")


@RULES.of("shfl.sync")
def _shuffle(op: Decoder) -> Effect:
    """Gives each lane the value of another lane.

    ISA: 9.7.9.6 "shfl.sync".
    """
    mode, kind = op.need("up", "down", "bfly", "idx"), op.need("b32")
    _need_whole_warp(op)
    target, _, flag = op.operands[0].partition("|")
    write, write_flag = op.writer(target, kind), op.writer(flag or "_", "pred")
    value, lane, clamp = (op.reader(operand, kind) for operand in op.operands[1:4])

    def run(warp: Warp, lanes: Lanes) -> None:
        registers = warp.registers
        sources, valid = _cached_sources(
            mode, lane(registers).tobytes(), clamp(registers).tobytes()
        )
        shuffled = value(registers).take(sources)
        if lanes is not ALL:  # What an inactive lane gives is undefined.
            shuffled[~lanes[sources]] = 0xFFFFFFFF
        write(registers, shuffled)
        write_flag(registers, valid)

    return Effect(run, converged=True)


@functools.lru_cache(maxsize=1024)
def _cached_sources(mode: str, b_bits: bytes, c_bits: bytes) -> tuple[np.ndarray, np.ndarray]:
    b, c = (np.frombuffer(bits, np.int32) for bits in (b_bits, c_bits))
    return shuffle_sources(mode, b, c, np.arange(WARP))


def shuffle_sources(
    mode: str, b: np.ndarray, c: np.ndarray, lane: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the lane that each lane reads, and whether that lane was in range."""
    b = b & 31
    segment = (c >> 8) & 31
    first = lane & segment
    limit = first | (c & 31 & ~segment)
    by_mode = {"up": lane - b, "down": lane + b, "bfly": lane ^ b, "idx": first | (b & ~segment)}
    source = by_mode[mode]
    valid = source >= limit if mode == "up" else source <= limit
    return np.where(valid, source, lane), valid


@RULES.of("elect.sync")
def _elect(op: Decoder) -> Effect:
    """Elects the lowest active lane. The ISA says only that the choice is deterministic.

    ISA: 9.7.13.14 "elect.sync".
    """
    _need_whole_warp(op)
    leader, _, chosen = op.operands[0].partition("|")
    write_leader, write_chosen = op.writer(leader.strip(), "b32"), op.writer(chosen.strip(), "pred")

    def run(warp: Warp, lanes: Lanes) -> None:
        first = np.full(WARP, lanes.argmax(), np.uint32)
        write_leader(warp.registers, first)
        write_chosen(warp.registers, first == LANE)

    return Effect(run, converged=True)


@RULES.of("vote.sync")
def _vote(op: Decoder) -> Effect:
    """Combines a predicate over the warp.

    ISA: 9.7.13.9 "vote.sync".
    """
    mode, kind = op.need("all", "any", "uni", "ballot"), op.need("pred", "b32")
    _need_whole_warp(op)
    write, read = op.writer(op.operands[0], kind), op.reader(op.operands[1], "pred")

    def run(warp: Warp, lanes: Lanes) -> None:
        votes = read(warp.registers)[lanes]
        if mode == "ballot":
            write(warp.registers, np.full(WARP, (1 << LANE[lanes][votes]).sum(), np.uint32))
        else:
            outcomes = {"all": votes.all(), "any": votes.any(), "uni": votes.all() == votes.any()}
            write(warp.registers, np.full(WARP, outcomes[mode]))

    return Effect(run, converged=True)


@RULES.of("redux.sync")
def _reduce(op: Decoder) -> Effect:
    """Reduces a value over the warp.

    ISA: 9.7.13.12 "redux.sync".
    """
    ufuncs = REDUCTIONS
    kind = op.need("u32", "s32", "b32", "f32")
    if kind == "f32" and not op.take("NaN"):
        ufuncs = {"min": np.fmin, "max": np.fmax}
    ufunc = ufuncs[op.need(*ufuncs)]
    _need_whole_warp(op)
    write, read = op.writer(op.operands[0], kind), op.reader(op.operands[1], kind)

    def run(warp: Warp, lanes: Lanes) -> None:
        values = read(warp.registers)[lanes]
        write(warp.registers, np.full(WARP, ufunc.reduce(values, dtype=values.dtype)))

    return Effect(run, converged=True)


@RULES.of("bar.warp.sync")
def _sync_warp(op: Decoder) -> Effect:
    """Only makes the lanes converge, since the lanes of one warp never race here.

    ISA: 9.7.13.2 "bar.warp.sync".
    """
    _need_whole_warp(op)
    return Effect(lambda warp, lanes: None, converged=True)
