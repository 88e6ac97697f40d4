"""Launch 4 of 5: greedy NMS, with the classes dealt out to buckets, and one program a bucket.

Classes do not interact, so each program works alone, and stops once it has kept `keep_top_k`. It takes its candidates
a chunk at a time, best chunk first, with one thread for each. It decodes them, tests them against the boxes kept from
earlier chunks, and ranks those left. Each turn then keeps the first that is alive, and tests the rest against it.

With eta, each candidate carries its largest overlap, which only grows, and its class's threshold, which only falls:
once the first exceeds the second, it would also be suppressed when its turn came.
"""

import triton
import triton.language as tl

from boxwright.plugins.cuda.geometry import decode, load_box, overlap, store_box
from boxwright.plugins.cuda.lists import LARGEST_KEY, append, block_places, copy_between, floor_of_best, load_block
from boxwright.plugins.cuda.primitives import INFINITY, LAST, key_number, pointer, scratch

RANK_ROWS = tl.constexpr(16)  # Keys that each thread compares its own with in one step.


@triton.jit
def suppress_bucket(
    box_heads: tl.tuple, score_heads: tl.tuple, inputs: tl.tuple, outputs: tl.tuple, C: tl.constexpr
) -> None:
    """List the keys and boxes that this bucket keeps, best first, and note where that list starts and its length."""
    bucket, lanes, places = tl.program_id(0), tl.arange(0, C.chunk), block_places(C.nms_rows, C.chunk)
    threshold = tl.load(pointer(inputs[2], tl.float32) + 1)
    first, count = _gather_bucket(inputs, places, C)
    own = scratch(inputs, C.bucket_keys, tl.int64, C) + first
    kept_keys = scratch(inputs, C.kept_keys, tl.int64, C) + first
    kept_boxes = scratch(inputs, C.kept_boxes, tl.float32, C) + 4 * first

    kept, visited = tl.zeros((), tl.int32), tl.zeros((), tl.int32)
    ceiling = tl.full((), LARGEST_KEY, tl.int64)
    while (visited < count) & (kept < C.most_kept):
        chunk, length = own, count
        if count > C.chunk:
            chunk = scratch(inputs, C.chunk_keys, tl.int64, C) + bucket * C.chunk
            floor = floor_of_best(own, count, visited + C.chunk, places, C.bins)
            length = copy_between(own, count, floor, ceiling, chunk, places)
            ceiling = floor - 1
        visited += length
        keys = load_block(chunk, length, lanes)
        alive = keys > 0
        rivalry = _rivalry(keys, C)
        box = decode(box_heads, inputs, key_number(keys) % C.sites, alive, C)
        worst = tl.full((C.chunk,), -INFINITY, tl.float32)
        limit = tl.zeros((C.chunk,), tl.float32) + threshold

        if kept > 0:
            for row in tl.range(0, kept, loop_unroll_factor=4):
                rivals = rivalry == _rivalry(tl.load(kept_keys + row), C)
                winner = load_box(kept_boxes, row, True)
                alive, worst, limit = _suppress(box, alive, worst, limit, winner, rivals, C)
            tl.debug_barrier()
            length = append(chunk, 0, keys[None, :], alive[None, :])
            tl.debug_barrier()

        rank = _rank(keys, chunk, length)
        rows, kept = _take_turns(inputs, box, rivalry, rank, alive, worst, limit, kept, C)
        tl.store(kept_keys + rows, keys, mask=rows >= 0)
        store_box(kept_boxes, rows, box, rows >= 0)
        tl.debug_barrier()

    spans = scratch(inputs, C.kept_spans, tl.int32, C)
    tl.store(spans + bucket, first)
    tl.store(spans + C.buckets + bucket, kept)


