"""The operator as one Numba kernel.

Each level is read once, 64 values to a vector comparison, against a bar that starts at the threshold. Values
above the bar become unique integer keys that sort in the operator's total order. When the buffer of keys fills,
only the best `nms_top_k` stay and the bar rises to the worst of them, which drops nothing that could still win.

Keys of all levels are then sorted only as far as they are visited, and a box is decoded only when it is visited.
Classes do not interact, so visiting in global order and stopping at `keep_top_k` gives what per-class NMS
followed by a merge gives.

It is one file because Numba's cache notices changes only to the file of the function that it compiled.
"""

import math
from typing import Any

import numpy as np
from llvmlite import ir
from numba import carray, njit, types
from numba.cpython.unsafe.numbers import trailing_zeros
from numba.extending import intrinsic, overload

SETTINGS = np.dtype(
    [(name, "i8") for name in ("classes", "first_class", "score_channels", "box_channels", "sites", "most_kept")]
    + [(name, "i8") for name in ("coding", "scoring", "frame", "clip", "input_height", "input_width", "cut_index")]
    + [(name, "f8") for name in ("exempt_cut", "extra", "max_log_size", "far")]
    + [("eta", "f4")],
    align=True,
)
LEVEL = np.dtype(
    [(name, "i8") for name in ("width", "cells", "anchors", "first_site", "first_anchor", "quota", "exempt")]
    + [(name, "f8") for name in ("stride", "scale_xy")]
)
# The positions of the names in spec.py's Coding, Scoring, Frame and Clip.
DELTAS, YOLO, YOLO_SQUARED, DECODED = range(4)
PLAIN, SIGMOID, OBJECTNESS, SOFTMAX = range(4)
STRETCH, LETTERBOX, IM_INFO = range(3)
BEFORE_NMS, AFTER_NMS, NEVER = range(3)

LANES = 64
LAST = 2**31 - 1  # The largest candidate number, and the mask of a key's low bits.

# No fast-math: geometry must round as the reference's does. Division by zero gives NaN or infinity.
kernel = njit(nogil=True, cache=True, error_model="numpy")
helper = njit(error_model="numpy")


# Reading heads


@intrinsic
def _pointer(context: Any, address: Any, sample: Any) -> Any:
    """`address` as a pointer to `sample`'s kind of element."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(signature.return_type))

    return types.CPointer(sample.dtype)(address, sample), generate


@intrinsic
def _compare_lanes(context: Any, values: Any, start: Any, bar: Any) -> Any:
    """Bit i is `values[start + i] > bar`. Spelled as a vector, as LLVM does not derive masks from loops."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        data = context.make_array(values)(context, builder, arguments[0]).data
        vector = ir.VectorType(arguments[2].type, LANES)
        address = builder.bitcast(builder.gep(data, [arguments[1]]), vector.as_pointer())
        loaded = builder.load(address, align=values.dtype.bitwidth // 8)
        first = builder.insert_element(vector(ir.Undefined), arguments[2], ir.IntType(32)(0))
        bars = builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), LANES)(None))
        if values.dtype == types.int16:
            flips = builder.and_(builder.ashr(loaded, vector([15] * LANES)), vector([0x7FFF] * LANES))
            above = builder.icmp_signed(">", builder.xor(loaded, flips), bars)
        else:
            above = builder.fcmp_ordered(">", loaded, bars)
        return builder.bitcast(above, ir.IntType(LANES))

    return types.int64(values, types.intp, values.dtype), generate


def _widen(stored: Any) -> Any:
    """A stored value as a float: float16 bits become float32, and the rest stay as they are."""


@overload(_widen)
def _widen_for(stored: Any) -> Any:
    def from_half(stored: Any) -> Any:
        bits = np.int32(stored) & 0x7FFF
        if bits < 0x400:
            size = np.float32(bits) * np.float32(2.0**-24)
        else:
            size = np.int32((bits << 13) + (0x70000000 if bits >= 0x7C00 else 0x38000000)).view(np.float32)
        return -size if stored < 0 else size

    def unchanged(stored: Any) -> Any:
        return stored

    return from_half if stored == types.int16 else unchanged


@helper
def _lane_bar(values: Any, bar: float) -> Any:
    """`bar` as `_compare_lanes` takes it. Every value above `bar` is above the result."""
    if values.itemsize > 2:
        return values.dtype.type(bar)
    low, high = -0x7C01, 0x7C01  # float16 from -inf to just past +inf, as integers in the same order
    while high - low > 1:
        middle = (low + high) >> 1
        if _widen(np.int16(middle ^ ((middle >> 15) & 0x7FFF))) <= bar:
            low = middle
        else:
            high = middle
    return values.dtype.type(low)


