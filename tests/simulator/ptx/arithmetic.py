"""The instructions that compute from registers: in each lane by itself, or across the lanes of a warp.

`registers` is one warp's, `[register, lane]`. `lanes` has a bit for each lane that takes part.
"""

import numpy as np

from tests.simulator.ptx.floats import converted, float_result
from tests.simulator.ptx.integers import extend, integer_result
from tests.simulator.ptx.table import LANES, NONE, Kind, Mode, Op, compiled


@compiled
def combine(row, a, b, c):
    """What an atomic or a reduction makes of two values."""
    op = np.int64(row.mode)
    return float_result(op, row, a, b) if row.kind == Kind.FLOAT else integer_result(op, row, a, b, c, np.int64(0))


@compiled
def compute(row, registers, lanes):
    op, sources, target = np.int64(row.op), row.sources, registers[row.targets[0]]
    a, b, c, d = registers[sources[0]], registers[sources[1]], registers[sources[2]], registers[sources[3]]
    converts = op == Op.CVT and (row.kind == Kind.FLOAT or row.result_kind == Kind.FLOAT)
    for lane in range(LANES):
        if lanes >> lane & 1:
            if converts:
                result = converted(row, a[lane])
            elif row.kind == Kind.FLOAT:
                result = float_result(op, row, a[lane], b[lane])
            else:
                result = integer_result(op, row, a[lane], b[lane], c[lane], d[lane])
            target[lane] = extend(result, row.result_kind, row.result_bits)


@compiled
def shuffle(row, registers, spare):
    for lane in range(LANES):
        spare[lane] = registers[row.sources[0], lane]
    for lane in range(LANES):
        step, limits = registers[row.sources[1], lane] & 31, registers[row.sources[2], lane]
        segment = (limits >> 8) & 31
        edge = (lane & segment) | (limits & 31 & ~segment)
        if row.mode == Mode.UP:
            other = lane - step
        elif row.mode == Mode.DOWN:
            other = lane + step
        elif row.mode == Mode.BFLY:
            other = lane ^ step
        else:
            other = (lane & segment) | (step & ~segment)
        within = other >= edge if row.mode == Mode.UP else other <= edge
        registers[row.targets[0], lane] = spare[other if within else lane]
        if row.targets[1] != NONE:
            registers[row.targets[1], lane] = within


@compiled
def vote(row, registers, lanes):
    result = 0
    for lane in range(LANES):
        result |= (registers[row.sources[0], lane] & 1) << lane
    result &= lanes
    if row.mode != Mode.BALLOT:
        result = np.int64(result != 0 if row.mode == Mode.ANY else result == lanes)
    for lane in range(LANES):
        registers[row.targets[0], lane] = result


@compiled
def reduce(row, registers, lanes):
    result, started = np.int64(0), False
    for lane in range(LANES):
        if lanes >> lane & 1:
            value = registers[row.sources[0], lane]
            result, started = combine(row, result, value, value) if started else value, True
    for lane in range(LANES):
        registers[row.targets[0], lane] = result
