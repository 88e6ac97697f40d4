"""A kernel that can be launched on the CPU, with what a launch counts and how it fails."""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from tests.simulator.ptx.access import Spaces
from tests.simulator.ptx.assembler import LAUNCH_SIZES, Assembly
from tests.simulator.ptx.interpreter import REPORT, WARP, run_grid
from tests.simulator.ptx.syntax import parse
from tests.simulator.ptx.table import LANES, Fault

ORDERS = ("forward", "backward", "shuffled")
SHUFFLES = 61  # orders of a block's warps, which its barriers go through in turn
FAULTS = {
    Fault.OUT_OF_BOUNDS: "lane {lane} is out of bounds at address {address:#x}",
    Fault.MISALIGNED: "lane {lane} is misaligned at address {address:#x}",
    Fault.DIVERGED: "not all threads reach the instruction together",
    Fault.ENDLESS: "a loop does not end",
}


class Counts(NamedTuple):
    """The work of one launch, in PTX instructions. A warp's 32 lanes executing one together count once."""

    kernel: str
    blocks: int
    threads: int  # in a block
    longest_warp: int
    all_warps: int
    barriers: int  # the most that any block passes


class KernelFault(Exception):
    def __init__(self, fault, message):
        super().__init__(message)
        self.fault = fault


@lru_cache(maxsize=1)
def _register_file(size):
    """Kept between launches, which saves more time than small ones take. As on a GPU, it starts with junk."""
    return np.full(size, 0x5A5A5A5A5A5A5A5A, np.int64)


def _in_order(count, order, random):
    if order == "shuffled":
        return random.permutation(count)
    return np.arange(count) if order == "forward" else np.arange(count)[::-1].copy()


class Kernel:
    _most_registers = 0

    def __init__(self, ptx):
        self.module = parse(ptx)
        self._assembly = Assembly(self.module)

    def run(self, grid, threads, shared_bytes, arguments, bounds, order, random):
        """`bounds` is the starts and the ends of global memory. Only one launch may run at a time."""
        registers = self._registers(threads // LANES, [threads, *grid, *arguments])
        warps, blocks = np.zeros(len(registers), WARP), _in_order(math.prod(grid), order, random)
        flips = {"forward": [0], "backward": [LANES - 1], "shuffled": random.integers(LANES, size=SHUFFLES)}[order]
        turns = np.array([[*_in_order(len(warps), order, random), flip] for flip in flips])
        spaces, reports = Spaces(*bounds, np.empty(shared_bytes, np.uint8)), np.zeros(1, REPORT)
        run_grid(self._assembly.table, registers, warps, grid, blocks, turns, spaces, reports)
        report = dict(zip(REPORT.names, reports[0].tolist(), strict=True))
        if report["fault"]:
            statement = self.module.statements[self._assembly.table["statement"][report["row"]]]
            place = f"{self.module.name}, block {report['block']}, warp {report['warp']}, `{statement.text}`"
            raise KernelFault(Fault(report["fault"]), f"In {place}: {FAULTS[report['fault']].format(**report)}.")
        return Counts(self.module.name, len(blocks), threads, report["longest"], report["total"], report["barriers"])

    def _registers(self, warps, values):
        """`[warp, register, lane]`, with the literals, the launch's sizes and the arguments filled in."""
        names, constants = self._assembly.registers, dict(self._assembly.constants)
        for name, value in zip((*LAUNCH_SIZES, *self.module.parameters), values, strict=True):
            constants[names[name]] = value
        size = warps * len(names) * LANES
        Kernel._most_registers = max(Kernel._most_registers, size)
        registers = _register_file(Kernel._most_registers)[:size].reshape(warps, len(names), LANES)
        registers[:, list(constants)] = np.array(list(constants.values()), np.int64)[:, None]
        return registers
