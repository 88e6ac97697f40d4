"""Object detectors from PyTorch to TensorRT, with the same boxes at every stage."""

import os
from typing import TYPE_CHECKING

from boxwright.errors import BoxwrightError
from boxwright.lazy import lazy_names

if TYPE_CHECKING:
    from boxwright.runtime import Detections, Detector

# These libraries report their use unless told otherwise before they load, and any of our modules may load them.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # ONNX Runtime, which also stores a device id in the home folder
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")  # the client through which timm downloads a backbone

__all__ = ["BoxwrightError", "Detections", "Detector"]
__getattr__ = lazy_names(__name__, {"runtime": ["Detections", "Detector"]})
