"""Object detectors from PyTorch to TensorRT, with the same boxes at every stage."""

from typing import TYPE_CHECKING

from boxwright.errors import BoxwrightError
from boxwright.lazy import lazy_names

if TYPE_CHECKING:
    from boxwright.runtime import Detections, Detector

__all__ = ["BoxwrightError", "Detections", "Detector"]
__getattr__ = lazy_names(__name__, {"runtime": ["Detections", "Detector"]})
