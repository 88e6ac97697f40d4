"""Resizing and padding as a Triton kernel.

It uses OpenCV's 11-bit fixed-point bilinear weights, and rounds where OpenCV rounds, so that the network sees what
it sees on a CPU. Each frame's address, size and strides come from a table in device memory, so one captured CUDA
graph serves frames of any size, layout and channel order.
"""

import triton
import triton.language as tl
from triton.compiler import ASTSource

from boxwright.plugins.cuda.compiler import INTERPRETING, compile_kernel, in_compiling_process
from boxwright.plugins.cuda.plan import Launch
from boxwright.plugins.cuda.primitives import pointer
from boxwright.plugins.cuda.program import Kernel

ROWS, COLUMNS, WARPS = 8, 64, 4  # of a program's tile


def launch_for(size: tuple[int, int], pad_value: int) -> tuple[Launch, dict[str, int]]:
    """The launch and the constants for a network input of `size`."""
    tiles = triton.cdiv(size[0], ROWS) * triton.cdiv(size[1], COLUMNS)
    constants = {"height": size[0], "width": size[1], "pad_value": pad_value, "rows": ROWS, "columns": COLUMNS}
    return Launch("resize_frames", tiles, WARPS), constants


def compile_for(size: tuple[int, int], pad_value: int, sm: int) -> Kernel:
    if INTERPRETING:
        return in_compiling_process(compile_for, size, pad_value, sm)
    launch, constants = launch_for(size, pad_value)
    signature = {"table": "i64", "images": "i64", **dict.fromkeys(constants, "constexpr")}
    return compile_kernel(ASTSource(resize_frames, signature, constants), launch, sm)


@triton.jit
def resize_frames(
    table: tl.tensor,
    images: tl.tensor,
    height: tl.constexpr,
    width: tl.constexpr,
    pad_value: tl.constexpr,
    rows: tl.constexpr,
    columns: tl.constexpr,
) -> None:
    """`table` has 10 int64 a frame: its address, height, width and three strides in bytes, then its `Placement`."""
    entry = pointer(table, tl.int64) + tl.program_id(1) * 10
    across: tl.constexpr = (width + columns - 1) // columns
    y = tl.program_id(0) // across * rows + tl.arange(0, rows)
    x = tl.program_id(0) % across * columns + tl.arange(0, columns)
    above, below, upper, lower, within_y = _taps(y, entry + 1, entry + 3, entry + 6, False)
    left, right, nearer, further, within_x = _taps(x, entry + 2, entry + 4, entry + 7, True)
    covered = within_y[:, None] & within_x[None, :]
    target = (
        pointer(images, tl.uint8) + ((tl.program_id(1).to(tl.int64) * height + y[:, None]) * width + x[None, :]) * 3
    )
    for channel in tl.static_range(3):
        plane = pointer(tl.load(entry) + channel * tl.load(entry + 5), tl.uint8)
        total = tl.full((rows, columns), 2, tl.int32)
        for side in tl.static_range(2):
            line = plane + (below if side else above)[:, None]
            first = tl.load(line + left[None, :], mask=covered, other=0).to(tl.int32)
            second = tl.load(line + right[None, :], mask=covered, other=0).to(tl.int32)
            blended = first * nearer[None, :] + second * further[None, :]
            total += ((lower if side else upper)[:, None] * (blended >> 4)) >> 16
        value = tl.where(covered, total >> 2, pad_value).to(tl.uint8)
        tl.store(target + channel, value, mask=(y < height)[:, None] & (x < width)[None, :])


@triton.jit
def _taps(place: tl.tensor, length: tl.tensor, stride: tl.tensor, start: tl.tensor, snaps: tl.constexpr) -> tl.tuple:
    """Along one axis: the byte offsets of the two source pixels, their weights out of 2048, and where there are any."""
    source, fitted = tl.load(length).to(tl.int32), tl.load(start + 2).to(tl.int32)
    place -= tl.load(start).to(tl.int32)
    # The centre in the source is this fraction as a float32. Past 2**24 the numerator is not one, so it is cut down.
    numerator, denominator = (2 * place + 1) * source - fitted, 2 * fitted
    whole = tl.where(numerator < 2**24, 0, numerator // denominator)
    centre = whole.to(tl.float32) + tl.div_rn(
        (numerator - whole * denominator).to(tl.float32), denominator.to(tl.float32)
    )
    before, share = tl.floor(centre).to(tl.int32), centre - tl.floor(centre)
    if snaps:  # Past the first and last centres, OpenCV takes one column whole, but blends a row with itself.
        share = tl.where((before < 0) | (before >= source - 1), 0.0, share)
    step = tl.load(stride)
    first = tl.minimum(tl.maximum(before, 0), source - 1) * step
    second = tl.minimum(tl.maximum(before + 1, 0), source - 1) * step
    return first, second, _to_even((1.0 - share) * 2048.0), _to_even(share * 2048.0), (place >= 0) & (place < fitted)


@triton.jit
def _to_even(value: tl.tensor) -> tl.tensor:
    """The nearest integer. Past 2**23, float32 has no fractions, so the sum rounds, halves to even."""
    return (value + 8388608.0).to(tl.int32) - 8388608
