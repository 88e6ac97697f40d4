"""Resident memory over a long stream, in a process that does nothing else: `stream_memory.py MODEL IMAGES.npz`."""

import mmap
import sys
from itertools import cycle, islice
from pathlib import Path

import numpy as np

from boxwright import Detector

frames, resident = islice(cycle(np.load(sys.argv[2]).values()), 20_000), []
for number, _ in enumerate(Detector(sys.argv[1]).stream(frames), 1):
    if number % 2000 == 0:
        resident.append(round(int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE / 1e6))
print(f"Resident MB at every 2,000th of 20,000 frames: {resident}")
