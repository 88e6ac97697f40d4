"""One lane's integer and bit instructions. Values come and go as int64, whatever their type."""

import numpy as np

from tests.simulator.ptx.table import EQUAL, GREATER, LESS, Kind, Mode, Op, compiled

WORD = 2**32 - 1


@compiled
def low_bits(value, bits):
    return value if bits >= 64 else value & ((1 << bits) - 1)


@compiled
def extend(value, kind, bits):
    """The number that the low `bits` of a register stand for."""
    spare = 64 - bits
    return (value << spare) >> spare if kind == Kind.SIGNED else np.int64(np.uint64(value << spare) >> np.uint64(spare))


@compiled
def _is_less(a, b, signed):
    return a < b if signed else np.uint64(a) < np.uint64(b)


@compiled
def _shift_right(value, amount, signed):
    if signed:
        return value >> min(amount, 63)
    return 0 if amount > 63 else np.int64(np.uint64(value) >> np.uint64(amount))


@compiled
def _length(value):
    """How many bits there are up to the highest one that is set."""
    length = 0
    while value:
        value, length = _shift_right(value, 1, False), length + 1
    return length


@compiled
def _high_half(a, b, signed, bits):
    if bits < 64:
        return (a * b) >> bits
    a_high, b_high = _shift_right(a, 32, False), _shift_right(b, 32, False)
    first = a_high * (b & WORD) + _shift_right((a & WORD) * (b & WORD), 32, False)
    second = (a & WORD) * b_high + (first & WORD)
    high = a_high * b_high + _shift_right(first, 32, False) + _shift_right(second, 32, False)
    return high - (b if a < 0 else 0) - (a if b < 0 else 0) if signed else high


@compiled
def _quotient(a, b, signed):
    """Rounded towards zero. PTX leaves division by zero unspecified."""
    if b == 0:
        return -1
    if not signed:
        return np.int64(np.uint64(a) // np.uint64(b))
    size = np.int64(np.uint64(abs(a)) // np.uint64(abs(b)))
    return -size if (a < 0) != (b < 0) else size


@compiled
def _permute_bytes(both, selectors):
    result = 0
    for index in range(4):
        selector = selectors >> 4 * index
        byte = (both >> 8 * (selector & 7)) & 255
        if selector & 8:  # The byte's sign fills it.
            byte = 255 * (byte >> 7)
        result |= byte << 8 * index
    return result


@compiled
def rare_result(op, row, a, b, c, d):
    """The instructions that take a loop or many steps, apart so that the common ones compile to a short function."""
    signed, bits, result = row.kind == Kind.SIGNED, row.bits, 0
    if op == Op.HI:
        result = _high_half(a, b, signed, bits)
    elif op == Op.DIV:
        result = _quotient(a, b, signed)
    elif op == Op.REM:
        result = a - b * _quotient(a, b, signed)
    elif op == Op.PACK:
        width = bits // row.count
        for index, part in enumerate((a, b, c, d)):
            if index < row.count:
                result |= low_bits(part, width) << index * width
    elif op == Op.SHF:
        result = ((b << 32 | a) << (c & 31)) >> 32 if row.mode == Mode.L else (b << 32 | a) >> (c & 31)
    elif op == Op.BFE:
        result = extend(_shift_right(a, b & 255, signed), row.kind, min(c & 255, 64)) if c & 255 else 0
    elif op == Op.BFI:
        field = low_bits(-1, d & 255) << (c & 255) if c & 255 < bits else 0
        result = (b & ~field) | ((a << (c & 63)) & field)
    elif op == Op.POPC:
        while a:
            a, result = a & (a - 1), result + 1
    elif op == Op.CLZ:
        result = bits - _length(a)
    elif op == Op.BFIND:
        result = _length(~a if signed and a < 0 else a) - 1
        if row.mode == Mode.SHIFTAMT and result >= 0:
            result = bits - 1 - result
    elif op == Op.BREV:
        for index in range(bits):
            result |= ((a >> index) & 1) << (bits - 1 - index)
    elif op == Op.COPYSIGN:
        result = low_bits(b, bits - 1) | (a - low_bits(a, bits - 1))
    elif op == Op.PRMT:
        result = _permute_bytes(b << 32 | a, c)
    return result


@compiled
def integer_result(op, row, a, b, c, d):
    signed, amount = row.kind == Kind.SIGNED, b & WORD
    a, b = extend(a, row.kind, row.bits), extend(b, row.kind, row.bits)
    if op == Op.MOV or op == Op.CVT:
        return a
    if op == Op.SELP:
        return a if c & 1 else b
    if op == Op.SETP:
        outcome = EQUAL if a == b else LESS if _is_less(a, b, signed) else GREATER
        return 1 if row.mode & outcome else 0
    if op == Op.ADD:
        return a + b
    if op == Op.SUB:
        return a - b
    if op == Op.MUL:
        return a * b
    if op == Op.MAD:
        return a * b + c
    if op == Op.MIN:
        return a if _is_less(a, b, signed) else b
    if op == Op.MAX:
        return b if _is_less(a, b, signed) else a
    if op == Op.ABS:
        return abs(a)
    if op == Op.NEG:
        return -a
    if op == Op.AND:
        return a & b
    if op == Op.OR:
        return a | b
    if op == Op.XOR:
        return a ^ b
    if op == Op.NOT:
        return ~a
    if op == Op.SHL:
        return 0 if amount > 63 else a << amount
    if op == Op.SHR:
        return _shift_right(a, amount, signed)
    if op == Op.EXCH:
        return b
    if op == Op.CAS:
        return c if a == b else a
    return rare_result(op, row, a, b, c, d)
