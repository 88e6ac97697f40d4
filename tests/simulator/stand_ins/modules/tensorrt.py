"""The stand-in for TensorRT. Its version says so wherever the product names the library."""

from tests.simulator.stand_ins.trt_builder import *  # noqa: F403
from tests.simulator.stand_ins.trt_plugins import *  # noqa: F403
from tests.simulator.stand_ins.trt_runtime import *  # noqa: F403
from tests.simulator.stand_ins.trt_types import *  # noqa: F403

__version__ = "11.4.0+stand-in"