@helper
def _next_above(values: Any, start: int, stop: int, lane_bar: Any) -> tuple[int, int]:
    """The next run of up to 64 values that may hold one above the bar: its start, and a mask of which."""
    while start + LANES <= stop:
        mask = _compare_lanes(values, start, lane_bar)
        if mask:
            return start, mask
        start += LANES
    if start >= stop:
        return stop, 0
    if stop >= LANES:
        mask = _compare_lanes(values, stop - LANES, lane_bar) >> (LANES - (stop - start))
        return start, mask & ((1 << (stop - start)) - 1)
    return start, (1 << (stop - start)) - 1


@helper
def _sigmoid(logit: Any) -> Any:
    return np.float32(1) / (np.float32(1) + math.exp(-logit))


@helper
def _logit_below(chance: float) -> float:
    """A logit so far below that of `chance` that no rounding lifts a smaller one's sigmoid up to `chance`."""
    chance = min(chance, 1.0) * (1 - 1e-5)
    return math.log(chance / (1 - chance)) - 1e-4 if chance > 1e-30 else -math.inf


# Keys


@helper
def _key(value: Any, number: int) -> Any:
    """An integer that is larger for a larger float32 value and, on a tie, for a lower number."""
    bits = np.float32(value).view(np.int32)
    return ((LAST + (bits if bits >= 0 else -(bits & LAST))) << 31) | (LAST - number)


@helper
def _key_value(key: int) -> Any:
    rank = (key >> 31) - LAST
    size = np.int32(abs(rank)).view(np.float32)
    return size if rank >= 0 else -size


@helper
def _partition(keys: Any, start: int, stop: int) -> Any:
    """Put one key of `keys[start:stop]` in its descending place, the larger before it, and return the place."""
    chosen = start + ((((keys[start] ^ stop) * 0x2545F4914F6CDD1D) >> 33 & 0x3FFFFFFF) * (stop - start) >> 30)
    pivot = keys[chosen]
    keys[chosen] = keys[stop - 1]
    place = np.uint64(start)
    for index in range(np.uint64(start), np.uint64(stop - 1)):  # No branch, as half would be mispredicted.
        key = keys[index]
        keys[index] = keys[place]
        keys[place] = key
        place += np.uint64(key > pivot)
    keys[stop - 1] = keys[place]
    keys[place] = pivot
    return np.int64(place)


@helper
def _keep_best(keys: Any, count: int, quota: int) -> float:
    """Move the best `quota` of `keys[:count]` to the front. Returns a bar that values as good as those exceed."""
    start, stop = 0, count
    while start < quota:
        place = _partition(keys, start, stop)
        if place < quota:
            start = place + 1
        else:
            stop = place
    return _key_value(keys[quota - 1] - (1 << 31))


# Selecting a level's candidates


@helper
def _select_stored(settings: Any, level: Any, values: Any, bar: float, keys: Any) -> int:
    """Put keys for plain or sigmoid scores above `bar` in `keys`, the best `quota` among them. Returns how many."""
    per_anchor = settings.score_channels * level.cells
    runs = level.anchors if settings.first_class else 1  # Without box channels between, the scores are one run.
    length = len(values) // runs
    lane_bar, count = _lane_bar(values, bar), 0
    for run in range(runs):
        start, stop = run * length + settings.first_class * level.cells, (run + 1) * length
        while start < stop:
            start, mask = _next_above(values, start, stop, lane_bar)
            while mask:
                offset = start + trailing_zeros(mask)
                mask &= mask - 1
                value = _widen(values[offset])
                if value > bar:
                    anchor, within = _divide(offset, per_anchor)
                    channel, cell = _divide(within, level.cells)
                    site = cell * level.anchors + anchor
                    keys[count] = _key(value, site * settings.classes + channel - settings.first_class)
                    count += 1
            start += LANES
            if count + LANES > len(keys):
                bar = max(bar, _keep_best(keys, count, level.quota))
                lane_bar, count = _lane_bar(values, bar), level.quota
    return count


@helper
def _select_products(settings: Any, level: Any, values: Any, bar: float, keys: Any) -> int:
    """As `_select_stored`, for objectness or softmax. Class planes are read only where a site can pass."""
    cells, classes, count = level.cells, settings.classes, 0
    gated = settings.scoring == OBJECTNESS
    lane_bar = _lane_bar(values, _logit_below(bar))
    for anchor in range(level.anchors):
        plane = (anchor * settings.score_channels + settings.first_class - 1) * cells
        start, stop = plane, plane + cells
        while start < stop:
            if gated:
                start, mask = _next_above(values, start, stop, lane_bar)
            else:
                mask = -1 if stop - start >= LANES else (1 << (stop - start)) - 1
            while mask:
                lead = start + trailing_zeros(mask)
                mask &= mask - 1
                site = values[lead : lead + classes * cells + 1 : cells]
                number = ((lead - plane) * level.anchors + anchor) * classes
                if gated:
                    count = _add_objectness(site, number, bar, keys, count)
                else:
                    count = _add_softmax(site, number, bar, keys, count)
                if count + classes > len(keys):
                    bar = max(bar, _keep_best(keys, count, level.quota))
                    lane_bar, count = _lane_bar(values, _logit_below(bar)), level.quota
            start += LANES
    return count


