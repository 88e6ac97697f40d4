"""The simulated device's allocations, which lie in this process at the addresses that the driver hands out."""

from typing import NamedTuple

import numpy as np

from tests.simulator.errors import require

CAPACITY = 8 * 2**30
ALIGNMENT = 256
GAP = 4096  # bytes on each side that belong to nobody, so that a near miss does not land in a neighbour
POISON = 0x5A  # In every type, memory full of this byte holds large positive numbers.


class Allocation(NamedTuple):
    data: np.ndarray
    pinned: bool  # host memory, which kernels may also use


class Memory:
    def __init__(self):
        self._allocations = {}

    def allocate(self, size, pinned):
        require(size > 0, "INVALID_VALUE", "An allocation has no bytes.")
        require(size <= self.free_bytes(), "OUT_OF_MEMORY", f"{size} bytes do not fit.")
        block = np.full(size + 2 * GAP + ALIGNMENT, POISON, np.uint8)
        data = block[GAP + -block.ctypes.data % ALIGNMENT :][:size]
        self._allocations[data.ctypes.data] = Allocation(data, pinned)
        return data.ctypes.data

    def free(self, address, pinned):
        found = self._allocations.get(address)
        require(found and found.pinned == pinned, "INVALID_VALUE", f"{address:#x} is no allocation of this kind.")
        del self._allocations[address]

    def free_bytes(self):
        return CAPACITY - sum(len(data) for data, pinned in self._allocations.copy().values() if not pinned)

    def find(self, address):
        """The allocation that holds `address`, from there on; None for pageable host memory."""
        for start, (data, pinned) in self._allocations.copy().items():  # A finaliser may free one at any time.
            if start <= address < start + len(data):
                return Allocation(data[address - start :], pinned)
        return None

    def view(self, address, size, pinned=False):
        found = self.find(address)
        fits = found and found.pinned == pinned and size <= len(found.data)
        kind = "pinned" if pinned else "device"
        require(fits, "INVALID_VALUE", f"{size} bytes at {address:#x} are not within one {kind} allocation.")
        return found.data[:size]

    def bounds(self):
        """The start and the end of each allocation, in order."""
        spans = sorted((start, start + len(data)) for start, (data, _) in self._allocations.copy().items())
        return np.array(spans, np.int64).reshape(-1, 2).T.copy()
