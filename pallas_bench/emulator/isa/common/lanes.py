"""Instructions that pass values between the lanes of a warp."""

import functools
from collections.abc import Callable

import numpy as np

from pallas_bench.emulator.hazards import Hazard
from pallas_bench.emulator.isa.common import rounding
from pallas_bench.emulator.isa.decoder import Decoder, Rules, Writer
from pallas_bench.emulator.launch import WARP
from pallas_bench.emulator.program import Effect, Lanes, Registers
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


type Exchange = Callable[[Registers, Lanes], tuple[np.ndarray, ...]]


def _among_members(op: Decoder, exchange: Exchange, *writers: Writer) -> Effect:
    """Builds an instruction whose last operand is a member mask.

    The lanes that give the same mask form a group, and wait only for the lanes in that mask.
    `exchange` computes one group's results, with an array of 32 values for each of `writers`.
    """

    def run_whole_warp(warp: Warp, lanes: Lanes) -> None:
        for write, result in zip(writers, exchange(warp.registers, lanes), strict=True):
            write(warp.registers, result)

    if op.operands[-1].lower() in ("-1", "0xffffffff", "4294967295"):
        return Effect(run_whole_warp, converged=True, batches="alone")
    read_masks = op.reader(op.operands[-1], "b32")

    def run(warp: Warp, lanes: Lanes) -> None:
        masks = read_masks(warp.registers)
        if (strays := lanes & ((masks >> LANE) & 1 == 0)).any():
            lane = strays.argmax()
            detail = f"lane {lane} is not in its own member mask, which is {masks[lane]:#x}"
            raise Hazard("out of bounds", detail)
        groups = [lanes & (masks == mask) for mask in set(masks[lanes].tolist())]
        for group in groups:
            if (others := members(warp.registers, group) & lanes & ~group).any():
                pair = f"lanes {group.argmax()} and {others.argmax()}"
                raise Hazard("deadlock", f"{pair} wait for each other with different member masks")
        results = [exchange(warp.registers, group) for group in groups]
        for write, by_group in zip(writers, zip(*results, strict=True), strict=True):
            write(warp.registers, np.select(groups, by_group, by_group[0]))

    def members(registers: Registers, lanes: Lanes) -> Lanes:
        return (np.bitwise_or.reduce(read_masks(registers)[lanes]) >> LANE) & 1 == 1

    return Effect(run, converged=True, members=members)


def _mask_of(lanes: Lanes) -> np.ndarray:
    """Returns, in every lane, the 32-bit mask of some lanes."""
    return np.full(WARP, (1 << LANE[lanes]).sum(), np.uint32)


def _result_and_flag(op: Decoder) -> tuple[Writer, Writer]:
    """Returns the writers of a target `d|p`, whose predicate is optional."""
    target, _, flag = op.operands[0].partition("|")
    return op.writer(target.strip(), "b32"), op.writer(flag.strip() or "_", "pred")


@RULES.of("shfl.sync")
def _shuffle(op: Decoder) -> Effect:
    """Gives each lane the value of another lane.

    ISA: 9.7.9.6 "shfl.sync".
    """
    mode, kind = op.need("up", "down", "bfly", "idx"), op.need("b32")
    writers = _result_and_flag(op)
    value, lane, clamp = (op.reader(operand, kind) for operand in op.operands[1:4])

    def shuffle(registers: Registers, lanes: Lanes) -> tuple[np.ndarray, ...]:
        sources, valid = _cached_sources(
            mode, lane(registers).tobytes(), clamp(registers).tobytes()
        )
        shuffled = value(registers).take(sources)
        if lanes is not ALL:  # What a lane outside the group gives is undefined.
            shuffled[~lanes[sources]] = 0xFFFFFFFF
        return shuffled, valid

    return _among_members(op, shuffle, *writers)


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

    ISA: 9.7.13.14 "elect.sync".
    """

    def elect(registers: Registers, lanes: Lanes) -> tuple[np.ndarray, ...]:
        first = np.full(WARP, lanes.argmax(), np.uint32)
        return first, first == LANE

    return _among_members(op, elect, *_result_and_flag(op))


@RULES.of("vote.sync")
def _vote(op: Decoder) -> Effect:
    """Combines a predicate over the member lanes.

    ISA: 9.7.13.9 "vote.sync".
    """
    mode, kind = op.need("all", "any", "uni", "ballot"), op.need("pred", "b32")
    write, read = op.writer(op.operands[0], kind), op.reader(op.operands[1], "pred")

    def vote(registers: Registers, lanes: Lanes) -> tuple[np.ndarray, ...]:
        if mode == "ballot":
            return (_mask_of(read(registers) & lanes),)
        votes = read(registers)[lanes]
        outcomes = {"all": votes.all(), "any": votes.any(), "uni": votes.all() == votes.any()}
        return (np.full(WARP, outcomes[mode]),)

    return _among_members(op, vote, write)


@RULES.of("match")
def _match(op: Decoder) -> Effect:
    """Finds the member lanes that have the same value as each lane, or whether they all do.

    ISA: 9.7.13.10 "match.sync".
    """
    op.need("sync")
    of_all, kind = op.need("any", "all") == "all", op.need("b32", "b64")
    writers, read = _result_and_flag(op), op.reader(op.operands[1], kind)

    def match(registers: Registers, lanes: Lanes) -> tuple[np.ndarray, ...]:
        values = read(registers)
        alike = (values[:, None] == values) & lanes
        masks = (alike << LANE).sum(axis=1, dtype=np.uint32)
        unanimous = masks == _mask_of(lanes)
        return masks * unanimous if of_all else masks, unanimous

    return _among_members(op, match, *writers)


@RULES.of("redux.sync")
def _reduce(op: Decoder) -> Effect:
    """Reduces a value over the member lanes.

    ISA: 9.7.13.12 "redux.sync".
    """
    kind, name = op.need("u32", "s32", "b32", "f32"), op.need(*REDUCTIONS)
    write, read = op.writer(op.operands[0], kind), op.reader(op.operands[1], kind)
    absolute, keeps_nan = (kind == "f32" and op.take(modifier) for modifier in ("abs", "NaN"))

    def reduce(registers: Registers, lanes: Lanes) -> tuple[np.ndarray, ...]:
        values = read(registers)[lanes]
        if kind != "f32":
            return (np.full(WARP, REDUCTIONS[name].reduce(values, dtype=values.dtype)),)
        values = np.abs(values) if absolute else values
        numbers = values[~np.isnan(values)]
        if not numbers.size or (keeps_nan and numbers.size < values.size):
            return (rounding.canonical(np.full(WARP, np.nan, np.float32)),)
        ascending = numbers[np.lexsort((~np.signbit(numbers), numbers))]  # -0 comes before +0.
        return (np.full(WARP, ascending[0 if name == "min" else -1]),)

    return _among_members(op, reduce, write)


@RULES.of("activemask")
def _active_mask(op: Decoder) -> Effect:
    """Gives the mask of the lanes that execute it together.

    ISA: 9.7.13.11 "activemask".
    """
    write = op.writer(op.operands[0], op.need("b32"))
    return Effect(lambda warp, lanes: write(warp.registers, _mask_of(lanes)))


@RULES.of("bar.warp.sync")
def _sync_warp(op: Decoder) -> Effect:
    """Only makes the member lanes converge, since the lanes of one warp never race here.

    ISA: 9.7.13.2 "bar.warp.sync".
    """
    return _among_members(op, lambda registers, lanes: ())
