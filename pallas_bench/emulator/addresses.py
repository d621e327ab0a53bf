"""The emulator's address map.

Every buffer has a region of its own, far from the others, so that a stray address is never valid.
"""

REGION_BITS = 40
SHARED, LOCAL, FIRST_VARIABLE, FIRST_BUFFER = 1, 2, 16, 4096  # Region numbers.

# As on a card, a shared address holds its block's rank in the cluster, and the first KiB is the
# system's.
RANK_BITS = 24
SHARED_START = 1024
SHARED_WINDOW = SHARED << REGION_BITS  # Added to a shared address, it gives the generic one.


def start_of(region: int) -> int:
    """Returns the address of a region's data, which starts in the middle of the region.

    A negative offset therefore stays in the region, and the report names the buffer that was meant.
    """
    return (region << REGION_BITS) + (1 << (REGION_BITS - 1))


def blocks_in(mask: int) -> list[int]:
    """Returns the first shared address of each block that a multicast's mask names."""
    return [rank << RANK_BITS for rank in range(mask.bit_length()) if mask >> rank & 1]