@helper
def _add_objectness(site: Any, number: int, bar: float, keys: Any, count: int) -> int:
    """Append keys for a site's classes that score above `bar`, given its objectness and class logits."""
    objectness = _sigmoid(_widen(site[0]))
    if objectness > bar:
        needed = np.float32(_logit_below(bar / objectness))
        for index in range(1, len(site)):
            logit = _widen(site[index])
            if logit > needed:
                score = objectness * _sigmoid(logit)
                keys[count] = _key(score, number + index - 1)
                count += score > bar
    return count


@helper
def _add_softmax(site: Any, number: int, bar: float, keys: Any, count: Any) -> int:
    """Append keys for a site's classes that score above `bar`, given its background and class logits."""
    best = _widen(site[1])
    for index in range(2, len(site)):
        best = max(best, _widen(site[index]))
    peak = max(best, _widen(site[0]))
    if math.exp(best - peak) > bar:
        wide_total = 0.0
        for index in range(len(site)):
            wide_total += math.exp(_widen(site[index]) - peak)
        total = np.float32(wide_total)
        needed = math.log(bar * wide_total) - 1e-4 if bar > 1e-30 else -math.inf
        for index in range(1, len(site)):
            logit = _widen(site[index]) - peak
            if logit > needed:
                score = math.exp(logit) / total
                keys[count] = _key(score, number + index - 1)
                count += score > bar
    return count


