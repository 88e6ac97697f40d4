"""A simulated CUDA device, on which the product, the real cuda-bindings and the compiled PTX run unchanged.

It checks our code. It is no GPU, and says nothing about time or about TensorRT. See docs/testing.md.

    device = simulator.install(sm=90)
    with device.counting() as launches:
        detection_output(*case, backend="cuda")
"""

import os
import sys
from pathlib import Path

from tests.simulator import stand_ins

FOLDER = Path(__file__).parent
VARIABLE = "BOXWRIGHT_SIMULATED_SM"  # How a child process learns that it has the simulated device.
TARGETS = (75, 87, 89, 90, 110, 120)

device = None  # This process's, once it is installed


def install(sm=87):
    """Give this process and its Python children the simulated device, with the stand-ins for TensorRT."""
    global device
    if device is None:
        from tests.simulator import library
        from tests.simulator.state import Device

        simulated = Device(sm)
        library.load(simulated)
        device = simulated
    # On every call, as pytest-xdist replaces a worker's path after `sitecustomize` has run.
    folders = [str(FOLDER / "startup"), str(stand_ins.MODULES)]
    sys.path[:] = dict.fromkeys([*folders, *sys.path])
    inherited = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    os.environ["PYTHONPATH"] = os.pathsep.join(dict.fromkeys([*folders, str(FOLDER.parent.parent), *inherited]))
    device.sm, os.environ[VARIABLE] = sm, str(sm)
    if driver := sys.modules.get("boxwright.plugins.cuda.driver"):  # It remembers what GPU it found.
        driver.gpu.cache_clear()
    return device
