"""Stand-ins for TensorRT, TensorRT-RTX and ONNX Runtime's CUDA provider, which run the network on the CPU.

They reach device memory only through the driver, so they work on the simulated device and on a real GPU. They check
how the product calls them, and say nothing about NVIDIA's code.
"""

import sys
from importlib.util import find_spec
from pathlib import Path

MODULES = Path(__file__).with_name("modules")  # On the path, it gives `import tensorrt` and `import tensorrt_rtx`.


def use_where_missing():
    sys.path.append(str(MODULES))


def stands_in(module):
    spec = find_spec(module)
    return spec is not None and Path(spec.origin).parent == MODULES