@triton.jit
def _gather_bucket(inputs: tl.tuple, places: tl.tensor, C: tl.constexpr) -> tl.tuple:
    """List this bucket's selected keys, and return where the list starts and its length.

    The buckets' lists lie end to end, so together they need only as much room as the selected keys.
    """
    selected = scratch(inputs, C.selected_keys, tl.int64, C)
    total = tl.load(scratch(inputs, C.lengths, tl.int64, C) + C.levels).to(tl.int32)
    earlier = tl.zeros((C.chunk,), tl.int32)
    for start in range(0, total, places.numel):
        keys = load_block(selected, total, start + places)
        earlier += tl.sum(((keys > 0) & (_bucket_of(keys, C) < tl.program_id(0))).to(tl.int32), 0)
    first = tl.sum(earlier, 0)
    own, count = scratch(inputs, C.bucket_keys, tl.int64, C) + first, tl.zeros((), tl.int32)
    for start in range(0, total, places.numel):
        keys = load_block(selected, total, start + places)
        count = append(own, count, keys, (keys > 0) & (_bucket_of(keys, C) == tl.program_id(0)))
    tl.debug_barrier()
    return first, count


@triton.jit
def _rivalry(keys: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """Candidates can suppress each other where this is equal: their label, or 0 if NMS is class-agnostic."""
    return (key_number(keys).to(tl.uint32) // C.sites).to(tl.int32) * (not C.class_agnostic)


@triton.jit
def _bucket_of(keys: tl.tensor, C: tl.constexpr) -> tl.tensor:
    return _rivalry(keys, C) & (C.buckets - 1)


@triton.jit
def _rank(keys: tl.tensor, listed: tl.tensor, length: tl.tensor) -> tl.tensor:
    """For each key, how many of a list's keys are larger."""
    rank = tl.zeros(keys.shape, tl.int32)
    for start in range(0, length, RANK_ROWS):
        for row in tl.static_range(RANK_ROWS):
            rank += (load_block(listed, length, start + row) > keys).to(tl.int32)
    return rank


@triton.jit
def _take_turns(
    inputs: tl.tuple,
    box: tl.tuple,
    rivalry: tl.tensor,
    rank: tl.tensor,
    alive: tl.tensor,
    worst: tl.tensor,
    limit: tl.tensor,
    kept: tl.tensor,
    C: tl.constexpr,
) -> tl.tuple:
    """Greedy NMS within a chunk. Returns each candidate's row among the kept boxes, or -1, and their new count."""
    ranked_boxes = scratch(inputs, C.ranked_boxes, tl.float32, C) + tl.program_id(0) * 4 * C.chunk
    ranked_rivalries = scratch(inputs, C.ranked_rivalries, tl.int32, C) + tl.program_id(0) * C.chunk
    store_box(ranked_boxes, rank, box, alive)
    tl.store(ranked_rivalries + rank, rivalry, mask=alive)
    tl.debug_barrier()
    rows = tl.full(rank.shape, -1, tl.int32)
    turn = tl.min(tl.where(alive, rank, LAST), 0)
    while (turn < LAST) & (kept < C.most_kept):
        rows = tl.where(alive & (rank == turn), kept, rows)
        kept += 1
        rivals, winner = rivalry == tl.load(ranked_rivalries + turn), load_box(ranked_boxes, turn, True)
        alive, worst, limit = _suppress(box, alive & (rank != turn), worst, limit, winner, rivals, C)
        turn = tl.min(tl.where(alive, rank, LAST), 0)
    return rows, kept


@triton.jit
def _suppress(
    box: tl.tuple,
    alive: tl.tensor,
    worst: tl.tensor,
    limit: tl.tensor,
    winner: tl.tuple,
    rivals: tl.tensor,
    C: tl.constexpr,
) -> tl.tuple:
    """Which candidates outlive the kept box `winner`, with their largest overlaps and their thresholds after it."""
    shared = overlap(box, winner, C)
    if C.eta < 1:
        worst = tl.where(rivals, tl.maximum(worst, tl.where(shared == shared, shared, INFINITY)), worst)
        limit = tl.where(rivals & (limit > 0.5), limit * C.eta, limit)
        shared = worst
    return alive & (~rivals | (shared <= limit)), worst, limit
