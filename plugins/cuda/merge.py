"""Launch 5 of 5: merge the buckets' kept boxes into the outputs.

Keys are unique, so a box's row is the number of larger keys in all buckets, and no two programs write one row.
Each bucket's list is in order, so a binary search counts them, and a program stops at its first box past the last row.
"""

import triton
import triton.language as tl

from boxwright.plugins.cuda.geometry import axis_frame, clip, load_box, store_box
from boxwright.plugins.cuda.lists import load_block
from boxwright.plugins.cuda.primitives import key_label, key_site, key_value, pointer, scratch, sigmoid

PADDING_BLOCK = tl.constexpr(256)


@triton.jit
def merge_buckets(
    box_heads: tl.tuple, score_heads: tl.tuple, inputs: tl.tuple, outputs: tl.tuple, C: tl.constexpr
) -> None:
    """One program a bucket. The first also writes the count and the padding."""
    first_row = tl.program_id(1).to(tl.int64) * C.rows
    boxes = pointer(outputs[1], tl.float32) + first_row * 4
    scores = pointer(outputs[2], tl.float32) + first_row
    labels = pointer(outputs[3], tl.int32) + first_row

    total = tl.zeros((), tl.int32)
    if C.most_kept > 0:
        total = _write_bucket(inputs, boxes, scores, labels, C)
    if tl.program_id(0) == 0:
        tl.store(pointer(outputs[0], tl.int32) + tl.program_id(1), total)
        for start in range(total, C.rows, PADDING_BLOCK):
            spare = start + tl.arange(0, PADDING_BLOCK)
            tl.store(scores + spare, 0.0, mask=spare < C.rows)
            tl.store(labels + spare, -1, mask=spare < C.rows)
            store_box(boxes, spare, (0.0, 0.0, 0.0, 0.0), spare < C.rows)


@triton.jit
def _write_bucket(
    inputs: tl.tuple, boxes: tl.tensor, scores: tl.tensor, labels: tl.tensor, C: tl.constexpr
) -> tl.tensor:
    """Write the rows of this bucket's boxes, and return how many rows all buckets fill."""
    kept_counts, kept_keys = scratch(inputs, C.kept_counts, tl.int32, C), scratch(inputs, C.kept_keys, tl.int64, C)
    buckets = tl.arange(0, C.merge_buckets)
    lengths = tl.load(kept_counts + buckets, mask=buckets < C.buckets, other=0)
    count = tl.load(kept_counts + tl.program_id(0))
    right, bottom = axis_frame(inputs, 0, C)[2], axis_frame(inputs, 1, C)[2]
    start = tl.zeros((), tl.int32)
    while start < count:
        places = start + tl.arange(0, C.merge_block)
        keys = load_block(kept_keys + tl.program_id(0) * C.kept_room, count, places)
        x1, y1, x2, y2 = load_box(scratch(inputs, C.site_boxes, tl.float32, C), key_site(keys, C), places < count)
        row = places if C.buckets == 1 else _count_larger(keys, kept_keys + buckets * C.kept_room, lengths)
        if C.clip == "after_nms":
            x1, y1, x2, y2 = clip(x1, right), clip(y1, bottom), clip(x2, right), clip(y2, bottom)
        wanted = (places < count) & (row < C.most_kept)
        store_box(boxes, row, (x1, y1, x2, y2), wanted)
        tl.store(scores + row, sigmoid(key_value(keys)) if C.scoring == "sigmoid" else key_value(keys), mask=wanted)
        tl.store(labels + row, key_label(keys, C), mask=wanted)
        start += C.merge_block
        if start < count:
            start = tl.where(tl.max(row, 0) < C.most_kept, start, count)
    return tl.minimum(tl.sum(lengths, 0), C.most_kept)


@triton.jit
def _count_larger(keys: tl.tensor, lists: tl.tensor, lengths: tl.tensor) -> tl.tensor:
    """For each of `keys`, how many are larger in all of `lists`, each of which is in descending order."""
    low = tl.zeros((lists.shape[0], keys.shape[0]), tl.int32)
    high = low + lengths[:, None]
    longest = tl.max(lengths, 0)
    while longest > 0:
        middle = (low + high) >> 1
        larger = tl.load(lists[:, None] + middle, mask=low < high, other=0) > keys[None, :]
        low, high = tl.where(larger, middle + 1, low), tl.where(larger, high, middle)
        longest >>= 1
    return tl.sum(low, 0)
