"""Launch 1 of 4: read the heads once, and reduce each site to its best candidate and its runner-up's value.

A level's best k candidates all lie at the k sites with the best first candidates: any other has k better ones.
Objectness bounds a site's scores, so class planes are read only where it passes the threshold.
"""

import triton
import triton.language as tl

from boxwright.plugins.cuda.primitives import (
    INFINITY,
    candidate_value,
    chance,
    exp,
    head_pointer,
    is_wanted,
    level_cut,
    make_key,
    scratch,
)


@triton.jit
def scan_sites(
    box_heads: tl.tuple, score_heads: tl.tuple, inputs: tl.tuple, outputs: tl.tuple, C: tl.constexpr
) -> None:
    """One program a tile of sites. Each level gets its own code, so that its strides are constants."""
    for level in tl.static_range(C.levels):
        tile = tl.program_id(0) - C.first_tiles[level]
        if (tile >= 0) & (tile < C.tiles[level]):
            _scan_tile(score_heads[level], inputs, tile, level, C)


@triton.jit
def _scan_tile(address: tl.tensor, inputs: tl.tuple, tile: tl.tensor, level: tl.constexpr, C: tl.constexpr) -> None:
    cells: tl.constexpr = C.cells[level]
    anchors: tl.constexpr = C.anchors[level]
    length: tl.constexpr = C.tile_sites[level]
    depth: tl.constexpr = C.tile_classes[level]
    # Sites are taken in memory order, which is by anchor and then by cell.
    place = tile * length + tl.arange(0, length)
    inside = place < cells * anchors
    anchor, cell = place // cells, place % cells
    head = head_pointer(address, anchors * cells * C.score_channels, C.half_scores)
    planes = head + (anchor * C.score_channels + C.first_class) * cells + cell
    cut = level_cut(inputs, level, C)

    wanted = inside
    factor = tl.zeros((length,), tl.float32)
    peak = tl.zeros((length,), tl.float32)
    if C.scoring == "objectness" or C.scoring == "product":
        factor = chance(tl.load(planes - cells, mask=inside, other=0.0).to(tl.float32), C)
        wanted = inside & (factor > cut)

    best = tl.full((length,), -INFINITY, tl.float32)
    second = tl.full((length,), -INFINITY, tl.float32)
    best_label = tl.zeros((length,), tl.int32)
    for first in range(0, C.classes, depth):
        labels = first + tl.arange(0, depth)[:, None]
        stored = tl.load(planes[None, :] + labels * cells, mask=wanted[None, :] & is_wanted(labels, C), other=-INFINITY)
        stored = stored.to(tl.float32)
        stored = tl.where(stored == stored, stored, -INFINITY)
        top = tl.max(stored, 0)
        top_label = tl.min(tl.where(stored == top[None, :], labels, C.classes), 0)
        rest = tl.max(tl.where(labels == top_label[None, :], -INFINITY, stored), 0)
        second = tl.maximum(tl.maximum(second, rest), tl.minimum(best, top))
        best_label = tl.where(top > best, top_label, best_label)
        best = tl.maximum(best, top)

    if C.scoring == "softmax":
        background = tl.load(planes - cells, mask=inside, other=0.0).to(tl.float32)
        peak = tl.where(background > best, background, best)
        if C.class_ranges:  # The classes that the filter drops are still part of the softmax.
            for first in range(0, C.classes, depth):
                labels = first + tl.arange(0, depth)[:, None]
                mask = inside[None, :] & (labels < C.classes)
                stored = tl.load(planes[None, :] + labels * cells, mask=mask, other=-INFINITY).to(tl.float32)
                peak = tl.maximum(peak, tl.max(tl.where(stored == stored, stored, -INFINITY), 0))
        wanted = inside & (exp(best - peak) > cut)
        total = exp(background - peak).to(tl.float64)  # So that the order of the sum does not matter.
        for first in range(0, C.classes, depth):
            labels = first + tl.arange(0, depth)[:, None]
            mask = wanted[None, :] & (labels < C.classes)
            stored = tl.load(planes[None, :] + labels * cells, mask=mask, other=0.0).to(tl.float32)
            total += tl.sum(tl.where(mask, exp(stored - peak[None, :]), 0.0).to(tl.float64), 0)
        factor = total.to(tl.float32)

    value = candidate_value(best, factor, peak, C)
    live = wanted & (value > cut)
    key = make_key(value, (cell * anchors + anchor) * C.classes + best_label)
    place += C.first_sites[level]
    tl.store(scratch(inputs, C.site_keys, tl.int64, C) + place, tl.where(live, key, 0), mask=inside)
    stats = scratch(inputs, C.site_stats, tl.float32, C) + place
    tl.store(stats, candidate_value(second, factor, peak, C), mask=live)
    if C.scoring != "plain" and C.scoring != "sigmoid":
        tl.store(stats + C.sites, factor, mask=live)
    if C.scoring == "softmax":
        tl.store(stats + 2 * C.sites, peak, mask=live)
