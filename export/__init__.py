"""From PyTorch to ONNX to an engine, and the proof that each finds the same boxes."""

from boxwright.export.engine import build_engine
from boxwright.export.onnx_export import export_onnx
from boxwright.export.parity import ParityReport, assert_parity, check_parity

__all__ = ["ParityReport", "assert_parity", "build_engine", "check_parity", "export_onnx"]
