"""The simulated device: its settings, its state, and what tests can ask of it."""

import itertools
import threading
from contextlib import contextmanager
from functools import lru_cache

import numpy as np

from tests.simulator.errors import DriverError, require
from tests.simulator.memory import Memory
from tests.simulator.streams import GLOBAL, Stream

NAME = "Boxwright's simulated device"
# The most shared memory that a block may ask for, in KiB, by compute capability
SHARED_KIB = {75: 64, 80: 163, 86: 99, 87: 163, 89: 99, 90: 227, 100: 227, 110: 227, 120: 99}
DEFAULT_SHARED_BYTES = 48 * 1024


class ThreadState(threading.local):
    def __init__(self):
        self.contexts, self.capture_mode = [], GLOBAL


class Function:
    """A loaded module, which has one kernel."""

    def __init__(self, kernel):
        self.kernel, self.most_shared_bytes, self.loaded = kernel, DEFAULT_SHARED_BYTES, True


@lru_cache(maxsize=32)
def _kernel(ptx):
    from tests.simulator.ptx.kernel import Kernel  # Numba loads only in a process that loads a kernel.
    from tests.simulator.ptx.syntax import InvalidPtx

    try:
        return Kernel(ptx)
    except InvalidPtx as error:
        raise DriverError("INVALID_PTX", str(error)) from error


class Device:
    """
    Attributes:
        sm: the compute capability that it reports, such as 87.
        order: in which blocks, warps and lanes take their turns: `forward`, `backward` or `shuffled`.
        random: the source of the shuffles.
        faults: a sentence for each driver call that has failed.
    """

    def __init__(self, sm):
        self.sm, self.order, self.random, self.faults = sm, "shuffled", np.random.default_rng(0), []
        self.memory, self.thread, self.default_stream = Memory(), ThreadState(), Stream()
        self.initialised = False
        self._objects, self._handles, self._counts = {}, itertools.count(0x1000, 16), None

    @contextmanager
    def counting(self):
        """Gives a list, which gains the `Counts` of each launch that runs inside the block."""
        self._counts = counts = []
        try:
            yield counts
        finally:
            self._counts = None

    def add(self, kind, value):
        """A new handle to `value`. None is ever used twice."""
        handle = next(self._handles)
        self._objects[kind, handle] = value
        return handle

    def get(self, kind, handle):
        if kind == "stream" and handle in (0, 1, 2):  # the null, legacy and per-thread streams
            return self.default_stream
        require((kind, handle) in self._objects, "INVALID_HANDLE", f"{handle:#x} is not a live {kind}.")
        return self._objects[kind, handle]

    def remove(self, kind, handle):
        self.get(kind, handle)
        return self._objects.pop((kind, handle))

    def streams(self):
        return [self.default_stream, *(value for (kind, _), value in self._objects.copy().items() if kind == "stream")]

    def refuse_during_capture(self, action):
        for stream in self.streams():
            if stream.capture and stream.capture.forbids_unsafe_calls(self.thread.capture_mode):
                stream.capture.refuse(action)

    def finish(self):
        for stream in self.streams():
            stream.run()

    def load(self, ptx):
        kernel = _kernel(ptx)
        target = kernel.module.target
        # PTX for a target such as 90a runs only there, and any other also on later GPUs.
        fits = int(target) <= self.sm if target.isdigit() else int(target[:-1]) == self.sm
        require(fits, "INVALID_PTX", f"PTX for SM {target} does not run on SM {self.sm}.")
        return Function(kernel)

    def run(self, function, grid, threads, shared_bytes, arguments):
        from tests.simulator.ptx.kernel import Fault, KernelFault

        require(function.loaded, "LAUNCH_FAILED", "A graph holds a kernel whose module was unloaded.")
        bounds = self.memory.bounds()
        try:
            counts = function.kernel.run(grid, threads, shared_bytes, arguments, bounds, self.order, self.random)
        except KernelFault as error:
            statuses = {Fault.OUT_OF_BOUNDS: "ILLEGAL_ADDRESS", Fault.MISALIGNED: "MISALIGNED_ADDRESS"}
            raise DriverError(statuses.get(error.fault, "LAUNCH_FAILED"), str(error)) from error
        if self._counts is not None:
            self._counts.append(counts)
