"""Object detectors from PyTorch to TensorRT, with the same boxes at every stage."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from boxwright.errors import BoxwrightError

if TYPE_CHECKING:
    from boxwright.runtime import Detections, Detector

__all__ = ["BoxwrightError", "Detections", "Detector"]


def __getattr__(name: str) -> Any:
    # Lazy, so that `boxwright --help` loads no numerical library.
    if name in __all__:
        return getattr(import_module("boxwright.runtime"), name)
    raise AttributeError(f"module 'boxwright' has no attribute {name!r}")
