"""The instructions that touch memory. Every access is checked for bounds and alignment before it is made."""

from typing import NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from tests.simulator.ptx.arithmetic import combine
from tests.simulator.ptx.integers import WORD, extend
from tests.simulator.ptx.table import LANES, Fault, Mode, Op, compiled


class Spaces(NamedTuple):
    """The memory that a block may touch. A global address is that of the same bytes on the host."""

    starts: np.ndarray  # of each global allocation, in order
    ends: np.ndarray
    shared: np.ndarray  # bytes


@intrinsic
def _read_byte(context, address):
    def generate(context, builder, signature, arguments):
        byte = builder.load(builder.inttoptr(arguments[0], ir.IntType(8).as_pointer()))
        return builder.zext(byte, ir.IntType(64))

    return types.int64(types.int64), generate


@intrinsic
def _write_byte(context, address, value):
    def generate(context, builder, signature, arguments):
        pointer = builder.inttoptr(arguments[0], ir.IntType(8).as_pointer())
        builder.store(builder.trunc(arguments[1], ir.IntType(8)), pointer)

    return types.void(types.int64, types.int64), generate


@compiled
def _read(place, size):
    value = 0
    for index in range(size):
        value |= _read_byte(place + index) << 8 * index
    return value


@compiled
def _write(place, size, value):
    for index in range(size):
        _write_byte(place + index, value >> 8 * index)


@compiled
def _locate(row, registers, lane, size, spaces, report):
    """The host address of the `size` bytes that a lane names; 0, with a fault in `report`, if it may not touch them."""
    address = registers[row.address, lane] + row.offset
    if row.shared:
        address &= WORD
        place, inside = np.int64(spaces.shared.ctypes.data) + address, address + size <= len(spaces.shared)
    else:
        low, high = 0, len(spaces.starts)
        while low < high:
            middle = (low + high) >> 1
            low, high = (middle + 1, high) if spaces.starts[middle] <= address else (low, middle)
        place, inside = address, low > 0 and address <= spaces.ends[low - 1] - size
    if inside and address & (size - 1) == 0:
        return place
    report.fault = Fault.MISALIGNED.value if inside else Fault.OUT_OF_BOUNDS.value
    report.lane, report.address = lane, address
    return 0


@compiled
def access(row, registers, lanes, spaces, flip, report):
    """`ld`, `st` and `atom`. The lanes take their turns in the order of `lane ^ flip`."""
    size = np.int64(row.bits >> 3)
    for turn in range(LANES):
        lane = turn ^ flip
        if not lanes >> lane & 1:
            continue
        place = _locate(row, registers, lane, size * row.count, spaces, report)
        if not place:
            return
        for index in range(row.count):
            if row.op == Op.ST:
                _write(place + index * size, size, registers[row.sources[index], lane])
                continue
            value = _read(place + index * size, size)
            if row.op == Op.ATOM:
                b, c = registers[row.sources[0], lane], registers[row.sources[1], lane]
                _write(place, size, combine(row, value, b, c))
            registers[row.targets[index], lane] = extend(value, row.kind, row.bits)


@compiled
def move_matrices(row, registers, spaces, places, report):
    """`ldmatrix` and `stmatrix`: each of 8 lanes names a line of an 8 x 8 matrix, and every lane holds two values."""
    for lane in range(8 * row.count):
        places[lane] = _locate(row, registers, lane, np.int64(16), spaces, report)
        if not places[lane]:
            return
    size = np.int64(2)
    for matrix in range(row.count):
        for lane in range(LANES):
            pair = 0
            for half in range(2):
                line, column = lane // 4, 2 * (lane % 4) + half
                if row.mode == Mode.TRANS:
                    line, column = column, line
                place = places[8 * matrix + line] + size * column
                if row.op == Op.STMATRIX:
                    _write(place, size, registers[row.sources[matrix], lane] >> 16 * half)
                else:
                    pair |= _read(place, size) << 16 * half
            if row.op == Op.LDMATRIX:
                registers[row.targets[matrix], lane] = pair
