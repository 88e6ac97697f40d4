"""Decoding boxes and measuring their overlap, rounding at each step as the reference does."""

import math
from typing import Any

import numpy as np

from boxwright.plugins.cpu.records import (
    BEFORE_NMS,
    DECODED,
    DELTAS,
    IM_INFO,
    LETTERBOX,
    YOLO_SQUARED,
    helper,
    kernel,
)


@helper
def sigmoid(logit: Any) -> Any:
    return np.float32(1) / (np.float32(1) + math.exp(-logit))


@helper
def axis_frame(settings: Any, size: Any, axis: int) -> tuple[Any, Any, Any]:
    """Along x (axis 0) or y: the input's padding, input pixels per original pixel, and the largest value."""
    real = size.dtype.type
    original, other = size[1 - axis], size[axis]
    if settings.frame == IM_INFO:
        pad, scale = real(0), size[2]
        exact = original / scale
        original = np.floor(exact) + real(exact - np.floor(exact) >= 0.5)
    else:
        sides = (settings.input_width, settings.input_height)
        fitted = sides[axis]
        if settings.frame == LETTERBOX:
            whole, across = int(min(original, 65535)) if original > 1 else 1, int(min(other, 65535)) if other > 1 else 1
            fitted = max(min((2 * whole * sides[1 - axis] + across) // (2 * across), fitted), 1)
        pad, scale = real((sides[axis] - fitted) // 2), real(fitted) / original
    limit = original - real(settings.extra)
    return pad, scale, limit if limit == limit else real(0)


@helper
def decode_axis(
    settings: Any, level: Any, shift: Any, size: Any, cell: Any, stride: Any, anchor: Any, frame: Any
) -> Any:
    """A box's two edges along one axis, in original pixels. `anchor` is the anchor's two edges along it."""
    real = type(anchor[0])
    half, extra, centre, size = real(0.5), real(settings.extra), real(shift), real(size)
    if settings.coding != DECODED:
        anchor_size = anchor[1] - anchor[0] + extra
        if settings.coding != DELTAS:
            reach = real(level.scale_xy)
            centre = (sigmoid(centre) * reach - (reach - real(1)) * half + real(cell)) * real(stride)
        else:
            centre = centre * anchor_size + (anchor[0] + real(cell) * real(stride) + anchor_size * half)
        if settings.coding == YOLO_SQUARED:
            root = real(2) * sigmoid(size)
            size = root * root * anchor_size
        else:
            size = math.exp(real(settings.max_log_size) if size > settings.max_log_size else size) * anchor_size
    pad, scale, limit = frame
    low, high = (centre - size * half - pad) / scale, (centre + size * half - extra - pad) / scale
    far = real(settings.far)
    low = max(min(low, far), -far) if low == low else real(0)
    high = max(min(high, far), -far) if high == high else real(0)
    return (clip(low, limit), clip(high, limit)) if settings.clip == BEFORE_NMS else (low, high)


@helper
def clip(edge: Any, limit: Any) -> Any:
    return max(min(edge, limit), np.float32(0))


@helper
def row_of(boxes: Any, row: int) -> Any:
    return boxes[row, 0], boxes[row, 1], boxes[row, 2], boxes[row, 3]


@kernel
def overlap(box: Any, other: Any, extra: Any) -> Any:
    """IoU of two xyxy tuples. It is 0 across any gap, and may be negative or NaN for inverted boxes."""
    if other[0] > box[2] or other[2] < box[0] or other[1] > box[3] or other[3] < box[1]:
        return extra - extra
    width = min(box[2], other[2]) - max(box[0], other[0]) + extra
    shared = width * (min(box[3], other[3]) - max(box[1], other[1]) + extra)
    if shared == 0 and extra == 0:
        return shared
    return shared / (_area(box, extra) + _area(other, extra) - shared)


@kernel
def worst_overlap(boxes: Any, row: int, others: Any, extra: Any) -> float:
    """The largest overlap of one of `[n, 4]` boxes with those at the rows `others`. NaN counts as infinite."""
    box, worst = row_of(boxes, row), -math.inf
    for other in others:
        value = overlap(row_of(boxes, other), box, extra)
        worst = max(worst, value if value == value else math.inf)
    return worst


@helper
def _area(box: Any, extra: Any) -> Any:
    if box[2] < box[0] or box[3] < box[1]:
        return extra - extra
    return (box[2] - box[0] + extra) * (box[3] - box[1] + extra)
