"""Unordered lists of keys in the workspace, each worked on by one program.

A program reads a list in blocks of `[rows, threads]`, so that a thread holds one column. Work down a column costs no
exchange between threads, and each step makes only one exchange, across the columns.
"""

import triton
import triton.language as tl

LARGEST_KEY = tl.constexpr(2**63 - 1)


@triton.jit
def block_places(rows: tl.constexpr, threads: tl.constexpr) -> tl.tensor:
    """The place in a list of each element of its first block."""
    return tl.arange(0, rows)[:, None] * threads + tl.arange(0, threads)[None, :]


@triton.jit
def load_block(keys: tl.tensor, count: tl.tensor, places: tl.tensor) -> tl.tensor:
    """The keys at `places` of a list of `count`, and 0 past its end."""
    return tl.load(keys + places, mask=places < count, other=0)


@triton.jit
def greatest(keys: tl.tensor) -> tl.tensor:
    """The greatest of one key a thread. A warp reduces 32 bits in one instruction, so it takes the halves in turn."""
    warps = tl.reshape(keys, (keys.numel // 32, 32))
    upper, lower = (warps >> 32).to(tl.uint32), warps.to(tl.uint32)
    top = tl.max(upper, 1)
    bottom = tl.max(tl.where(upper == top[:, None], lower, 0), 1)
    return tl.max((top.to(tl.int64) << 32) | bottom.to(tl.int64), 0)


@triton.jit
def append(target: tl.tensor, count: tl.tensor, keys: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    """Add the wanted keys of a block to a list of `count`, and return its new length."""
    ones = wanted.to(tl.int32)
    columns = tl.sum(ones, 0)
    starts = count + tl.cumsum(columns, 0) - columns
    tl.store(target + starts[None, :] + tl.cumsum(ones, 0) - 1, keys, mask=wanted)
    return count + tl.sum(columns, 0)


@triton.jit
def copy_between(
    source: tl.tensor, count: tl.tensor, floor: tl.tensor, ceiling: tl.tensor, target: tl.tensor, places: tl.tensor
) -> tl.tensor:
    """List in `target`, which may be `source`, the keys from `floor` to `ceiling`, and return how many."""
    copied, keys = tl.zeros((), tl.int32), load_block(source, count, places)
    for start in range(0, count, places.numel):
        following = load_block(source, count, start + places.numel + places)  # It arrives while this block is listed.
        tl.debug_barrier()
        copied = append(target, copied, keys, (keys >= floor) & (keys <= ceiling))
        keys = following
    tl.debug_barrier()
    return copied


@triton.jit
def floor_of_best(
    keys: tl.tensor, count: tl.tensor, k: tl.tensor, places: tl.tensor, bins: tl.constexpr, prune: tl.constexpr
) -> tl.tuple:
    """A floor, at least 1, that exactly the best `k` of `count` keys reach; or all of them, if there are no more.

    Each round spreads a histogram over the range that holds the k-th best key, and narrows the range to one bin.
    It ends at a bin whose lower edge parts that key from the next, as it must once bins are one key wide.
    With `prune`, a long list loses keys that are known to be below the floor. Returns the floor and the list's length.
    """
    low, high = tl.full((), 1, tl.int64), tl.full((), LARGEST_KEY, tl.int64)
    found = count <= k
    while not found:
        low, high = _extremes(keys, count, low, high, places)
        shift = _bin_width(high - low, bins)
        counts = tl.zeros((bins,), tl.int32)
        for start in range(0, count, places.numel):
            block = load_block(keys, count, start + tl.arange(0, places.numel))
            # Bin 0 counts the keys above the range, and the others run down from its top.
            bin_of = tl.where(block > high, 0, 1 + ((high - block) >> shift).to(tl.int32))
            counts += tl.histogram(bin_of, bins, mask=block >= low)
        reached = tl.cumsum(counts, 0)
        # One reduction gives both the first bin that reaches k and, in its lowest bit, whether it passes k.
        first = tl.min(tl.where(reached >= k, 2 * tl.arange(0, bins) + (reached > k).to(tl.int32), 2 * bins), 0)
        high -= (first // 2 - 1).to(tl.int64) << shift
        low = tl.maximum(low, high - (tl.full((), 1, tl.int64) << shift) + 1)
        found = first % 2 == 0
        if prune and count > 2 * places.numel:
            count = copy_between(keys, count, low, LARGEST_KEY, keys, places)
    return low, count


@triton.jit
def _extremes(keys: tl.tensor, count: tl.tensor, low: tl.tensor, high: tl.tensor, places: tl.tensor) -> tl.tuple:
    """The least and the greatest of the keys from `low` to `high`. A run of tied scores then costs one round."""
    least = tl.full((places.shape[1],), LARGEST_KEY, tl.int64)
    most = tl.zeros((places.shape[1],), tl.int64)
    for start in range(0, count, places.numel):
        block = load_block(keys, count, start + places)
        least = tl.minimum(least, tl.min(tl.where(block >= low, block, LARGEST_KEY), 0))
        most = tl.maximum(most, tl.max(tl.where(block <= high, block, 0), 0))
    return greatest(least ^ LARGEST_KEY) ^ LARGEST_KEY, greatest(most)  # Flipping the bits reverses the order.


@triton.jit
def _bin_width(span: tl.tensor, bins: tl.constexpr) -> tl.tensor:
    """The base-2 logarithm of a width at which `bins - 1` bins cover 0 to `span`, read off a float's exponent."""
    width = span.to(tl.float32) * (1.0 / (bins - 2))
    return tl.maximum((width.to(tl.int32, bitcast=True) >> 23) - 126, 0).to(tl.int64)
