"""Launch 3 of 4: greedy NMS, with the classes dealt out to a few programs an image.

Classes do not interact, so each program works alone, and none need keep more than `keep_top_k`. A turn keeps the
best candidate still alive and tests the rest against it, so nothing is sorted and the cost follows the boxes kept.
With eta, each candidate carries its largest overlap, which only grows, and its class's threshold, which only falls:
once the first exceeds the second, it would also be suppressed when its turn came.
"""

import triton
import triton.language as tl

from boxwright.plugins.cuda.primitives import INFINITY, LAST, append, key_number, pointer, scratch


@triton.jit
def suppress_bucket(
    box_heads: tl.tuple, score_heads: tl.tuple, inputs: tl.tuple, outputs: tl.tuple, C: tl.constexpr
) -> None:
    """One program a bucket of classes. It lists the keys that it keeps, best first."""
    block: tl.constexpr = C.nms_block
    bucket, lanes = tl.program_id(0), tl.arange(0, block)
    slots = scratch(inputs, C.slot_keys, tl.int64, C)
    boxes = scratch(inputs, C.site_boxes, tl.float32, C)
    threshold = tl.load(pointer(inputs[2], tl.float32) + 1)

    # Buckets' lists lie end to end, so together they need only as much room as the slots.
    earlier = tl.zeros((block,), tl.int32)
    for start in range(0, C.slots, block):
        found = tl.load(slots + start + lanes, mask=start + lanes < C.slots, other=0)
        earlier += ((found > 0) & (key_number(found) // C.sites % C.buckets < bucket)).to(tl.int32)
    offset = tl.sum(earlier, 0)
    own = scratch(inputs, C.nms_keys, tl.int64, C) + offset
    state = scratch(inputs, C.nms_state, tl.float32, C) + offset
    count = tl.zeros((), tl.int32)
    for start in range(0, C.slots, block):
        found = tl.load(slots + start + lanes, mask=start + lanes < C.slots, other=0)
        count = append(own, count, found, (found > 0) & (key_number(found) // C.sites % C.buckets == bucket))
    tl.debug_barrier()

    # The first block stays in registers. Any others, which few inputs have, are updated in the workspace.
    keys = tl.load(own + lanes, mask=lanes < count, other=0)
    held = _describe(keys, boxes, C)
    worst = tl.full((block,), -INFINITY, tl.float32)
    limit = tl.zeros((block,), tl.float32) + threshold
    leaders = keys
    for start in range(block, count, block):
        places = start + lanes
        leaders = tl.maximum(leaders, tl.load(own + places, mask=places < count, other=0))
        if C.eta < 1:
            tl.store(state + places, worst, mask=places < count)
            tl.store(state + C.slots + places, limit, mask=places < count)
    best = tl.max(leaders, 0)

    kept_keys = scratch(inputs, C.kept_keys, tl.int64, C) + bucket * C.most_kept
    kept = tl.zeros((), tl.int32)
    while (best > 0) & (kept < C.most_kept):
        tl.store(kept_keys + kept, best)
        kept += 1
        winner = _describe(best, boxes, C)
        keys, worst, limit = _suppress(keys, held, worst, limit, best, winner, C)
        leaders = keys
        for start in range(block, count, block):
            tl.debug_barrier()
            places = start + lanes
            more = tl.load(own + places, mask=places < count, other=0)
            more_worst, more_limit = worst, limit  # Without eta these never change.
            if C.eta < 1:
                more_worst = tl.load(state + places, mask=places < count, other=0.0)
                more_limit = tl.load(state + C.slots + places, mask=places < count, other=0.0)
            rest = _describe(more, boxes, C)
            more, more_worst, more_limit = _suppress(more, rest, more_worst, more_limit, best, winner, C)
            tl.debug_barrier()
            tl.store(own + places, more, mask=places < count)
            if C.eta < 1:
                tl.store(state + places, more_worst, mask=places < count)
                tl.store(state + C.slots + places, more_limit, mask=places < count)
            leaders = tl.maximum(leaders, more)
        best = tl.max(leaders, 0)
    tl.store(scratch(inputs, C.kept_counts, tl.int32, C) + bucket, kept)


@triton.jit
def _describe(keys: tl.tensor, boxes: tl.tensor, C: tl.constexpr) -> tl.tuple:
    """The label (0 for all, if NMS is class-agnostic), edges and area that keys stand for."""
    number = key_number(keys)
    box, alive = boxes + number % C.sites * 4, keys > 0
    x1, y1 = tl.load(box, mask=alive, other=0.0), tl.load(box + 1, mask=alive, other=0.0)
    x2, y2 = tl.load(box + 2, mask=alive, other=0.0), tl.load(box + 3, mask=alive, other=0.0)
    area = tl.where((x2 < x1) | (y2 < y1), 0.0, (x2 - x1 + C.extra) * (y2 - y1 + C.extra))
    return number // (LAST if C.class_agnostic else C.sites), x1, y1, x2, y2, area


@triton.jit
def _suppress(
    keys: tl.tensor,
    candidates: tl.tuple,
    worst: tl.tensor,
    limit: tl.tensor,
    best: tl.tensor,
    winner: tl.tuple,
    C: tl.constexpr,
) -> tl.tuple:
    """Zero the key of the box just kept, and those that it suppresses."""
    labels, x1, y1, x2, y2, areas = candidates
    label, left, top, right, bottom, area = winner
    width = tl.minimum(right, x2) - tl.maximum(left, x1) + C.extra
    shared = width * (tl.minimum(bottom, y2) - tl.maximum(top, y1) + C.extra)
    apart = (x1 > right) | (x2 < left) | (y1 > bottom) | (y2 < top)
    if C.extra == 0:
        apart |= shared == 0
    overlap = tl.where(apart, 0.0, tl.div_rn(shared, area + areas - shared))
    rivals = labels == label
    if C.eta < 1:
        worst = tl.where(rivals, tl.maximum(worst, tl.where(overlap == overlap, overlap, INFINITY)), worst)
        limit = tl.where(rivals & (limit > 0.5), limit * C.eta, limit)
        overlap = worst
    return tl.where((keys != best) & ((labels != label) | (overlap <= limit)), keys, 0), worst, limit
