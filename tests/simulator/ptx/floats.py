"""One lane's floating-point instructions and conversions, on the bits of their operands.

They compute in float64 and round once more. For +, -, *, / and the square root that gives the correctly rounded
float32 or float16, as float64 has more than twice their digits. `ex2` and `lg2` come out closer than a GPU's.
"""

import math

import numpy as np

from tests.simulator.ptx.integers import extend, low_bits
from tests.simulator.ptx.table import EQUAL, GREATER, LESS, UNORDERED, Kind, Mode, Op, compiled

HALVES = np.arange(2**16, dtype=np.uint16).view(np.float16).astype(np.float32)


@compiled
def to_float(value, bits):
    if bits == 32:
        return np.float64(np.int32(value).view(np.float32))
    if bits == 16:
        return np.float64(HALVES[value & 0xFFFF])
    return np.int64(value).view(np.float64)


@compiled
def _half_bits(number):
    sign, size = 0x8000 if math.copysign(1.0, number) < 0 else 0, abs(number)
    if size >= 65520:
        return sign | 0x7C00
    exponent = math.frexp(max(size, 2.0**-14))[1] - 1
    # The leading 1 of a normal number, and a carry from rounding, add to the exponent's field.
    return sign | (((exponent + 14) << 10) + np.int64(np.rint(math.ldexp(size, 10 - exponent))))


@compiled
def to_bits(number, bits):
    """Rounded to the nearest, ties to even. As on a GPU, every NaN comes out as the same one."""
    if math.isnan(number):
        return low_bits(-1, bits - 1)
    if bits == 32:
        return np.int64(np.float32(number).view(np.int32))
    if bits == 16:
        return _half_bits(number)
    return np.float64(number).view(np.int64)


@compiled
def _extreme(x, y, largest, keeps_nan):
    if math.isnan(x) or math.isnan(y):
        return math.nan if keeps_nan else y if math.isnan(x) else x
    x_is_less = x < y or (x == y and math.copysign(1.0, x) < 0)  # -0 is less than +0.
    return y if x_is_less == largest else x


@compiled
def float_result(op, row, a, b):
    x, y = to_float(a, row.bits), to_float(b, row.bits)
    if op == Op.SETP:
        outcome = LESS if x < y else GREATER if x > y else EQUAL if x == y else UNORDERED
        return 1 if row.mode & outcome else 0
    if op == Op.ADD:
        x += y
    elif op == Op.SUB:
        x -= y
    elif op == Op.MUL:
        x *= y
    elif op == Op.DIV:
        x /= y
    elif op == Op.MIN or op == Op.MAX:
        x = _extreme(x, y, op == Op.MAX, row.mode == Mode.NAN and row.op == op)
    elif op == Op.ABS:
        x = abs(x)
    elif op == Op.NEG:
        x = -x
    elif op == Op.RCP:
        x = 1 / x
    elif op == Op.SQRT:
        x = np.sqrt(x)
    elif op == Op.EX2:
        x = np.exp2(x)
    elif op == Op.LG2:
        x = np.log2(x)
    return to_bits(x, row.bits)


@compiled
def _saturated(number, kind, bits):
    """A whole number as an integer of the given type, or the nearest one that the type has."""
    if math.isnan(number):
        return -(2**63) if bits == 64 else 0
    digits = bits - 1 if kind == Kind.SIGNED else bits
    limit = math.ldexp(1.0, digits)
    if number >= limit:
        return low_bits(-1, digits)
    return np.int64(max(number, -limit)) if kind == Kind.SIGNED else np.int64(np.uint64(max(number, 0.0)))


@compiled
def converted(row, a):
    """`cvt`, where either side is a float."""
    if row.kind != Kind.FLOAT:
        whole = extend(a, row.kind, row.bits)
        if row.result_bits == 32:  # Through float64, a 64-bit integer would be rounded twice.
            single = np.float32(whole) if row.kind == Kind.SIGNED else np.float32(np.uint64(whole))
            return to_bits(np.float64(single), 32)
        return to_bits(np.float64(whole) if row.kind == Kind.SIGNED else np.float64(np.uint64(whole)), row.result_bits)
    number = to_float(a, row.bits)
    if row.mode == Mode.RNI:
        number = np.rint(number)
    elif row.mode == Mode.RZI:
        number = np.trunc(number)
    elif row.mode == Mode.RMI:
        number = np.floor(number)
    elif row.mode == Mode.RPI:
        number = np.ceil(number)
    if row.result_kind == Kind.FLOAT:
        return to_bits(number, row.result_bits)
    return _saturated(number, row.result_kind, row.result_bits)