@helper
def _divide(number: int, divisor: int) -> tuple[Any, Any]:
    """`divmod` for numbers from 0 to 2**31, without the cost of signs and 64 bits."""
    quotient = np.int64(np.uint32(number) // np.uint32(divisor))
    return quotient, number - quotient * divisor


# Geometry


@helper
def _axis_frame(settings: Any, size: Any, axis: int) -> tuple[Any, Any, Any]:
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
def _decode_axis(settings: Any, level: Any, shift: Any, size: Any, cell: int, anchor: Any, frame: Any) -> Any:
    """A box's two edges along one axis, in original pixels. `anchor` is the anchor's two edges along it."""
    real = anchor.dtype.type
    half, extra, centre, size = real(0.5), real(settings.extra), real(shift), real(size)
    if settings.coding != DECODED:
        anchor_size = anchor[1] - anchor[0] + extra
        if settings.coding != DELTAS:
            reach = real(level.scale_xy)
            centre = (_sigmoid(centre) * reach - (reach - real(1)) * half + real(cell)) * real(level.stride)
        else:
            centre = centre * anchor_size + (anchor[0] + real(cell) * real(level.stride) + anchor_size * half)
        if settings.coding == YOLO_SQUARED:
            root = real(2) * _sigmoid(size)
            size = root * root * anchor_size
        else:
            size = math.exp(real(settings.max_log_size) if size > settings.max_log_size else size) * anchor_size
    pad, scale, limit = frame
    low, high = (centre - size * half - pad) / scale, (centre + size * half - extra - pad) / scale
    far = real(settings.far)
    low = max(min(low, far), -far) if low == low else real(0)
    high = max(min(high, far), -far) if high == high else real(0)
    return (_clip(low, limit), _clip(high, limit)) if settings.clip == BEFORE_NMS else (low, high)


@helper
def _clip(edge: Any, limit: Any) -> Any:
    return max(min(edge, limit), np.float32(0))


@kernel
def overlap(box: Any, other: Any, extra: Any) -> Any:
    """IoU of two xyxy tuples. It is 0 across any gap, and may be negative or NaN for inverted boxes."""
    if other[0] > box[2] or other[2] < box[0] or other[1] > box[3] or other[3] < box[1]:
        return extra - extra
    width = min(box[2], other[2]) - max(box[0], other[0]) + extra
    shared = width * (min(box[3], other[3]) - max(box[1], other[1]) + extra)
    return shared / (_area(box, extra) + _area(other, extra) - shared)


@helper
def _area(box: Any, extra: Any) -> Any:
    if box[2] < box[0] or box[3] < box[1]:
        return extra - extra
    return (box[2] - box[0] + extra) * (box[3] - box[1] + extra)


# The operator


@helper
def _head(address: int, sample: Any, image: int, length: int) -> Any:
    """One image's values of a head."""
    return carray(_pointer(address + image * length * sample.itemsize, sample), length)


@helper
def _select(settings: Any, levels: Any, addresses: Any, sample: Any, image: int, cut: float, keys: Any) -> int:
    """Fill `keys` with every level's best candidates, numbered by class and then by site. Returns how many."""
    total = 0
    for index in range(len(levels)):
        level = levels[index]
        values = _head(addresses[index], sample, image, level.anchors * level.cells * settings.score_channels)
        bar = settings.exempt_cut if level.exempt else cut
        room = keys[total : total + _room(settings, level)]
        if settings.scoring in (PLAIN, SIGMOID):
            count = _select_stored(settings, level, values, bar, room)
        else:
            count = _select_products(settings, level, values, max(bar, 0.0), room)
        if count > level.quota:
            _keep_best(room, count, level.quota)
            count = level.quota
        for place in range(count):
            site, label = _divide(LAST - (room[place] & LAST), settings.classes)
            room[place] = (room[place] | LAST) - (label * settings.sites + level.first_site + site)
        total += count
    return total


@helper
def _room(settings: Any, level: Any) -> int:
    """How many keys a level gathers before it drops the worst. Twice its quota keeps that work linear."""
    return 2 * level.quota + 2 * max(LANES, settings.classes)


@kernel
def detect_images(
    first: int,
    step: int,
    settings_table: Any,
    levels: Any,
    addresses: Any,
    box_sample: Any,
    score_sample: Any,
    anchors: Any,
    image_sizes: Any,
    thresholds: Any,
    counts: Any,
    boxes: Any,
    scores: Any,
    labels: Any,
) -> None:
    """Write the detections of images `first`, `first + step` and so on into outputs that are already padded."""
    settings, real = settings_table[0], anchors.dtype.type
    if settings.most_kept == 0:
        counts[first::step] = 0
        return
    room = 0
    for index in range(len(levels)):
        room += _room(settings, levels[index])
    keys = np.empty(room, np.int64)
    placed = np.empty(room + 1, np.int32)  # A stack of places whose keys are already where a full sort puts them.
    limits = np.empty(settings.classes, anchors.dtype)
    newest = np.empty(settings.classes, np.int32)  # Each class's kept rows, as a linked list through `older`.
    older = np.empty(settings.most_kept, np.int32)

    for image in range(first, len(counts), step):
        cut = np.float64(thresholds[settings.cut_index])
        total = _select(settings, levels, addresses[1], score_sample, image, cut, keys)
        across, down = _axis_frame(settings, image_sizes[image], 0), _axis_frame(settings, image_sizes[image], 1)
        limits[:], newest[:], placed[0] = thresholds[1], -1, total
        kept = depth = 0
        for place in range(total):
            while placed[depth] > place:
                placed[depth + 1] = _partition(keys, place, placed[depth])
                depth += 1
            depth -= 1

            label, site = _divide(LAST - (keys[place] & LAST), settings.sites)
            index = len(levels) - 1
            while site < levels[index].first_site:
                index -= 1
            level = levels[index]
            cell, anchor = _divide(site - level.first_site, level.anchors)
            y, x = _divide(cell, level.width)
            head = _head(addresses[0, index], box_sample, image, level.anchors * level.cells * settings.box_channels)
            raw = head[anchor * settings.box_channels * level.cells + cell :: level.cells]
            edges = anchors[level.first_anchor + anchor]
            x1, x2 = _decode_axis(settings, level, _widen(raw[0]), _widen(raw[2]), x, edges[0::2], across)
            y1, y2 = _decode_axis(settings, level, _widen(raw[1]), _widen(raw[3]), y, edges[1::2], down)

            row = newest[label] if limits[label] < math.inf else -1
            while row >= 0:
                other = (boxes[image, row, 0], boxes[image, row, 1], boxes[image, row, 2], boxes[image, row, 3])
                if not overlap(other, (x1, y1, x2, y2), real(settings.extra)) <= limits[label]:
                    break
                row = older[row]
            if row >= 0:
                continue

            score = real(_key_value(keys[place]))
            if settings.scoring == SIGMOID:
                score = _sigmoid(score)
            elif settings.scoring == PLAIN:  # Read again, as a key has only 32 of a float64's bits.
                size = level.anchors * level.cells * settings.score_channels
                channel = anchor * settings.score_channels + settings.first_class + label
                score = real(
                    _widen(_head(addresses[1, index], score_sample, image, size)[channel * level.cells + cell])
                )
            boxes[image, kept, 0], boxes[image, kept, 1], boxes[image, kept, 2], boxes[image, kept, 3] = x1, y1, x2, y2
            scores[image, kept], labels[image, kept] = score, label
            older[kept], newest[label] = newest[label], kept
            if limits[label] > 0.5:
                limits[label] *= settings.eta
            kept += 1
            if kept == settings.most_kept:
                break

        counts[image] = kept
        if settings.clip == AFTER_NMS:
            for row in range(kept):
                for side in range(4):
                    boxes[image, row, side] = _clip(boxes[image, row, side], down[2] if side % 2 else across[2])
