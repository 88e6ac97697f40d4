"""Launch 2 of 4: each level's exact top k, and the boxes of the sites that they lie at.

The k-th best of the sites' first candidates is a floor under the level's top k. Sites at or above it are decoded,
and the few whose runner-up also reaches it are read again for their other classes. That pool holds the top k and
has at most k x classes keys, whatever the scores are. Keys are unique, so a radix selection on them is exact.
"""

import triton
import triton.language as tl

from boxwright.plugins.cuda.primitives import (
    LAST,
    append,
    axis_frame,
    candidate_value,
    clip,
    exp,
    head_pointer,
    is_wanted,
    key_number,
    level_cut,
    make_key,
    pointer,
    scratch,
    sigmoid,
)


@triton.jit
def select_candidates(
    box_heads: tl.tuple, score_heads: tl.tuple, inputs: tl.tuple, outputs: tl.tuple, C: tl.constexpr
) -> None:
    """One program a level. It fills the level's slots with keys numbered by class and then by site, and zeros."""
    block: tl.constexpr = C.select_block
    lanes = tl.arange(0, block)
    cells, anchors = _of_level(C.cells, tl.int32, C), _of_level(C.anchors, tl.int32, C)
    first_site, quota = _of_level(C.first_sites, tl.int32, C), _of_level(C.quotas, tl.int32, C)
    site_keys = scratch(inputs, C.site_keys, tl.int64, C) + first_site
    live_keys = scratch(inputs, C.live_keys, tl.int64, C) + first_site
    pool = scratch(inputs, C.pooled_keys, tl.int64, C) + _of_level(C.first_pooled, tl.int32, C)
    stats = scratch(inputs, C.site_stats, tl.float32, C) + first_site
    cut = level_cut(inputs, tl.program_id(0), C)

    live = _copy_from(site_keys, cells * anchors, 1, live_keys, block)
    if (live > 2 * block) & (2 * quota <= block):
        # A dense level. The k-th best of the lanes' maxima is a cheap floor that few sites reach.
        maxima = tl.zeros((block,), tl.int64)
        for start in range(0, live, block):
            maxima = tl.maximum(maxima, tl.load(live_keys + start + lanes, mask=start + lanes < live, other=0))
        tl.debug_barrier()
        tl.store(live_keys + lanes, maxima)
        tl.debug_barrier()
        rough = _kth_best(live_keys, tl.full((), block, tl.int32), quota, block)
        live = _copy_from(site_keys, cells * anchors, rough, live_keys, block)
    floor = _kth_best(live_keys, live, quota, block)
    chosen = _copy_from(live_keys, live, floor, pool, block)

    crowded_keys = site_keys  # Those are all read, so their room is free.
    crowded = tl.zeros((), tl.int32)
    for start in range(0, chosen, block // 4):
        places = start + tl.arange(0, block // 4)
        valid = places < chosen
        keys = tl.load(pool + places, mask=valid, other=LAST)
        site = key_number(keys) // C.classes
        anchor, cell = site % anchors, site // anchors
        _decode(box_heads, inputs, anchor, cell, first_site + site, valid, C)
        runner_up = tl.load(stats + anchor * cells + cell, mask=valid, other=0.0)
        reaches = valid & (runner_up > cut) & (make_key(runner_up, site * C.classes) >= floor)
        crowded = append(crowded_keys, crowded, keys, reaches)
    tl.debug_barrier()

    pooled = chosen
    head = head_pointer(_of_level(score_heads, tl.int64, C), anchors * cells * C.score_channels, C.half_scores)
    for start in range(0, crowded, C.expand_sites):
        rows = start + lanes // C.expand_classes
        firsts = key_number(tl.load(crowded_keys + rows, mask=rows < crowded, other=LAST))
        sites = firsts // C.classes
        planes = head + (sites % anchors * C.score_channels + C.first_class) * cells + sites // anchors
        own_stats = stats + sites % anchors * cells + sites // anchors
        factor = tl.zeros((block,), tl.float32)
        peak = tl.zeros((block,), tl.float32)
        if C.scoring != "plain" and C.scoring != "sigmoid":
            factor = tl.load(own_stats + C.sites, mask=rows < crowded, other=1.0)
        if C.scoring == "softmax":
            peak = tl.load(own_stats + 2 * C.sites, mask=rows < crowded, other=0.0)
        for first_label in range(0, C.classes, C.expand_classes):
            labels = first_label + lanes % C.expand_classes
            numbers = sites * C.classes + labels
            others = (rows < crowded) & is_wanted(labels, C) & (numbers != firsts)
            stored = tl.load(planes + labels * cells, mask=others, other=0.0).to(tl.float32)
            values = candidate_value(stored, factor, peak, C)
            found = make_key(values, numbers)
            pooled = append(pool, pooled, found, others & (values > cut) & (found >= floor))
    tl.debug_barrier()

    floor = _kth_best(pool, pooled, quota, block)
    slots = scratch(inputs, C.slot_keys, tl.int64, C) + _of_level(C.first_slots, tl.int32, C)
    filled = tl.zeros((), tl.int32)
    for start in range(0, pooled, block):
        winners = tl.load(pool + start + lanes, mask=start + lanes < pooled, other=0)
        number = key_number(winners)
        renumbered = (winners | LAST) - (number % C.classes * C.sites + first_site + number // C.classes)
        filled = append(slots, filled, renumbered, winners >= floor)
    for start in range(filled, quota, block):
        tl.store(slots + start + lanes, 0, mask=start + lanes < quota)


@triton.jit
def _of_level(entries: tl.tuple, dtype: tl.constexpr, C: tl.constexpr) -> tl.tensor:
    """The entry of this program's level."""
    entry = tl.cast(entries[0], dtype)
    for level in tl.static_range(1, C.levels):
        entry = tl.where(tl.program_id(0) == level, tl.cast(entries[level], dtype), entry)
    return entry


@triton.jit
def _copy_from(
    source: tl.tensor, count: tl.tensor, floor: tl.tensor, target: tl.tensor, block: tl.constexpr
) -> tl.tensor:
    """List in `target` the keys of `source` from `floor` up, and return how many."""
    tl.debug_barrier()
    copied = tl.zeros((), tl.int32)
    for start in range(0, count, block):
        places = start + tl.arange(0, block)
        keys = tl.load(source + places, mask=places < count, other=0)
        copied = append(target, copied, keys, keys >= floor)
    tl.debug_barrier()
    return copied


@triton.jit
def _kth_best(keys: tl.tensor, count: tl.tensor, k: tl.tensor, block: tl.constexpr) -> tl.tensor:
    """A floor, at least 1, that exactly the best `k` of `count` keys reach. It is found 7 bits a pass."""
    floor = tl.zeros((), tl.int64)
    shift = tl.full((), 63, tl.int64)
    digits = tl.arange(0, 128)
    tied = count  # Keys that match the floor's bits so far, of which the best `k` are still wanted.
    while (tied > k) & (shift > 0):
        shift -= 7
        counts = tl.zeros((128,), tl.int32)
        for start in range(0, count, block):
            places = start + tl.arange(0, block)
            digit = (tl.load(keys + places, mask=places < count, other=0) - floor) >> shift
            counts += tl.histogram((digit & 127).to(tl.int32), 128, mask=(places < count) & (digit >> 7 == 0))
        better = tied - tl.cumsum(counts, 0)
        chosen = (better < k) & (better + counts >= k)
        floor += tl.sum(tl.where(chosen, digits, 0), 0).to(tl.int64) << shift
        k -= tl.sum(tl.where(chosen, better, 0), 0)
        tied = tl.sum(tl.where(chosen, counts, 0), 0)
    return tl.maximum(floor, 1)


@triton.jit
def _decode(
    box_heads: tl.tuple,
    inputs: tl.tuple,
    anchor: tl.tensor,
    cell: tl.tensor,
    site: tl.tensor,
    valid: tl.tensor,
    C: tl.constexpr,
) -> None:
    """Write these sites' boxes, in original pixels, to the workspace."""
    cells, width = _of_level(C.cells, tl.int32, C), _of_level(C.widths, tl.int32, C)
    reach = _of_level(C.scale_xys, tl.float32, C)
    length = _of_level(C.anchors, tl.int32, C) * cells * C.box_channels
    raw = head_pointer(_of_level(box_heads, tl.int64, C), length, C.half_boxes) + anchor * C.box_channels * cells + cell
    edges = pointer(inputs[0], tl.float32) + (_of_level(C.first_anchors, tl.int32, C) + anchor) * 4
    for axis in tl.static_range(2):
        centre = tl.load(raw + axis * cells, mask=valid, other=0.0).to(tl.float32)
        size = tl.load(raw + (axis + 2) * cells, mask=valid, other=0.0).to(tl.float32)
        if C.coding != "decoded":
            step = (cell // width if axis else cell % width).to(tl.float32)
            stride = _of_level(C.y_strides if axis else C.x_strides, tl.float32, C)
            corner = tl.load(edges + axis, mask=valid, other=0.0)
            anchor_size = tl.load(edges + axis + 2, mask=valid, other=0.0) - corner + C.extra
            if C.coding != "deltas":
                centre = (sigmoid(centre) * reach - (reach - 1.0) * 0.5 + step) * stride
            else:
                centre = centre * anchor_size + (corner + step * stride + anchor_size * 0.5)
            if C.coding == "yolo_squared":
                root = 2.0 * sigmoid(size)
                size = root * root * anchor_size
            else:
                size = exp(tl.where(size > C.max_log_size, C.max_log_size, size)) * anchor_size
        pad, scale, limit = axis_frame(inputs, axis, C)
        for far_side in tl.static_range(2):
            edge = tl.div_rn((centre + size * 0.5 - C.extra if far_side else centre - size * 0.5) - pad, scale)
            edge = tl.where(edge == edge, tl.maximum(tl.minimum(edge, C.far), -C.far), 0.0)
            if C.clip == "before_nms":
                edge = clip(edge, limit)
            tl.store(scratch(inputs, C.site_boxes, tl.float32, C) + site * 4 + axis + 2 * far_side, edge, mask=valid)
