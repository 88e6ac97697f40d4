"""What the Triton kernels share: addresses, sort keys, scores, and lists in the workspace.

A key is a positive int64 that is larger for a larger value and, on a tie, for a lower number. 0 means none.

No kernel uses atomics or reads what another program of its launch wrote, so every run gives the same bytes.
Inside a program, a barrier stands between each write to the workspace and another thread's read of it.
"""

import triton
import triton.language as tl

LAST = tl.constexpr(2**31 - 1)  # The largest number, and the mask of a key's low bits.
INFINITY = tl.constexpr(float("inf"))


@triton.jit
def pointer(address: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """A pointer to `dtype`, from an integer or from a pointer, whose known alignment it keeps."""
    if not address.dtype.is_ptr():
        address = address.to(tl.int64)
    return address.to(tl.pointer_type(dtype))


@triton.jit
def head_pointer(address: tl.tensor, length: tl.tensor, half: tl.constexpr) -> tl.tensor:
    """Where this program's image starts in a head that has `length` values an image."""
    start = pointer(address, tl.float16 if half else tl.float32)
    return start + tl.program_id(1).to(tl.int64) * length


@triton.jit
def scratch(inputs: tl.tuple, offset: tl.constexpr, dtype: tl.constexpr, C: tl.constexpr) -> tl.tensor:
    """The part of this program's image's workspace that starts at byte `offset`."""
    return pointer(pointer(inputs[3], tl.int8) + tl.program_id(1).to(tl.int64) * C.workspace + offset, dtype)


@triton.jit
def level_cut(inputs: tl.tuple, level: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """What a level's values must exceed."""
    return tl.where(level == C.exempt_level, C.exempt_cut, tl.load(pointer(inputs[2], tl.float32) + C.cut_index))


@triton.jit
def is_wanted(labels: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """Whether each label is that of a class which passes the filter."""
    wanted = labels < (0 if C.class_ranges else C.classes)
    for index in tl.static_range(C.class_ranges):
        wanted |= (labels >= C.class_edges[2 * index]) & (labels < C.class_edges[2 * index + 1])
    return wanted


@triton.jit
def make_key(value: tl.tensor, number: tl.tensor) -> tl.tensor:
    bits = value.to(tl.int32, bitcast=True)
    rank = tl.where(bits >= 0, bits, -(bits & LAST)).to(tl.int64) + LAST
    return (rank << 31) | (number ^ LAST).to(tl.int64)


@triton.jit
def key_value(key: tl.tensor) -> tl.tensor:
    rank = ((key >> 31) - LAST).to(tl.int32)
    size = tl.abs(rank).to(tl.float32, bitcast=True)
    return tl.where(rank >= 0, size, -size)


@triton.jit
def key_number(key: tl.tensor) -> tl.tensor:
    return (key & LAST).to(tl.int32) ^ LAST


@triton.jit
def exp(x: tl.tensor) -> tl.tensor:
    """e**x within a few ulps. `tl.exp` alone loses about one more ulp for each unit of |x|."""
    x = tl.where(x > 89.0, 89.0, tl.where(x < -104.0, -104.0, x))
    twos = tl.floor(x * 1.442695 + 0.5)
    rest = (x - twos * 0.693359375) + twos * 2.12194440e-4  # ln 2 in two parts, the first of which multiplies exactly
    half = tl.floor(twos * 0.5)
    return tl.exp(rest) * tl.exp2(half) * tl.exp2(twos - half)


@triton.jit
def sigmoid(logit: tl.tensor) -> tl.tensor:
    return tl.div_rn(1.0, 1.0 + exp(-logit))


@triton.jit
def chance(stored: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """A factor of a product score."""
    return sigmoid(stored) if C.scoring == "objectness" else tl.where(stored > 0, tl.minimum(stored, 1.0), 0.0)


@triton.jit
def candidate_value(stored: tl.tensor, factor: tl.tensor, peak: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """What a candidate is ordered by. `factor` is its site's objectness, or its softmax's sum about `peak`."""
    if C.scoring == "objectness" or C.scoring == "product":
        stored = factor * chance(stored, C)
    elif C.scoring == "softmax":
        stored = tl.div_rn(exp(stored - peak), factor)
    return stored


@triton.jit
def append(target: tl.tensor, count: tl.tensor, keys: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    """Add the wanted keys of a block to a list of `count`, and return its new length."""
    ones = wanted.to(tl.int32)
    tl.store(target + count + tl.cumsum(ones, 0) - 1, keys, mask=wanted)
    return count + tl.sum(ones, 0)


@triton.jit
def clip(edge: tl.tensor, limit: tl.tensor) -> tl.tensor:
    return tl.maximum(tl.minimum(edge, limit), 0.0)


@triton.jit
def axis_frame(inputs: tl.tuple, axis: tl.constexpr, C: tl.constexpr) -> tl.tuple:
    """Along x (axis 0) or y: the input's padding, input pixels per original pixel, and the largest value."""
    size = pointer(inputs[1], tl.float32) + tl.program_id(1) * (3 if C.frame == "im_info" else 2)
    original = tl.load(size + 1 - axis)
    if C.frame == "im_info":
        pad, scale = tl.zeros((), tl.float32), tl.load(size + 2)
        exact = tl.div_rn(original, scale)
        original = tl.floor(exact) + (exact - tl.floor(exact) >= 0.5).to(tl.float32)
    else:
        side: tl.constexpr = C.input_height if axis else C.input_width
        other_side: tl.constexpr = C.input_width if axis else C.input_height
        fitted = tl.full((), side, tl.int32)
        if C.frame == "letterbox":
            other = tl.load(size + axis)
            whole = tl.where(original > 1, tl.minimum(original, 65535.0), 1.0).to(tl.int32)
            across = tl.where(other > 1, tl.minimum(other, 65535.0), 1.0).to(tl.int32)
            fitted = tl.maximum(tl.minimum((2 * whole * other_side + across) // (2 * across), fitted), 1)
        pad, scale = ((side - fitted) // 2).to(tl.float32), tl.div_rn(fitted.to(tl.float32), original)
    return pad, scale, tl.where(original == original, original - C.extra, 0.0)
