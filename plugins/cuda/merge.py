"""Launch 4 of 4: merge the buckets' kept boxes into the outputs.

Keys are unique, so a box's row is the number of larger keys in all buckets, and no two programs write one row.
"""

import triton
import triton.language as tl

from boxwright.plugins.cuda.primitives import axis_frame, clip, key_number, key_value, pointer, scratch, sigmoid


@triton.jit
def merge_buckets(
    box_heads: tl.tuple, score_heads: tl.tuple, inputs: tl.tuple, outputs: tl.tuple, C: tl.constexpr
) -> None:
    """One program a bucket. The first also writes the count and the padding."""
    block: tl.constexpr = C.merge_block
    bucket, lanes = tl.program_id(0), tl.arange(0, block)
    first_row = tl.program_id(1).to(tl.int64) * C.rows
    boxes = pointer(outputs[1], tl.float32) + first_row * 4
    scores = pointer(outputs[2], tl.float32) + first_row
    labels = pointer(outputs[3], tl.int32) + first_row

    total = tl.zeros((), tl.int32)
    if C.most_kept > 0:
        kept_keys = scratch(inputs, C.kept_keys, tl.int64, C)
        kept_counts = scratch(inputs, C.kept_counts, tl.int32, C)
        total = tl.minimum(tl.sum(tl.load(kept_counts + tl.arange(0, C.buckets)), 0), C.most_kept)
        count = tl.load(kept_counts + bucket)
        for start in range(0, count, block):
            keys = tl.load(kept_keys + bucket * C.most_kept + start + lanes, mask=start + lanes < count, other=0)
            row = tl.zeros((block,), tl.int32)
            for other in range(C.buckets):
                length = tl.load(kept_counts + other)
                for first in range(0, length, block):
                    rivals = tl.load(
                        kept_keys + other * C.most_kept + first + lanes, mask=first + lanes < length, other=0
                    )
                    row += tl.sum((rivals[:, None] > keys[None, :]).to(tl.int32), 0)
            wanted = (keys > 0) & (row < C.most_kept)
            number, score = key_number(keys), key_value(keys)
            tl.store(scores + row, sigmoid(score) if C.scoring == "sigmoid" else score, mask=wanted)
            tl.store(labels + row, number // C.sites, mask=wanted)
            box = scratch(inputs, C.site_boxes, tl.float32, C) + number % C.sites * 4
            for side in tl.static_range(4):
                edge = tl.load(box + side, mask=wanted, other=0.0)
                if C.clip == "after_nms":
                    edge = clip(edge, axis_frame(inputs, side % 2, C)[2])
                tl.store(boxes + row * 4 + side, edge, mask=wanted)

    if bucket == 0:
        tl.store(pointer(outputs[0], tl.int32) + tl.program_id(1), total)
        for start in range(total, C.rows, block):
            spare = start + lanes
            tl.store(scores + spare, 0.0, mask=spare < C.rows)
            tl.store(labels + spare, -1, mask=spare < C.rows)
            for side in tl.static_range(4):
                tl.store(boxes + spare * 4 + side, 0.0, mask=spare < C.rows)
