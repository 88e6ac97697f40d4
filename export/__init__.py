"""From PyTorch to ONNX to an engine, and the proof that each finds the same boxes."""

from typing import TYPE_CHECKING

from boxwright.lazy import lazy_names

if TYPE_CHECKING:
    from boxwright.export.engine import build_engine
    from boxwright.export.onnx_export import export_onnx
    from boxwright.export.parity import assert_parity, check_parity
    from boxwright.export.parity_report import ParityReport

__all__ = ["ParityReport", "assert_parity", "build_engine", "check_parity", "export_onnx"]
__getattr__ = lazy_names(
    __name__,
    {
        "engine": ["build_engine"],
        "onnx_export": ["export_onnx"],
        "parity": ["assert_parity", "check_parity"],
        "parity_report": ["ParityReport"],
    },
)
