"""Executing a kernel's table: one block after another, and in a block one warp at a time, up to its next barrier.

So warps are as far out of step as their barriers allow, and a missing barrier gives a wrong result in some order.
"""

import hashlib
from pathlib import Path

import numba
import numpy as np

from tests.simulator.memory import POISON
from tests.simulator.ptx.access import access, move_matrices
from tests.simulator.ptx.arithmetic import compute, reduce, shuffle, vote
from tests.simulator.ptx.table import ALL_LANES, FIRST_COLLECTIVE, LANES, LAST_ARITHMETIC, NONE, Fault, Op, compiled

MOST_INSTRUCTIONS = 20_000_000  # A warp that executes more is taken to be in an endless loop.

WARP = np.dtype(
    [("rows", "i8", LANES), ("spare", "i8", LANES), ("alive", "i8"), ("instructions", "i8"), ("barriers", "i8")]
)
REPORT = np.dtype(
    [(name, "i8") for name in ("fault", "row", "block", "warp", "lane", "address", "longest", "total", "barriers")]
)


@compiled
def _next_lanes(table, warp):
    """The row that runs next, and the lanes that are at it. Those furthest behind go first, so that paths rejoin."""
    best, lanes = 2 * len(table), 0
    for lane in range(LANES):
        if warp.alive >> lane & 1:
            rank = warp.rows[lane]
            if table[rank].op >= FIRST_COLLECTIVE:  # It waits for the others.
                rank += len(table)
            if rank < best:
                best, lanes = rank, 0
            if rank == best:
                lanes |= 1 << lane
    return best % len(table), lanes


@compiled
def _send(warp, lanes, index):
    for lane in range(LANES):
        if lanes >> lane & 1:
            warp.rows[lane] = index


@compiled
def _passing_guard(row, registers, lanes):
    if row.guard == NONE:
        return lanes
    true = 0
    for lane in range(LANES):
        true |= (registers[row.guard, lane] & 1) << lane
    return lanes & (~true if row.negated else true)


@compiled
def _collective(row, registers, warp, spaces, report):
    """Only whole warps are simulated, so the mask of members, which is the last operand, must name every lane."""
    if row.op == Op.LDMATRIX or row.op == Op.STMATRIX:
        move_matrices(row, registers, spaces, warp.spare, report)
        return
    members = row.targets[0] if row.op == Op.SYNCWARP else row.sources[3 if row.op == Op.SHFL else 1]
    if registers[members, 0] & ALL_LANES != ALL_LANES:
        report.fault = Fault.DIVERGED.value
    elif row.op == Op.SHFL:
        shuffle(row, registers, warp.spare)
    elif row.op == Op.VOTE:
        vote(row, registers, warp.alive)
    elif row.op == Op.REDUX:
        reduce(row, registers, warp.alive)


@compiled
def _run_warp(table, registers, warp, spaces, flip, report):
    """Up to its next barrier, its end, or a fault."""
    index, active = _next_lanes(table, warp)
    while warp.alive and not report.fault:
        row, report.row = table[index], index
        lanes = _passing_guard(row, registers, active)
        warp.instructions += row.counted
        index += 1
        if row.op <= LAST_ARITHMETIC:
            compute(row, registers, lanes)
        elif row.op == Op.LD or row.op == Op.ST or row.op == Op.ATOM:
            access(row, registers, lanes, spaces, flip, report)
        elif row.op == Op.BRA or row.op == Op.RET:
            if row.op == Op.RET:
                warp.alive &= ~lanes
            _send(warp, active, index)
            _send(warp, lanes, row.offset)
            index, active = _next_lanes(table, warp)
            if warp.instructions > MOST_INSTRUCTIONS:
                report.fault = Fault.ENDLESS.value
            continue
        elif row.op >= FIRST_COLLECTIVE and lanes:
            if lanes != warp.alive:
                report.fault = Fault.DIVERGED.value
            elif row.op == Op.BAR:
                warp.barriers += 1
                _send(warp, active, index)
                return
            else:
                _collective(row, registers, warp, spaces, report)
        if active != warp.alive:
            _send(warp, active, index)
            index, active = _next_lanes(table, warp)


@compiled
def _run_block(table, registers, warps, place, turns, spaces, report):
    """`place` is the block's x, y and z. Each line of `turns` is an order of the warps, and then the lanes' `flip`."""
    for index in range(len(spaces.shared)):
        spaces.shared[index] = POISON
    for number, warp in enumerate(warps):
        warp.alive, warp.instructions, warp.barriers = ALL_LANES, 0, 0
        for lane in range(LANES):
            warp.rows[lane] = 0
            for special, value in enumerate((number * LANES + lane, lane, number, place[0], place[1], place[2])):
                registers[number, special, lane] = value
    line, running = report.block, True
    while running:
        order, line, running, barrier = turns[line % len(turns)], line + 1, False, NONE
        for number in order[:-1]:
            report.warp = number
            _run_warp(table, registers[number], warps[number], spaces, order[-1], report)
            if warps[number].alive and not report.fault:
                if running and report.row != barrier:
                    report.fault = Fault.DIVERGED.value
                running, barrier = True, report.row
            if report.fault:
                return
    for warp in warps:
        report.total += warp.instructions
        report.longest = max(report.longest, warp.instructions)
        report.barriers = max(report.barriers, warp.barriers)


def _grid_runner(sources):
    @numba.njit(_nrt=False, cache=True)
    def run_grid(table, registers, warps, grid, blocks, turns, spaces, reports):
        """Run `blocks` in their order, and fill in `reports[0]`."""
        report, _ = reports[0], sources
        for block in blocks:
            report.block = block
            place = (block % grid[0], block // grid[0] % grid[1], block // (grid[0] * grid[1]))
            _run_block(table, registers, warps, place, turns, spaces, report)
            if report.fault:
                return

    return run_grid


# Numba's cache watches only this file and a function's closure, so the closure holds a digest of the other files.
run_grid = _grid_runner(
    hashlib.sha256(b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))).hexdigest()
)
