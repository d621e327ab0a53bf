"""Instructions that only guide a cache, a profiler or the scheduler, and so change no result."""

from pallas_bench.emulator.isa.decoder import Decoder, Rules
from pallas_bench.emulator.program import Compute

RULES = Rules()


@RULES.of("prefetch", "prefetchu", "applypriority")
def _prefetch(op: Decoder) -> Compute:
    """Does nothing, since the emulator has no caches.

    ISA: 9.7.9.15 "prefetch, prefetchu", 9.7.9.16 "applypriority".
    """
    op.skip("tensormap", "param", "const", "global", "local")
    op.skip("L1", "L2", "L2::evict_last", "L2::evict_normal")
    return Compute(lambda registers: None)


@RULES.of("pmevent")
def _performance_event(op: Decoder) -> Compute:
    """Does nothing, since the emulator has no performance monitor.

    ISA: 9.7.19.3 "pmevent".
    """
    op.skip("mask")
    return Compute(lambda registers: None)


@RULES.of("createpolicy.fractional")
def _cache_policy(op: Decoder) -> Compute:
    """Does nothing, since a policy only guides the cache.

    ISA: 9.7.9.18 "createpolicy".
    """
    while op.take_matching(r"L2::\w+|b64"):
        pass
    return Compute(lambda registers: None)


@RULES.of("nanosleep")
def _nanosleep(op: Decoder) -> Compute:
    """Does nothing, since a sleep may be as short as zero.

    ISA: 9.7.19.2 "nanosleep".
    """
    op.need("u32")
    return Compute(lambda registers: None)
